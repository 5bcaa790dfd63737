//! `FI_PROGRESS_AUTO`: while the application computes, the engine's thread matches and places messages.

use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libfabric_sys::*;

use super::RdmEndpoint;
use crate::ofi::object::{Object, status_of};

/// With this many entries unread the thread leaves the rest in the engine, whose window then holds senders back.
const MOST_UNREAD: usize = 1 << 16;

impl RdmEndpoint {
    pub(super) fn start_background_progress(&self) {
        let endpoint = AtomicPtr::new(std::ptr::from_ref(self).cast_mut());
        // SAFETY: an endpoint stays in its `Object`, and `close` ends these calls before it is dropped.
        self.engine.set_stand_in(Some(Box::new(move || !unsafe { &*endpoint.load(Relaxed) }.stand_in())));
    }

    /// Returns whether it has done what was due.
    fn stand_in(&self) -> bool {
        let Some(_lock) = self.domain.try_lock() else { return false };
        let has_delivered = self.receive.cq().map_or(0, |cq| cq.unread()) < MOST_UNREAD
            && self.engine.deliver(|upcall| self.on_upcall(upcall)).unwrap_or(false);
        self.schedule_chores();
        has_delivered
    }
}

/// `fi_close`.
pub unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the handle is an open endpoint, and stays one if closing is refused.
    unsafe {
        Object::<RdmEndpoint>::of(handle).engine.set_stand_in(None);
        let status = Object::<RdmEndpoint>::close(handle);
        if status == -FI_EBUSY && Object::<RdmEndpoint>::of(handle).is_enabled() {
            status_of(|| {
                Object::<RdmEndpoint>::of(handle).drain_in_place();
                Ok(())
            });
            Object::<RdmEndpoint>::of(handle).start_background_progress();
        }
        status
    }
}
