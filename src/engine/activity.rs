//! What the application's threads tell the background thread, without a lock or a system call.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crossbeam_utils::atomic::AtomicCell;

use super::Clock;
use crate::protocol::Pressure;
use crate::time::{Duration, Instant, NEVER, micros, millis, nanos};

/// An application that has not polled for this long is computing.
const SHORTEST_GRACE: Duration = micros(500);
/// Taking over costs the application some 80 µs of its core, which few short computations repay. So unless
/// something has lately been pressing, the grace period is this long.
const RELAXED_GRACE: Duration = millis(4);
/// How long each kind of pressure counts. Each change of the grace period costs a system call.
const PASSING_PRESSURE: Duration = micros(200);
const LASTING_PRESSURE: Duration = millis(200);
/// One that is short of a core is given this many times its latest wait for one, up to a limit.
const WAITS_ALLOWED: u64 = 4;
const LONGEST_GRACE: Duration = millis(200);
/// How far past the grace period a poll puts the watchdog off. The two bound how long a send can be held.
const WATCHDOG_SLACK: Duration = millis(1);
/// An application that has computed while bulk data moved is likely to do so again. For a while, both the grace
/// period and the slack are then this short, so that its transfers hardly pause.
const OVERLAP_GRACE: Duration = micros(100);
const OVERLAP_MEMORY: Duration = millis(20);

pub struct Activity {
    polled_at: AtomicCell<Instant>,
    /// How long after a poll the application counts as computing.
    grace: AtomicCell<Duration>,
    overlaps_until: AtomicCell<Instant>,
    pressed_until: AtomicCell<Instant>,
    was_active: AtomicBool,
    is_thread_idle: AtomicBool,
    /// When the watchdog is set for, or `NEVER` while the thread does not wait for it. Putting it off costs
    /// polls a system call each millisecond, a fraction of what being interrupted by a ticking thread would.
    watchdog_at: AtomicCell<Instant>,
}

impl Default for Activity {
    fn default() -> Self {
        let (polled_at, overlaps_until, pressed_until, was_active, is_thread_idle) = Default::default();
        let (grace, watchdog_at) = (SHORTEST_GRACE.into(), NEVER.into());
        Activity { polled_at, grace, overlaps_until, pressed_until, was_active, is_thread_idle, watchdog_at }
    }
}

impl Activity {
    #[inline]
    pub fn note_poll(&self, at: Instant, clock: &impl Clock) {
        let gap = at - self.polled_at();
        self.polled_at.store(at);
        if gap > SHORTEST_GRACE {
            self.note_gap(gap, at, clock);
        }
        let margin = if self.is_overlapping(at) {
            OVERLAP_GRACE / 2
        } else {
            self.least_grace(at).max((self.grace() + SHORTEST_GRACE) / 2)
        };
        if at + margin > self.watchdog_at.load() {
            // A long grace period wears off once the waits have ended.
            self.grace.store((self.grace() / 4 * 3).max(SHORTEST_GRACE));
            self.set_watchdog(self.computing_from() + self.slack(at), clock);
        }
    }

    #[inline]
    fn is_overlapping(&self, at: Instant) -> bool {
        at < self.overlaps_until.load() && self.grace() == SHORTEST_GRACE
    }

    #[inline]
    pub fn is_pressed(&self, at: Instant) -> bool {
        at < self.pressed_until.load()
    }

    #[inline]
    fn least_grace(&self, at: Instant) -> Duration {
        if self.is_pressed(at) { SHORTEST_GRACE } else { RELAXED_GRACE }
    }

    /// Call with the lock held.
    #[inline]
    pub fn note_pressure(&self, pressure: Pressure, now: Instant, clock: &impl Clock) {
        let memory = match pressure {
            Pressure::None => return,
            Pressure::Passing => PASSING_PRESSURE,
            Pressure::Lasting => LASTING_PRESSURE,
        };
        let was_pressed = self.is_pressed(self.polled_at());
        self.pressed_until.store(self.pressed_until.load().max(now + memory));
        if !was_pressed {
            self.bring_watchdog_forward(now, clock);
        }
    }

    /// It may have been set for a longer grace period.
    #[cold]
    fn bring_watchdog_forward(&self, now: Instant, clock: &impl Clock) {
        let due = self.computing_from().max(now) + self.slack(now);
        if (due + nanos(1)..NEVER).contains(&self.watchdog_at.load()) {
            self.set_watchdog(due, clock);
        }
    }

    fn slack(&self, at: Instant) -> Duration {
        if self.is_overlapping(at) { OVERLAP_GRACE } else { WATCHDOG_SLACK }
    }

    /// The background thread has moved bulk data.
    pub fn note_overlap(&self, now: Instant) {
        self.overlaps_until.store(now + OVERLAP_MEMORY);
    }

    /// The background thread leaves the work to the application, and will sleep on the watchdog.
    pub fn stand_back(&self, now: Instant, clock: &impl Clock) {
        self.set_thread_idle(false);
        self.restart_watchdog(now, clock);
    }

    pub fn restart_watchdog(&self, now: Instant, clock: &impl Clock) {
        self.set_watchdog(self.computing_from().max(now + self.slack(now)), clock);
    }

    pub fn stop_watchdog(&self, clock: &impl Clock) {
        self.set_watchdog(NEVER, clock);
    }

    pub fn watchdog_at(&self) -> Instant {
        self.watchdog_at.load()
    }

    /// A waiter has woken. Its sleep was neither a computation nor a wait for a core.
    pub fn note_waking(&self, now: Instant) {
        self.polled_at.store(now);
    }

    #[cold]
    fn note_gap(&self, gap: Duration, now: Instant, clock: &impl Clock) {
        let grace = self.grace();
        let grace = clock.wait_for_core(gap, now).map_or(grace / 2, |wait| grace.max(WAITS_ALLOWED * wait));
        self.grace.store(grace.clamp(SHORTEST_GRACE, LONGEST_GRACE));
        self.bring_watchdog_forward(now, clock);
    }

    #[inline]
    pub fn grace(&self) -> Duration {
        self.grace.load()
    }

    #[inline]
    pub fn polled_at(&self) -> Instant {
        self.polled_at.load()
    }

    /// When the application will count as computing, unless it polls first.
    pub fn computing_from(&self) -> Instant {
        let polled_at = self.polled_at();
        polled_at
            + if self.is_overlapping(polled_at) {
                OVERLAP_GRACE
            } else {
                self.grace().max(self.least_grace(polled_at))
            }
    }

    /// Call with the lock held, whenever something may have been left for the thread to finish.
    #[inline]
    pub fn note_work(&self, clock: &impl Clock) {
        self.was_active.store(true, Relaxed);
        if self.is_thread_idle.load(Relaxed) {
            self.set_thread_idle(false);
            clock.wake_background();
        }
    }

    /// Whether there was any since the last call.
    pub fn take_work(&self) -> bool {
        self.was_active.swap(false, Relaxed)
    }

    /// An idle thread has stopped ticking, and must be woken for the next work.
    pub fn set_thread_idle(&self, is_idle: bool) {
        self.is_thread_idle.store(is_idle, Relaxed);
    }

    /// Threads may race here, since each leaves the timer running, and none for long.
    #[cold]
    fn set_watchdog(&self, at: Instant, clock: &impl Clock) {
        self.watchdog_at.store(at);
        clock.set_watchdog(at);
    }

    /// The thread is awake, so polls need not put the watchdog off.
    pub fn forget_watchdog(&self) {
        self.watchdog_at.store(NEVER);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::time::LONG_AGO;

    #[derive(Default)]
    struct Host {
        is_crowded: Cell<bool>,
        watchdog_at: Cell<Instant>,
    }

    impl Clock for Host {
        fn now(&self) -> Instant {
            unreachable!("polls bring their own time")
        }

        fn wait_for_core(&self, gap: Duration, _: Instant) -> Option<Duration> {
            self.is_crowded.get().then_some(gap)
        }

        fn set_watchdog(&self, at: Instant) {
            self.watchdog_at.set(at);
        }

        fn wake_background(&self) {}
    }

    #[test]
    fn the_watchdog_comes_back_when_the_wait_for_a_core_has_ended() {
        let (activity, host) = (Activity::default(), Host { is_crowded: true.into(), ..Host::default() });
        activity.note_poll(Instant::at(millis(100)), &host);
        activity.stand_back(Instant::at(millis(100)), &host);
        assert_eq!(host.watchdog_at.get(), Instant::at(millis(300)));
        host.is_crowded.set(false);
        (101..=110).for_each(|at| activity.note_poll(Instant::at(millis(at)), &host));
        assert!(host.watchdog_at.get() <= Instant::at(millis(110)) + RELAXED_GRACE + WATCHDOG_SLACK);
    }

    #[test]
    fn the_thread_takes_over_soon_only_while_something_is_pressing() {
        let (activity, host) = (Activity::default(), Host::default());
        let delay_after_poll = |at| {
            activity.note_poll(at, &host);
            host.watchdog_at.get() - at
        };
        activity.stand_back(LONG_AGO, &host);
        assert_eq!(delay_after_poll(Instant::at(millis(10))), millis(5));
        activity.note_pressure(Pressure::Lasting, Instant::at(millis(10)), &host);
        let delays = [10, 200, 220].map(|at| delay_after_poll(Instant::at(millis(at))) / micros(1));
        assert_eq!(delays, [1500, 1500, 5000]);
        activity.note_pressure(Pressure::Passing, Instant::at(millis(220)), &host);
        assert_eq!([220, 221].map(|at| delay_after_poll(Instant::at(millis(at))) / micros(1)), [1500, 5000]);
    }
}
