//! The sender's side of credit: what the peer has granted a path, and when the path may go beyond it.

use super::rtt::Rtt;
use crate::protocol::credit::{Credits, EAGER_BYTES};
use crate::time::{Duration, Instant, NEVER, micros, millis, nanos, seconds};

/// So much of a round trip is spent in the two hosts.
const HOST_TIME: Duration = micros(30);
/// After this long without data, a grant says nothing of how busy the peer is.
const LIFETIME: Duration = millis(500);
/// An overdraft that loses this many packets met a crowd, which is likely to form again.
const OVERFLOW_PACKETS: u32 = 3;
const OVERFLOW_MEMORY: Duration = seconds(15 * 60);

pub struct Grant {
    credit: u32,
    /// What is on the wire at any moment, and so takes no room in the peer's buffer.
    pipe: u32,
    is_overdrawn: bool,
    overdraft_at: Instant,
}

impl Grant {
    pub fn new(credit: u32) -> Self {
        Grant { credit, pipe: 0, is_overdrawn: false, overdraft_at: NEVER }
    }

    /// How much may be in flight.
    #[inline]
    pub fn window(&self) -> u32 {
        if self.credit == 0 { 0 } else { self.credit.saturating_add(self.pipe) }
    }

    #[inline]
    pub fn renew(&mut self, credit: u32, now: Instant) {
        self.credit = credit;
        if self.overdraft_at == NEVER {
            self.overdraft_at = now + LIFETIME;
        }
    }

    /// `load` was acknowledged in `total`, of which `network` was not spent in the peer's buffer. Queues on the
    /// way out count only as far as the path's length calls for, or credit would not keep them short.
    #[inline]
    pub fn measure_pipe(&mut self, load: u32, network: Duration, total: Duration, rtt: &Rtt) {
        let way_back = rtt.queueing() - rtt.outward_queueing();
        let transit = ((2 * rtt.base() + way_back) - 2 * HOST_TIME).min(network).min(total);
        let on_wire = u64::from(load) * transit / total.max(nanos(1));
        self.pipe = self.pipe.midpoint(on_wire as u32);
    }

    #[inline]
    pub fn forget_pipe(&mut self) {
        self.pipe = 0;
    }

    #[inline]
    pub fn note_data(&mut self, now: Instant) {
        self.overdraft_at = self.overdraft_at.max(now + LIFETIME);
    }

    /// Lets a short flight of `len` bytes, which cost `needed`, leave whole if the grant is too old to forbid it. The part of a
    /// crowded peer's buffer that no credit covers is there to let a flight finish too, which saves a round trip.
    #[inline]
    pub fn begin_flight(
        &mut self,
        len: u64,
        needed: u32,
        is_crowded: bool,
        rail: &mut Credits,
        now: Instant,
    ) {
        let window = self.window();
        self.is_overdrawn = needed > window
            && len <= EAGER_BYTES.into()
            && now >= self.overdraft_at
            && rail.pay_overdraft(needed, now);
        if self.is_overdrawn || (is_crowded && needed > window && needed - window <= window / 3) {
            (self.credit, self.pipe) = (needed, 0);
        }
    }

    pub fn note_loss(&mut self, packets: u32, now: Instant) {
        if self.is_overdrawn && packets >= OVERFLOW_PACKETS {
            self.overdraft_at = now + OVERFLOW_MEMORY;
        }
    }
}
