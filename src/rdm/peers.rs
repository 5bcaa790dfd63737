//! The endpoint's peers: noticing their deaths, and forgetting those that leave the address vector.

use rustc_hash::FxHashSet;

use super::message::CHECK;
use super::{Caller, Host, RdmEndpoint, RdmName, mpi};
use crate::engine::Error;
use crate::ofi::av::{AvUser, remove_and_trim};
use crate::ofi::domain::OpaqueName;
use crate::protocol::{Failure, Peer, Transport};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, seconds};

const LONGEST_INTERVAL: Duration = seconds(1);
const INTERVALS_IN_A_TIMEOUT: u64 = 4;

/// What is looked at now and then, while the application polls in vain.
pub struct Housekeeping {
    interval: Duration,
    next_at: Instant,
    /// Those for whose receipts or credit sends were waiting the last time.
    awaited: FxHashSet<Peer>,
    /// Those that were removed from the address vector while something of theirs was unfinished.
    leaving: FxHashSet<Peer>,
}

impl Housekeeping {
    pub fn new(peer_timeout: Duration) -> Housekeeping {
        let interval = match peer_timeout / INTERVALS_IN_A_TIMEOUT {
            Duration::ZERO => LONGEST_INTERVAL,
            share => share.min(LONGEST_INTERVAL),
        };
        Housekeeping {
            interval,
            next_at: LONG_AGO,
            awaited: FxHashSet::default(),
            leaving: FxHashSet::default(),
        }
    }

    pub fn add_leaving(&mut self, peer: Peer) {
        self.leaving.insert(peer);
    }

    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.next_at
    }

    pub fn next_work(&self, has_sends: bool) -> Instant {
        if has_sends || !self.leaving.is_empty() { self.next_at } else { NEVER }
    }
}

impl<H: Host> RdmEndpoint<H> {
    #[inline(never)]
    pub(super) fn do_housekeeping(&self, now: Instant) {
        let housekeeping = &mut *self.housekeeping.borrow_mut();
        housekeeping.next_at = now + housekeeping.interval;
        // The engine gives up only on a peer that has something to acknowledge, and it knows nothing of receipts.
        let mut awaited = std::mem::take(&mut self.sends.borrow_mut().starved);
        awaited.extend(self.sends.borrow().peers());
        awaited.intersection(&housekeeping.awaited).for_each(|&peer| self.send_control(peer, CHECK, 0));
        housekeeping.awaited = awaited;
        self.forget_unused(&mut housekeeping.leaving);
    }

    /// Forgets those in `leaving` that no operation and no offer needs any more.
    fn forget_unused(&self, leaving: &mut FxHashSet<Peer>) {
        if leaving.is_empty() {
            return;
        }
        let (mut sends, mut receives) = (self.sends.borrow_mut(), self.receives.borrow_mut());
        let mut needed: FxHashSet<_> = sends.peers().chain(receives.offering_peers()).collect();
        let transfers = self.transfers.borrow();
        needed.extend(transfers.iter().take(transfers.len()).map(|(_, transfer)| transfer.peer));
        for peer in std::mem::take(leaving).into_iter().filter(|&peer| !self.is_in_av(peer)) {
            if needed.contains(&peer) || receives.ledger.has_messages_of(peer) {
                leaving.insert(peer);
            } else {
                remove_and_trim(&mut sends.credits, peer);
                receives.ledger.forget(peer);
                remove_and_trim(&mut receives.dead, peer);
                // The engine does not know a peer that was never used.
                let _ = self.engine.remove_peer(peer);
            }
        }
    }

    fn is_in_av(&self, peer: Peer) -> bool {
        self.av().is_ok_and(|av| av.has_peer(peer.0))
    }

    /// A peer that closes is no fault in itself, and receives posted for it may yet be cancelled.
    pub(super) fn on_peer_end(&self, peer: Peer, failure: Failure, report: &str) {
        let mut failed = self.fail_sends(peer, failure.into());
        let is_wanted = self.is_in_av(peer);
        if failure != Failure::PeerClosed {
            log::warn!("{report}");
            failed += self.fail_receives(peer, failure.into());
            failed += self.transfers.borrow().iter().filter(|(_, transfer)| transfer.peer == peer).count();
            // Open MPI removes a peer as soon as its last send to it is complete.
            if failed == 0 && (is_wanted || self.caller != Caller::Plain) {
                self.fail_completed_sends(failure.into());
            }
        }
        // It wrote to us without an entry, so no removal will come to free its state.
        if !is_wanted {
            self.housekeeping.borrow_mut().add_leaving(peer);
        }
    }
}

impl<H: Host> AvUser for RdmEndpoint<H> {
    /// The engine learns of a peer only with the first message, which a job may send hours later.
    fn on_added(&self, name: OpaqueName) {
        let Some(theirs) = RdmName::parse(&name).filter(|_| self.caller != Caller::Plain) else { return };
        let theirs = theirs.address();
        let explain = |transport: &Transport<_>| {
            Some(Error::of_keys(transport.key_mismatch(&theirs)?, &transport.address().label, &theirs.label))
        };
        if let Ok(Some(mismatch)) = self.engine.inspect(explain) {
            mpi::refuse_peer(mismatch);
        }
    }

    fn on_removed(&self, peers: &[u64]) {
        if self.is_enabled() {
            // What has arrived may need an answer, which the engine takes only for a peer that it knows.
            self.poll();
            self.housekeeping.borrow_mut().leaving.extend(peers.iter().copied().map(Peer));
            // Looking through long queues for each removal would take quadratic time.
            if !self.sends.borrow().has_unfinished()
                && !self.receives.borrow().has_messages()
                && self.transfers.borrow().is_empty()
            {
                self.forget_unused(&mut self.housekeeping.borrow_mut().leaving);
            }
            self.schedule_chores();
        }
    }
}
