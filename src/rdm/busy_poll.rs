//! Decides how many times one read of an empty queue polls the engine.
//!
//! MPICH yields the processor between reads, which can take ten times as long as a poll, and packets
//! wait meanwhile. So while the application spins and traffic is expected, a read polls for a few
//! times as long as the application was away. One that is back at once, or computes, pays nothing.
#![forbid(unsafe_code)]

use crate::time::{Duration, Instant, micros, nanos};

/// An application that stays away longer is doing something useful.
const LONGEST_SPIN: Duration = micros(10);
/// For this long after a call or an arrival, another arrival is likely.
const EXPECT_FOR: Duration = micros(100);
/// Each absence of this length earns one more poll.
const ABSENCE_PER_POLL: Duration = nanos(150);
const MOST_POLLS: u64 = 16;

#[derive(Clone, Copy, Default)]
pub struct BusyPoll {
    /// When the last read ended, if it found nothing.
    left_at: Option<Instant>,
    quiet_since: Instant,
}

impl BusyPoll {
    /// `has_transfers`: the engine is moving, or is to move, a large message.
    #[inline]
    pub fn polls(self, has_transfers: bool, clock: impl FnOnce() -> Instant) -> u64 {
        let is_expecting = |left_at: &Instant| has_transfers || *left_at < self.quiet_since + EXPECT_FOR;
        match self.left_at.filter(is_expecting).map(|left_at| clock() - left_at) {
            Some(away) if away < LONGEST_SPIN => (away / ABSENCE_PER_POLL).clamp(1, MOST_POLLS),
            _ => 1,
        }
    }

    /// The state after a read that found nothing. After anything else it is the default.
    #[inline]
    pub fn after_empty_read(self, now: Instant) -> BusyPoll {
        BusyPoll {
            left_at: Some(now),
            quiet_since: if self.left_at.is_some() { self.quiet_since } else { now },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::LONG_AGO;

    #[test]
    fn only_a_slow_spin_that_expects_traffic_polls_more() {
        let fresh = BusyPoll::default().after_empty_read(LONG_AGO);
        assert_eq!(BusyPoll::default().polls(true, || Instant::at(micros(3))), 1);
        assert_eq!(
            [nanos(100), nanos(600), micros(3), LONGEST_SPIN]
                .map(|away| fresh.polls(false, || Instant::at(away))),
            [1, 4, 16, 1]
        );
        let stale = fresh.after_empty_read(Instant::at(EXPECT_FOR));
        assert_eq!(
            [false, true]
                .map(|has_transfers| stale.polls(has_transfers, || Instant::at(EXPECT_FOR + nanos(600)))),
            [1, 4]
        );
    }
}
