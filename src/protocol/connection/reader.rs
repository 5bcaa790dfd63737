//! Splits what a connection brings into records, wherever the reads have cut it.

use std::ops::Range;

use crate::wire::{self, Offset, Record, RecordKind};

pub enum Part<'a> {
    /// Comes before the record's chunk, if it has one.
    Record(&'a Record<'a>),
    Chunk {
        offset: Offset,
        bytes: &'a [u8],
    },
    /// The sender waits to hear of the chunk that has just ended.
    AckNow,
}

#[derive(Default)]
pub struct Reader {
    /// The start of a record, until there is enough of it.
    start: Vec<u8>,
    /// The offsets of the present chunk that are yet to come.
    chunk: Range<Offset>,
    ack_now: bool,
}

impl Reader {
    #[inline]
    pub fn chunk(&self) -> Range<Offset> {
        self.chunk.clone()
    }

    /// `len` bytes of the chunk have been dealt with. Returns whether the sender now waits for their receipt.
    #[inline]
    pub fn advance(&mut self, len: usize) -> bool {
        self.chunk.start += len as u64;
        self.chunk.is_empty() && std::mem::take(&mut self.ack_now)
    }

    /// Shows `take` each part of `input`, until it returns false.
    #[inline]
    pub fn feed(
        &mut self,
        mut input: &[u8],
        mut take: impl FnMut(Part<'_>) -> bool,
    ) -> Result<(), wire::Error> {
        let mut goes_on = true;
        while goes_on && !input.is_empty() {
            if !self.chunk.is_empty() {
                let (offset, bytes);
                (bytes, input) =
                    input.split_at(input.len().min((self.chunk.end - self.chunk.start) as usize));
                offset = self.chunk.start;
                goes_on =
                    take(Part::Chunk { offset, bytes }) && (!self.advance(bytes.len()) || take(Part::AckNow));
            } else if self.start.is_empty()
                && let Some(bytes) = input.split_off(..Record::needed(input)?)
            {
                goes_on = self.begin(bytes, &mut take)?;
            } else {
                let missing = Record::needed(&self.start)? - self.start.len();
                self.start.extend_from_slice(input.split_off(..missing.min(input.len())).unwrap_or_default());
                if Record::needed(&self.start)? == self.start.len() {
                    let mut bytes = std::mem::take(&mut self.start);
                    goes_on = self.begin(&bytes, &mut take)?;
                    bytes.clear();
                    self.start = bytes;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn begin(&mut self, bytes: &[u8], take: &mut impl FnMut(Part<'_>) -> bool) -> Result<bool, wire::Error> {
        let record = Record::parse(bytes)?;
        let (offset, bytes) = (record.header.offset, record.body);
        (self.chunk, self.ack_now) = (offset..offset + u64::from(record.streamed_len), record.header.ack_now);
        let has_chunk = record.header.kind == RecordKind::Chunk && !bytes.is_empty();
        Ok(take(Part::Record(&record))
            && (!has_chunk || take(Part::Chunk { offset, bytes }))
            && (!self.advance(0) || take(Part::AckNow)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{RecordBody, RecordHeader};

    #[test]
    fn records_cut_anywhere_give_the_same_chunks() {
        for mut rng in (0..300).map(fastrand::Rng::with_seed) {
            let (mut input, mut sent, mut asked_at) = (Vec::new(), Vec::new(), Vec::new());
            for _ in 0..rng.usize(1..6) {
                let body: Vec<_> = (0..rng.usize(..100)).map(|_| rng.u8(..)).collect();
                let header = RecordHeader {
                    offset: Offset(sent.len() as u64),
                    ack_now: rng.bool(),
                    ..Default::default()
                };
                if rng.bool() {
                    header.write(None, RecordBody::Whole { parts: &[&body], checksummed: true }, &mut input);
                } else {
                    header.write(None, RecordBody::Streamed(body.len() as u32), &mut input);
                    input.extend(&body);
                }
                sent.extend(body);
                asked_at.extend(header.ack_now.then_some(sent.len()));
            }
            let (mut reader, mut got, mut answered_at) = (Reader::default(), Vec::new(), Vec::new());
            for read in input.chunks(rng.usize(1..200)) {
                let take = |part: Part<'_>| {
                    match part {
                        Part::Record(_) => {}
                        Part::Chunk { offset, bytes } => {
                            assert_eq!(offset.0, got.len() as u64);
                            got.extend_from_slice(bytes);
                        }
                        Part::AckNow => answered_at.push(got.len()),
                    }
                    true
                };
                reader.feed(read, take).unwrap();
            }
            assert_eq!((got, answered_at), (sent, asked_at));
        }
    }

    #[test]
    fn no_flipped_bit_passes_a_checksum_or_is_waited_for() {
        let mut sound = Vec::new();
        RecordHeader::default().write(
            None,
            RecordBody::Whole { parts: &[b"body"], checksummed: true },
            &mut sound,
        );
        for bit in 0..8 * sound.len() {
            let (mut damaged, mut is_refused) = (sound.clone(), false);
            damaged[bit / 8] ^= 1 << (bit % 8);
            let outcome = Reader::default().feed(&damaged, |part| {
                is_refused = matches!(part, Part::Record(record) if !record.checksummed);
                false
            });
            assert!(outcome.is_err() || is_refused, "bit {bit}");
        }
    }
}
