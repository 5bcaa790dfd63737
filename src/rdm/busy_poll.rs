//! Decides how many times one read of an empty queue polls the engine.
//!
//! MPICH yields the processor between reads, which can take ten times as long as a poll, and packets
//! wait meanwhile. So while the application spins and traffic is expected, a read polls for a few
//! times as long as the application was away. One that is back at once, or computes, pays nothing.
#![forbid(unsafe_code)]

use crate::protocol::time::{MICROSECOND, Nanos};

/// An application that stays away longer is doing something useful.
const LONGEST_SPIN: Nanos = 10 * MICROSECOND;
/// For this long after a call or an arrival, another arrival is likely.
const EXPECT_FOR: Nanos = 100 * MICROSECOND;
/// Each absence of this length earns one more poll.
const ABSENCE_PER_POLL: Nanos = 150;
const MOST_POLLS: Nanos = 16;

#[derive(Clone, Copy, Default)]
pub struct BusyPoll {
    /// When the last read ended, if it found nothing.
    left_at: Option<Nanos>,
    quiet_since: Nanos,
}

impl BusyPoll {
    /// `has_transfers`: the engine is moving, or is to move, a large message.
    #[inline]
    pub fn polls(self, has_transfers: bool, clock: impl FnOnce() -> Nanos) -> Nanos {
        let is_expecting = |left_at: &Nanos| has_transfers || *left_at < self.quiet_since + EXPECT_FOR;
        match self.left_at.filter(is_expecting).map(|left_at| clock() - left_at) {
            Some(away @ ..LONGEST_SPIN) => (away / ABSENCE_PER_POLL).clamp(1, MOST_POLLS),
            _ => 1,
        }
    }

    /// The state after a read that found nothing. After anything else it is the default.
    #[inline]
    pub fn after_empty_read(self, now: Nanos) -> BusyPoll {
        BusyPoll {
            left_at: Some(now),
            quiet_since: if self.left_at.is_some() { self.quiet_since } else { now },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_spin_that_expects_traffic_polls_more() {
        let fresh = BusyPoll::default().after_empty_read(0);
        assert_eq!(BusyPoll::default().polls(true, || 3 * MICROSECOND), 1);
        assert_eq!([100, 600, 3000, LONGEST_SPIN].map(|away| fresh.polls(false, || away)), [1, 4, 16, 1]);
        let stale = fresh.after_empty_read(EXPECT_FOR);
        assert_eq!(
            [false, true].map(|has_transfers| stale.polls(has_transfers, || EXPECT_FOR + 600)),
            [1, 4]
        );
    }
}
