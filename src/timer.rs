//! Linux's clock, and its ways to sleep.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use smallvec::SmallVec;

use crate::time::{Duration, Instant, LONG_AGO, nanos, seconds};
use crate::waiting::{Alarm, Timer};

/// Calls libc itself, because the wrappers are not inlined, and every poll and send reads the clock.
#[inline(always)]
pub fn clock() -> Instant {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable. The call cannot fail, as this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Instant::at(seconds(time.tv_sec as u64) + nanos(time.tv_nsec as u64))
}

/// Sleeps until one of `fds` is readable. Returns whether the first is, or `None` after a signal.
/// Unlike an epoll set, this costs arrivals nothing while the thread is awake.
pub fn poll<'a>(fds: impl IntoIterator<Item = &'a RawFd>, limit: Option<Duration>) -> Option<bool> {
    let readable = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut fds: SmallVec<[_; 8]> = fds.into_iter().map(readable).collect();
    let limit = limit.map(|time| TimeSpec::from_duration(time.into()));
    let limit = limit.as_ref().map_or(std::ptr::null(), |time| time.as_ref());
    // SAFETY: the pointer and the count describe `fds`. One that has been closed only ends the sleep.
    let count = unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, limit, std::ptr::null()) };
    // Any other failure is only an early return, which every caller bears.
    (Errno::result(count) != Err(Errno::EINTR)).then(|| fds.first().is_some_and(|fd| fd.revents != 0))
}

pub struct FdTimer {
    bell: EventFd,
    timer: TimerFd,
}

impl FdTimer {
    pub fn new() -> io::Result<Arc<FdTimer>> {
        Ok(Arc::new(FdTimer {
            bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
        }))
    }

    fn fds(&self) -> [RawFd; 2] {
        [self.bell.as_raw_fd(), self.timer.as_fd().as_raw_fd()]
    }
}

impl Timer for FdTimer {
    fn ring(&self) {
        // If the counter is full, the thread is woken anyway.
        let _ = self.bell.write(1);
    }

    fn silence(&self) {
        let _ = self.bell.read();
    }

    fn set(&self, at: Instant) {
        // Zero would turn it off. The call fails only for a bad descriptor or time.
        let once = Expiration::OneShot(std::time::Duration::from_nanos(at.as_nanos().max(1)).into());
        let _ = self.timer.set(once, TimerSetTimeFlags::TFD_TIMER_ABSTIME);
    }

    fn sleep(&self, links: &[RawFd]) -> bool {
        let has_rung = poll(self.fds().iter().chain(links), None);
        if has_rung == Some(true) {
            self.silence();
        }
        has_rung.is_some()
    }
}

/// An alarm and some links as one descriptor, for a thread that sleeps in the application's own event loop.
pub struct Descriptor {
    epoll: Epoll,
    pub alarm: Arc<Alarm>,
}

impl Descriptor {
    /// It is readable, so that its first use enrols the alarm.
    pub fn new(links: &[RawFd]) -> io::Result<Descriptor> {
        let (epoll, timer) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, FdTimer::new()?);
        let descriptor = Descriptor { epoll, alarm: Alarm::new(timer.clone()) };
        descriptor.alarm.ring_by(LONG_AGO);
        descriptor.add(&[&timer.fds(), links].concat()).map(|()| descriptor)
    }

    pub fn fd(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    pub fn add(&self, links: &[RawFd]) -> io::Result<()> {
        for &fd in links {
            // SAFETY: only the kernel sees it, which refuses one that is closed.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            match self.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)) {
                Ok(()) | Err(Errno::EEXIST) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// A forked child may hold a copy of a link, so closing it would not take it out.
    pub fn remove(&self, links: &[RawFd]) {
        for &fd in links {
            // SAFETY: as in `add`.
            let _ = self.epoll.delete(unsafe { BorrowedFd::borrow_raw(fd) });
        }
    }
}
