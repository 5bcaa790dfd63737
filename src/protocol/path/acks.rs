//! What has arrived on a path, and when to say so.

use std::ops::Range;

use smallvec::SmallVec;

use super::probing::PortSearch;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis};
use crate::wire::{Ack, HeadWriter, Header, MAX_ACK_RANGES, PacketNumber};

/// How long an ACK that nobody waits for may wait for data to travel with. Sooner, it would often
/// leave in the midst of a burst, just before the reply.
pub const ACK_DELAY: Duration = micros(50);

/// An ACK that has had no effect for this long was probably lost.
const UNHEARD_AFTER: Duration = millis(4);

pub struct AckTracker {
    /// Runs of numbers, oldest first.
    ranges: SmallVec<[Range<PacketNumber>; 1]>,
    /// The packet that came last. Where flows overtake each other, it need not be the largest.
    latest: PacketNumber,
    latest_arrived_at: Instant,
    /// The sender has stopped caring about the numbers below this.
    floor: PacketNumber,
    /// Since that last rose: when the first ACK left, and whether a probe has come.
    told_at: Instant,
    is_probed: bool,
    /// The port that ACKs leave from instead of the main one, whose route may be dead.
    detour: Option<(u8, PortSearch)>,
    due_at: Instant,
    marks: u16,
    reordered: bool,
    /// The most packets that the peer has lately had in flight.
    peer_flight: u16,
}

impl Default for AckTracker {
    fn default() -> Self {
        let (ranges, latest, latest_arrived_at, floor, is_probed, detour, marks, reordered, peer_flight) =
            Default::default();
        let (told_at, due_at) = (NEVER, NEVER);
        AckTracker {
            ranges,
            latest,
            latest_arrived_at,
            floor,
            told_at,
            is_probed,
            detour,
            due_at,
            marks,
            reordered,
            peer_flight,
        }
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

    pub fn peer_flight(&self) -> u16 {
        self.peer_flight
    }

    /// Chunks have come, and the sender of the last had `behind` earlier packets out.
    #[inline]
    pub fn note_peer_flight(&mut self, behind: u16) {
        self.peer_flight = behind.saturating_add(1).max(self.peer_flight - self.peer_flight.div_ceil(32));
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
        let begins_range = self.record_number(header, arrived_at);
        self.marks = self.marks.wrapping_add(congested.into());
        let is_urgent = begins_range || header.ack_now || congested;
        self.due_at = if is_urgent { LONG_AGO } else { self.due_at.min(ack_by) };
    }

    /// A probe has been recorded. If it shows that our ACKs do not arrive, the next tries another of the link's `ports`.
    pub fn note_probed(&mut self, main_port: u8, ports: u8) {
        // The first may only have replaced an ACK that was lost by chance.
        let (is_repeated, silence) =
            (std::mem::replace(&mut self.is_probed, true), self.latest_arrived_at - self.told_at);
        if is_repeated && silence >= UNHEARD_AFTER {
            let (port, search) = self.detour.get_or_insert_default();
            *port = search.next(main_port, ports, silence);
        }
    }

    #[inline]
    pub fn port(&self) -> Option<u8> {
        self.detour.as_ref().map(|&(port, _)| port)
    }

    pub fn use_main_port(&mut self) {
        self.detour = None;
    }

    /// Returns whether the number begins a range.
    #[inline(always)]
    fn record_number(&mut self, header: &Header, arrived_at: Instant) -> bool {
        let number = self.ranges.last().map_or(PacketNumber::FIRST, |run| run.end).nearest(header.number);
        (self.latest, self.latest_arrived_at) = (number, arrived_at);
        let floor = number - u64::from(header.behind);
        if floor > self.floor {
            (self.floor, self.told_at, self.is_probed) = (floor, NEVER, false);
        }
        match self.ranges.last_mut() {
            Some(newest) if newest.end == number => {
                newest.end += 1;
                false
            }
            _ => self.record_out_of_turn(number),
        }
    }

    #[inline(never)]
    fn record_out_of_turn(&mut self, number: PacketNumber) -> bool {
        let index = self.ranges.partition_point(|run| run.end <= number);
        let above = self.ranges.get(index).map(|run| run.start);
        if above.is_some_and(|start| start <= number) {
            return false;
        }
        self.reordered |= above.is_some();
        let continues = index > 0 && self.ranges[index - 1].end == number;
        match (continues, above == Some(number + 1)) {
            (true, true) => self.ranges[index - 1].end = self.ranges.remove(index).end,
            (true, false) => self.ranges[index - 1].end += 1,
            (false, true) => self.ranges[index].start = number,
            (false, false) => self.ranges.insert(index, number..number + 1),
        }
        if self.ranges.len() > MAX_ACK_RANGES {
            self.ranges.remove(0);
        }
        !continues
    }

    /// Adds an ACK to `head`. `stream` has the fields that the path does not know.
    pub fn write_ack(&mut self, stream: Ack<'_>, head: &mut HeadWriter, now: Instant) {
        let Some(largest) = self.ranges.last().map(|run| run.end - 1) else { return };
        // A hole seldom fills, since its data comes again under a new number. If one has, the sender should
        // hear of it once, although it had given up.
        if self.ranges.len() > 1 && !self.reordered {
            self.prune();
        }
        let latest_below = u16::try_from(largest - self.latest).ok();
        let delay = latest_below.and((now - self.latest_arrived_at).as_nanos().try_into().ok());
        let ack = Ack {
            largest: largest.low_bits(),
            latest_below: latest_below.unwrap_or(0),
            delay: delay.unwrap_or(u32::MAX),
            arrived_at: self.latest_arrived_at.as_nanos() as u32,
            marks: self.marks,
            reordered: std::mem::take(&mut self.reordered),
            ..stream
        };
        head.add_ack(&ack, self.ranges.iter().rev().cloned());
        (self.due_at, self.told_at) = (NEVER, self.told_at.min(now));
        if ack.reordered {
            self.prune();
        }
    }

    #[inline]
    fn prune(&mut self) {
        let obsolete = self.ranges.partition_point(|run| run.end <= self.floor);
        self.ranges.drain(..obsolete.min(self.ranges.len() - 1));
    }

    pub fn shrink(&mut self) {
        self.ranges.shrink_to_fit();
    }
}
