//! What has arrived on a path, and when to say so.

use smallvec::SmallVec;

use super::hotel::FIRST_NUMBER;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis};
use crate::wire::{Ack, HeadWriter, Header, MAX_ACK_RANGES, expand_number};

/// How long an ACK that nobody waits for may wait for data to travel with. Sooner, it would often
/// leave in the midst of a burst, just before the reply.
pub const ACK_DELAY: Duration = micros(50);

/// An ACK that has had no effect for this long was probably lost.
const UNHEARD_AFTER: Duration = millis(4);

pub struct AckTracker {
    /// Runs of numbers as `(first, last)`, oldest first.
    ranges: SmallVec<[(u64, u64); 1]>,
    /// The packet that came last. Where flows overtake each other, it need not be the largest.
    latest: u64,
    latest_arrived_at: Instant,
    /// The sender has stopped caring about the numbers below this.
    floor: u64,
    /// Since that last rose: when the first ACK left, and whether a probe has come.
    told_at: Instant,
    is_probed: bool,
    due_at: Instant,
    marks: u16,
    reordered: bool,
}

impl Default for AckTracker {
    fn default() -> Self {
        let (ranges, latest, latest_arrived_at, floor, is_probed, marks, reordered) = Default::default();
        let (told_at, due_at) = (NEVER, NEVER);
        AckTracker { ranges, latest, latest_arrived_at, floor, told_at, is_probed, due_at, marks, reordered }
    }
}

impl AckTracker {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn due_at(&self) -> Instant {
        self.due_at
    }

    pub fn latest_arrived_at(&self) -> Instant {
        self.latest_arrived_at
    }

    pub fn owes_ack(&self) -> bool {
        self.due_at != NEVER
    }

    pub fn ack_at_once(&mut self) {
        if !self.is_empty() {
            self.due_at = LONG_AGO;
        }
    }

    pub fn put_off(&mut self, until: Instant) {
        self.due_at = until;
    }

    /// An ACK is due by `ack_by`, or at once if the sender needs it.
    #[inline(always)]
    pub fn record(&mut self, header: &Header, arrived_at: Instant, congested: bool, ack_by: Instant) {
        let is_news = self.record_number(header, arrived_at);
        self.marks = self.marks.wrapping_add(congested.into());
        let is_urgent = is_news || header.ack_now || congested;
        self.due_at = if is_urgent { LONG_AGO } else { self.due_at.min(ack_by) };
    }

    /// How long our ACKs have not arrived, if a probe that has been recorded shows that.
    pub fn unheard_for(&mut self, arrived_at: Instant) -> Option<Duration> {
        // The first may only have replaced an ACK that was lost by chance.
        let is_repeated = std::mem::replace(&mut self.is_probed, true);
        Some(arrived_at - self.told_at).filter(|&time| is_repeated && time >= UNHEARD_AFTER)
    }

    /// Returns whether the number begins a range.
    #[inline(always)]
    fn record_number(&mut self, header: &Header, arrived_at: Instant) -> bool {
        let largest = self.ranges.last().map(|range| range.1);
        let number = expand_number(header.number, largest.unwrap_or(FIRST_NUMBER));
        (self.latest, self.latest_arrived_at) = (number, arrived_at);
        let floor = number.saturating_sub(header.behind.into());
        if floor > self.floor {
            (self.floor, self.told_at, self.is_probed) = (floor, NEVER, false);
        }
        match self.ranges.last_mut() {
            Some(newest) if newest.1 + 1 == number => {
                newest.1 = number;
                false
            }
            _ => self.record_out_of_turn(number),
        }
    }

    #[inline(never)]
    fn record_out_of_turn(&mut self, number: u64) -> bool {
        let index = self.ranges.partition_point(|range| range.1 < number);
        let above = self.ranges.get(index).copied();
        if above.is_some_and(|range| range.0 <= number) {
            return false;
        }
        self.reordered |= above.is_some();
        let continues = index > 0 && self.ranges[index - 1].1 + 1 == number;
        match (continues, above.is_some_and(|range| range.0 == number + 1)) {
            (true, true) => self.ranges[index - 1].1 = self.ranges.remove(index).1,
            (true, false) => self.ranges[index - 1].1 = number,
            (false, true) => self.ranges[index].0 = number,
            (false, false) => self.ranges.insert(index, (number, number)),
        }
        if self.ranges.len() > MAX_ACK_RANGES {
            self.ranges.remove(0);
        }
        !continues
    }

    /// Adds an ACK to `head`. `stream` has the fields that the path does not know.
    pub fn write_ack(&mut self, stream: Ack<'_>, head: &mut HeadWriter, now: Instant) {
        let Some(&(_, largest)) = self.ranges.last() else { return };
        // A hole seldom fills, since its data comes again under a new number. If one has, the sender should
        // hear of it once, although it had given up.
        if self.ranges.len() > 1 && !self.reordered {
            self.prune();
        }
        let latest_below = u16::try_from(largest - self.latest).ok();
        let delay = latest_below.and((now - self.latest_arrived_at).as_nanos().try_into().ok());
        let ack = Ack {
            largest: largest as u32,
            latest_below: latest_below.unwrap_or(0),
            delay: delay.unwrap_or(u32::MAX),
            arrived_at: self.latest_arrived_at.as_nanos() as u32,
            marks: self.marks,
            reordered: std::mem::take(&mut self.reordered),
            ..stream
        };
        head.add_ack(&ack, self.ranges.iter().rev().copied());
        (self.due_at, self.told_at) = (NEVER, self.told_at.min(now));
        if ack.reordered {
            self.prune();
        }
    }

    #[inline]
    fn prune(&mut self) {
        let obsolete = self.ranges.partition_point(|range| range.1 < self.floor);
        self.ranges.drain(..obsolete.min(self.ranges.len() - 1));
    }

    pub fn shrink(&mut self) {
        self.ranges.shrink_to_fit();
    }
}
