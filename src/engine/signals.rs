//! What the application's threads tell the background thread, and how that thread sleeps.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::starvation::is_starved;
use super::state::clock;
use crate::protocol::time::{MICROSECOND, MILLISECOND, NEVER, Nanos, SECOND};

/// An application that has not polled for this long is computing.
const AWAY_AFTER: Nanos = 500 * MICROSECOND;
/// One that is short of a core is given this many times its latest wait for one, up to a limit.
const WAITS_ALLOWED: Nanos = 4;
const LONGEST_PATIENCE: Nanos = 200 * MILLISECOND;
/// How far past the patience a poll puts the watchdog off. Together they bound how long a send can be left waiting.
const LEASH: Nanos = MILLISECOND;
/// The longest sleep where a provider has nothing to sleep on.
const BLIND_TICK: Nanos = 5 * MILLISECOND;

pub struct Signals {
    polled_at: AtomicU64,
    /// How long after a poll the application counts as away.
    patience: AtomicU64,
    was_active: AtomicBool,
    is_dozing: AtomicBool,
    must_stop: AtomicBool,
    alarm: OwnedFd,
    /// A timer that wakes the thread unless polls keep putting it off. That costs them a system call
    /// each millisecond, which is a fraction of what being interrupted by a ticking thread would.
    watchdog: OwnedFd,
    /// When it is set for, or `NEVER` while the thread does not wait for it.
    watchdog_at: AtomicU64,
}

fn own(new_fd: c_int) -> io::Result<OwnedFd> {
    if new_fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(new_fd) })
}

fn timespec(time: Nanos) -> libc::timespec {
    libc::timespec { tv_sec: (time / SECOND) as _, tv_nsec: (time % SECOND) as _ }
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        // SAFETY: no pointers are involved.
        let alarm = own(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) })?;
        // SAFETY: as above.
        let watchdog = own(unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC) })?;
        let (polled_at, was_active, is_dozing, must_stop) = Default::default();
        Ok(Signals {
            polled_at,
            patience: AWAY_AFTER.into(),
            was_active,
            is_dozing,
            must_stop,
            alarm,
            watchdog,
            watchdog_at: NEVER.into(),
        })
    }

    #[inline]
    pub fn note_poll(&self, at: Nanos) {
        let gap = at.saturating_sub(self.polled_at.load(Relaxed));
        self.polled_at.store(at, Relaxed);
        if gap > AWAY_AFTER {
            self.note_gap(gap, at);
        }
        if at + self.patience() / 2 + AWAY_AFTER / 2 > self.watchdog_at.load(Relaxed) {
            // Patience wears off once the waits have ended.
            let patience = (self.patience() / 4 * 3).max(AWAY_AFTER);
            self.patience.store(patience, Relaxed);
            self.set_watchdog(at + patience + LEASH);
        }
    }

    #[cold]
    fn note_gap(&self, gap: Nanos, now: Nanos) {
        let patience = self.patience();
        let patience = if is_starved(now) { patience.max(WAITS_ALLOWED * gap) } else { patience / 2 };
        self.patience.store(patience.clamp(AWAY_AFTER, LONGEST_PATIENCE), Relaxed);
    }

    #[inline]
    pub fn patience(&self) -> Nanos {
        self.patience.load(Relaxed)
    }

    /// When the application will count as away, unless it polls first.
    pub fn away_at(&self) -> Nanos {
        self.polled_at.load(Relaxed) + self.patience()
    }

    /// Call with the lock held, whenever something may have been left for the thread to finish.
    #[inline]
    pub fn note_activity(&self) {
        self.was_active.store(true, Relaxed);
        if self.is_dozing.load(Relaxed) {
            self.set_dozing(false);
            self.wake();
        }
    }

    /// Whether there was any since the last call.
    pub fn take_activity(&self) -> bool {
        self.was_active.swap(false, Relaxed)
    }

    /// A dozing thread must be woken by the next activity.
    pub fn set_dozing(&self, is_dozing: bool) {
        self.is_dozing.store(is_dozing, Relaxed);
    }

    pub fn stop(&self) {
        self.must_stop.store(true, Relaxed);
        self.wake();
    }

    pub fn must_stop(&self) -> bool {
        self.must_stop.load(Relaxed)
    }

    fn wake(&self) {
        // SAFETY: the descriptor is open. If the counter is full, the thread is woken anyway.
        unsafe { libc::eventfd_write(self.alarm.as_raw_fd(), 1) };
    }

    /// Threads may race here, since each leaves the timer running, and for no longer than a leash.
    #[cold]
    fn set_watchdog(&self, at: Nanos) {
        self.watchdog_at.store(at, Relaxed);
        let once = libc::itimerspec { it_interval: timespec(0), it_value: timespec(at) };
        // SAFETY: the descriptor is open, and the time is valid.
        unsafe {
            libc::timerfd_settime(self.watchdog.as_raw_fd(), libc::TFD_TIMER_ABSTIME, &once, null_mut())
        };
    }
}

/// Every sleep ends early at an alarm.
pub struct Sleeper<'a> {
    signals: &'a Signals,
    /// The watchdog, the alarm, then the rails.
    fds: Vec<libc::pollfd>,
    is_blind: bool,
}

const ALARM: usize = 1;

impl<'a> Sleeper<'a> {
    pub fn new(signals: &'a Signals, rails: &[Option<RawFd>]) -> Self {
        let own = [signals.watchdog.as_raw_fd(), signals.alarm.as_raw_fd()];
        let fds = own.into_iter().chain(rails.iter().flatten().copied());
        let fds = fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
        Sleeper { signals, fds, is_blind: rails.contains(&None) }
    }

    /// Sleeps until `earliest`, and on for as long as the application keeps polling.
    pub fn sleep_while_polled(&mut self, earliest: Nanos) {
        self.signals.set_watchdog(earliest);
        self.wait(0..ALARM + 1, None);
        self.signals.watchdog_at.store(NEVER, Relaxed);
    }

    /// Sleeps until `deadline`, or a packet.
    pub fn sleep_on_rails(&mut self, deadline: Nanos) {
        let longest = if self.is_blind { BLIND_TICK } else { 3600 * SECOND };
        let time = deadline.saturating_sub(clock()).min(longest);
        if time > 0 {
            self.wait(ALARM..self.fds.len(), Some(timespec(time)));
        }
    }

    fn wait(&mut self, which: std::ops::Range<usize>, timeout: Option<libc::timespec>) {
        let (fds, timeout) = (&mut self.fds[which], timeout.as_ref().map_or(null(), std::ptr::from_ref));
        // SAFETY: the entries and the timeout are valid. A failure is only an early return, which every
        // caller bears.
        unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, null()) };
        if self.fds[ALARM].revents != 0 {
            // SAFETY: the descriptor outlives the sleeper, and the value is a valid place.
            unsafe { libc::eventfd_read(self.fds[ALARM].fd, &mut 0) };
        }
    }
}
