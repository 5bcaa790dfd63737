//! Puts a peer's chunks back in order, drops what was seen before, and sets the peer's window.

use std::collections::VecDeque;
use std::ops::Range;

use super::pool::Pool;
use crate::wire::Offset;

/// How far a stream may run ahead of the handlers. It bounds the memory that one peer can fill.
pub const WINDOW: u64 = 4 << 20;
/// Past this much from all peers together, their windows shrink to equal shares of it.
pub const MOST_UNREAD: u64 = 4 * WINDOW;
const MOST_RUNS: usize = 2048;
/// A run's buffer has room for the chunks that are likely to follow its first.
const CHUNKS_IN_A_RUN: usize = 8;
const LARGEST_RUN: usize = 32 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    New,
    Duplicate,
    /// Not kept, so it must not be acknowledged.
    NoRoom,
}

/// Contiguous bytes that came early.
struct EarlyBytes {
    start: Offset,
    bytes: Vec<u8>,
}

impl EarlyBytes {
    fn end(&self) -> Offset {
        self.start + self.bytes.len() as u64
    }
}

pub struct Reorder {
    /// Sorted, disjoint, and all beyond `received`.
    early: VecDeque<EarlyBytes>,
    received: Offset,
    /// The end of the window as last advertised.
    advertised: Offset,
    /// The furthest that it has ever been. What was sent before it moved back is still taken.
    limit: Offset,
}

impl Default for Reorder {
    fn default() -> Self {
        Reorder {
            early: VecDeque::new(),
            received: Offset(0),
            advertised: Offset(WINDOW),
            limit: Offset(WINDOW),
        }
    }
}

impl Reorder {
    pub fn received(&self) -> Offset {
        self.received
    }

    /// Takes the chunk at `offset`, and passes each byte that is now in order to `consume`, once.
    #[inline(always)]
    pub fn accept<P: AsMut<Pool>>(
        &mut self,
        offset: Offset,
        chunk: &[u8],
        pool: &mut P,
        mut consume: impl FnMut(&[u8], &mut P),
    ) -> Verdict {
        let end = offset + chunk.len() as u64;
        if end <= self.received {
            return Verdict::Duplicate;
        }
        if end > self.limit {
            return Verdict::NoRoom;
        }
        if offset > self.received {
            return self.keep(offset, chunk, pool.as_mut());
        }
        consume(&chunk[(self.received - offset) as usize..], pool);
        self.advance(end, pool, consume);
        Verdict::New
    }

    /// All of `chunk` would be taken, and in order.
    #[inline]
    pub fn is_next(&self, chunk: &Range<Offset>) -> bool {
        chunk.start == self.received && chunk.end <= self.limit
    }

    /// The bytes up to `end` have been consumed. Passes on those that came early, and now follow.
    #[inline(always)]
    pub fn advance<P: AsMut<Pool>>(
        &mut self,
        end: Offset,
        pool: &mut P,
        mut consume: impl FnMut(&[u8], &mut P),
    ) {
        self.received = end;
        while self.early.front().is_some_and(|run| run.start <= self.received) {
            let Some(run) = self.early.pop_front() else { break };
            if run.end() > self.received {
                consume(&run.bytes[(self.received - run.start) as usize..], pool);
                self.received = run.end();
            }
            pool.as_mut().give(run.bytes);
        }
    }

    /// Stores the parts of an early chunk that no run holds yet.
    #[inline(never)]
    fn keep(&mut self, offset: Offset, chunk: &[u8], pool: &mut Pool) -> Verdict {
        let (mut at, end, mut verdict) = (offset, offset + chunk.len() as u64, Verdict::Duplicate);
        while at < end {
            let index = self.early.partition_point(|run| run.end() <= at);
            let gap_end = match self.early.get(index) {
                Some(next) if next.start <= at => {
                    at = next.end();
                    continue;
                }
                Some(next) => next.start.min(end),
                None => end,
            };
            let part = &chunk[(at - offset) as usize..(gap_end - offset) as usize];
            let is_full = self.early.len() >= MOST_RUNS;
            match index.checked_sub(1).map(|before| &mut self.early[before]) {
                Some(run) if run.end() == at && run.bytes.len() + part.len() <= run.bytes.capacity() => {
                    run.bytes.extend_from_slice(part);
                }
                _ if is_full => return Verdict::NoRoom,
                _ => {
                    let mut bytes = pool.take((part.len() * CHUNKS_IN_A_RUN).min(LARGEST_RUN));
                    bytes.extend_from_slice(part);
                    self.early.insert(index, EarlyBytes { start: at, bytes });
                }
            }
            (at, verdict) = (gap_end, Verdict::New);
        }
        verdict
    }

    /// The window to put in an ACK: `full`, less the memory of fragments that await their handlers.
    pub fn advertise(&mut self, full: u64, undelivered: u64) -> u32 {
        let window = full.saturating_sub(undelivered);
        self.advertised = self.received + window;
        self.limit = self.limit.max(self.advertised);
        window as u32
    }

    /// The peer may be stalled on a window that could now be much larger.
    pub fn should_reopen(&self, full: u64, undelivered: u64) -> bool {
        self.advertised - self.received < full / 4 && undelivered <= full / 2
    }

    pub fn shrink(&mut self) {
        self.early.shrink_to_fit();
    }
}
