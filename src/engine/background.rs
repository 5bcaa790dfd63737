//! The thread that acknowledges and resends while the application computes. It makes no upcalls.
//!
//! It learns of the application from a timestamp and a flag, not by being woken. So while messages flow it
//! costs a send no system call, and while the application polls it never takes the lock.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::state::{State, clock};
use crate::protocol::time::{MICROSECOND, MILLISECOND, NEVER, Nanos, SECOND};

/// How often the thread looks in while there is traffic. It bounds how long a send can be left waiting.
const TICK: Nanos = MILLISECOND;
/// An application that has not polled for this long is computing.
const AWAY_AFTER: Nanos = 500 * MICROSECOND;
/// After this long without traffic the thread dozes, and the next message has to wake it.
const DOZE_AFTER: Nanos = 20 * MILLISECOND;
const DOZING_TICK: Nanos = 20 * MILLISECOND;
/// The longest sleep where a provider has nothing to sleep on.
const BLIND_TICK: Nanos = 5 * MILLISECOND;

/// What the application's threads tell the background thread.
pub struct Signals {
    polled_at: AtomicU64,
    was_active: AtomicBool,
    is_dozing: AtomicBool,
    must_stop: AtomicBool,
    alarm: OwnedFd,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        // SAFETY: no pointers are involved.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        let (polled_at, was_active, is_dozing, must_stop) = Default::default();
        // SAFETY: the descriptor is new, and ours alone.
        let alarm = unsafe { OwnedFd::from_raw_fd(fd) };
        Ok(Signals { polled_at, was_active, is_dozing, must_stop, alarm })
    }

    #[inline]
    pub fn note_poll(&self, at: Nanos) {
        self.polled_at.store(at, Relaxed);
    }

    /// Call with the lock held, whenever something may have been left for the thread to finish.
    #[inline]
    pub fn note_activity(&self) {
        self.was_active.store(true, Relaxed);
        if self.is_dozing.load(Relaxed) {
            self.is_dozing.store(false, Relaxed);
            self.wake();
        }
    }

    pub fn stop(&self) {
        self.must_stop.store(true, Relaxed);
        self.wake();
    }

    fn wake(&self) {
        // SAFETY: the descriptor is open. If the counter is full, the thread is woken anyway.
        unsafe { libc::eventfd_write(self.alarm.as_raw_fd(), 1) };
    }
}

/// Sleeps until a deadline, an alarm or, if asked, a packet.
pub struct Sleeper {
    /// The alarm first, then the rails.
    fds: Vec<libc::pollfd>,
    is_blind: bool,
}

impl Sleeper {
    pub fn new(signals: &Signals, rails: &[Option<RawFd>]) -> Self {
        let fds = [signals.alarm.as_raw_fd()].into_iter().chain(rails.iter().flatten().copied());
        let fds = fds.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 }).collect();
        Sleeper { fds, is_blind: rails.contains(&None) }
    }

    pub fn sleep_until(&mut self, deadline: Nanos, on_rails: bool) {
        let longest = if self.is_blind && on_rails { BLIND_TICK } else { 3600 * SECOND };
        let time = deadline.saturating_sub(clock()).min(longest);
        if time == 0 {
            return;
        }
        let timeout = libc::timespec { tv_sec: (time / SECOND) as _, tv_nsec: (time % SECOND) as _ };
        let count = if on_rails { self.fds.len() } else { 1 };
        // SAFETY: `count` entries are valid. A failure is only an early return, which every caller bears.
        unsafe { libc::ppoll(self.fds.as_mut_ptr(), count as _, &timeout, std::ptr::null()) };
        if self.fds[0].revents != 0 {
            // SAFETY: the descriptor outlives the sleeper, and the value is a valid place.
            unsafe { libc::eventfd_read(self.fds[0].fd, &mut 0) };
        }
    }
}

/// Starts the thread with every signal blocked, so that the application's handlers never run on it.
pub fn spawn<T: Send + 'static>(
    state: Arc<Mutex<State<T>>>,
    signals: Arc<Signals>,
    sleeper: Sleeper,
) -> io::Result<JoinHandle<()>> {
    // SAFETY: a signal set is plain data, and each call gets valid ones.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread =
            std::thread::Builder::new().name("seqlane".into()).spawn(move || run(&state, &signals, sleeper));
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

fn run<T>(state: &Mutex<State<T>>, signals: &Signals, mut sleeper: Sleeper) {
    let mut active_at = 0;
    while !signals.must_stop.load(Relaxed) {
        let now = clock();
        let mut is_quiet = || {
            if signals.was_active.swap(false, Relaxed) {
                active_at = now;
            }
            now > active_at + DOZE_AFTER
        };
        let is_away = now > signals.polled_at.load(Relaxed) + AWAY_AFTER;
        let Some(mut state) = is_away.then(|| state.try_lock().ok()).flatten() else {
            // A wake-up missed here costs one dozing tick at most.
            let dozes = is_quiet() && !is_away;
            signals.is_dozing.store(dozes, Relaxed);
            sleeper.sleep_until(now + if dozes { DOZING_TICK } else { TICK }, false);
            continue;
        };
        let has_read = state.poll(true) > 0;
        state.transmit();
        // Only the application's own activity keeps the tick going: packets wake the thread themselves.
        let dozes = is_quiet();
        signals.is_dozing.store(dozes, Relaxed);
        let deadline =
            if has_read { 0 } else { state.next_deadline().min(if dozes { NEVER } else { now + TICK }) };
        drop(state);
        sleeper.sleep_until(deadline, true);
    }
}
