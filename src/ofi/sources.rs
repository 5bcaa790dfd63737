//! The endpoints that are bound to a queue or a counter, and how a thread waits until they have something for it.

use std::cell::{OnceCell, RefCell};
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;

use super::domain::Domain;
use super::object::Result;
use crate::time::{Duration, LONG_AGO, NEVER, millis};
use crate::timer::Descriptor;
use crate::waiting::{Alarm, Sleepers};

/// A waiter that spins only yields for this long, so that a prompt answer costs no wake-up.
const YIELD_FOR: Duration = millis(2);
/// An endpoint without a thread rings no alarm, which spares each of its completions a check. What does not come
/// with a packet is seen this late.
const NAP: Duration = millis(1);

/// An endpoint, as a queue or a counter that it is bound to sees it. The domain's lock is held in each call.
/// `directions` holds `FI_SEND`, `FI_RECV` or both, and for a counter neither.
pub trait ProgressSource {
    /// Moves what it can without blocking.
    fn progress(&self, directions: u64);

    /// Adds the descriptors that are readable when `progress` has something to receive.
    fn links(&self, directions: u64, links: &mut Vec<RawFd>);

    /// Has `alarm` ring for its other work. Returns false if there is some already.
    /// `is_in_call`: the caller sleeps in a call of ours, and then calls `unwatch`.
    fn watch(&self, alarm: &Arc<Alarm>, is_in_call: bool) -> Result<bool> {
        let _ = (alarm, is_in_call);
        Ok(true)
    }

    fn unwatch(&self, _: &Arc<Alarm>) {}

    /// If it has no thread: whether it has work that no descriptor will announce.
    fn needs_polling(&self) -> bool {
        false
    }
}

struct Binding {
    source: *const dyn ProgressSource,
    directions: u64,
}

/// The domain's lock is held in each call but `wait`. Alarms are made on need, so a program that only polls has none.
#[derive(Default)]
pub struct Sources {
    bindings: RefCell<Vec<Binding>>,
    sleepers: RefCell<Sleepers>,
    spare: RefCell<Vec<Arc<Alarm>>>,
    descriptor: OnceCell<Descriptor>,
}

impl Sources {
    /// # Safety
    /// `source` stays where it is until it is detached.
    pub unsafe fn attach(&self, source: *const dyn ProgressSource, directions: u64) -> Result {
        if let Some(descriptor) = self.descriptor.get() {
            let mut links = Vec::new();
            // SAFETY: the caller's promise.
            unsafe { &*source }.links(directions, &mut links);
            descriptor.add(&links)?;
        }
        self.bindings.borrow_mut().push(Binding { source, directions });
        self.notify();
        Ok(())
    }

    pub fn detach(&self, source: *const dyn ProgressSource) {
        let (bindings, mut links) = (&mut *self.bindings.borrow_mut(), Vec::new());
        for binding in bindings.extract_if(.., |binding| ptr::addr_eq(binding.source, source)) {
            // SAFETY: promised to `attach`.
            unsafe { &*binding.source }.links(binding.directions, &mut links);
        }
        self.descriptor.get().inspect(|descriptor| descriptor.remove(&links));
        self.notify();
    }

    #[inline]
    pub fn each(&self, mut visit: impl FnMut(&dyn ProgressSource, u64)) {
        for binding in self.bindings.borrow().iter() {
            // SAFETY: promised to `attach`.
            visit(unsafe { &*binding.source }, binding.directions);
        }
    }

    #[inline]
    pub fn progress(&self) {
        self.each(|source, directions| source.progress(directions));
    }

    pub fn links(&self) -> Vec<RawFd> {
        let mut links = Vec::new();
        self.each(|source, directions| source.links(directions, &mut links));
        links
    }

    /// The queue or the counter has changed.
    #[inline]
    pub fn notify(&self) {
        self.sleepers.borrow_mut().wake_all();
    }

    /// Returns whether `alarm` and the links will tell of all that happens from now on.
    fn watch(&self, domain: &Domain, alarm: &Arc<Alarm>, is_in_call: bool) -> Result<bool> {
        alarm.reset((domain.fabric.clock)());
        self.sleepers.borrow_mut().enrol(alarm, NEVER, ());
        let mut is_idle = Ok(true);
        self.each(|source, _| {
            is_idle = is_idle.and_then(|is_idle| Ok(is_idle && source.watch(alarm, is_in_call)?))
        });
        is_idle
    }

    pub fn descriptor(&self) -> Result<&Descriptor> {
        match self.descriptor.get() {
            Some(descriptor) => Ok(descriptor),
            None => Ok(Descriptor::new(&self.links()).map(|made| self.descriptor.get_or_init(|| made))?),
        }
    }

    /// Makes the descriptor unreadable, unless an endpoint has work. Returns whether it has done so.
    pub fn watch_descriptor(&self, domain: &Domain) -> Result<bool> {
        let alarm = &self.descriptor()?.alarm;
        let is_idle = self.watch(domain, alarm, false);
        // Another thread may be asleep on it.
        if is_idle != Ok(true) {
            alarm.ring_by(LONG_AGO);
        }
        is_idle
    }

    /// Calls `look`, under the domain's lock, until it has an answer or the time is up. A negative timeout never is.
    pub fn wait<T>(
        &self,
        domain: &Domain,
        timeout_ms: c_int,
        spins: bool,
        mut look: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>> {
        let (began, has_thread) = ((domain.fabric.clock)(), domain.endpoint_type.has_thread);
        let deadline = u64::try_from(timeout_ms).map_or(NEVER, |timeout| began + millis(timeout));
        let mut lock = domain.lock_always();
        loop {
            let (answer, now) = (look(), (domain.fabric.clock)());
            if answer.is_some() || now >= deadline {
                return Ok(answer);
            }
            if spins && has_thread && now < began + YIELD_FOR {
                drop(lock);
                std::thread::yield_now();
                lock = domain.lock_always();
                continue;
            }
            let spare = self.spare.borrow_mut().pop();
            let alarm = spare.map_or_else(|| (domain.fabric.new_timer)().map(Alarm::new), Ok)?;
            let (is_idle, links) = (self.watch(domain, &alarm, true), self.links());
            // Even without a sleep, other threads get their turn.
            drop(lock);
            if is_idle == Ok(true) {
                alarm.sleep(&links, if has_thread { deadline } else { deadline.min(now + NAP) });
            }
            lock = domain.lock_always();
            self.sleepers.borrow_mut().withdraw(&alarm);
            self.each(|source, _| source.unwatch(&alarm));
            self.spare.borrow_mut().push(alarm);
            is_idle?;
        }
    }
}
