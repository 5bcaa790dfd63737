//! What has arrived on a path, and when to say so.

use smallvec::SmallVec;

use super::hotel::FIRST_NUMBER;
use super::time::{MICROSECOND, NEVER, Nanos};
use crate::wire::{Ack, HeadWriter, Header, MAX_ACK_RANGES, expand_number};

/// How long an ACK that nobody waits for may wait for data to travel with. Sooner, it would often
/// leave in the midst of a burst, just before the reply.
pub const ACK_DELAY: Nanos = 50 * MICROSECOND;

pub struct AckTracker {
    /// Runs of numbers as `(first, last)`, oldest first.
    ranges: SmallVec<[(u64, u64); 1]>,
    largest_arrived_at: Nanos,
    due_at: Nanos,
    marks: u16,
    reordered: bool,
}

impl Default for AckTracker {
    fn default() -> Self {
        AckTracker {
            ranges: SmallVec::new(),
            largest_arrived_at: 0,
            due_at: NEVER,
            marks: 0,
            reordered: false,
        }
    }
}

impl AckTracker {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn due_at(&self) -> Nanos {
        self.due_at
    }

    pub fn largest_arrived_at(&self) -> Nanos {
        self.largest_arrived_at
    }

    pub fn owes_ack(&self) -> bool {
        self.due_at != NEVER
    }

    pub fn ack_at_once(&mut self) {
        if !self.is_empty() {
            self.due_at = 0;
        }
    }

    pub fn put_off(&mut self, until: Nanos) {
        self.due_at = until;
    }

    /// An ACK is due by `ack_by`, or at once if the sender needs it. Returns whether the packet was out of turn.
    #[inline(always)]
    pub fn record(&mut self, header: &Header, arrived_at: Nanos, congested: bool, ack_by: Nanos) -> bool {
        let is_news = self.record_number(header, arrived_at);
        self.marks = self.marks.wrapping_add(congested.into());
        let is_urgent = is_news || header.ack_now || congested;
        self.due_at = if is_urgent { 0 } else { self.due_at.min(ack_by) };
        is_news
    }

    /// Returns whether the number was another than the next.
    #[inline]
    fn record_number(&mut self, header: &Header, arrived_at: Nanos) -> bool {
        let largest = self.ranges.last().map(|range| range.1);
        let number = expand_number(header.number, largest.unwrap_or(FIRST_NUMBER));
        let mut is_news = false;
        if largest.is_none_or(|largest| number > largest) {
            self.largest_arrived_at = arrived_at;
            match self.ranges.last_mut() {
                Some(newest) if newest.1 + 1 == number => newest.1 = number,
                _ => {
                    is_news = true;
                    self.ranges.push((number, number));
                }
            }
        } else {
            is_news = true;
            self.record_late(number);
        }
        // A hole never fills, since its data comes again under a new number. The sender says when
        // it has stopped caring about one.
        let floor = number.saturating_sub(header.behind.into());
        while self.ranges.len() > MAX_ACK_RANGES || (self.ranges.len() > 1 && self.ranges[0].1 < floor) {
            self.ranges.remove(0);
        }
        is_news
    }

    #[cold]
    fn record_late(&mut self, number: u64) {
        let index = self.ranges.partition_point(|range| range.1 < number);
        if self.ranges[index].0 <= number {
            return;
        }
        self.reordered = true;
        self.ranges.insert(index, (number, number));
        for left in [index, index.wrapping_sub(1)] {
            if self.ranges.get(left).is_some_and(|range| range.1 + 1 == self.ranges[left + 1].0) {
                self.ranges[left].1 = self.ranges.remove(left + 1).1;
            }
        }
    }

    /// Adds an ACK to `head`. `stream` has the fields that the path does not know.
    pub fn write_ack(&mut self, stream: Ack<'_>, head: &mut HeadWriter, now: Nanos) {
        let Some(&(_, largest)) = self.ranges.last() else { return };
        let ack = Ack {
            largest: largest as u32,
            delay: now.saturating_sub(self.largest_arrived_at).try_into().unwrap_or(u32::MAX),
            arrived_at: self.largest_arrived_at as u32,
            marks: self.marks,
            reordered: std::mem::take(&mut self.reordered),
            ..stream
        };
        head.add_ack(&ack, self.ranges.iter().rev().copied());
        self.due_at = NEVER;
    }

    pub fn shrink(&mut self) {
        self.ranges.shrink_to_fit();
    }
}
