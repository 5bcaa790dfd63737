//! What a sealed packet or a sealed record shows in the clear. `docs/internals/encryption.md` specifies them.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::packet::{HEADER_LEN, RAIL_MASK, RawHeader};
use super::{Error, Kind, VERSION};

pub const TAG_LEN: usize = 16;
/// Added to a packet's kind. It is also the kind of a sealed record.
const SEALED: u8 = 8;

/// A key's number, and how many packets it had sealed before this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Serial {
    pub key_number: u64,
    pub count: u32,
}

impl Serial {
    pub const COUNT_BITS: u32 = 23;
    pub const KEY_NUMBERS: u64 = 1 << (64 - Self::COUNT_BITS);
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct PacketHead {
    header: RawHeader,
    serial: U64,
}

/// A packet's header and a serial, then the cipher text of its ACK and body, then a tag.
pub struct SealedPacket<'a> {
    head: &'a PacketHead,
    pub ciphertext: &'a [u8],
    pub tag: &'a [u8; TAG_LEN],
}

impl<'a> SealedPacket<'a> {
    pub const HEAD_LEN: usize = size_of::<PacketHead>();
    /// How much longer sealing makes a packet.
    pub const OVERHEAD: usize = Self::HEAD_LEN - HEADER_LEN + TAG_LEN;

    /// The head of the packet that has this plain `header`.
    #[inline]
    pub fn head_for(header: &[u8; HEADER_LEN], serial: Serial) -> [u8; size_of::<PacketHead>()] {
        let mut header: RawHeader = zerocopy::transmute!(*header);
        header.version_and_kind |= SEALED;
        header.len += Self::OVERHEAD as u16;
        let serial = (serial.key_number << Serial::COUNT_BITS | u64::from(serial.count)).into();
        zerocopy::transmute!(PacketHead { header, serial })
    }

    #[inline]
    pub fn parse(datagram: &'a [u8]) -> Result<Self, Error> {
        check_start(datagram)?;
        let (head, rest) = PacketHead::ref_from_prefix(datagram).map_err(|_| Error::Unauthentic)?;
        let (ciphertext, tag) = rest.split_last_chunk().ok_or(Error::Unauthentic)?;
        let is_whole = usize::from(head.header.len.get()) == datagram.len();
        is_whole.then_some(SealedPacket { head, ciphertext, tag }).ok_or(Error::Unauthentic)
    }

    /// What the tag covers beside the cipher text.
    pub fn head(&self) -> &'a [u8] {
        self.head.as_bytes()
    }

    pub fn is(&self, kind: Kind) -> bool {
        self.head.header.version_and_kind & (SEALED - 1) == kind as u8
    }

    pub fn pair_id(&self) -> u64 {
        self.head.header.id.get()
    }

    /// The sender's.
    pub fn rail(&self) -> u8 {
        self.head.header.flags_and_rail & RAIL_MASK
    }

    pub fn serial(&self) -> Serial {
        let serial = self.head.serial.get();
        Serial { key_number: serial >> Serial::COUNT_BITS, count: serial as u32 % (1 << Serial::COUNT_BITS) }
    }

    /// The header as it was before sealing.
    #[inline]
    pub fn plain_header(&self) -> [u8; HEADER_LEN] {
        let RawHeader { version_and_kind, len, .. } = self.head.header;
        let (version_and_kind, len) = (version_and_kind & !SEALED, len - Self::OVERHEAD as u16);
        zerocopy::transmute!(RawHeader { version_and_kind, len, ..self.head.header })
    }
}

#[inline]
fn check_start(bytes: &[u8]) -> Result<(), Error> {
    match bytes.first() {
        Some(first) if first >> 4 != VERSION => Err(Error::Version(first >> 4)),
        Some(first) if first & SEALED == 0 => Err(Error::Unauthentic),
        _ => Ok(()),
    }
}

/// The head of a sealed record. The cipher text of the connection's next bytes follows, and then a tag.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SealedRecord {
    version_and_kind: u8,
    zero: u8,
    text_len: U16,
    pair_id: U64,
    key_number: U64,
    /// So that a damaged length is never waited for.
    checksum: U32,
}

impl SealedRecord {
    pub const HEAD_LEN: usize = size_of::<Self>();
    pub const OVERHEAD: usize = Self::HEAD_LEN + TAG_LEN;
    pub const LONGEST_TEXT: usize = 16 << 10;
    pub const LONGEST: usize = Self::OVERHEAD + Self::LONGEST_TEXT;

    pub fn new(pair_id: u64, key_number: u64, text_len: usize) -> Self {
        let mut head = SealedRecord {
            version_and_kind: VERSION << 4 | SEALED,
            zero: 0,
            text_len: (text_len as u16).into(),
            pair_id: pair_id.into(),
            key_number: key_number.into(),
            checksum: 0.into(),
        };
        head.checksum = head.sum().into();
        head
    }

    fn sum(&self) -> u32 {
        crc32c::crc32c(&self.as_bytes()[..Self::HEAD_LEN - size_of::<U32>()])
    }

    /// The head with which `start` begins, if all of that is there.
    #[inline]
    pub fn peek(start: &[u8]) -> Result<Option<&Self>, Error> {
        check_start(start)?;
        let Ok((head, _)) = Self::ref_from_prefix(start) else { return Ok(None) };
        let is_sound = head.checksum.get() == head.sum() && head.len() <= Self::LONGEST;
        if is_sound { Ok(Some(head)) } else { Err(Error::Unauthentic) }
    }

    /// How long the record is that begins with `start`, as far as that shows.
    pub fn needed(start: &[u8]) -> Result<usize, Error> {
        Ok(Self::peek(start)?.map_or(Self::HEAD_LEN, Self::len))
    }

    /// Of the whole record.
    #[expect(clippy::len_without_is_empty, reason = "none is")]
    pub fn len(&self) -> usize {
        Self::OVERHEAD + usize::from(self.text_len.get())
    }

    pub fn pair_id(&self) -> u64 {
        self.pair_id.get()
    }

    pub fn key_number(&self) -> u64 {
        self.key_number.get()
    }
}
