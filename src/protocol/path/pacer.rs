//! The one pacer. It spreads a window over a round trip (rule S3).

use crate::time::{Duration, Instant};

/// How long a window takes.
#[derive(Clone, Copy)]
pub struct Pace {
    pub window: u32,
    pub round_trip: Duration,
}

#[derive(Default)]
pub struct Pacer {
    /// The last batch's turn, and its cost. The pause after it follows any later change of pace.
    released_at: Instant,
    cost: u32,
}

impl Pacer {
    fn pause(&self, pace: Pace) -> Duration {
        pace.round_trip * u64::from(self.cost) / u64::from(pace.window.max(1))
    }

    pub fn ready_at(&self, pace: Pace) -> Instant {
        self.released_at + self.pause(pace)
    }

    /// A sender that is late may catch up, by one round trip.
    #[inline]
    pub fn note_batch(&mut self, cost: u32, pace: Option<Pace>, now: Instant) {
        self.released_at = pace.map_or(now, |pace| self.ready_at(pace).clamp(now - pace.round_trip, now));
        self.cost = cost;
    }

    /// The sender could not have sent before `at`, and so has nothing to catch up on.
    pub fn hold_until(&mut self, at: Instant, pace: Pace) {
        self.released_at = self.released_at.max(at - self.pause(pace));
    }
}

#[test]
fn a_sender_that_was_held_has_nothing_to_catch_up_on() {
    use crate::time::micros;
    let (pace, at) = (Pace { window: 1000, round_trip: micros(100) }, |time| Instant::at(micros(time)));
    for (was_held, next_turn) in [(false, 910), (true, 1010)] {
        let mut pacer = Pacer::default();
        pacer.note_batch(100, None, at(500));
        if was_held {
            pacer.hold_until(at(1000), pace);
        }
        pacer.note_batch(100, Some(pace), at(1000));
        assert_eq!(pacer.ready_at(pace), at(next_turn));
    }
}
