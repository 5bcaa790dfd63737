//! How the application's threads sleep: in a call of ours, or on a descriptor. The engine decides when they wake.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Runtime;
use super::linux::{Timers, clock};
use crate::engine::{Alarm, Error, Next, Upcall};
use crate::protocol::time::{MILLISECOND, NEVER, Nanos};

/// The longest sleep where a link has nothing to sleep on.
const POLLING_INTERVAL: Nanos = MILLISECOND;

/// It remembers its state, so that a sleep like the last one costs no system call to set up.
struct FdAlarm {
    fds: Timers,
    is_rung: AtomicBool,
    set_for: AtomicU64,
    must_poll: bool,
}

impl Alarm for FdAlarm {
    fn ring(&self) {
        self.is_rung.store(true, Relaxed);
        self.fds.ring();
    }

    fn set(&self, at: Nanos) {
        let at = if self.must_poll { at.min(clock() + POLLING_INTERVAL) } else { at };
        if self.is_rung.swap(false, Relaxed) {
            self.fds.silence();
        }
        if self.set_for.swap(at, Relaxed) != at {
            self.fds.set(at);
        }
    }
}

/// What one thread sleeps on.
struct WaitSet {
    alarm: Arc<dyn Alarm>,
    /// The alarm's two, then the links'.
    fds: Vec<RawFd>,
}

const ALARM_FDS: usize = 2;

impl WaitSet {
    fn new(links: &[Option<RawFd>]) -> io::Result<WaitSet> {
        let (timers, must_poll) = (Timers::new()?, links.contains(&None));
        let own: [_; ALARM_FDS] = [timers.alarm.as_raw_fd(), timers.timer.as_fd().as_raw_fd()];
        let alarm =
            Arc::new(FdAlarm { fds: timers, is_rung: false.into(), set_for: NEVER.into(), must_poll });
        Ok(WaitSet { alarm, fds: own.into_iter().chain(links.iter().flatten().copied()).collect() })
    }

    fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: the alarm is ours, and only a runtime's methods use a set, which keeps the links open.
        self.fds.iter().map(|&fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Returns false at the deadline, and after a signal.
    fn sleep(&self, on_links: bool, deadline: Nanos) -> io::Result<bool> {
        let fds = self.fds().take(if on_links { usize::MAX } else { ALARM_FDS });
        let mut fds: SmallVec<[_; 8]> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout =
            (deadline != NEVER).then(|| Duration::from_nanos(deadline.saturating_sub(clock())).into());
        match ppoll(&mut fds, timeout, None) {
            Ok(0) | Err(Errno::EINTR) => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }
}

struct Descriptor {
    epoll: Epoll,
    set: WaitSet,
}

impl Descriptor {
    /// It starts out readable, so that its first use arms it.
    fn new(links: &[Option<RawFd>]) -> io::Result<Descriptor> {
        let (epoll, set) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, WaitSet::new(links)?);
        set.fds().try_for_each(|fd| epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)))?;
        set.alarm.ring();
        Ok(Descriptor { epoll, set })
    }
}

/// All of it is made at its first use, so a program that only polls pays nothing.
#[derive(Default)]
pub(super) struct WaitSets {
    spare: Mutex<Vec<WaitSet>>,
    descriptor: OnceLock<Descriptor>,
}

fn cannot_wait(error: io::Error) -> Error {
    Error::System(format!("cannot wait for packets: {error}"))
}

impl<T> Runtime<T> {
    /// Makes progress until it has made upcalls, and returns their number. Returns 0 when [`sleep`](Self::sleep) says so.
    pub fn wait(&self, deadline: Nanos, mut upcall: impl FnMut(Upcall<'_, T>)) -> Result<usize, Error> {
        loop {
            let count = self.poll_as_waiter(&mut upcall)?;
            if count > 0 || !self.sleep(deadline)? {
                return Ok(count);
            }
        }
    }

    /// Sleeps until a poll has work, and returns true. Returns false instead at `deadline`, after a signal, or if
    /// there is news for the calling thread. It makes no upcalls.
    pub fn sleep(&self, deadline: Nanos) -> Result<bool, Error> {
        let spare = self.wait_sets.spare.lock().pop();
        let set = spare.map_or_else(|| WaitSet::new(&self.wait_fds()?).map_err(cannot_wait), Ok)?;
        let has_work = match self.begin_sleep(&set.alarm)? {
            Next::Return => Ok(false),
            Next::Poll => Ok(true),
            next => {
                let outcome = set.sleep(next == Next::SleepOnLinks, deadline);
                self.end_sleep(&set.alarm)?;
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
                let made = Descriptor::new(&self.wait_fds()?).map_err(cannot_wait)?;
                self.wait_sets.descriptor.get_or_init(|| made)
            }
        };
        Ok(descriptor.epoll.0.as_raw_fd())
    }

    /// Makes the descriptor unreadable, unless a poll has work. Returns whether it has. It makes no upcalls.
    pub fn arm_descriptor(&self) -> Result<bool, Error> {
        let Some(Descriptor { set, .. }) = self.wait_sets.descriptor.get() else { return Ok(false) };
        self.watch(&set.alarm, true)
    }

    /// A bounded amount of progress, which leaves the descriptor readable only if there is more.
    pub fn serve_descriptor(&self, mut upcall: impl FnMut(Upcall<'_, T>)) -> Result<usize, Error> {
        let Some(Descriptor { set, .. }) = self.wait_sets.descriptor.get() else {
            return self.wait(0, upcall);
        };
        self.unwatch(&set.alarm)?;
        let count = self.poll_as_waiter(&mut upcall)?;
        if self.watch(&set.alarm, false)? {
            return Ok(count);
        }
        // Only a read that finds nothing shows that the links are empty.
        let count = count + self.poll_as_waiter(upcall)?;
        self.watch(&set.alarm, true).map(|_| count)
    }
}
