//! A flag in memory that the kernel raises when a datagram arrives: io_uring's "task work is pending".
//!
//! The ring defers that work until we ask for it. So an arrival costs no interrupt, and breaks no system call of
//! the application's. In return only the thread that made the ring may arm it.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use io_uring::{EnterFlags, IoUring, opcode, types};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::unistd::{Pid, gettid};

use crate::engine::Doorbell;

thread_local! {
    /// Rust's own identifier would leak a handle for each of the application's threads.
    static THREAD: Pid = gettid();
}

/// Filters belong to threads. It asks no `prctl`, which a filter could forbid too.
fn is_unfiltered() -> bool {
    let is_filter = |line: &str| line.strip_prefix("Seccomp:").is_some_and(|mode| mode.trim() != "0");
    std::fs::read_to_string("/proc/thread-self/status").is_ok_and(|status| !status.lines().any(is_filter))
}

pub struct UringDoorbell {
    /// Empty if there is to be no ring.
    links: Vec<RawFd>,
    /// The user has asked for a ring, so it is tried under a seccomp filter too.
    is_demanded: bool,
    /// Made by the first thread that falls idle, which is likely to be the one that polls.
    ring: OnceLock<Option<Ring>>,
    /// A datagram was there already, so the kernel had no work to defer.
    has_rung_at_once: AtomicBool,
}

struct Ring {
    uring: IoUring,
    /// The ring watches the links through this. The kernel frees a closed ring late, and would keep their ports.
    links: Epoll,
    has_links: AtomicBool,
    owner: Pid,
    is_armed: Mutex<bool>,
}

impl UringDoorbell {
    /// It never arms unless every link has a descriptor.
    ///
    /// # Safety
    /// The descriptors stay open for as long as `arm` or `rest` is called.
    pub unsafe fn new(links: &[Option<RawFd>], setting: Option<bool>) -> Self {
        let links = links.iter().copied().collect::<Option<_>>().filter(|_| setting != Some(false));
        let (links, is_demanded) = (links.unwrap_or_default(), setting == Some(true));
        UringDoorbell { links, is_demanded, ring: OnceLock::new(), has_rung_at_once: false.into() }
    }

    fn make_ring(&self) -> io::Result<Ring> {
        if !self.is_demanded && !is_unfiltered() {
            return Err(io::Error::other(
                "a seccomp filter is in force, and might end the process for trying",
            ));
        }
        let uring = IoUring::builder()
            .dontfork()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .build(1)?;
        let links = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Ring {
            uring,
            links,
            has_links: false.into(),
            owner: THREAD.with(Pid::clone),
            is_armed: Mutex::default(),
        })
    }

    fn links(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: promised to `new`.
        self.links.iter().map(|&link| unsafe { BorrowedFd::borrow_raw(link) })
    }
}

impl Ring {
    #[inline(always)]
    fn has_deferred_work(&self) -> bool {
        // SAFETY: this view only loads the flags. It is not dropped, because that would write the queue's tail.
        ManuallyDrop::new(unsafe { self.uring.submission_shared() }).taskrun()
    }

    /// Returns false if a link is readable already.
    fn arm<'a>(&self, links: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<bool> {
        for link in links.filter(|_| !self.has_links.load(Relaxed)) {
            match self.links.add(link, EpollEvent::new(EpollFlags::EPOLLIN, 0)) {
                Ok(()) | Err(Errno::EEXIST) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.has_links.store(true, Relaxed);
        let is_armed = &mut *self.is_armed.lock().map_err(|_| io::ErrorKind::Other)?;
        if *is_armed && self.has_deferred_work() {
            *is_armed = self.enter(0)?;
        }
        if !*is_armed {
            let watch =
                opcode::PollAdd::new(types::Fd(self.links.0.as_raw_fd()), libc::POLLIN as u32).build();
            // SAFETY: the lock makes this the only view that writes, and the entry points at no memory.
            unsafe { self.uring.submission_shared().push(&watch) }.map_err(io::Error::other)?;
            *is_armed = self.enter(1)?;
        }
        Ok(*is_armed)
    }

    /// Submits `count` entries and runs the deferred work. Returns whether the watch is still waiting.
    fn enter(&self, count: u32) -> io::Result<bool> {
        // SAFETY: no argument is passed, and the caller's lock makes this the only view of the completions.
        let outcome = unsafe {
            self.uring.submitter().enter::<libc::sigset_t>(count, 0, EnterFlags::GETEVENTS.bits(), None)?;
            self.uring.completion_shared().next()
        };
        match outcome.map(|entry| entry.result()) {
            Some(error @ ..0) => Err(io::Error::from_raw_os_error(-error)),
            outcome => Ok(outcome.is_none()),
        }
    }
}

impl Doorbell for UringDoorbell {
    fn arm(&self) -> bool {
        let make = || {
            let explain = |error: &_| log::info!("idle polls are thinned by time, without io_uring: {error}");
            (!self.links.is_empty()).then(|| self.make_ring().inspect_err(explain).ok()).flatten()
        };
        let ring = self.ring.get_or_init(make).as_ref().filter(|ring| ring.owner == THREAD.with(Pid::clone));
        let Some(Ok(is_waiting)) = ring.map(|ring| ring.arm(self.links())) else { return false };
        self.has_rung_at_once.store(!is_waiting, Relaxed);
        true
    }

    fn rest(&self) {
        if let Some(Some(ring)) = self.ring.get()
            && ring.has_links.swap(false, Relaxed)
        {
            // A link that stays costs only time.
            self.links().for_each(|link| _ = ring.links.delete(link));
        }
    }

    #[inline(always)]
    fn has_rung(&self) -> bool {
        self.has_rung_at_once.load(Relaxed)
            || matches!(self.ring.get(), Some(Some(ring)) if ring.has_deferred_work())
    }
}
