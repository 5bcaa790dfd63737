//! Closing: waits for as long as a live peer is owed something, and reports what is lost.

use libfabric_sys::*;

use super::message::Payload;
use super::{Errno, RdmEndpoint, Result, Token, mpi};
use crate::engine::Upcall;
use crate::protocol::Failure;
use crate::system::clock;
use crate::time::{NEVER, seconds};

impl RdmEndpoint {
    /// Unfinished operations get no completion, as fi_endpoint(3) says.
    pub(super) fn drain_and_close(&mut self) -> Result {
        let has_sent_all = !self.is_under_mpi || self.finish_sends();
        // SAFETY: nothing uses the engine after this.
        let closed = unsafe { std::mem::ManuallyDrop::take(&mut self.engine) }.close(|upcall| {
            if let Upcall::PeerEnded { failure, report, .. } = upcall
                && failure != Failure::PeerClosed
            {
                log::warn!("{report}");
            }
        });
        if has_sent_all && closed.is_ok() {
            Ok(())
        } else if self.is_under_mpi {
            mpi::fail_job()
        } else {
            Err(Errno(FI_EHOSTUNREACH))
        }
    }

    /// A window that was never freed keeps the endpoint open, and MPICH then exits. Its peers would wait for ever.
    pub(super) fn drain_in_place(&self) {
        let is_sent = || self.engine.inspect(|transport| transport.is_idle()).unwrap_or(true);
        if self.is_under_mpich && !self.wait_while(|| self.sends.borrow().has_unfinished() || !is_sent()) {
            mpi::fail_job();
        }
    }

    /// A send whose request the program has freed must still arrive, but MPICH does not wait for it.
    fn finish_sends(&self) -> bool {
        self.wait_while(|| self.sends.borrow().has_unfinished())
    }

    /// Returns false if a send fails, or time runs out.
    fn wait_while(&self, is_owing: impl Fn() -> bool) -> bool {
        if !is_owing() {
            return true;
        }
        self.sends.borrow_mut().has_failed = false;
        let deadline = self.close_timeout.map_or(NEVER, |limit| clock() + limit);
        // A peer may be waiting here too. So all that waits for our receives, now or later, is let go.
        self.release_senders();
        while is_owing() {
            let slept = self.engine.sleep(deadline.min(clock() + seconds(1) / 4));
            let _lock = self.domain.lock();
            let polled = self.engine.poll_as_waiter(|upcall| self.on_upcall_while_closing(upcall));
            let now = clock();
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
