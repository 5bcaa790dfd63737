//! Sealed connections. A record's nonce is its place in the connection, so none can be dropped, repeated or moved.
//! The caller's first key number names the connection, and all keys of both directions are bound to that.

use std::ops::Range;

use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::keys::{Key, Purpose, Scope};
use super::{Keyring, Sealer};
use crate::wire::{Error, SealedRecord, TAG_LEN, pair_id, sender_id};

pub struct RecordSealer {
    sealer: Sealer,
    sealed: u64,
}

pub struct RecordOpener {
    scope: Scope,
    key: Option<Key>,
    opened: u64,
    /// The start of a record, until the rest has come.
    held: Vec<u8>,
}

impl Keyring {
    /// Both directions of a connection that we make.
    pub fn call(&mut self, peer: u64) -> (RecordSealer, RecordOpener) {
        let (us, context) = (self.source.id, self.source.new_number());
        let out = Scope { purpose: Purpose::Call, sender: us, receiver: peer, context };
        let back = Scope { purpose: Purpose::Answer, sender: peer, receiver: us, context };
        (RecordSealer { sealer: Sealer::new(out, context, &self.source), sealed: 0 }, RecordOpener::new(back))
    }

    /// Opens the first `record` of a connection that a peer has made. Gives its text, and both directions.
    pub fn answer<'a>(
        &mut self,
        record: &'a mut [u8],
    ) -> Result<(&'a [u8], RecordSealer, RecordOpener), Error> {
        let head = SealedRecord::peek(record)?
            .filter(|head| head.len() == record.len())
            .ok_or(Error::Unauthentic)?;
        let (us, context) = (self.source.id, head.key_number());
        let peer = sender_id(head.pair_id(), us);
        let mut opener =
            RecordOpener::new(Scope { purpose: Purpose::Call, sender: peer, receiver: us, context });
        let text = opener.open_one(self, context, record)?;
        let latest = &mut self.peers.entry(peer).or_default().latest_call;
        if *latest >= Some(context) {
            return Err(Error::Replayed);
        }
        *latest = Some(context);
        let back = Scope { purpose: Purpose::Answer, sender: us, receiver: peer, context };
        let sealer = Sealer::new(back, self.source.new_number(), &self.source);
        Ok((&record[text], RecordSealer { sealer, sealed: 0 }, opener))
    }
}

impl RecordSealer {
    /// Seals the first `most` bytes of `parts`, or all that there are. Returns how many that was, and the records.
    pub fn seal<'a>(&mut self, keyring: &'a mut Keyring, parts: &[&[u8]], most: usize) -> (usize, &'a [u8]) {
        let total = most.min(parts.iter().map(|part| part.len()).sum());
        let sealed_len = total + total.div_ceil(SealedRecord::LONGEST_TEXT) * SealedRecord::OVERHEAD;
        let Keyring { source, scratch, .. } = keyring;
        scratch.resize(scratch.len().max(sealed_len), 0);
        let (mut parts, mut part) = (parts.iter().copied(), &[][..]);
        let pair_id = pair_id(self.sealer.scope.sender, self.sealer.scope.receiver);
        for record in scratch[..sealed_len].chunks_mut(SealedRecord::LONGEST) {
            let mut left = record.len() - SealedRecord::OVERHEAD;
            let ((key, _), (head, rest)) =
                (self.sealer.next(source), record.split_at_mut(SealedRecord::HEAD_LEN));
            head.copy_from_slice(SealedRecord::new(pair_id, key.number, left).as_bytes());
            let text = std::iter::from_fn(|| {
                if left > 0 && part.is_empty() {
                    part = parts.next()?;
                }
                let piece = part.split_off(..left.min(part.len())).filter(|_| left > 0)?;
                left -= piece.len();
                Some(piece)
            });
            key.seal(self.sealed, head, text, rest);
            self.sealed += 1;
        }
        (total, &scratch[..sealed_len])
    }
}

/// Where the plain text lies in a buffer.
pub type Texts = SmallVec<[Range<usize>; 16]>;

impl RecordOpener {
    /// What `open` needs before the bytes that were read.
    pub const HEADROOM: usize = SealedRecord::LONGEST;

    fn new(scope: Scope) -> Self {
        RecordOpener { scope, key: None, opened: 0, held: Vec::new() }
    }

    /// Opens, in place, each record that the bytes of `buffer` from `start` on complete. Returns the text of all before
    /// the first bad one. Nothing may be opened after that.
    pub fn open(&mut self, keyring: &Keyring, buffer: &mut [u8], start: usize) -> (Texts, Result<(), Error>) {
        let (mut at, mut texts) = (start - self.held.len(), Texts::new());
        buffer[at..start].copy_from_slice(&self.held);
        let mut open_all = || {
            while let Some(head) =
                SealedRecord::peek(&buffer[at..])?.filter(|head| at + head.len() <= buffer.len())
            {
                let (number, end) = (head.key_number(), at + head.len());
                let text = self.open_one(keyring, number, &mut buffer[at..end])?;
                texts.push(at + text.start..at + text.end);
                at = end;
            }
            self.held = buffer[at..].to_vec();
            Ok(())
        };
        let outcome = open_all();
        (texts, outcome)
    }

    fn open_one(&mut self, keyring: &Keyring, number: u64, record: &mut [u8]) -> Result<Range<usize>, Error> {
        let key = self.key.take().filter(|key| key.number == number);
        let key = self.key.insert(key.unwrap_or_else(|| keyring.source.secret.derive(self.scope, number)));
        let (head, sealed) = record.split_at_mut(SealedRecord::HEAD_LEN);
        key.open_in_place(self.opened, head, sealed)?;
        self.opened += 1;
        Ok(SealedRecord::HEAD_LEN..record.len() - TAG_LEN)
    }
}
