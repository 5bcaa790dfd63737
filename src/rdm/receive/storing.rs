//! Serves the peers that wait for room: grants them credit, and reads their offers into our own memory.
//!
//! The tcp provider stores unexpected messages. So programs run on it in which two ranks both send before they
//! receive, and they must not hang here.

use super::Receives;
use crate::protocol::Peer;
use crate::rdm::credit::{TCP_MESSAGES, grant_among};
use crate::rdm::message::GRANT;
use crate::rdm::{Host, RdmEndpoint};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, millis, seconds};

/// An offer's receive may be about to come, which would save a copy.
const PATIENCE: Duration = millis(1);
/// How often to look again at peers for which there was no room.
const RETRY: Duration = millis(100);
const WARN_AFTER: Duration = seconds(60);

#[derive(Default)]
pub struct Storing {
    pub look_at: Option<Instant>,
    /// Since when peers have waited, and nothing has changed.
    full_since: Option<Instant>,
    has_warned: bool,
}

impl Storing {
    /// Something has changed, so the next look is not left to `RETRY`.
    #[inline]
    pub fn look_soon(&mut self) {
        if self.full_since.take().is_some() {
            self.look_at = None;
        }
    }
}

impl Receives {
    #[inline]
    pub fn next_look(&self) -> Instant {
        if self.ledger.waiting.is_empty() || self.fetches.is_running() {
            NEVER
        } else {
            self.storing.look_at.unwrap_or(LONG_AGO)
        }
    }
}

impl<H: Host> RdmEndpoint<H> {
    pub fn on_ask(&self, peer: Peer) {
        let receives = &mut *self.receives.borrow_mut();
        if receives.ledger.on_ask(peer) { self.grant(peer) } else { receives.storing.look_soon() }
    }

    pub fn grant(&self, peer: Peer) {
        self.send_control(peer, GRANT, grant_among(self.av().map_or(0, |av| av.peer_count())) as u64);
    }

    /// The application polls in vain, and `next_look` has come.
    #[inline(never)]
    pub fn serve_waiting(&self, receives: &mut Receives, now: Instant) {
        if receives.storing.look_at.take().is_none() {
            receives.storing.look_at = Some(now + PATIENCE);
            self.sends.borrow_mut().has_refused = false;
            return;
        }
        let (mut waiting, mut has_served) = (std::mem::take(&mut receives.ledger.waiting), false);
        let is_refused = std::mem::take(&mut self.sends.borrow_mut().has_refused);
        waiting.retain(|&peer| {
            has_served |= self.serve(receives, peer, is_refused);
            let account = receives.ledger.account(peer);
            account.has_asked || !account.offers.is_empty()
        });
        let storing = &mut receives.storing;
        if has_served || waiting.is_empty() {
            storing.full_since = None;
        } else {
            storing.look_at = Some(now + RETRY);
            if now - *storing.full_since.get_or_insert(now) > WARN_AFTER && !storing.has_warned {
                storing.has_warned = true;
                log::warn!(
                    "this process has had no room for more unexpected messages for a minute. \
                     Their senders wait until it receives some."
                );
            }
        }
        receives.ledger.waiting = waiting;
    }

    /// Returns whether the peer got anything.
    fn serve(&self, receives: &mut Receives, peer: Peer, is_refused: bool) -> bool {
        let (mut has_served, mut is_awaited) = (false, None);
        if receives.ledger.account(peer).has_asked
            && (receives.ledger.can_make_room(peer, 0, || false)
                || (is_refused && receives.ledger.has_room_while_refused()))
        {
            (receives.ledger.account(peer).has_asked, has_served) = (false, true);
            self.grant(peer);
        }
        let offers = receives.ledger.account(peer).offers.iter().take(TCP_MESSAGES);
        for ((queue, serial), slot) in offers.map(|(&key, &slot)| (key, slot)).collect::<Vec<_>>() {
            let Receives { ledger, queues, .. } = receives;
            let len = queues[queue].unexpected.get_mut(slot).body.len();
            // Our own send may be part of a ring of ranks that all send first.
            let awaits =
                || self.sends.borrow().has_unfinished() || queues.iter().any(|it| it.posted.names(peer));
            if ledger.can_make_room(peer, len, || *is_awaited.get_or_insert_with(awaits))
                && self.store_unexpected(receives, queue, slot)
            {
                receives.ledger.account(peer).offers.remove(&(queue, serial));
                has_served = true;
            }
        }
        has_served
    }

    /// Returns false if there is no memory for the offer in `slot`.
    pub(super) fn store_unexpected(&self, receives: &mut Receives, queue: usize, slot: usize) -> bool {
        let message = receives.queues[queue].unexpected.get_mut(slot);
        let is_stored = self.store(&mut receives.fetches, message);
        if is_stored {
            receives.ledger.hold(message.source, message.body.len());
        }
        is_stored
    }
}
