//! Divides a rail's socket buffer among the peers that send to it.

use super::sizing::SMALLEST_PACKET;
use super::time::{MILLISECOND, Nanos};

/// A peer counts as busy for this long after it last reported a backlog, or at most twice that.
const EPOCH: Nanos = 4 * MILLISECOND;

/// About what Linux charges a socket buffer for a datagram of `size` bytes. Credit and the congestion
/// window are both counted in this unit.
#[inline]
pub const fn charge(size: u16) -> u32 {
    size as u32 + size as u32 / 8 + 704
}

/// All that a path gets until it has carried data. Senders that start together are counted meanwhile.
pub const FIRST_CREDIT: u32 = 4 * charge(SMALLEST_PACKET);

/// One path's part in the count of senders.
#[derive(Default)]
pub struct Claim {
    /// 0 until the path is counted as a sender.
    epoch: u32,
    has_carried_data: bool,
    backlog: bool,
}

pub struct Credits {
    capacity: u32,
    /// Paths that have ever greeted this rail, or carried data to it.
    senders: u32,
    epoch: u32,
    epoch_end: Nanos,
    /// Paths that reported a backlog in the last epoch, and in this one.
    busy: [u32; 2],
}

impl Credits {
    pub fn new(socket_buffer: usize) -> Self {
        // Linux returns read datagrams' memory to the buffer a quarter at a time.
        let capacity = u32::try_from(socket_buffer / 4 * 3).unwrap_or(u32::MAX);
        Credits { capacity, senders: 0, epoch: 2, epoch_end: 0, busy: [0; 2] }
    }

    #[inline]
    pub fn note_segment(&mut self, claim: &mut Claim, backlog: bool, now: Nanos) {
        claim.has_carried_data = true;
        self.note_sender(claim, backlog, now);
    }

    #[inline]
    pub fn note_sender(&mut self, claim: &mut Claim, backlog: bool, now: Nanos) {
        if now >= self.epoch_end {
            let is_recent = now < self.epoch_end + EPOCH;
            self.busy = [if is_recent { self.busy[1] } else { 0 }, 0];
            (self.epoch, self.epoch_end) = (self.epoch.checked_add(1).unwrap_or(2), now + EPOCH);
        }
        if claim.epoch == 0 {
            (claim.epoch, self.senders) = (1, self.senders + 1);
        }
        claim.backlog = backlog;
        if backlog && claim.epoch != self.epoch {
            claim.epoch = self.epoch;
            self.busy[1] += 1;
        }
    }

    /// Takes a path that has ended out of the count.
    pub fn forget(&mut self, claim: &mut Claim) {
        self.senders -= u32::from(std::mem::take(claim).epoch != 0);
    }

    /// Busy senders split the buffer. One that has run dry keeps only what all could use at once,
    /// so stale credit does not flood the socket when many start together.
    pub fn grant(&self, claim: &Claim) -> u32 {
        let sharers = if claim.backlog { self.busy[0].max(self.busy[1]) } else { self.senders };
        let share = self.capacity / sharers.max(1);
        if claim.has_carried_data { share } else { share.min(FIRST_CREDIT) }
    }
}
