//! The engine's platform on Linux.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::doorbell::UringDoorbell;
use super::{Span, stack, starvation};
use crate::engine::{Clock, Doorbell, Platform};
use crate::fabric::FabricLink;
use crate::protocol::Application;
use crate::tcp::TcpConnector;
use crate::time::{Duration, Instant, nanos, seconds};

/// Calls libc itself, because the wrappers are not inlined, and every poll and send reads the clock.
#[inline(always)]
pub fn clock() -> Instant {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable. The call cannot fail, as this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Instant::at(seconds(time.tv_sec as u64) + nanos(time.tv_nsec as u64))
}

/// What ends a thread's sleeps.
pub struct Timers {
    alarm: EventFd,
    timer: TimerFd,
}

impl Timers {
    pub fn new() -> std::io::Result<Self> {
        Ok(Timers {
            alarm: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            timer: TimerFd::new(timerfd::ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
        })
    }

    pub fn both(&self) -> [BorrowedFd<'_>; 2] {
        [self.timer.as_fd(), self.alarm.as_fd()]
    }

    pub fn set(&self, at: Instant) {
        let once = Expiration::OneShot(std::time::Duration::from_nanos(at.as_nanos()).into());
        // This fails only for a bad descriptor or time.
        let _ = self.timer.set(once, TimerSetTimeFlags::TFD_TIMER_ABSTIME);
    }

    /// Takes back `ring`.
    pub fn silence(&self) {
        let _ = self.alarm.read();
    }

    pub fn ring(&self) {
        // If the counter is full, the thread is woken anyway.
        let _ = self.alarm.write(1);
    }
}

pub struct Linux<T> {
    timers: Arc<Timers>,
    doorbell: UringDoorbell,
    /// Region keys are a keyed hash of a count.
    key_secret: RandomState,
    keys_made: AtomicU64,
    token: PhantomData<fn() -> T>,
}

impl<T> Linux<T> {
    pub(super) fn new(doorbell: UringDoorbell) -> std::io::Result<Self> {
        Ok(Linux {
            timers: Arc::new(Timers::new()?),
            doorbell,
            key_secret: RandomState::new(),
            keys_made: 0.into(),
            token: PhantomData,
        })
    }

    pub(super) fn timers(&self) -> &Arc<Timers> {
        &self.timers
    }
}

impl<T> Application for Linux<T> {
    type Memory = Span;
    type Token = T;
    type Connector = TcpConnector;
}

impl<T> Clock for Linux<T> {
    #[inline]
    fn now(&self) -> Instant {
        clock()
    }

    fn wait_for_core(&self, gap: Duration, now: Instant) -> Option<Duration> {
        starvation::is_starved(now).then_some(gap)
    }

    fn set_watchdog(&self, at: Instant) {
        self.timers.set(at);
    }

    fn wake_background(&self) {
        self.timers.ring();
    }
}

impl<T> Doorbell for Linux<T> {
    fn arm(&self) -> bool {
        self.doorbell.arm()
    }

    #[inline(always)]
    fn has_rung(&self) -> bool {
        self.doorbell.has_rung()
    }
}

impl<T> Platform for Linux<T> {
    type Link = FabricLink;

    fn warn(&self, text: &str) {
        log::warn!("{text}");
    }

    fn new_region_key(&self) -> u64 {
        self.key_secret.hash_one(self.keys_made.fetch_add(1, Relaxed))
    }

    fn free_stack_eighths(&self) -> usize {
        stack::free_eighths()
    }

    fn is_unwinding() -> bool {
        std::thread::panicking()
    }
}
