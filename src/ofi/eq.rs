//! Event queues. Our control calls finish at once, so a queue holds only what the application writes.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use libfabric_sys::*;

use super::domain::Fabric;
use super::object::{
    Errno, Object, ObjectState, array, copy_out, count_of, require, status_of, strerror, table, unsupported,
};

pub struct EventQueue {
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    written: Condvar,
    _fabric: Arc<Object<Fabric>>,
}

impl ObjectState for EventQueue {
    type Header = fid_eq;
    const CLASS: u32 = FI_CLASS_EQ;
}

static FID_OPS: fi_ops = fi_ops { close: Some(Object::<EventQueue>::close), ..unsupported() };
static OPS: fi_ops_eq = fi_ops_eq {
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(strerror),
    ..unsupported()
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_eq(3).
    status_of(|| unsafe {
        let wait = attr.as_ref().ok_or(Errno::INVALID)?.wait_obj;
        require(matches!(wait, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD), Errno::UNSUPPORTED)?;
        let queue =
            EventQueue { events: Mutex::default(), written: Condvar::new(), _fabric: Object::share(fabric)? };
        let fid = Object::<EventQueue>::fid(&FID_OPS, context);
        out.write(Object::publish(fid_eq { fid, ops: table(&OPS) }, queue));
        Ok(())
    })
}

unsafe extern "C" fn read(
    eq: *mut fid_eq,
    event: *mut u32,
    out: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: the same contract.
    unsafe { sread(eq, event, out, len, 0, flags) }
}

unsafe extern "C" fn sread(
    eq: *mut fid_eq,
    event: *mut u32,
    out: *mut c_void,
    mut len: usize,
    timeout_ms: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the contract of fi_eq(3).
    count_of(|| unsafe {
        let queue = Object::<EventQueue>::of(eq);
        let limit = u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis);
        let events = queue.events.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = queue.written.wait_timeout_while(events, limit, |events| events.is_empty());
        let (mut events, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let (kind, bytes) = events.front().ok_or(Errno::AGAIN)?;
        copy_out(bytes, out, &mut len)?;
        event.write(*kind);
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        Ok(len)
    })
}

extern "C" fn readerr(_eq: *mut fid_eq, _out: *mut fi_eq_err_entry, _flags: u64) -> isize {
    -(FI_EAGAIN as isize)
}

unsafe extern "C" fn write(
    eq: *mut fid_eq,
    event: u32,
    bytes: *const c_void,
    len: usize,
    _flags: u64,
) -> isize {
    count_of(|| {
        // SAFETY: the contract of fi_eq(3).
        let (queue, bytes) = unsafe { (Object::<EventQueue>::of(eq), array(bytes.cast::<u8>(), len)) };
        queue.events.lock().unwrap_or_else(PoisonError::into_inner).push_back((event, bytes.to_vec()));
        queue.written.notify_all();
        Ok(len)
    })
}
