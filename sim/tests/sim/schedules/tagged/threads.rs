//! A process's threads, as coroutines on the virtual clock. So the shipped code that blocks runs as it is.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use corosensei::{Coroutine, Yielder};
use seqlane::engine::{Clock, Doorbell, Platform, Threads, WaitFds};
use seqlane::protocol::Application;
use seqlane::rdm::Token;
use seqlane::system::Span;
use seqlane::time::{Duration, Instant, LONG_AGO, NEVER};
use seqlane::waiting::Timer;
use seqlane_sim::{Machine, Simulated};

/// A thread that reads the clock so often in one turn never sleeps.
const MOST_READINGS: u32 = 2_000_000;

/// What ends a sleep.
pub struct Sleep {
    due: Box<dyn Fn(&Machine) -> Instant>,
    on_links: bool,
    /// It may hold locks, which another coroutine could never wait for.
    is_alone: bool,
}

impl Sleep {
    pub fn until(due: impl Fn(&Machine) -> Instant + 'static, on_links: bool) -> Sleep {
        Sleep { due: Box::new(due), on_links, is_alone: false }
    }

    pub fn begin(self) {
        let (machine, yielder) = (machine(), YIELDER.get());
        if !machine.has_exited.get() {
            // SAFETY: `Thread` keeps it pointing at the running coroutine's.
            unsafe { &*yielder }.suspend(self);
            YIELDER.set(yielder);
        }
        if machine.has_exited.get() {
            exit();
        }
    }
}

thread_local! {
    static MACHINE: RefCell<Option<Rc<Machine>>> = const { RefCell::new(None) };
    static YIELDER: Cell<*const Yielder<(), Sleep>> = const { Cell::new(std::ptr::null()) };
    static READINGS: Cell<u32> = const { Cell::new(0) };
}

/// Runs `work` as part of the process on `machine`.
pub fn on<T>(machine: &Rc<Machine>, work: impl FnOnce() -> T) -> T {
    MACHINE.set(Some(machine.clone()));
    READINGS.set(0);
    let result = work();
    MACHINE.set(None);
    result
}

pub fn machine() -> Rc<Machine> {
    MACHINE.with_borrow(|machine| machine.clone().expect("a process is running"))
}

pub fn clock() -> Instant {
    assert!(READINGS.replace(READINGS.get() + 1) < MOST_READINGS, "a thread spins");
    machine().clock.get()
}

struct Exited;

/// Ends the process. Its stacks are unwound, so that a long run leaks nothing.
pub fn exit() -> ! {
    machine().exit();
    resume_unwind(Box::new(Exited))
}

pub struct Thread {
    coroutine: Coroutine<(), Sleep, ()>,
    sleep: Option<Sleep>,
}

impl Thread {
    pub fn spawn(body: impl FnOnce() + 'static) -> Thread {
        let coroutine = Coroutine::new(|yielder, ()| {
            YIELDER.set(yielder);
            match catch_unwind(AssertUnwindSafe(body)) {
                Err(panic) if !panic.is::<Exited>() => resume_unwind(panic),
                _ => {}
            }
        });
        Thread { coroutine, sleep: Some(Sleep::until(|_| LONG_AGO, false)) }
    }

    pub fn is_alone(&self) -> bool {
        self.sleep.as_ref().is_some_and(|sleep| sleep.is_alone)
    }

    pub fn wakes_at(&self, machine: &Machine) -> Instant {
        match &self.sleep {
            None => NEVER,
            Some(sleep) if sleep.on_links && machine.has_unread() => LONG_AGO,
            Some(sleep) => (sleep.due)(machine),
        }
    }

    /// Its process has exited.
    pub fn unwind(&mut self) {
        if self.coroutine.started() {
            self.resume();
        }
    }

    /// Runs it until it sleeps or ends.
    pub fn resume(&mut self) {
        if self.sleep.take().is_some() {
            self.sleep = self.coroutine.resume(()).as_yield();
        }
    }
}

/// Whether it has rung, and its time.
struct VirtualTimer(Arc<Mutex<(bool, Instant)>>);

impl Timer for VirtualTimer {
    fn ring(&self) {
        self.0.lock().unwrap().0 = true;
    }

    fn silence(&self) {
        self.0.lock().unwrap().0 = false;
    }

    fn set(&self, at: Instant) {
        self.0.lock().unwrap().1 = at;
    }

    fn sleep(&self, links: &[RawFd]) -> bool {
        let state = self.0.clone();
        let due = move |_: &Machine| match *state.lock().unwrap() {
            (true, _) => LONG_AGO,
            (false, at) => at,
        };
        Sleep::until(due, !links.is_empty()).begin();
        self.silence();
        true
    }
}

pub fn new_timer() -> io::Result<Arc<dyn Timer>> {
    Ok(Arc::new(VirtualTimer(Arc::new(Mutex::new((false, NEVER))))))
}

/// The background thread's timer, which is the machine's.
struct Watchdog;

impl Timer for Watchdog {
    fn ring(&self) {
        machine().is_thread_woken.set(true);
    }

    fn silence(&self) {
        machine().is_thread_woken.set(false);
    }

    fn set(&self, at: Instant) {
        machine().watchdog_at.set(at);
    }

    fn sleep(&self, links: &[RawFd]) -> bool {
        let due = |it: &Machine| if it.is_thread_woken.get() { LONG_AGO } else { it.watchdog_at.get() };
        Sleep::until(due, !links.is_empty()).begin();
        self.silence();
        true
    }
}

/// The simulator's platform, with these threads and with real memory.
pub struct Threaded(Simulated, WaitFds);

impl Threaded {
    pub fn new(machine: Simulated, are_exact: bool) -> Threaded {
        // One descriptor stands for all of a machine's links.
        Threaded(machine, WaitFds { fds: vec![0], must_poll: false, are_exact })
    }
}

impl Threads for Threaded {
    fn links(&self) -> &WaitFds {
        &self.1
    }

    fn new_timer(&self) -> io::Result<Arc<dyn Timer>> {
        new_timer()
    }

    fn watchdog(&self) -> &dyn Timer {
        &Watchdog
    }

    fn nap(&self, deadline: Instant) {
        Sleep { is_alone: true, ..Sleep::until(move |_| deadline, true) }.begin();
    }
}

impl Application for Threaded {
    type Memory = Span;
    type Token = Token;
    type Connector = <Simulated as Application>::Connector;
}

impl Clock for Threaded {
    fn now(&self) -> Instant {
        clock()
    }

    fn wait_for_core(&self, gap: Duration, now: Instant) -> Option<Duration> {
        self.0.wait_for_core(gap, now)
    }

    fn set_watchdog(&self, at: Instant) {
        Watchdog.set(at);
    }

    fn wake_background(&self) {
        Watchdog.ring();
    }
}

impl Doorbell for Threaded {
    fn arm(&self) -> bool {
        self.0.arm()
    }

    fn has_rung(&self) -> bool {
        self.0.has_rung()
    }
}

impl Platform for Threaded {
    type Link = <Simulated as Platform>::Link;

    fn warn(&self, text: &str) {
        self.0.warn(text);
    }

    fn new_region_key(&self) -> u64 {
        self.0.new_region_key()
    }

    fn free_stack_eighths(&self) -> usize {
        self.0.free_stack_eighths()
    }
}
