//! When a waiter's timer may be late.
//!
//! In a brisk exchange each deadline is overtaken by the next packet, and resetting the kernel's timer for each costs
//! up to a fifth of the round trip. So the timer is then left a little later than all of them. The price is that
//! the first loss takes that long to repair. It raises the pressure, under which timers are exact.

use crate::time::{Duration, Instant, LONG_AGO, micros, millis};

const SLACK: Duration = millis(1);
/// Traffic is brisk once it has had no pause this long for as long as the slack.
const PAUSE: Duration = micros(250);

#[derive(Default)]
pub struct Slack {
    active_at: Instant,
    brisk_since: Instant,
    /// No timer need fire before this.
    until: Instant,
}

impl Slack {
    /// Call before each sleep. A packet last came or went at `active_at`.
    pub fn update(&mut self, active_at: Instant, is_pressed: bool, now: Instant) {
        if is_pressed || now > std::mem::replace(&mut self.active_at, active_at) + PAUSE {
            (self.brisk_since, self.until) = (now, LONG_AGO);
        } else if now >= self.brisk_since + SLACK && now + PAUSE >= self.until {
            self.until = now + SLACK;
        }
    }

    pub fn relax(&self, deadline: Instant) -> Instant {
        deadline.max(self.until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::nanos;

    /// Sleeps after each packet, with a deadline 100 µs on. Counts the timer's settings, and finds its greatest lateness.
    fn exchange(gap: Duration, is_pressed: bool) -> (usize, Duration) {
        let (mut slack, mut settings, mut lateness) = (Slack::default(), Vec::new(), Duration::ZERO);
        for now in (1..=1000).map(|step| Instant::at(millis(1) + step * gap)) {
            let deadline = now + micros(100);
            slack.update(now, is_pressed, now);
            settings.push(slack.relax(deadline));
            lateness = lateness.max(slack.relax(deadline) - deadline);
        }
        settings.dedup();
        (settings.len(), lateness)
    }

    #[test]
    fn only_a_brisk_exchange_without_pressure_has_late_timers() {
        let (settings, lateness) = exchange(micros(20), false);
        assert!(settings < 100 && lateness < SLACK);
        assert_eq!(exchange(micros(20), true), (1000, Duration::ZERO));
        assert_eq!(exchange(PAUSE + nanos(1), false), (1000, Duration::ZERO));
    }
}
