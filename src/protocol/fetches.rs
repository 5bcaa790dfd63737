//! The bulk data that we have asked a peer for. A chunk's offset says where it belongs, so chunks are
//! placed as they come, in any order.

use std::collections::VecDeque;
use std::ops::Range;

use super::application::Failure;
use super::reorder::Verdict;
use crate::wire::{Offset, Refusal};

const MOST_RUNS: usize = 2048;

/// Where a fetch's bytes go.
pub enum Sink {
    /// To the destination of a request, from `at` on. The request is answered with its last fetch.
    Request { serial: u64, at: usize, is_last: bool },
    /// To our own memory, which holds the offer `key` from `at` on.
    ReadAhead { key: u64, at: usize, bytes: Vec<u8> },
    /// Nobody wants them any more.
    Nowhere,
}

pub struct Fetch {
    offsets: Range<Offset>,
    pub sink: Sink,
    pub refusal: Option<Refusal>,
}

pub struct Fetches {
    /// In the order of their offsets, with no gaps.
    queue: VecDeque<Fetch>,
    /// Everything below has arrived, or been refused.
    received: Offset,
    /// The same beyond `received`: sorted, and with gaps between them.
    runs: VecDeque<Range<Offset>>,
    end: Offset,
}

impl Default for Fetches {
    fn default() -> Self {
        Fetches {
            queue: VecDeque::new(),
            received: Offset::BULK_START,
            runs: VecDeque::new(),
            end: Offset::BULK_START,
        }
    }
}

impl Fetches {
    pub fn received(&self) -> Offset {
        self.received
    }

    pub fn has_room_for(&self, len: u64) -> bool {
        self.end + len < Offset::MAX
    }

    /// The peer gives each get the next offsets too, so neither side has to name them.
    pub fn push(&mut self, len: u64, sink: Sink) {
        self.queue.push_back(Fetch { offsets: self.end..self.end + len, sink, refusal: None });
        self.end += len;
    }

    /// How many bytes are yet to come.
    pub fn outstanding(&self) -> u64 {
        self.end - self.received
    }

    pub fn count(&self) -> usize {
        self.queue.len()
    }

    pub fn sinks(&mut self) -> impl Iterator<Item = &mut Sink> {
        self.queue.iter_mut().map(|fetch| &mut fetch.sink)
    }

    /// Gives `place` each part of the chunk at `offset`, with its sink and its position in that fetch.
    /// A fetch that is over gets nothing more, but another may be given the same bytes twice.
    #[inline(always)]
    pub fn accept(
        &mut self,
        offset: Offset,
        chunk: &[u8],
        mut place: impl FnMut(&mut Sink, usize, &[u8]),
    ) -> Verdict {
        let (mut at, end) = (offset.max(self.received), offset + chunk.len() as u64);
        if end > self.end || (at > self.received && self.runs.len() >= MOST_RUNS) {
            return Verdict::NoRoom;
        }
        let mut index = if at == self.received { 0 } else { self.index_of(at) };
        if at >= end || !self.note_arrival(at..end) {
            return Verdict::Duplicate;
        }
        while at < end {
            let Fetch { offsets, sink, .. } = &mut self.queue[index];
            let part_end = end.min(offsets.end).max(at);
            let part = &chunk[(at - offset) as usize..(part_end - offset) as usize];
            if !part.is_empty() {
                place(sink, (at - offsets.start) as usize, part);
            }
            (at, index) = (part_end, index + 1);
        }
        Verdict::New
    }

    /// The sink of the byte at `offset`, and the positions in its fetch from there on. `None` unless it is awaited.
    #[inline]
    pub fn sink_at(&mut self, offset: Offset) -> Option<(&mut Sink, Range<usize>)> {
        let index =
            Some(self.index_of(offset)).filter(|_| offset >= self.received && self.runs.len() < MOST_RUNS)?;
        let Fetch { offsets, sink, .. } = self.queue.get_mut(index)?;
        Some((sink, (offset - offsets.start) as usize..(offsets.end - offsets.start) as usize))
    }

    /// The peer will not send these offsets, which must be the rest of one fetch.
    pub fn refuse(&mut self, offsets: Range<Offset>, refusal: Refusal) -> Result<(), Failure> {
        let index = self.index_of(offsets.start);
        let is_its_rest = |fetch: &&mut Fetch| {
            offsets.start >= self.received && offsets.end == fetch.offsets.end && fetch.refusal.is_none()
        };
        self.queue.get_mut(index).filter(is_its_rest).ok_or(Failure::Corrupt)?.refusal = Some(refusal);
        self.note_arrival(offsets);
        Ok(())
    }

    /// Fetches end in the order that they began.
    #[inline(always)]
    pub fn pop_finished(&mut self) -> Option<Fetch> {
        if self.queue.front()?.offsets.end <= self.received { self.queue.pop_front() } else { None }
    }

    fn index_of(&self, offset: Offset) -> usize {
        self.queue.partition_point(|fetch| fetch.offsets.end <= offset)
    }

    /// Returns whether any of `offsets` is new. None is below `received`.
    #[inline(always)]
    pub fn note_arrival(&mut self, offsets: Range<Offset>) -> bool {
        if offsets.start == self.received && self.runs.is_empty() {
            self.received = offsets.end;
            return true;
        }
        self.merge(offsets)
    }

    #[inline(never)]
    fn merge(&mut self, mut offsets: Range<Offset>) -> bool {
        let index = self.runs.partition_point(|run| run.end < offsets.start);
        if self.runs.get(index).is_some_and(|run| run.start <= offsets.start && offsets.end <= run.end) {
            return false;
        }
        while self.runs.get(index).is_some_and(|run| run.start <= offsets.end)
            && let Some(run) = self.runs.remove(index)
        {
            offsets = offsets.start.min(run.start)..offsets.end.max(run.end);
        }
        if offsets.start == self.received {
            self.received = offsets.end;
        } else {
            self.runs.insert(index, offsets);
        }
        true
    }

    pub fn shrink(&mut self) {
        self.queue.shrink_to_fit();
        self.runs.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_chunks_in_any_order_fill_each_fetch_before_it_ends() {
        for mut rng in (0..300).map(fastrand::Rng::with_seed) {
            let (mut fetches, mut total) = (Fetches::default(), 0);
            for serial in 0..rng.u64(1..8) {
                let len = rng.usize(1..60);
                fetches.push(len as u64, Sink::Request { serial, at: total, is_last: true });
                total += len;
            }
            let source: Vec<_> = (0..total).map(|_| rng.u8(1..)).collect();
            let (mut copy, mut finished) = (vec![0; total], 0);
            while fetches.outstanding() > 0 {
                let start = rng.usize(..total);
                let chunk = &source[start..total.min(start + rng.usize(1..40))];
                let is_new = copy[start..][..chunk.len()].contains(&0);
                let verdict =
                    fetches.accept(Offset::BULK_START + start as u64, chunk, |sink, within, part| {
                        let Sink::Request { at, .. } = *sink else { unreachable!() };
                        assert!(at + within >= finished, "a fetch that is over was written to");
                        copy[at + within..][..part.len()].copy_from_slice(part);
                    });
                assert_eq!(verdict, if is_new { Verdict::New } else { Verdict::Duplicate });
                while let Some(fetch) = fetches.pop_finished() {
                    finished = (fetch.offsets.end - Offset::BULK_START) as usize;
                    assert_eq!(copy[..finished], source[..finished]);
                }
            }
            assert_eq!(finished, total);
        }
    }

    #[test]
    fn nothing_is_taken_beyond_what_was_asked_for() {
        let mut fetches = Fetches::default();
        [10, 10].into_iter().for_each(|len| fetches.push(len, Sink::Nowhere));
        for offset in [Offset::BULK_START + 19, Offset::MAX] {
            assert_eq!(fetches.accept(offset, &[0; 2], |_, _, _| panic!()), Verdict::NoRoom);
        }
        let mut refuse = |start, end| {
            fetches.refuse(Offset::BULK_START + start..Offset::BULK_START + end, Refusal::Forbidden)
        };
        let outcomes =
            [(0, 9), (5, 20), (20, 20), (15, 20), (12, 20)].map(|(start, end)| refuse(start, end).is_ok());
        assert_eq!(outcomes, [false, false, false, true, false]);
    }
}
