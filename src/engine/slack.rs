//! When a waiter's timer may be late.
//!
//! In a brisk exchange each deadline is overtaken by the next packet, and resetting the kernel's timer for each costs
//! up to a fifth of the round trip. So the timer is then left a little later than all of them. The price is that
//! the first loss takes that long to repair. It raises the pressure, under which timers are exact.

use crate::protocol::time::{MICROSECOND, MILLISECOND, Nanos};

const SLACK: Nanos = MILLISECOND;
/// Traffic is brisk once it has had no pause this long for as long as the slack.
const PAUSE: Nanos = 250 * MICROSECOND;

#[derive(Default)]
pub struct Slack {
    active_at: Nanos,
    brisk_since: Nanos,
    /// No timer need fire before this.
    until: Nanos,
}

impl Slack {
    /// Call before each sleep. A packet last came or went at `active_at`.
    pub fn update(&mut self, active_at: Nanos, is_pressed: bool, now: Nanos) {
        if is_pressed || now > std::mem::replace(&mut self.active_at, active_at) + PAUSE {
            (self.brisk_since, self.until) = (now, 0);
        } else if now >= self.brisk_since + SLACK && now + PAUSE >= self.until {
            self.until = now + SLACK;
        }
    }

    pub fn relax(&self, deadline: Nanos) -> Nanos {
        deadline.max(self.until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sleeps after each packet, with a deadline 100 µs on. Counts the timer's settings, and finds its greatest lateness.
    fn exchange(gap: Nanos, is_pressed: bool) -> (usize, Nanos) {
        let (mut slack, mut settings, mut lateness) = (Slack::default(), Vec::new(), 0);
        for now in (1..=1000).map(|step| MILLISECOND + step * gap) {
            let deadline = now + 100 * MICROSECOND;
            slack.update(now, is_pressed, now);
            settings.push(slack.relax(deadline));
            lateness = lateness.max(slack.relax(deadline) - deadline);
        }
        settings.dedup();
        (settings.len(), lateness)
    }

    #[test]
    fn only_a_brisk_exchange_without_pressure_has_late_timers() {
        let (settings, lateness) = exchange(20 * MICROSECOND, false);
        assert!(settings < 100 && lateness < SLACK);
        assert_eq!(exchange(20 * MICROSECOND, true), (1000, 0));
        assert_eq!(exchange(PAUSE + 1, false), (1000, 0));
    }
}
