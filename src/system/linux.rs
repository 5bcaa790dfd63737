//! The engine's platform on Linux.

use std::hash::{BuildHasher, RandomState};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::doorbell::UringDoorbell;
use super::{Span, stack, starvation};
use crate::engine::{Clock, Doorbell, Platform, Threads, WaitFds};
use crate::fabric::FabricLink;
use crate::protocol::Application;
use crate::tcp::TcpConnector;
use crate::time::{Duration, Instant};
use crate::timer::{FdTimer, clock, poll};
use crate::waiting::Timer;

pub struct Linux<T> {
    watchdog: Arc<FdTimer>,
    links: WaitFds,
    doorbell: UringDoorbell,
    /// Region keys are a keyed hash of a count.
    key_secret: RandomState,
    keys_made: AtomicU64,
    token: PhantomData<fn() -> T>,
}

impl<T> Linux<T> {
    pub(super) fn new(links: WaitFds, doorbell: UringDoorbell) -> std::io::Result<Self> {
        Ok(Linux {
            watchdog: FdTimer::new()?,
            links,
            doorbell,
            key_secret: RandomState::new(),
            keys_made: 0.into(),
            token: PhantomData,
        })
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
        self.watchdog.set(at);
    }

    fn wake_background(&self) {
        self.watchdog.ring();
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

    fn rest(&self) {
        self.doorbell.rest();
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

impl<T> Threads for Linux<T> {
    fn links(&self) -> &WaitFds {
        &self.links
    }

    fn new_timer(&self) -> std::io::Result<Arc<dyn Timer>> {
        Ok(FdTimer::new()?)
    }

    fn watchdog(&self) -> &dyn Timer {
        &*self.watchdog
    }

    fn nap(&self, deadline: Instant) {
        poll(&self.links.fds, Some(deadline - clock()));
    }
}
