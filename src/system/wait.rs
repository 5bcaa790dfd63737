//! How the application's threads sleep: in a call of ours, or on a descriptor. The engine decides when they wake.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::atomic::AtomicCell;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use parking_lot::Mutex;

use super::Runtime;
use super::linux::{Timers, clock};
use crate::engine::{Alarm, Error, Next, Upcall};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, millis};

/// The longest sleep where a link has nothing to sleep on.
const POLLING_INTERVAL: Duration = millis(1);

/// It remembers its state, so that a sleep like the last one costs no system call to set up.
struct FdAlarm {
    fds: Timers,
    is_rung: AtomicBool,
    set_for: AtomicCell<Instant>,
    must_poll: bool,
}

impl Alarm for FdAlarm {
    fn ring(&self) {
        self.is_rung.store(true, Relaxed);
        self.fds.ring();
    }

    fn set(&self, at: Instant) {
        let at = if self.must_poll { at.min(clock() + POLLING_INTERVAL) } else { at };
        if self.is_rung.swap(false, Relaxed) {
            self.fds.silence();
        }
        if self.set_for.swap(at) != at {
            self.fds.set(at);
        }
    }
}

/// What one thread sleeps on.
struct WaitSet {
    alarm: Arc<FdAlarm>,
    /// The alarm's descriptors, and the links'.
    epoll: Epoll,
}

impl WaitSet {
    fn new(links: &[Option<RawFd>]) -> io::Result<WaitSet> {
        let (fds, must_poll) = (Timers::new()?, links.contains(&None));
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // SAFETY: the caller's runtime keeps its links open.
        let links = links.iter().flatten().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) });
        for fd in fds.both().into_iter().chain(links) {
            epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        let alarm = Arc::new(FdAlarm { fds, is_rung: false.into(), set_for: NEVER.into(), must_poll });
        Ok(WaitSet { alarm, epoll })
    }

    /// It may end early. Returns false after a signal.
    fn sleep(&self, on_links: bool, deadline: Instant) -> io::Result<bool> {
        let time = (deadline != NEVER).then(|| std::time::Duration::from(deadline - clock()));
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let outcome = if !on_links {
            ppoll(&mut self.alarm.fds.both().map(readable), time.map(Into::into), None).map(drop)
        } else if let Some(time) = time.filter(|time| time.as_millis() == 0) {
            // The faster call counts only in milliseconds.
            ppoll(&mut [readable(self.epoll.0.as_fd())], Some(time.into()), None).map(drop)
        } else {
            let whole = time.map(|time| u16::try_from(time.as_millis()).unwrap_or(u16::MAX));
            self.epoll.wait(&mut [EpollEvent::empty()], whole).map(drop)
        };
        match outcome {
            Err(Errno::EINTR) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }
}

/// All of it is made at its first use, so a program that only polls pays nothing.
pub(super) struct WaitSets {
    /// Each link's descriptor shows a waiting datagram at all times, and not only after a read that found none.
    are_links_exact: bool,
    spare: Mutex<Vec<WaitSet>>,
    descriptor: OnceLock<WaitSet>,
}

impl WaitSets {
    pub fn new(are_links_exact: bool) -> WaitSets {
        WaitSets { are_links_exact, spare: Mutex::default(), descriptor: OnceLock::new() }
    }
}

fn cannot_wait(error: io::Error) -> Error {
    Error::System(format!("cannot wait for packets: {error}"))
}

impl<T> Runtime<T> {
    /// Makes progress until it has made upcalls, and returns their number. Returns 0 when [`sleep`](Self::sleep) says so.
    pub fn wait(&self, deadline: Instant, mut upcall: impl FnMut(Upcall<'_, T>)) -> Result<usize, Error> {
        loop {
            let goes_on = self.sleep(deadline)?;
            let count = self.poll_as_waiter(&mut upcall)?;
            if count > 0 || !goes_on {
                return Ok(count);
            }
        }
    }

    /// Sleeps until a poll may have work, and returns true. Returns false instead at `deadline`, after a signal, or if
    /// there is news for the calling thread. It makes no upcalls.
    pub fn sleep(&self, deadline: Instant) -> Result<bool, Error> {
        let spare = self.wait_sets.spare.lock().pop();
        let set = spare.map_or_else(|| WaitSet::new(&self.wait_fds()?).map_err(cannot_wait), Ok)?;
        let has_work = match self.begin_sleep(set.alarm.clone(), self.wait_sets.are_links_exact)? {
            Next::Return => Ok(false),
            Next::Poll => Ok(true),
            next => {
                let outcome = set.sleep(next == Next::SleepOnLinks, deadline);
                self.end_sleep(&*set.alarm)?;
                outcome
            }
        };
        self.wait_sets.spare.lock().push(set);
        Ok(has_work.map_err(cannot_wait)? && (deadline == NEVER || clock() < deadline))
    }

    /// Readable from the next work or news on, until [`arm_descriptor`](Self::arm_descriptor) succeeds.
    pub fn descriptor(&self) -> Result<RawFd, Error> {
        let descriptor = match self.wait_sets.descriptor.get() {
            Some(descriptor) => descriptor,
            None => {
                let made = WaitSet::new(&self.wait_fds()?).map_err(cannot_wait)?;
                // So that its first use arms it.
                made.alarm.ring();
                self.wait_sets.descriptor.get_or_init(|| made)
            }
        };
        Ok(descriptor.epoll.0.as_raw_fd())
    }

    /// Makes the descriptor unreadable, unless a poll has work. Returns whether it has. It makes no upcalls.
    pub fn arm_descriptor(&self) -> Result<bool, Error> {
        let Some(set) = self.wait_sets.descriptor.get() else { return Ok(false) };
        self.watch(set.alarm.clone(), true)
    }

    /// Spares the descriptor's upkeep while nobody sleeps on it. It then tells of nothing until it is armed again.
    pub fn disarm_descriptor(&self) -> Result<(), Error> {
        self.wait_sets.descriptor.get().map_or(Ok(()), |set| self.unwatch(&*set.alarm))
    }

    /// A bounded amount of progress, which leaves the descriptor readable only if there is more.
    pub fn serve_descriptor(&self, mut upcall: impl FnMut(Upcall<'_, T>)) -> Result<usize, Error> {
        let Some(set) = self.wait_sets.descriptor.get() else {
            return self.wait(LONG_AGO, upcall);
        };
        self.unwatch(&*set.alarm)?;
        let count = self.poll_as_waiter(&mut upcall)?;
        if self.watch(set.alarm.clone(), false)? {
            return Ok(count);
        }
        // Only a read that finds nothing shows that the links are empty.
        let count = count + self.poll_as_waiter(upcall)?;
        self.watch(set.alarm.clone(), true).map(|_| count)
    }
}
