//! How much a sender may send to a peer unasked, and what it does beyond that.
//!
//! Each eager message is charged to the peer's window, until the peer confirms that it does not mind
//! holding it. With the window full a message is offered instead, and waits in its sender's buffer.
//! An inject has no such buffer, so it is refused. But MPICH injects in `MPI_Isend` too, which must
//! return whatever the receiver does. So the sender may overdraw: it keeps a copy, and offers that.
//! At the overdraft's limit it reports being blocked, and a peer that polls but takes nothing raises the limit.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

use crate::ofi::av::remove_and_trim;
use crate::protocol::Peer;
use crate::protocol::time::{MILLISECOND, Nanos};

/// About what a message costs its holder beside its bytes.
pub const OVERHEAD: usize = 256;
/// Each sender takes an equal share of this, going by its own address vector.
const ALL_WINDOWS: usize = 16 << 20;
const LARGEST_WINDOW: usize = 8 << 20;
pub const SMALLEST_WINDOW: usize = 256 << 10;
/// A peer that is merely slower makes room within this time, and eager messages suit it better than offers.
const GRACE: Nanos = 5 * MILLISECOND;
/// What may be injected beyond the window after that.
const OVERDRAFT: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendProtocol {
    Eager,
    Rendezvous,
    Refused,
}

pub struct EagerWindow {
    size: usize,
    unconfirmed: usize,
    /// The part of that for which we have yet to ask.
    unasked: usize,
    /// The cost of the copies on offer.
    copied: usize,
    overdraft_limit: usize,
    /// When an inject was first refused, since the peer last made room.
    refused_at: Option<Nanos>,
    has_reported_blocked: bool,
}

impl EagerWindow {
    fn new(peers: usize) -> EagerWindow {
        let size = EagerWindow::size_among(peers);
        EagerWindow {
            size,
            unconfirmed: 0,
            unasked: 0,
            copied: 0,
            overdraft_limit: OVERDRAFT,
            refused_at: None,
            has_reported_blocked: false,
        }
    }

    fn size_among(peers: usize) -> usize {
        (ALL_WINDOWS / peers.max(1)).clamp(SMALLEST_WINDOW, LARGEST_WINDOW)
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.unconfirmed < self.size
    }

    #[inline(always)]
    pub fn should_ask(&self) -> bool {
        self.unasked >= self.size / 4
    }

    /// Returns the amount to have confirmed.
    pub fn ask(&mut self, peers: usize) -> usize {
        self.size = EagerWindow::size_among(peers);
        std::mem::take(&mut self.unasked)
    }

    #[inline(always)]
    pub fn charge(&mut self, len: usize) {
        self.unconfirmed += len + OVERHEAD;
        self.unasked += len + OVERHEAD;
    }

    pub fn confirm(&mut self, amount: usize) {
        self.note_relief();
        self.unconfirmed = self.unconfirmed.saturating_sub(amount);
    }

    pub fn add_copy(&mut self, len: usize) {
        self.copied += len + OVERHEAD;
    }

    pub fn remove_copy(&mut self, len: usize) {
        self.note_relief();
        self.copied = self.copied.saturating_sub(len + OVERHEAD);
    }

    /// The room that the peer has made may be used again, however deep the overdraft.
    fn note_relief(&mut self) {
        (self.overdraft_limit, self.refused_at) = (self.overdraft().max(OVERDRAFT), None);
    }

    fn overdraft(&self) -> usize {
        self.unconfirmed.saturating_sub(self.size) + self.copied
    }

    fn is_overdrawn(&self) -> bool {
        self.overdraft() >= self.overdraft_limit
    }

    /// Whether to send `BLOCKED` now, after a refusal.
    pub fn report_blocked(&mut self, now: Nanos) -> bool {
        let has_waited = self.refused_at.is_some_and(|refused_at| now >= refused_at + GRACE);
        has_waited && self.is_overdrawn() && !std::mem::replace(&mut self.has_reported_blocked, true)
    }

    pub fn raise_limit(&mut self, amount: usize) {
        (self.overdraft_limit, self.has_reported_blocked) =
            (self.overdraft_limit.saturating_add(amount), false);
    }

    /// For an inject that finds no room. `is_mutual`: we hold the peer back too, so neither would get to its receives.
    pub fn protocol_when_full(&mut self, len: usize, is_mutual: bool, now: Nanos) -> SendProtocol {
        let waited = now - *self.refused_at.get_or_insert(now);
        if !is_mutual && (waited < GRACE || self.is_overdrawn()) {
            SendProtocol::Refused
        } else if len <= OVERHEAD {
            // An offer would cost the peer as much.
            SendProtocol::Eager
        } else {
            SendProtocol::Rendezvous
        }
    }
}

#[derive(Default)]
pub struct EagerWindows(FxHashMap<Peer, EagerWindow>);

impl EagerWindows {
    #[inline(always)]
    pub fn of(&mut self, peer: Peer, peers: impl FnOnce() -> usize) -> &mut EagerWindow {
        self.0.entry(peer).or_insert_with(|| EagerWindow::new(peers()))
    }

    pub fn existing(&mut self, peer: Peer) -> Option<&mut EagerWindow> {
        self.0.get_mut(&peer)
    }

    pub fn forget(&mut self, peer: Peer) {
        remove_and_trim(&mut self.0, peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::time::SECOND;

    const LEN: usize = (16 << 10) - OVERHEAD;

    fn full() -> EagerWindow {
        let mut window = EagerWindow::new(4);
        while window.has_room() {
            window.charge(LEN);
        }
        window
    }

    /// Injects until it is refused, and returns the cost of the copies that it made.
    fn copy_at(window: &mut EagerWindow, now: Nanos) -> usize {
        let before = window.copied;
        while window.protocol_when_full(LEN, false, now) == SendProtocol::Rendezvous {
            window.add_copy(LEN);
        }
        window.copied - before
    }

    #[test]
    fn only_the_peer_raises_the_limit() {
        let mut window = full();
        assert_eq!([0, GRACE - 1, GRACE, SECOND].map(|now| copy_at(&mut window, now)), [0, 0, OVERDRAFT, 0]);
        for _ in 0..2 {
            assert_eq!([SECOND; 2].map(|now| window.report_blocked(now)), [true, false]);
            window.raise_limit(1 << 20);
            assert_eq!(copy_at(&mut window, SECOND), 1 << 20);
        }
    }

    #[test]
    fn a_slow_peer_holds_the_sender_to_its_pace() {
        let mut window = full();
        copy_at(&mut window, 0);
        copy_at(&mut window, GRACE);
        for now in (1..100).map(|step| step * SECOND) {
            window.remove_copy(LEN);
            assert_eq!([now, now + GRACE].map(|now| copy_at(&mut window, now)), [0, LEN + OVERHEAD]);
        }
    }

    #[test]
    fn two_that_hold_each_other_back_do_not_wait() {
        assert_eq!(
            [LEN, 8].map(|len| full().protocol_when_full(len, true, 0)),
            [SendProtocol::Rendezvous, SendProtocol::Eager]
        );
    }

    #[test]
    fn windows_shrink_as_peers_multiply() {
        for peers in 1..=ALL_WINDOWS / SMALLEST_WINDOW {
            assert!(peers * EagerWindow::new(peers).size <= ALL_WINDOWS);
        }
    }
}
