//! What the endpoint does while its application sleeps or computes, and so no longer polls in vain.
//!
//! While it computes, the engine's thread matches and places messages, which is `FI_PROGRESS_AUTO`.
//! The engine rings a sleeper's alarm for the protocol's work. The endpoint rings it for the chores that are
//! otherwise done in idle polls.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::{Host, RdmEndpoint};
use crate::engine::Sleeping;
use crate::ofi::object::Result;
use crate::time::{Instant, NEVER};
use crate::waiting::{Alarm, Sleepers};

/// An application that polls more often than this between two sleeps has turned to spinning.
const POLLS_BETWEEN_SLEEPS: u8 = 4;
/// With this many entries unread the thread leaves the rest in the engine, whose window then holds senders back.
const MOST_UNREAD: usize = 1 << 16;

#[derive(Default)]
pub struct Waiting {
    sleepers: RefCell<Sleepers>,
    /// How many more polls count as a sleeper's.
    polls_left: Cell<u8>,
}

impl Waiting {
    /// Whether this poll must read the links, as one after a sleep must.
    #[inline]
    pub fn take_sleepers_poll(&self) -> bool {
        self.polls_left.get().checked_sub(1).map(|left| self.polls_left.set(left)).is_some()
    }
}

impl<H: Host> RdmEndpoint<H> {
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

    pub(super) fn enrol(&self, alarm: &Arc<Alarm>, is_in_call: bool) -> Result<bool> {
        self.waiting.polls_left.set(POLLS_BETWEEN_SLEEPS);
        self.waiting.sleepers.borrow_mut().enrol(alarm, NEVER, ());
        self.schedule_chores();
        // Until it is enabled nobody polls, so the background thread must not stand back.
        let is_in_call = is_in_call && self.is_enabled();
        Ok(self.engine.watch(alarm, if is_in_call { Sleeping::InCall } else { Sleeping::OnDescriptor })?)
    }

    pub(super) fn withdraw_alarm(&self, alarm: &Arc<Alarm>) {
        self.waiting.sleepers.borrow_mut().withdraw(alarm);
        // An error shows in the next poll.
        let _ = self.engine.unwatch(alarm);
    }

    /// Must follow all that may bring a chore forward, since another thread may be asleep.
    #[inline]
    pub(super) fn schedule_chores(&self) {
        let mut sleepers = self.waiting.sleepers.borrow_mut();
        if !sleepers.is_empty() {
            sleepers.wake_by(self.next_chore(), |()| true);
        }
    }

    /// When `do_chores` will next have something to do.
    #[inline(never)]
    pub fn next_chore(&self) -> Instant {
        let housekeeping = self.housekeeping.borrow().next_work(self.sends.borrow().awaits_peers());
        housekeeping.min(self.receives.borrow().next_look())
    }

    /// The application polls in vain, and so may be waiting for what we hold back.
    #[inline]
    pub(super) fn do_chores(&self, now: Instant) {
        let mut receives = self.receives.borrow_mut();
        if now >= receives.next_look() {
            self.serve_waiting(&mut receives, now);
        }
        drop(receives);
        if self.housekeeping.borrow().is_due(now) {
            self.do_housekeeping(now);
        }
    }
}
