//! Closing: waits for as long as a live peer is owed something, and reports what is lost.

use std::ffi::c_int;

use libfabric_sys::*;

use super::message::Payload;
use super::{Caller, Errno, Host, RdmEndpoint, Result, Token};
use crate::engine::Upcall;
use crate::ofi::endpoint::fid_ops;
use crate::ofi::object::{Object, status_of};
use crate::protocol::Failure;
use crate::time::{Duration, millis};

/// How often a close looks whether it still owes anything. Another thread may take the packet that it waits for.
const LOOK_INTERVAL: Duration = millis(250);

impl<H: Host> RdmEndpoint<H> {
    pub const FID_OPS: fi_ops = fi_ops { close: Some(Self::close), ..fid_ops::<Self>() };

    /// `fi_close`.
    unsafe extern "C" fn close(handle: *mut fid) -> c_int {
        // SAFETY: the handle is an open endpoint, and stays one if closing is refused.
        unsafe {
            Object::<Self>::of(handle).engine.set_stand_in(None);
            let status = Object::<Self>::close(handle);
            if status == -FI_EBUSY && Object::<Self>::of(handle).is_enabled() {
                status_of(|| {
                    Object::<Self>::of(handle).drain_in_place();
                    Ok(())
                });
                Object::<Self>::of(handle).start_background_progress();
            }
            status
        }
    }

    /// Unfinished operations get no completion, as fi_endpoint(3) says.
    pub(super) fn drain_and_close(&mut self) -> Result {
        // A send whose request the program has freed must still arrive, but MPICH does not wait for it.
        let has_sent_all =
            self.caller == Caller::Plain || self.wait_while(|| self.sends.borrow().has_unfinished());
        let closed = self.engine.close(|upcall| {
            if let Upcall::PeerEnded { failure, report, .. } = upcall
                && failure != Failure::PeerClosed
            {
                log::warn!("{report}");
            }
        });
        if has_sent_all && closed.is_ok() {
            Ok(())
        } else if self.caller != Caller::Plain {
            H::fail_job()
        } else {
            Err(Errno(FI_EHOSTUNREACH))
        }
    }

    /// A window that was never freed keeps the endpoint open, and MPICH then exits. Its peers would wait for ever.
    fn drain_in_place(&self) {
        let is_sent = || self.engine.inspect(|transport| transport.is_idle()).unwrap_or(true);
        if self.caller == Caller::Mpich
            && !self.wait_while(|| self.sends.borrow().has_unfinished() || !is_sent())
        {
            H::fail_job();
        }
    }

    /// Returns false if a send fails, or time runs out.
    fn wait_while(&self, is_owing: impl Fn() -> bool) -> bool {
        let (mut _lock, deadline) = (self.domain.lock(), self.now() + self.close_timeout);
        if !is_owing() {
            return true;
        }
        self.sends.borrow_mut().has_failed = false;
        // A peer may be waiting here too. So all that waits for our receives, now or later, is let go.
        self.release_senders();
        while is_owing() {
            drop(_lock);
            let slept = self.engine.sleep(deadline.min(self.now() + LOOK_INTERVAL));
            _lock = self.domain.lock();
            let polled = self.engine.poll_as_waiter(|upcall| self.on_upcall_while_closing(upcall));
            let now = self.now();
            if slept.is_err() || polled.is_err() || now >= deadline || self.sends.borrow().has_failed {
                return false;
            }
            if self.housekeeping.borrow().is_due(now) {
                self.do_housekeeping(now);
            }
        }
        true
    }

    fn on_upcall_while_closing(&self, upcall: Upcall<'_, Token>) {
        let Upcall::Fragment { peer, tag, data } = upcall else { return self.on_upcall(upcall) };
        match Payload::parse(tag, data) {
            Some(Payload::Message(head, _) | Payload::Offer(head, _)) => {
                self.send_receipt(peer, head.receipt)
            }
            Some(Payload::Ask) => self.grant(peer),
            _ => self.on_upcall(upcall),
        }
    }
}
