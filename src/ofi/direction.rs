//! Where one direction of an endpoint reports its operations.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::c_int;
use std::sync::Arc;

use libfabric_sys::*;

use super::counter::Counter;
use super::cq::{Cq, ProgressSource};
use super::object::{Errno, Object, Result, require};

pub struct Direction {
    cq: OnceCell<Arc<Object<Cq>>>,
    /// Each with the operations that it counts: `FI_SEND`, `FI_RECV`, `FI_READ` or `FI_WRITE`.
    counters: RefCell<Vec<(u64, Arc<Object<Counter>>)>>,
    /// All that they count.
    counted: Cell<u64>,
    /// For the calls that take no flags.
    default_flags: u64,
    /// `FI_COMPLETION`, unless the queue was bound for selective completion.
    forced_flags: Cell<u64>,
}

impl Direction {
    pub fn new(default_flags: u64) -> Direction {
        Direction {
            cq: OnceCell::new(),
            counters: RefCell::default(),
            counted: Cell::new(0),
            default_flags,
            forced_flags: Cell::new(0),
        }
    }

    #[inline]
    pub fn cq(&self) -> Result<&Cq> {
        self.cq.get().map(|cq| &***cq).ok_or(Errno(FI_ENOCQ as c_int))
    }

    #[inline]
    pub fn flags(&self, given: Option<u64>) -> u64 {
        given.unwrap_or(self.default_flags) | self.forced_flags.get()
    }

    /// `entry` reaches the queue only if `is_reported`.
    #[inline]
    pub fn succeed(&self, entry: fi_cq_tagged_entry, is_reported: bool) {
        if is_reported {
            self.report(entry);
        }
        self.count(entry.flags, Counter::count_success);
    }

    #[inline]
    fn count(&self, operation: u64, count: impl Fn(&Counter)) {
        if self.counted.get() & operation == 0 {
            return;
        }
        let counters = self.counters.borrow();
        counters
            .iter()
            .filter(|(counted, _)| counted & operation != 0)
            .for_each(|(_, counter)| count(counter));
    }

    /// Queues an entry that is no operation's end, and so is not counted.
    #[inline]
    pub fn report(&self, entry: fi_cq_tagged_entry) {
        if let Some(cq) = self.cq.get() {
            cq.completions().succeed(entry);
            cq.sources.notify();
        }
    }

    /// `overflow` is the number of bytes that did not fit a receive buffer.
    pub fn fail(&self, entry: fi_cq_tagged_entry, errno: Errno, overflow: usize) {
        if let Some(cq) = self.cq.get() {
            cq.completions().fail(entry, errno, overflow);
            cq.sources.notify();
        }
        self.count(entry.flags, Counter::count_error);
    }

    pub fn detach(&self, source: *const dyn ProgressSource) {
        self.cq.get().inspect(|cq| cq.sources.detach(source));
        self.counters.borrow().iter().for_each(|(_, counter)| counter.sources.detach(source));
    }
}

/// The sending direction, then the receiving one.
pub type Directions<'a> = [&'a Direction; 2];

fn chosen(both: Directions<'_>, flags: u64) -> impl Iterator<Item = &Direction> {
    [FI_SEND, FI_RECV]
        .into_iter()
        .zip(both)
        .filter(move |(flag, _)| flags & flag != 0)
        .map(|(_, chosen)| chosen)
}

/// # Safety
/// `source` stays where it is until both directions have detached it.
pub unsafe fn bind_cq(
    source: *const dyn ProgressSource,
    both: Directions<'_>,
    cq: &Arc<Object<Cq>>,
    flags: u64,
) -> Result {
    let directions = flags & !FI_SELECTIVE_COMPLETION;
    require(directions != 0 && directions & !(FI_SEND | FI_RECV) == 0, Errno::BAD_FLAGS)?;
    require(chosen(both, flags).all(|direction| direction.cq.get().is_none()), Errno::INVALID)?;
    // SAFETY: the caller's promise.
    unsafe { cq.attach(source, directions) }?;
    for direction in chosen(both, flags) {
        direction.cq.get_or_init(|| cq.clone());
        direction.forced_flags.set(if flags == directions { FI_COMPLETION } else { 0 });
    }
    Ok(())
}

/// # Safety
/// As for [`bind_cq`].
pub unsafe fn bind_counter(
    source: *const dyn ProgressSource,
    both: Directions<'_>,
    counter: &Arc<Object<Counter>>,
    flags: u64,
) -> Result {
    let operations = [FI_SEND | FI_READ | FI_WRITE, FI_RECV];
    require(flags & !(operations[0] | operations[1]) == 0, Errno::BAD_FLAGS)?;
    require(both.iter().all(|direction| direction.counted.get() & flags == 0), Errno::INVALID)?;
    // SAFETY: the caller's promise.
    unsafe { counter.sources.attach(source, 0) }?;
    for (direction, operations) in both.into_iter().zip(operations) {
        direction.counters.borrow_mut().push((flags & operations, counter.clone()));
        direction.counted.set(direction.counted.get() | (flags & operations));
    }
    Ok(())
}
