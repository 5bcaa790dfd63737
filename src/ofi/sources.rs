//! The endpoints that are bound to a queue or a counter, and how a thread sleeps until they have something for it.
//!
//! A sleeper waits on one epoll set. It holds the endpoints' descriptors, which say that a poll has work, and a
//! bell, which says that the queue or the counter has changed. Only endpoints with a thread are waited for so.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::sync::{MutexGuard, OnceLock};

use nix::errno::Errno as OsError;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::domain::Domain;
use super::object::Result;
use super::wait::BlockingWait;

/// An endpoint, as a queue or a counter that it is bound to sees it. The domain's lock is held in each call.
pub trait ProgressSource {
    /// Moves what it can without blocking. `directions` holds `FI_SEND`, `FI_RECV` or both, and for a
    /// counter neither.
    fn progress(&self, directions: u64);

    /// If it has no thread: readable when `progress` has something to receive.
    fn descriptor(&self) -> RawFd {
        -1
    }

    /// If it has no thread: whether it has work that the descriptor will not announce.
    fn needs_polling(&self) -> bool {
        false
    }

    /// If it has a thread: after `arm`, one of these is readable once `progress` has work.
    fn wait_fds(&self) -> Result<Vec<RawFd>> {
        Ok(Vec::new())
    }

    /// Returns false if there is work already. It may complete operations.
    fn arm(&self) -> Result<bool> {
        Ok(!self.needs_polling())
    }

    /// This queue or counter has no sleeper until the next `arm`.
    fn disarm(&self) {}
}

struct Binding {
    source: *const dyn ProgressSource,
    directions: u64,
}

struct WaitSet {
    epoll: Epoll,
    bell: EventFd,
}

impl WaitSet {
    fn new() -> nix::Result<WaitSet> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        epoll.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(WaitSet { epoll, bell })
    }

    fn add(&self, source: &dyn ProgressSource) -> Result {
        for fd in source.wait_fds()? {
            // SAFETY: an endpoint keeps these open.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            match self.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)) {
                // It may be bound once for each direction.
                Ok(()) | Err(OsError::EEXIST) => {}
                Err(error) => return Err(io::Error::from(error).into()),
            }
        }
        Ok(())
    }

    fn remove(&self, source: &dyn ProgressSource) {
        for fd in source.wait_fds().unwrap_or_default() {
            // SAFETY: as in `add`. A forked child may hold a copy, so closing would not take it out.
            let _ = self.epoll.delete(unsafe { BorrowedFd::borrow_raw(fd) });
        }
    }
}

/// The domain's lock is held in each call but `ring`.
#[derive(Default)]
pub struct Sources {
    bindings: RefCell<Vec<Binding>>,
    /// Made for the first sleep, so a program that only polls pays nothing.
    wait_set: OnceLock<WaitSet>,
    /// Somebody may be asleep, so a change must ring the bell.
    is_armed: Cell<bool>,
    is_rung: AtomicBool,
    /// The application may sleep on the descriptor at any time.
    is_given: Cell<bool>,
    /// How many threads are in `sleep`.
    sleepers: Cell<usize>,
}

impl Sources {
    /// # Safety
    /// `source` stays where it is until it is detached.
    pub unsafe fn attach(&self, source: *const dyn ProgressSource, directions: u64) -> Result {
        if let Some(wait_set) = self.wait_set.get() {
            // SAFETY: the caller's promise.
            let source = unsafe { &*source };
            wait_set.add(source)?;
        }
        self.bindings.borrow_mut().push(Binding { source, directions });
        Ok(())
    }

    pub fn detach(&self, source: *const dyn ProgressSource) {
        let bindings = &mut *self.bindings.borrow_mut();
        for binding in bindings.extract_if(.., |binding| ptr::addr_eq(binding.source, source)) {
            // SAFETY: promised to `attach`.
            self.wait_set.get().inspect(|wait_set| wait_set.remove(unsafe { &*binding.source }));
        }
    }

    #[inline]
    pub fn each(&self, mut visit: impl FnMut(&dyn ProgressSource, u64)) {
        for binding in self.bindings.borrow().iter() {
            // SAFETY: promised to `attach`.
            visit(unsafe { &*binding.source }, binding.directions);
        }
    }

    fn wait_set(&self) -> Result<&WaitSet> {
        if let Some(wait_set) = self.wait_set.get() {
            return Ok(wait_set);
        }
        let (made, mut outcome) = (WaitSet::new().map_err(io::Error::from)?, Ok(()));
        self.each(|source, _| outcome = outcome.and_then(|()| made.add(source)));
        let wait_set = outcome.map(|()| self.wait_set.get_or_init(|| made))?;
        // Either `ring` sees the bell, or the caller sees what that was to announce.
        fence(SeqCst);
        Ok(wait_set)
    }

    /// For `FI_GETWAIT`.
    pub fn descriptor(&self) -> Result<RawFd> {
        self.is_given.set(true);
        Ok(self.wait_set()?.epoll.0.as_raw_fd())
    }

    /// The queue or the counter has changed.
    #[inline]
    pub fn notify(&self) {
        if self.is_armed.get() {
            self.is_armed.set(false);
            self.ring();
        }
    }

    /// Runs a read without ringing for the changes that it takes itself. It says whether any are left.
    #[inline]
    pub fn quietly<T>(&self, read: impl FnOnce() -> (T, bool)) -> T {
        let was_armed = self.is_armed.replace(false);
        let (outcome, has_more) = read();
        self.is_armed.set(was_armed);
        if has_more {
            self.notify();
        }
        outcome
    }

    /// Ends every sleep. It needs no lock, and may be called from a signal handler.
    #[cold]
    pub fn ring(&self) {
        fence(SeqCst);
        if let Some(wait_set) = self.wait_set.get() {
            // In the other order, `arm` could clear the flag and leave the bell ringing.
            let _ = wait_set.bell.write(1);
            self.is_rung.store(true, SeqCst);
        }
    }

    /// Returns whether the descriptor will tell of all that happens from now on. The caller must then look for what
    /// has happened before.
    pub fn arm(&self) -> Result<bool> {
        let (wait_set, mut outcome) = (self.wait_set()?, Result::Ok(true));
        self.each(|source, _| outcome = outcome.and_then(|is_idle| Ok(source.arm()? && is_idle)));
        // Each sleeper must hear the bell before it is silenced.
        if !outcome? || (self.sleepers.get() > 0 && self.is_rung.load(SeqCst)) {
            return Ok(false);
        }
        if self.sleepers.get() == 0 && self.is_rung.swap(false, SeqCst) {
            let _ = wait_set.bell.read();
        }
        self.is_armed.set(true);
        Ok(true)
    }

    /// One pause of a blocking call, unless `is_due` says that its answer is there. It takes the domain's lock.
    pub fn pause(&self, domain: &Domain, wait: &BlockingWait, is_due: impl FnOnce() -> bool) -> Result {
        let lock = (!wait.is_spinning()).then(|| domain.lock());
        match lock {
            Some(lock) if self.arm()? => self.sleep(domain, lock, is_due().then_some(0).or(wait.left_ms())),
            lock => {
                let is_crowded = lock.is_none() || self.sleepers.get() > 0;
                drop(lock);
                if is_crowded {
                    std::thread::yield_now();
                }
            }
        }
        Ok(())
    }

    fn sleep(&self, domain: &Domain, lock: Option<MutexGuard<'_, ()>>, timeout_ms: Option<u16>) {
        let Some(wait_set) = self.wait_set.get().filter(|_| timeout_ms != Some(0)) else { return };
        self.sleepers.update(|count| count + 1);
        drop(lock);
        // A failure is only an early return, after which the caller looks again.
        let _ = wait_set.epoll.wait(&mut [EpollEvent::empty()], timeout_ms);
        let _lock = domain.lock();
        self.sleepers.update(|count| count - 1);
        if self.sleepers.get() == 0 && !self.is_given.get() {
            self.is_armed.set(false);
            self.each(|source, _| source.disarm());
        }
    }
}
