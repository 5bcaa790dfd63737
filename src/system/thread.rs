//! The background thread, and how it sleeps. The engine decides what it does.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::linux::{Linux, Timers, clock};
use crate::engine::{Engine, Sleep};
use crate::time::{Duration, Instant, millis, seconds};

/// The longest sleep where a link has nothing to sleep on.
const POLLING_INTERVAL: Duration = millis(5);

/// See [`Engine::step_background`].
pub type StandIn = Box<dyn Fn() -> bool + Send>;

/// Every signal is blocked in the new thread, so that the application's handlers never run on it.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let handle = std::thread::Builder::new().name(name.into()).spawn(body);
    mask.thread_set_mask()?;
    handle
}

pub struct Thread {
    handle: Option<JoinHandle<()>>,
    must_stop: Arc<AtomicBool>,
    stand_in: Arc<Mutex<Option<StandIn>>>,
    timers: Arc<Timers>,
}

impl Thread {
    pub fn spawn<T: Send + 'static>(
        engine: Arc<Engine<Linux<T>>>,
        links: Vec<Option<RawFd>>,
    ) -> io::Result<Self> {
        let (must_stop, timers) = (Arc::<AtomicBool>::default(), engine.platform().timers().clone());
        let stand_in = Arc::<Mutex<Option<StandIn>>>::default();
        let (is_stopped, its_stand_in) = (must_stop.clone(), stand_in.clone());
        let body = move || {
            let mut sleeper = Sleeper::new(engine.platform().timers(), &links);
            while !is_stopped.load(Relaxed) {
                let stand_in = its_stand_in.lock().unwrap_or_else(PoisonError::into_inner);
                let step = || engine.step_background(stand_in.as_deref().map(|call| call as _));
                // Callers learn of a panic from the engine's poisoned lock, which the stand-in does not hold.
                let poison = |panic| engine.inspect(|_| resume_unwind(panic));
                let Ok(sleep) = catch_unwind(AssertUnwindSafe(step)).or_else(poison) else { return };
                drop(stand_in);
                match sleep {
                    Sleep::UntilWatchdog => sleeper.wait(0..ALARM + 1, None),
                    Sleep::OnLinks(deadline) => sleeper.sleep_on_links(deadline),
                }
            }
        };
        let handle = Some(spawn_without_signals("seqlane", body)?);
        Ok(Thread { handle, must_stop, stand_in, timers })
    }

    /// Waits for any call of the old one to end.
    pub fn set_stand_in(&self, stand_in: Option<StandIn>) {
        *self.stand_in.lock().unwrap_or_else(PoisonError::into_inner) = stand_in;
    }

    pub fn stop(&mut self) {
        if let Some(handle) = self.handle.take() {
            self.must_stop.store(true, Relaxed);
            self.timers.ring();
            let _ = handle.join();
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Every sleep ends early at an alarm.
pub struct Sleeper<'a> {
    timers: &'a Timers,
    /// The watchdog, the alarm, then the links.
    fds: Vec<PollFd<'a>>,
    longest: Duration,
}

const ALARM: usize = 1;

impl<'a> Sleeper<'a> {
    /// `links` are the descriptors of the engine that `timers` belong to.
    pub fn new(timers: &'a Timers, links: &[Option<RawFd>]) -> Self {
        // SAFETY: an engine keeps its links open for as long as its timers can be borrowed from it.
        let borrowed = links.iter().flatten().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        let fds = timers.both().into_iter().chain(borrowed);
        let longest = if links.contains(&None) { POLLING_INTERVAL } else { seconds(3600) };
        Sleeper { timers, fds: fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect(), longest }
    }

    /// Sleeps until `deadline`, or a packet.
    pub fn sleep_on_links(&mut self, deadline: Instant) {
        let time = (deadline - clock()).min(self.longest);
        if time > Duration::ZERO {
            self.wait(ALARM..self.fds.len(), Some(time.into()));
        }
    }

    fn wait(&mut self, which: std::ops::Range<usize>, timeout: Option<std::time::Duration>) {
        // A failure is only an early return, which every caller bears.
        let _ = ppoll(&mut self.fds[which], timeout.map(Into::into), None);
        if self.fds[ALARM].any() == Some(true) {
            self.timers.silence();
        }
    }
}
