//! Divides a rail's receive buffer among the peers that send to it.
//!
//! Senders with a backlog share it equally. Where there are too many for each share to be worth a
//! system call, they take turns.

use std::collections::VecDeque;

use super::application::Peer;
use super::path::{ETHERNET_PACKET, SMALLEST_PACKET};
use crate::link::BufferCost;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis};

/// So many have a turn at once that each has this many full frames, but never fewer than the least. Many small turns
/// keep links busy. Where ranks queue for cores, system calls are what costs, so a turn is a whole batch.
const TURN_FRAMES: u32 = 4;
const STARVED_TURN_FRAMES: u32 = 44;
const LEAST_TURNS: u32 = 3;
/// A turn ends after this many bytes if another sender waits.
const TURN_BYTES: u32 = 128 << 10;
/// It also ends if nothing comes for this many times what senders usually take to begin, within limits.
const RESPONSES_ALLOWED: u64 = 4;
const PATIENCE: (Duration, Duration) = (millis(8), millis(100));

/// A message of 16 KiB, with its headers. So much need not wait for a turn, unless many senders are active.
pub const EAGER_BYTES: u32 = 17 << 10;
/// Senders are counted as active in periods of this length, and each period counts half as much as the next.
const PERIOD: Duration = millis(100);
/// Our own paths may overdraw one buffer in this time, together. Peers that do the same then send us no more than that.
const OVERDRAFT_TIME: Duration = micros(250);

/// All that a path gets until it has carried data. Senders that start together are counted meanwhile.
pub fn first_credit(cost: BufferCost) -> u32 {
    4 * cost.of(SMALLEST_PACKET)
}

/// A path, as the queue for turns names it: the peer, and its rail.
pub type Claimant = (Peer, u8);

/// One path's part in the buffer.
pub struct Claim {
    is_counted: bool,
    has_carried_data: bool,
    /// It has a backlog, and no turn.
    is_waiting: bool,
    is_in_queue: bool,
    bytes_in_turn: u32,
    /// The last period in which it was active.
    period: u32,
    /// When its turn ends unless more comes; `NEVER` if it has none.
    expires_at: Instant,
    /// When it was called from the queue; `NEVER` once it has begun.
    called_at: Instant,
}

impl Default for Claim {
    fn default() -> Self {
        let (is_counted, has_carried_data, is_waiting, is_in_queue, bytes_in_turn) = Default::default();
        Claim {
            is_counted,
            has_carried_data,
            is_waiting,
            is_in_queue,
            bytes_in_turn,
            period: u32::MAX,
            expires_at: NEVER,
            called_at: NEVER,
        }
    }
}

impl Claim {
    pub fn expires_at(&self) -> Instant {
        self.expires_at
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    fn has_turn(&self) -> bool {
        self.expires_at != NEVER
    }
}

pub struct Credits {
    capacity: u32,
    cost: BufferCost,
    /// Paths that have ever greeted this rail, or carried data to it.
    senders: u32,
    /// Those that did so in this period, and what is remembered of earlier ones.
    active: [u32; 2],
    period: u32,
    period_end: Instant,
    overdrawn_until: Instant,
    turns: u32,
    most_turns: u32,
    is_starved: bool,
    queue: VecDeque<Claimant>,
    /// How long a sender that is called usually takes to begin.
    response: Duration,
}

impl Credits {
    pub fn new(capacity: u32, cost: BufferCost) -> Self {
        let mut credits = Credits {
            capacity,
            cost,
            senders: 0,
            active: [0; 2],
            period: 0,
            period_end: LONG_AGO,
            overdrawn_until: LONG_AGO,
            turns: 0,
            most_turns: 0,
            is_starved: false,
            queue: VecDeque::new(),
            response: Duration::ZERO,
        };
        credits.set_starved(false);
        credits
    }

    /// A greeting does not queue, as the data may take another rail.
    pub fn note_greeting(&mut self, claim: &mut Claim, backlog: bool, now: Instant) {
        self.count(claim, now);
        if backlog && !claim.has_turn() && !claim.is_waiting && self.has_free_turn() {
            self.extend_turn(claim, now);
        }
    }

    #[inline]
    pub fn note_data(&mut self, claim: &mut Claim, now: Instant) {
        self.count(claim, now);
        claim.has_carried_data = true;
        if claim.called_at != NEVER {
            let taken = now - std::mem::replace(&mut claim.called_at, NEVER);
            self.response = (7 * self.response + taken.min(PATIENCE.1)) / 8;
        }
    }

    /// The sender has more behind the `bytes` that have just come.
    #[inline]
    pub fn note_backlog(&mut self, claim: &mut Claim, claimant: Claimant, bytes: u32, now: Instant) {
        claim.bytes_in_turn = claim.bytes_in_turn.saturating_add(bytes);
        let goes_on = claim.has_turn() && (claim.bytes_in_turn < TURN_BYTES || self.queue.is_empty());
        if goes_on || self.has_free_turn() {
            return self.extend_turn(claim, now);
        }
        self.end_turn(claim);
        claim.is_waiting = true;
        if !std::mem::replace(&mut claim.is_in_queue, true) {
            self.queue.push_back(claimant);
        }
    }

    #[inline]
    fn count(&mut self, claim: &mut Claim, now: Instant) {
        self.senders += u32::from(!std::mem::replace(&mut claim.is_counted, true));
        self.advance(now);
        self.active[0] += u32::from(std::mem::replace(&mut claim.period, self.period) != self.period);
    }

    #[inline]
    fn advance(&mut self, now: Instant) {
        if now >= self.period_end {
            let skipped = (now - self.period_end) / PERIOD;
            self.active = [0, self.active[0].max(self.active[1] / 2) >> skipped.min(31)];
            (self.period, self.period_end) = (self.period.wrapping_add(1), now + PERIOD);
        }
    }

    /// Whether one of our paths may send `cost` without the credit for it.
    pub fn pay_overdraft(&mut self, cost: u32, now: Instant) -> bool {
        let until = self.overdrawn_until.max(now)
            + OVERDRAFT_TIME * u64::from(cost) / u64::from(self.capacity.max(1));
        let is_affordable = until <= now + OVERDRAFT_TIME && !self.is_starved;
        if is_affordable {
            self.overdrawn_until = until;
        }
        is_affordable
    }

    pub fn set_starved(&mut self, is_starved: bool) {
        let each = self.cost.of(ETHERNET_PACKET) * if is_starved { STARVED_TURN_FRAMES } else { TURN_FRAMES };
        self.is_starved = is_starved;
        self.most_turns = (self.capacity / each).max(LEAST_TURNS);
    }

    fn has_free_turn(&self) -> bool {
        self.turns < self.most_turns && self.queue.is_empty()
    }

    #[inline]
    fn extend_turn(&mut self, claim: &mut Claim, now: Instant) {
        if !claim.has_turn() {
            (self.turns, claim.is_waiting, claim.bytes_in_turn) = (self.turns + 1, false, 0);
        }
        let patience = if self.is_starved { PATIENCE.1 } else { RESPONSES_ALLOWED * self.response };
        claim.expires_at = now + patience.clamp(PATIENCE.0, PATIENCE.1);
    }

    /// The sender has sent all, or fallen silent. Returns whether it was last told to wait.
    #[inline]
    pub fn end_turn(&mut self, claim: &mut Claim) -> bool {
        self.turns -= u32::from(claim.has_turn());
        claim.expires_at = NEVER;
        std::mem::take(&mut claim.is_waiting)
    }

    /// Who to `call` next, if a turn is free.
    #[inline]
    pub fn next_in_queue(&mut self) -> Option<Claimant> {
        if self.turns < self.most_turns { self.queue.pop_front() } else { None }
    }

    /// Gives the turn, and returns true, if it is still wanted.
    pub fn call(&mut self, claim: &mut Claim, now: Instant) -> bool {
        claim.is_in_queue = false;
        let is_wanted = claim.is_waiting;
        if is_wanted {
            self.extend_turn(claim, now);
            claim.called_at = now;
        }
        is_wanted
    }

    /// Takes a path that has ended out of the count.
    pub fn forget(&mut self, claim: &mut Claim) {
        self.end_turn(claim);
        self.senders -= u32::from(std::mem::take(claim).is_counted);
    }

    /// The number of senders, as the nearest power of two below.
    #[inline]
    pub fn crowd(&self) -> u8 {
        self.senders.max(1).ilog2() as u8
    }

    /// Those whose turn it is split the buffer, and 0 tells a sender to wait for its own. One that has
    /// no backlog keeps what all could use at once, or one eager message if all that are active could.
    pub fn grant(&mut self, claim: &Claim, now: Instant) -> u32 {
        let sharers = if claim.has_turn() { self.turns } else { self.senders };
        let mut share = if claim.is_waiting { 0 } else { (self.capacity / sharers.max(1)).max(1) };
        let eager = (EAGER_BYTES / u32::from(SMALLEST_PACKET) + 3) * self.cost.of(SMALLEST_PACKET);
        if (1..eager).contains(&share) && !claim.has_turn() && !self.is_starved {
            self.advance(now);
            share = share.max(eager.min(self.capacity / self.active[0].max(self.active[1]).max(1)));
        }
        if claim.has_carried_data { share } else { share.min(first_credit(self.cost)) }
    }
}
