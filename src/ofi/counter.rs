//! Completion counters. Like a queue, reading one drives the endpoints bound to it.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;

use super::domain::Domain;
use super::object::{Errno, Object, ObjectState, require, status_of, table, unsupported};
use super::sources::Sources;

pub struct Counter {
    pub domain: Arc<Object<Domain>>,
    successes: Cell<u64>,
    errors: Cell<u64>,
    can_wait: bool,
    pub(super) sources: Sources,
}

impl ObjectState for Counter {
    type Header = fid_cntr;
    const CLASS: u32 = FI_CLASS_CNTR;
}

impl Counter {
    pub fn count_success(&self) {
        self.change(false, |old| old.wrapping_add(1));
    }

    pub fn count_error(&self) {
        self.change(true, |old| old.wrapping_add(1));
    }

    fn change(&self, errors: bool, change: impl FnOnce(u64) -> u64) {
        if errors { &self.errors } else { &self.successes }.update(change);
        self.sources.notify();
    }

    /// The successes and the errors.
    fn read(&self) -> (u64, u64) {
        let _lock = self.domain.lock();
        // A panic shows in the endpoint's next call, as these calls cannot return an error.
        status_of(|| {
            self.sources.progress();
            Ok(())
        });
        (self.successes.get(), self.errors.get())
    }
}

static FID_OPS: fi_ops = fi_ops { close: Some(Object::<Counter>::close), ..unsupported() };
static OPS: fi_ops_cntr = fi_ops_cntr {
    read: Some(read),
    readerr: Some(readerr),
    add: Some(add::<false>),
    adderr: Some(add::<true>),
    set: Some(set::<false>),
    seterr: Some(set::<true>),
    wait: Some(wait),
    ..unsupported()
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_cntr(3).
    status_of(|| unsafe {
        let (domain, attr) = (Object::<Domain>::share(domain)?, attr.as_ref().ok_or(Errno::INVALID)?);
        let is_known = matches!(attr.wait_obj, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD);
        require(
            domain.endpoint_type.has_counters && is_known && attr.events == FI_CNTR_EVENTS_COMP,
            Errno::UNSUPPORTED,
        )?;
        require(attr.flags == 0, Errno::BAD_FLAGS)?;
        let (successes, errors, sources) = Default::default();
        let counter = Counter { domain, successes, errors, can_wait: attr.wait_obj != FI_WAIT_NONE, sources };
        let fid = Object::<Counter>::fid(&FID_OPS, context);
        out.write(Object::publish(fid_cntr { fid, ops: table(&OPS) }, counter));
        Ok(())
    })
}

unsafe extern "C" fn read(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the contract of fi_cntr(3).
    unsafe { Object::<Counter>::of(counter) }.read().0
}

unsafe extern "C" fn readerr(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the contract of fi_cntr(3).
    unsafe { Object::<Counter>::of(counter) }.read().1
}

unsafe extern "C" fn add<const ERRORS: bool>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the contract of fi_cntr(3).
    let counter = unsafe { Object::<Counter>::of(counter) };
    let _lock = counter.domain.lock();
    counter.change(ERRORS, |old| old.wrapping_add(value));
    0
}

unsafe extern "C" fn set<const ERRORS: bool>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the contract of fi_cntr(3).
    let counter = unsafe { Object::<Counter>::of(counter) };
    let _lock = counter.domain.lock();
    counter.change(ERRORS, |_| value);
    0
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout_ms: c_int) -> c_int {
    status_of(|| {
        // SAFETY: the contract of fi_cntr(3).
        let counter = unsafe { Object::<Counter>::of(counter) };
        require(counter.can_wait, Errno::UNSUPPORTED)?;
        let mut errors_before = None;
        let look = || {
            let errors_before = *errors_before.get_or_insert(counter.errors.get());
            counter.sources.progress();
            let is_reached = counter.successes.get() >= threshold;
            (is_reached || counter.errors.get() != errors_before).then_some(is_reached)
        };
        let is_reached = counter.sources.wait(&counter.domain, timeout_ms, true, look)?;
        require(is_reached.ok_or(Errno(FI_ETIMEDOUT))?, Errno(FI_EAVAIL as c_int))
    })
}
