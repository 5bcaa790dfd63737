//! What the application's threads tell the background thread, without a lock or a system call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Clock;
use crate::protocol::Pressure;
use crate::protocol::time::{MICROSECOND, MILLISECOND, NEVER, Nanos};

/// An application that has not polled for this long is computing.
const SHORTEST_GRACE: Nanos = 500 * MICROSECOND;
/// Taking over costs the application some 80 µs of its core, which few short computations repay. So unless
/// something has lately been pressing, the grace period is this long.
const RELAXED_GRACE: Nanos = 4 * MILLISECOND;
/// How long each kind of pressure counts. Each change of the grace period costs a system call.
const PASSING_PRESSURE: Nanos = 200 * MICROSECOND;
const LASTING_PRESSURE: Nanos = 200 * MILLISECOND;
/// One that is short of a core is given this many times its latest wait for one, up to a limit.
const WAITS_ALLOWED: Nanos = 4;
const LONGEST_GRACE: Nanos = 200 * MILLISECOND;
/// How far past the grace period a poll puts the watchdog off. The two bound how long a send can be held.
const WATCHDOG_SLACK: Nanos = MILLISECOND;
/// An application that has computed while bulk data moved is likely to do so again. For a while, both the grace
/// period and the slack are then this short, so that its transfers hardly pause.
const OVERLAP_GRACE: Nanos = 100 * MICROSECOND;
const OVERLAP_MEMORY: Nanos = 20 * MILLISECOND;

pub struct Activity {
    polled_at: AtomicU64,
    /// How long after a poll the application counts as computing.
    grace: AtomicU64,
    overlaps_until: AtomicU64,
    pressed_until: AtomicU64,
    was_active: AtomicBool,
    is_thread_idle: AtomicBool,
    /// When the watchdog is set for, or `NEVER` while the thread does not wait for it. Putting it off costs
    /// polls a system call each millisecond, a fraction of what being interrupted by a ticking thread would.
    watchdog_at: AtomicU64,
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
    pub fn note_poll(&self, at: Nanos, clock: &impl Clock) {
        let gap = at.saturating_sub(self.polled_at());
        self.polled_at.store(at, Relaxed);
        if gap > SHORTEST_GRACE {
            self.note_gap(gap, at, clock);
        }
        let margin = if self.is_overlapping(at) {
            OVERLAP_GRACE / 2
        } else {
            self.least_grace(at).max((self.grace() + SHORTEST_GRACE) / 2)
        };
        if at + margin > self.watchdog_at.load(Relaxed) {
            // A long grace period wears off once the waits have ended.
            self.grace.store((self.grace() / 4 * 3).max(SHORTEST_GRACE), Relaxed);
            self.set_watchdog(self.computing_from() + self.slack(at), clock);
        }
    }

    #[inline]
    fn is_overlapping(&self, at: Nanos) -> bool {
        at < self.overlaps_until.load(Relaxed) && self.grace() == SHORTEST_GRACE
    }

    #[inline]
    pub fn is_pressed(&self, at: Nanos) -> bool {
        at < self.pressed_until.load(Relaxed)
    }

    #[inline]
    fn least_grace(&self, at: Nanos) -> Nanos {
        if self.is_pressed(at) { SHORTEST_GRACE } else { RELAXED_GRACE }
    }

    /// Call with the lock held.
    #[inline]
    pub fn note_pressure(&self, pressure: Pressure, now: Nanos, clock: &impl Clock) {
        let memory = match pressure {
            Pressure::None => return,
            Pressure::Passing => PASSING_PRESSURE,
            Pressure::Lasting => LASTING_PRESSURE,
        };
        let was_pressed = self.is_pressed(self.polled_at());
        self.pressed_until.store(self.pressed_until.load(Relaxed).max(now + memory), Relaxed);
        if !was_pressed {
            self.bring_watchdog_forward(now, clock);
        }
    }

    /// It may have been set for a longer grace period.
    #[cold]
    fn bring_watchdog_forward(&self, now: Nanos, clock: &impl Clock) {
        let due = self.computing_from().max(now) + self.slack(now);
        if (due + 1..NEVER).contains(&self.watchdog_at.load(Relaxed)) {
            self.set_watchdog(due, clock);
        }
    }

    fn slack(&self, at: Nanos) -> Nanos {
        if self.is_overlapping(at) { OVERLAP_GRACE } else { WATCHDOG_SLACK }
    }

    /// The background thread has moved bulk data.
    pub fn note_overlap(&self, now: Nanos) {
        self.overlaps_until.store(now + OVERLAP_MEMORY, Relaxed);
    }

    /// The background thread leaves the work to the application, and will sleep on the watchdog.
    pub fn stand_back(&self, now: Nanos, clock: &impl Clock) {
        self.set_thread_idle(false);
        self.restart_watchdog(now, clock);
    }

    pub fn restart_watchdog(&self, now: Nanos, clock: &impl Clock) {
        self.set_watchdog(self.computing_from().max(now + self.slack(now)), clock);
    }

    pub fn stop_watchdog(&self, clock: &impl Clock) {
        self.set_watchdog(NEVER, clock);
    }

    pub fn watchdog_at(&self) -> Nanos {
        self.watchdog_at.load(Relaxed)
    }

    /// A waiter has woken. Its sleep was neither a computation nor a wait for a core.
    pub fn note_waking(&self, now: Nanos) {
        self.polled_at.store(now, Relaxed);
    }

    #[cold]
    fn note_gap(&self, gap: Nanos, now: Nanos, clock: &impl Clock) {
        let grace = self.grace();
        let grace = clock.wait_for_core(gap, now).map_or(grace / 2, |wait| grace.max(WAITS_ALLOWED * wait));
        self.grace.store(grace.clamp(SHORTEST_GRACE, LONGEST_GRACE), Relaxed);
        self.bring_watchdog_forward(now, clock);
    }

    #[inline]
    pub fn grace(&self) -> Nanos {
        self.grace.load(Relaxed)
    }

    #[inline]
    pub fn polled_at(&self) -> Nanos {
        self.polled_at.load(Relaxed)
    }

    /// When the application will count as computing, unless it polls first.
    pub fn computing_from(&self) -> Nanos {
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
    fn set_watchdog(&self, at: Nanos, clock: &impl Clock) {
        self.watchdog_at.store(at, Relaxed);
        clock.set_watchdog(at);
    }

    /// The thread is awake, so polls need not put the watchdog off.
    pub fn forget_watchdog(&self) {
        self.watchdog_at.store(NEVER, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[derive(Default)]
    struct Host {
        is_crowded: Cell<bool>,
        watchdog_at: Cell<Nanos>,
    }

    impl Clock for Host {
        fn now(&self) -> Nanos {
            unreachable!("polls bring their own time")
        }

        fn wait_for_core(&self, gap: Nanos, _: Nanos) -> Option<Nanos> {
            self.is_crowded.get().then_some(gap)
        }

        fn set_watchdog(&self, at: Nanos) {
            self.watchdog_at.set(at);
        }

        fn wake_background(&self) {}
    }

    #[test]
    fn the_watchdog_comes_back_when_the_wait_for_a_core_has_ended() {
        let (activity, host) = (Activity::default(), Host { is_crowded: true.into(), ..Host::default() });
        activity.note_poll(100 * MILLISECOND, &host);
        activity.stand_back(100 * MILLISECOND, &host);
        assert_eq!(host.watchdog_at.get(), 300 * MILLISECOND);
        host.is_crowded.set(false);
        (101..=110).for_each(|at| activity.note_poll(at * MILLISECOND, &host));
        assert!(host.watchdog_at.get() <= 110 * MILLISECOND + RELAXED_GRACE + WATCHDOG_SLACK);
    }

    #[test]
    fn the_thread_takes_over_soon_only_while_something_is_pressing() {
        let (activity, host) = (Activity::default(), Host::default());
        let delay_after_poll = |at| {
            activity.note_poll(at, &host);
            host.watchdog_at.get() - at
        };
        activity.stand_back(0, &host);
        assert_eq!(delay_after_poll(10 * MILLISECOND), 5 * MILLISECOND);
        activity.note_pressure(Pressure::Lasting, 10 * MILLISECOND, &host);
        let delays = [10, 200, 220].map(|at| delay_after_poll(at * MILLISECOND) / MICROSECOND);
        assert_eq!(delays, [1500, 1500, 5000]);
        activity.note_pressure(Pressure::Passing, 220 * MILLISECOND, &host);
        assert_eq!([220, 221].map(|at| delay_after_poll(at * MILLISECOND) / MICROSECOND), [1500, 5000]);
    }
}
