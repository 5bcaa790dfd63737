//! The user's secret, and the keys that are derived from it.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, KeyType, Prk, Salt};
use zeroize::Zeroizing;

use crate::wire::{Error, TAG_LEN};

const KEY_LEN: usize = 32;
/// A shorter last part is copied, since the cipher is quicker over one piece than over two.
const LEAST_UNCOPIED: usize = 512;
const FITS: &str = "the lengths are the algorithm's own";

/// What a key file holds. The library wipes it, and each key, when it is dropped.
#[derive(Clone)]
pub struct Secret(Prk);

struct Length(usize);

impl KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}

impl Secret {
    pub const LEN: usize = 32;

    pub fn new(bytes: &[u8; Self::LEN]) -> Self {
        Secret(Salt::new(HKDF_SHA256, b"seqlane 1").extract(bytes))
    }

    /// Lets the peers of the process `id` see whether they have the same secret. It tells others nothing.
    pub fn fingerprint(&self, id: u64) -> u32 {
        let mut fingerprint = [0; 4];
        let scope = Scope { purpose: Purpose::Fingerprint, sender: id, receiver: 0, context: 0 };
        self.expand(scope, 0, &mut fingerprint);
        u32::from_le_bytes(fingerprint)
    }

    /// The secret of what is said beside the transport, so that neither can open the other's records.
    pub fn for_channels(&self) -> Secret {
        let mut bytes = Zeroizing::new([0; Self::LEN]);
        self.expand(Scope { purpose: Purpose::Channels, sender: 0, receiver: 0, context: 0 }, 0, &mut *bytes);
        Secret::new(&bytes)
    }

    fn expand(&self, Scope { purpose, sender, receiver, context }: Scope, number: u64, out: &mut [u8]) {
        let numbers = [sender, receiver, context, number].map(u64::to_le_bytes);
        let info = [&[purpose as u8], numbers.as_flattened()];
        self.0.expand(&info, Length(out.len())).and_then(|okm| okm.fill(out)).expect(FITS);
    }

    #[cold]
    pub(super) fn derive(&self, scope: Scope, number: u64) -> Key {
        let (mut material, mut iv) =
            (Zeroizing::new([0; KEY_LEN + NONCE_LEN]), Box::<Zeroizing<[u8; NONCE_LEN]>>::default());
        self.expand(scope, number, &mut *material);
        iv.copy_from_slice(&material[KEY_LEN..]);
        Key {
            number,
            cipher: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &material[..KEY_LEN]).expect(FITS)),
            iv,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Fingerprint = 0,
    Packets = 1,
    /// From the end that made a connection, and back to it.
    Call = 2,
    Answer = 3,
    Channels = 4,
}

/// All that a key is bound to, but for its number.
#[derive(Clone, Copy)]
pub struct Scope {
    pub purpose: Purpose,
    pub sender: u64,
    pub receiver: u64,
    /// Which path, or which connection.
    pub context: u64,
}

pub struct Key {
    pub number: u64,
    cipher: LessSafeKey,
    /// Boxed, so that moving the key leaves no copy behind.
    iv: Box<Zeroizing<[u8; NONCE_LEN]>>,
}

impl Key {
    #[inline]
    fn nonce(&self, count: u64) -> Nonce {
        let mut nonce = **self.iv;
        nonce[NONCE_LEN - 8..].iter_mut().zip(count.to_be_bytes()).for_each(|(byte, mask)| *byte ^= mask);
        Nonce::assume_unique_for_key(nonce)
    }

    /// Fills `out` with the cipher text of `parts`, and the tag. The caller never repeats a `count`.
    #[inline]
    pub fn seal<'a>(&self, count: u64, head: &[u8], parts: impl Iterator<Item = &'a [u8]>, out: &mut [u8]) {
        let (text_len, mut copied, mut last) = (out.len() - TAG_LEN, 0, &[][..]);
        for part in parts {
            if part.len() >= LEAST_UNCOPIED && copied + part.len() == text_len {
                last = part;
                break;
            }
            out[copied..][..part.len()].copy_from_slice(part);
            copied += part.len();
        }
        let (first, rest) = out.split_at_mut(copied);
        self.cipher.seal_in_place_scatter(self.nonce(count), Aad::from(head), first, last, rest).expect(FITS);
    }

    /// After an error `out` holds nothing of use.
    #[inline]
    pub fn open(
        &self,
        count: u64,
        head: &[u8],
        ciphertext: &[u8],
        tag: &[u8],
        out: &mut [u8],
    ) -> Result<(), Error> {
        let opened =
            self.cipher.open_separate_gather(self.nonce(count), Aad::from(head), ciphertext, tag, out);
        opened.map_err(|_| Error::Unauthentic)
    }

    /// `sealed` is cipher text and its tag.
    #[inline]
    pub fn open_in_place(&self, count: u64, head: &[u8], sealed: &mut [u8]) -> Result<(), Error> {
        let opened = self.cipher.open_in_place(self.nonce(count), Aad::from(head), sealed);
        opened.map(drop).map_err(|_| Error::Unauthentic)
    }
}
