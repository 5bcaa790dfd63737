//! ECN and segmentation offload, on trial. TCP gets by without either, and some networks silently drop
//! packets that use them. Probes and ACKs never do, so such a path loses only its data.
//!
//! A feature whose packets vanish is suspended until a similar packet has passed without it, and then tried
//! again. It is dropped only if that happens many times in a row, which chance does not bring about.

use super::hotel::SentPacket;
use crate::link::Features;
use crate::time::{Duration, Instant, seconds};

/// Rounds of nothing but loss before a feature is suspended.
const STRIKES_TO_DOUBT: u8 = 2;
const STRIKES_TO_DROP: u8 = 16;
/// Fewer will do where another path has dropped it already.
const STRIKES_TO_CONFIRM: u8 = 4;
const RETRY_AFTER: Duration = seconds(60);

/// What one ACK, or one timer, showed of the data packets that it settled.
#[derive(Default)]
pub struct Evidence {
    /// Their sizes; 0 for none.
    pub largest_delivered: u16,
    pub largest_lost: u16,
    has_lost_ect: bool,
    has_delivered_ect: bool,
    has_delivered_not_ect: bool,
    /// In packets. A run counts as lost only from its start: a full queue takes its end.
    longest_lost_run: u8,
    /// How far the run that the last lost packet was in has been lost.
    lost_so_far: u8,
    size_in_lost_run: u16,
    longest_delivered_run: u8,
    largest_delivered_alone: u16,
}

impl Evidence {
    #[inline]
    pub fn note_delivered(&mut self, packet: &SentPacket) {
        self.largest_delivered = self.largest_delivered.max(packet.size);
        self.has_delivered_ect |= packet.is_ect;
        self.has_delivered_not_ect |= !packet.is_ect && packet.chunk_len > 0;
        self.longest_delivered_run = self.longest_delivered_run.max(packet.place_in_run);
        if packet.place_in_run <= 1 {
            self.largest_delivered_alone = self.largest_delivered_alone.max(packet.size);
        }
    }

    /// Call in the order of sending.
    pub fn note_lost(&mut self, packet: &SentPacket) {
        self.largest_lost = self.largest_lost.max(packet.size);
        self.has_lost_ect |= packet.is_ect;
        // A driver that cannot cut a run may still send its first packet.
        let is_from_start = packet.place_in_run <= 2 || packet.place_in_run == self.lost_so_far + 1;
        self.lost_so_far = if is_from_start { packet.place_in_run } else { 0 };
        if self.lost_so_far > 1 {
            self.longest_lost_run = self.longest_lost_run.max(self.lost_so_far);
            self.size_in_lost_run = self.size_in_lost_run.max(packet.size);
        }
    }
}

#[derive(Clone, Copy)]
struct Trial {
    strikes: u8,
    is_suspended: bool,
}

impl Default for Trial {
    /// Until a feature has worked once, its first failure suspends it.
    fn default() -> Self {
        Trial { strikes: STRIKES_TO_DOUBT - 1, is_suspended: false }
    }
}

impl Trial {
    fn is_dropped(self) -> bool {
        self.strikes >= STRIKES_TO_DROP
    }

    fn is_in_doubt(self) -> bool {
        (STRIKES_TO_DOUBT..STRIKES_TO_DROP).contains(&self.strikes)
    }

    /// Returns whether the feature has just been dropped.
    #[inline]
    fn judge(
        &mut self,
        has_passed: bool,
        has_failed: bool,
        passes_without: bool,
        is_known_bad: bool,
    ) -> bool {
        if has_passed {
            *self = Trial { strikes: 0, is_suspended: false };
        } else if has_failed && !self.is_suspended {
            self.strikes = (self.strikes + 1).min(STRIKES_TO_DROP - 1);
            self.is_suspended = self.strikes >= STRIKES_TO_DOUBT;
        } else if passes_without && self.is_suspended && !self.is_dropped() {
            self.is_suspended =
                self.strikes + 1 >= if is_known_bad { STRIKES_TO_CONFIRM } else { STRIKES_TO_DROP };
            if self.is_suspended {
                self.strikes = STRIKES_TO_DROP;
            }
            return self.is_suspended;
        }
        false
    }
}

/// One path's trials.
#[derive(Default)]
pub struct Trials {
    ecn: Trial,
    gso: Trial,
    /// The run that was lost last. Only one as long clears the doubt, as the fault may spare short ones.
    suspect_run: u8,
    suspect_size: u16,
    retry_at: Instant,
}

impl Trials {
    /// Which of `allowed` the next batch uses. One is tried at a time, so that a loss has one suspect.
    #[inline]
    pub fn in_use(&self, allowed: Features) -> Features {
        let awaits_ecn = self.ecn.is_in_doubt() && self.gso.is_in_doubt();
        Features {
            ecn: allowed.ecn && !self.ecn.is_suspended,
            gso: allowed.gso && !self.gso.is_suspended && !awaits_ecn,
        }
    }

    /// Returns what has just been dropped. `size` is the path's packet size.
    #[inline]
    pub fn judge(&mut self, seen: &Evidence, size: u16, known_bad: Features, now: Instant) -> Features {
        if now >= self.retry_at {
            for trial in [&mut self.ecn, &mut self.gso].into_iter().filter(|trial| trial.is_dropped()) {
                *trial = Trial { strikes: STRIKES_TO_DOUBT, is_suspended: false };
            }
        }
        if seen.longest_lost_run > 0 {
            (self.suspect_run, self.suspect_size) = (seen.longest_lost_run, seen.size_in_lost_run);
        }
        let dropped = Features {
            ecn: self.ecn.judge(
                seen.has_delivered_ect,
                seen.has_lost_ect,
                seen.has_delivered_not_ect,
                known_bad.ecn,
            ),
            gso: self.gso.judge(
                seen.longest_delivered_run >= self.suspect_run.max(2),
                seen.longest_lost_run > 0,
                seen.largest_delivered_alone >= self.suspect_size.clamp(1, size),
                known_bad.gso,
            ),
        };
        if dropped != Features::default() {
            self.retry_at = now + RETRY_AFTER;
        }
        dropped
    }
}
