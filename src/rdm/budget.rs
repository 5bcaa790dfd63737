//! The receiver's side of the senders' windows: one budget for the unexpected messages of all peers.
//!
//! While they fit it, whatever a sender asks to have confirmed is confirmed. Those beyond it stay
//! charged to their sender's window until receives take as much of that sender's.
#![forbid(unsafe_code)]

use rustc_hash::{FxHashMap, FxHashSet};

use super::windows::SMALLEST_WINDOW;
use crate::protocol::Peer;
use crate::protocol::time::{MILLISECOND, NEVER, Nanos, SECOND};

pub const BUDGET: usize = 8 << 20;
/// How fast a limit gives way, in bytes a second, where it may be all that holds a program up.
pub const GIVE_RATE: u64 = 16 << 20;
const RAISE_INTERVAL: Nanos = 100 * MILLISECOND;
const RAISE: usize = (GIVE_RATE * RAISE_INTERVAL / SECOND) as usize;
/// Less is not worth a packet while more will follow.
const LEAST_CONFIRMED: usize = SMALLEST_WINDOW / 4;

#[derive(Default)]
struct PendingUpdate {
    asked: usize,
    withheld: usize,
}

#[derive(Default)]
pub struct UnexpectedBudget {
    held: usize,
    /// Only for peers with something withheld.
    pending: FxHashMap<Peer, PendingUpdate>,
}

impl UnexpectedBudget {
    #[inline]
    pub fn hold(&mut self, peer: Peer, cost: usize) {
        self.held += cost;
        if self.held > BUDGET && cost > 0 {
            self.pending.entry(peer).or_default().withheld += cost;
        }
    }

    #[inline]
    pub fn release(&mut self, peer: Peer, cost: usize, mut confirm: impl FnMut(Peer, usize)) {
        self.held -= cost;
        if self.pending.is_empty() {
            return;
        }
        if self.held <= BUDGET / 2 {
            let pending = std::mem::take(&mut self.pending).into_iter();
            pending
                .filter(|(_, update)| update.asked > 0)
                .for_each(|(peer, update)| confirm(peer, update.asked));
        } else if let Some(update) = self.pending.get_mut(&peer) {
            update.withheld = update.withheld.saturating_sub(cost);
            self.on_ask(peer, 0, confirm);
        }
    }

    pub fn on_ask(&mut self, peer: Peer, amount: usize, mut confirm: impl FnMut(Peer, usize)) {
        let mut update = self.pending.remove(&peer).unwrap_or_default();
        update.asked = update.asked.saturating_add(amount);
        let free = update.asked.saturating_sub(update.withheld);
        if free >= LEAST_CONFIRMED || (free > 0 && update.withheld == 0) {
            update.asked -= free;
            confirm(peer, free);
        }
        if update.withheld > 0 {
            self.pending.insert(peer, update);
        }
    }

    pub fn holds_back(&self, peer: Peer) -> bool {
        self.pending.contains_key(&peer)
    }
}

/// Senders that cannot inject, and may have yet to send what the application waits for.
#[derive(Default)]
pub struct BlockedSenders {
    peers: FxHashSet<Peer>,
    since: Option<Nanos>,
    /// Since then the application has received something.
    has_progressed: bool,
}

impl BlockedSenders {
    pub fn add(&mut self, peer: Peer) {
        self.peers.insert(peer);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    #[inline]
    pub fn note_progress(&mut self) {
        self.has_progressed = true;
    }

    pub fn next_answer(&self) -> Nanos {
        if self.is_empty() { NEVER } else { self.since.map_or(0, |since| since + RAISE_INTERVAL) }
    }

    /// Shares out `GIVE_RATE` after each interval in which the application was stuck.
    pub fn answer(&mut self, now: Nanos, mut raise: impl FnMut(Peer, usize)) {
        if self.since.is_some_and(|since| now < since + RAISE_INTERVAL) {
            return;
        }
        let is_stuck = !std::mem::take(&mut self.has_progressed);
        if self.since.replace(now).is_some() && is_stuck {
            let peers = std::mem::take(self).peers;
            peers.iter().for_each(|&peer| raise(peer, RAISE.div_ceil(peers.len())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COST: usize = LEAST_CONFIRMED;

    /// Holds one message and asks for it. Returns what was confirmed.
    fn arrive(budget: &mut UnexpectedBudget, peer: u64) -> usize {
        let mut confirmed = 0;
        budget.hold(Peer(peer), COST);
        budget.on_ask(Peer(peer), COST, |_, amount| confirmed += amount);
        confirmed
    }

    #[test]
    fn all_peers_share_one_budget_and_get_back_all_that_they_asked() {
        let (mut budget, peers) = (UnexpectedBudget::default(), 1..=1000);
        let mut confirmed: usize = peers.clone().map(|peer| arrive(&mut budget, peer)).sum();
        assert_eq!(confirmed, BUDGET);
        peers.for_each(|peer| budget.release(Peer(peer), COST, |_, amount| confirmed += amount));
        assert_eq!((confirmed, budget.held, budget.pending.len()), (1000 * COST, 0, 0));
    }

    #[test]
    fn blocked_senders_share_one_rate_and_only_while_the_application_is_stuck() {
        let (mut blocked, mut raised) = (BlockedSenders::default(), Vec::new());
        [1, 2].map(Peer).into_iter().for_each(|peer| blocked.add(peer));
        for (step, has_progressed) in [false, true, false].into_iter().enumerate() {
            assert_eq!(raised, []);
            if has_progressed {
                blocked.note_progress();
            }
            blocked.answer(step as Nanos * RAISE_INTERVAL, |_, amount| raised.push(amount));
        }
        assert_eq!(raised, [RAISE.div_ceil(2); 2]);
        assert!(blocked.is_empty());
    }

    #[test]
    fn a_peer_whose_messages_are_taken_does_not_suffer_for_another() {
        let (mut budget, mut confirmed) = (UnexpectedBudget::default(), Vec::new());
        while arrive(&mut budget, 1) > 0 {}
        assert_eq!(arrive(&mut budget, 2), 0);
        budget.release(Peer(2), COST, |peer, amount| confirmed.push((peer, amount)));
        budget.on_ask(Peer(2), 7, |peer, amount| confirmed.push((peer, amount)));
        assert_eq!(confirmed, [(Peer(2), COST), (Peer(2), 7)]);
        assert!(budget.holds_back(Peer(1)) && !budget.holds_back(Peer(2)));
    }
}
