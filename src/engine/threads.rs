//! What the engine needs to put threads to sleep, and the background thread's loop.

use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use super::{Engine, Platform, Sleep};
use crate::sync::Mutex;
use crate::time::{Duration, Instant, NEVER, millis};
use crate::waiting::Timer;

/// The longest sleep of the background thread where a link has nothing to sleep on. Each costs the application's core.
const POLLING_INTERVAL: Duration = millis(5);

/// A platform on which threads can sleep.
pub trait Threads: Platform {
    fn links(&self) -> &WaitFds;

    fn new_timer(&self) -> io::Result<Arc<dyn Timer>>;

    /// The background thread's, which [`Clock`](super::Clock) sets and rings.
    fn watchdog(&self) -> &dyn Timer;

    /// Sleeps until `deadline`, or a packet, for a caller whom no other thread wakes. It cannot fail, as a new timer can.
    fn nap(&self, deadline: Instant);
}

/// What is readable when a link has something.
pub struct WaitFds {
    pub fds: Vec<RawFd>,
    /// Some link has none.
    pub must_poll: bool,
    /// Each shows a waiting datagram at all times, and not only after a read that found none.
    pub are_exact: bool,
}

/// See [`Engine::step_background`].
pub type StandIn = Box<dyn Fn() -> bool + Send>;

/// What the engine's owner tells the background thread.
#[derive(Default)]
pub struct Orders {
    must_stop: AtomicBool,
    stand_in: Mutex<Option<StandIn>>,
}

impl<P: Threads> Engine<P> {
    /// The life of the background thread.
    pub fn run_background(&self) {
        let timer = self.platform.watchdog();
        while !self.orders.must_stop.load(Relaxed) {
            let stand_in = self.orders.stand_in.lock().unwrap_or_else(PoisonError::into_inner);
            let step = || self.step_background(stand_in.as_deref().map(|call| call as _));
            // Callers learn of a panic from the engine's poisoned lock, which the stand-in does not hold.
            let poison = |panic| self.inspect(|_| resume_unwind(panic));
            let Ok(sleep) = catch_unwind(AssertUnwindSafe(step)).or_else(poison) else { return };
            drop(stand_in);
            match sleep {
                Sleep::UntilWatchdog => _ = timer.sleep(&[]),
                Sleep::OnLinks(deadline) if deadline <= self.platform.now() => {}
                Sleep::OnLinks(deadline) => {
                    timer.set(deadline.min(self.next_blind_poll()));
                    timer.sleep(&self.platform.links().fds);
                }
            }
        }
    }

    /// When to look at a link that has nothing to sleep on.
    pub(super) fn next_blind_poll(&self) -> Instant {
        if self.platform.links().must_poll { self.platform.now() + POLLING_INTERVAL } else { NEVER }
    }

    /// Makes [`run_background`](Self::run_background) return soon.
    pub fn stop_background(&self) {
        self.orders.must_stop.store(true, Relaxed);
        self.platform.watchdog().ring();
    }

    /// Has the background thread call `stand_in` for the upcalls that fall due while the application computes.
    /// Waits for any call of the old one to end.
    pub fn set_stand_in(&self, stand_in: Option<StandIn>) {
        *self.orders.stand_in.lock().unwrap_or_else(PoisonError::into_inner) = stand_in;
    }
}
