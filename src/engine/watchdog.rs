//! How the background thread comes to run once the application computes.
//!
//! While the application polls, the thread sleeps on a timer that the polls keep putting off. That costs them about one
//! system call each millisecond, a fraction of what being interrupted by a ticking thread would.

use crossbeam_utils::atomic::AtomicCell;

use super::Clock;
use super::activity::{Activity, SHORT_GRACE};
use crate::time::{Instant, NEVER};

pub struct Watchdog {
    /// `NEVER` while the thread does not wait for it.
    at: AtomicCell<Instant>,
    /// The thread sleeps until a packet or a deadline, and so would miss work that a call leaves for it.
    needs_waking: AtomicCell<bool>,
}

impl Default for Watchdog {
    fn default() -> Self {
        Watchdog { at: NEVER.into(), needs_waking: false.into() }
    }
}

impl Watchdog {
    pub fn at(&self) -> Instant {
        self.at.load()
    }

    /// Keeps it between the end of the grace period and a slack after that.
    #[inline]
    pub fn follow(&self, activity: &Activity, now: Instant, clock: &impl Clock) {
        let ((earliest, latest), at) = (bounds(activity, now), self.at());
        if at < earliest || (latest < at && at != NEVER) {
            self.set(latest, clock);
        }
    }

    /// The thread leaves the work to the application.
    pub fn start(&self, activity: &Activity, now: Instant, clock: &impl Clock) {
        self.set_needs_waking(false);
        self.set(bounds(activity, now).1, clock);
    }

    /// The thread leaves the work to a waiter, which calls `start` on waking.
    pub fn stop(&self, clock: &impl Clock) {
        self.set_needs_waking(false);
        self.set(NEVER, clock);
    }

    /// The thread is awake, so polls need not put it off.
    pub fn forget(&self) {
        self.at.store(NEVER);
    }

    pub fn set_needs_waking(&self, needs_waking: bool) {
        self.needs_waking.store(needs_waking);
    }

    /// Call with the lock held, whenever something may have been left for the thread to finish.
    #[inline]
    pub fn note_work(&self, clock: &impl Clock) {
        if self.needs_waking.load() {
            self.set_needs_waking(false);
            clock.wake_background();
        }
    }

    /// Threads may race here, since each leaves the timer running, and none for long.
    #[cold]
    fn set(&self, at: Instant, clock: &impl Clock) {
        self.at.store(at);
        clock.set_watchdog(at);
    }
}

#[inline]
fn bounds(activity: &Activity, now: Instant) -> (Instant, Instant) {
    let grace = activity.grace();
    let earliest = activity.polled_at() + grace;
    (earliest, earliest.max(now) + SHORT_GRACE.max(grace / 4))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::activity::tests::Host;
    use crate::time::{Duration, LONG_AGO, micros};

    #[test]
    fn it_follows_the_grace_period_with_few_system_calls() {
        let (watchdog, activity, host) = (Watchdog::default(), Activity::default(), Host::default());
        watchdog.start(&activity, LONG_AGO, &host);
        // Polls for 100 ms. Returns the least and the most time that it had left, and how often it was set.
        let run = |is_unfinished: bool| {
            let (mut least, mut most) = (Duration::MAX, Duration::ZERO);
            for _ in 0..1000 {
                let now = activity.polled_at() + micros(100);
                activity.note_poll(now, &host);
                if is_unfinished {
                    activity.note_unfinished(now);
                }
                watchdog.follow(&activity, now, &host);
                (least, most) = (least.min(watchdog.at() - now), most.max(watchdog.at() - now));
            }
            (least, most, host.watchdog_settings.take())
        };
        assert_eq!(run(false), (micros(4000), micros(5000), 91));
        assert_eq!(run(true), (micros(500), micros(1000), 167));
        watchdog.stop(&host);
        run(true);
        assert_eq!(watchdog.at(), NEVER);
    }
}
