//! Back-pressure: a message is sent unasked only on credit, which its receiver grants while it has room.
//!
//! A sender asks for more before it runs out. Without credit it offers its messages, and refuses injects.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ofi::av::remove_and_trim;
use crate::protocol::Peer;

/// About what a message costs its holder beside its bytes.
pub const OVERHEAD: usize = 256;
/// What is stored for all peers together. One connection of the tcp provider holds 64 messages and its socket
/// buffers, which Linux lets grow to 4 MiB and 32 MiB.
const CAP: usize = 40 << 20;
/// What is stored for each peer even so, while the application waits. A connection that has not grown holds less.
const PEER_FLOOR: usize = 8 << 20;
/// The cap while our own short injects are refused, since a ring of such ranks would never get to its receives.
/// The tcp provider queues those without limit, but would need over 10 GiB for as many.
const CAP_WHILE_REFUSED: usize = 8 * CAP;
/// The tcp provider stores this many messages of each peer, whatever their size.
pub const TCP_MESSAGES: usize = 64;
/// A grant is an equal share of this, within the limits below.
const ALL_GRANTS: usize = 16 << 20;
const LARGEST_GRANT: usize = 8 << 20;
const LEAST_GRANT: usize = 256 << 10;

pub fn grant_among(peers: usize) -> usize {
    (ALL_GRANTS / peers.max(1)).clamp(LEAST_GRANT, LARGEST_GRANT)
}

/// The sender's side.
pub struct Credit {
    spent: u64,
    limit: u64,
    /// It asks once it has spent this much.
    ask_at: u64,
    /// What it had spent at its last ask. The grant counts from there.
    asked_at: u64,
}

impl Credit {
    /// The first grant is taken for granted, which saves a round trip.
    pub fn new(peers: usize) -> Credit {
        let limit = grant_among(peers) as u64;
        Credit { spent: 0, limit, ask_at: limit / 4, asked_at: 0 }
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.spent < self.limit
    }

    #[inline(always)]
    pub fn should_ask(&self) -> bool {
        self.spent >= self.ask_at
    }

    #[inline(always)]
    pub fn spend(&mut self, len: usize) {
        self.spent += (len + OVERHEAD) as u64;
    }

    pub fn note_ask(&mut self) {
        (self.asked_at, self.ask_at) = (self.spent, u64::MAX);
    }

    pub fn on_grant(&mut self, amount: u64) {
        self.limit = self.asked_at.saturating_add(amount);
        self.ask_at = self.asked_at.saturating_add(amount / 4);
    }
}

/// The receiver's side, for one peer.
#[derive(Default)]
pub struct Account {
    bytes: usize,
    messages: usize,
    pub has_asked: bool,
    /// The slots of the unexpected offers that may be stored, by their queue and their order of arrival.
    pub offers: BTreeMap<(usize, u64), usize>,
}

/// The unexpected messages whose bytes we hold.
#[derive(Default)]
pub struct Ledger {
    total: usize,
    accounts: FxHashMap<Peer, Account>,
    /// Those that may have an ask or an offer that waits for room.
    pub waiting: FxHashSet<Peer>,
}

impl Ledger {
    #[inline]
    pub fn account(&mut self, peer: Peer) -> &mut Account {
        self.accounts.entry(peer).or_default()
    }

    #[inline]
    pub fn hold(&mut self, peer: Peer, len: usize) {
        self.total += len + OVERHEAD;
        let account = self.account(peer);
        (account.bytes, account.messages) = (account.bytes + len + OVERHEAD, account.messages + 1);
    }

    /// Returns whether the peer's ask is now to be granted: there is room, or we hold nothing of its.
    #[inline]
    pub fn release(&mut self, peer: Peer, len: usize) -> bool {
        self.total -= len + OVERHEAD;
        let (has_room, account) = (self.has_room(0), self.account(peer));
        (account.bytes, account.messages) = (account.bytes - len - OVERHEAD, account.messages - 1);
        (has_room || account.messages == 0) && std::mem::take(&mut account.has_asked)
    }

    /// Returns whether to grant it now.
    pub fn on_ask(&mut self, peer: Peer) -> bool {
        let is_granted = self.has_room(0) || self.account(peer).messages == 0;
        if !is_granted {
            self.account(peer).has_asked = true;
            self.waiting.insert(peer);
        }
        is_granted
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        len < CAP.saturating_sub(self.total)
    }

    /// As `has_room`, while the application waits. `awaits_peer`: it may be waiting for what the peer does next.
    pub fn can_make_room(&mut self, peer: Peer, len: usize, awaits_peer: impl FnOnce() -> bool) -> bool {
        let Account { bytes, messages, .. } = *self.account(peer);
        self.has_room(len)
            || len < PEER_FLOOR.saturating_sub(bytes)
            || (messages < TCP_MESSAGES && awaits_peer())
    }

    pub fn has_room_while_refused(&self) -> bool {
        self.total < CAP_WHILE_REFUSED
    }

    pub fn askers(&self) -> impl Iterator<Item = Peer> {
        self.accounts.iter().filter(|(_, account)| account.has_asked).map(|(&peer, _)| peer)
    }

    pub fn has_messages_of(&self, peer: Peer) -> bool {
        self.accounts.get(&peer).is_some_and(|account| account.messages > 0)
    }

    pub fn forget(&mut self, peer: Peer) {
        remove_and_trim(&mut self.accounts, peer);
        self.waiting.remove(&peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = (16 << 10) - OVERHEAD;

    /// Sends until the credit is gone for good. Returns how much is then held for the peer.
    fn flood(ledger: &mut Ledger, peer: Peer, is_waiting: bool) -> usize {
        let mut credit = Credit::new(1000);
        while credit.has_room() {
            if credit.should_ask() {
                credit.note_ask();
                if ledger.on_ask(peer) || (is_waiting && ledger.can_make_room(peer, 0, || false)) {
                    credit.on_grant(LARGEST_GRANT as u64);
                }
            }
            credit.spend(LEN);
            ledger.hold(peer, LEN);
        }
        ledger.account(peer).bytes
    }

    #[test]
    fn peers_share_the_cap_and_have_their_floors_only_while_the_application_waits() {
        let ledger = &mut Ledger::default();
        assert!((CAP..=CAP + LARGEST_GRANT).contains(&flood(ledger, Peer(1), true)));
        assert!((PEER_FLOOR..=PEER_FLOOR + LARGEST_GRANT).contains(&flood(ledger, Peer(2), true)));
        assert_eq!(flood(ledger, Peer(3), false), LEAST_GRANT);
    }

    #[test]
    fn a_peer_whose_messages_are_taken_does_not_suffer_for_another() {
        let ledger = &mut Ledger::default();
        flood(ledger, Peer(1), false);
        let count = flood(ledger, Peer(2), false) / (LEN + OVERHEAD);
        assert_eq!((1..=count).find(|_| ledger.release(Peer(2), LEN)), Some(count));
        assert!(ledger.on_ask(Peer(2)));
    }

    #[test]
    fn only_an_awaited_peer_has_messages_of_any_size_stored() {
        let ledger = &mut Ledger::default();
        assert!(!ledger.can_make_room(Peer(1), CAP, || false));
        while ledger.can_make_room(Peer(1), CAP, || true) {
            ledger.hold(Peer(1), CAP);
        }
        assert_eq!(ledger.account(Peer(1)).messages, TCP_MESSAGES);
    }
}
