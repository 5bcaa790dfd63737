//! Which link takes what is more than a packet, while both work.
//!
//! The link that costs the processor less does, which is mostly TCP. Once that keeps meeting losses or queues, the
//! network is the limit, and datagrams get a term. If they fall behind the rate that TCP had, TCP gets a term instead.

use crate::link::Status;
use crate::protocol::rate::Rate;
use crate::time::{Duration, Instant, NEVER, micros, millis, nanos, seconds};

/// TCP loses the traffic at this much trouble. Each sign adds one unit, and each byte that it carries takes one off.
const TROUBLE_UNIT: u64 = 8 << 20;
const MOST_TROUBLE: u64 = 2 * TROUBLE_UNIT;
/// Each term that follows closely on another is four times as long.
const TERMS: (Duration, Duration) = (millis(200), seconds(20));
/// The kernel is asked for its counts once both of these have passed.
const STATUS_INTERVAL: Duration = millis(1);
const STATUS_BYTES: u64 = 64 << 10;
/// A smaller flight's round trip is mostly the peer's wait for a reply to carry its ACK.
const QUEUE_FLIGHT: u64 = 128 << 10;
const QUEUE_THRESHOLD: Duration = micros(300);
/// A sender that paces itself, as BBR does, keeps the queue in its own socket.
const MOST_HELD_BACK: u64 = 64 << 10;
/// Rates are measured while this much is unacknowledged.
const BUSY_FLIGHT: u64 = 32 << 10;
/// A longer wait for an ACK is the peer's absence, and counts as only this.
const LONGEST_WAIT: Duration = millis(2);
/// The rate is that of about this much time.
const RATE_MEMORY: Duration = millis(15);
/// A chunk is about this much time at TCP's rate, within limits.
const CHUNK_TIME: Duration = millis(1);
const CHUNKS: (u64, u64) = (256 << 10, 4 << 20);
const PUSH_TIME: Duration = micros(500);
/// Datagrams may be slower by a fifth, since they spare the network's queues. They may fall behind that by as much
/// as TCP carries in this time, which covers a few absences of the peer.
const LEEWAY: Duration = millis(8);
const LEAST_LEEWAY: u64 = 2 << 20;

pub struct Choice {
    /// What waits is a long message, and its rail sends those more cheaply in datagrams.
    pub datagrams_cost_less: bool,
    trouble: u64,
    term: Duration,
    term_ends_at: Instant,
    is_datagrams_term: bool,
    status_at: Instant,
    written_since_status: u64,
    losses: u32,
    tcp_rate: Rate,
    shortfall: u64,
    /// How much had been acknowledged at the last measurement, and when, if the link was busy then.
    acked: u64,
    busy_at: Instant,
}

impl Default for Choice {
    fn default() -> Self {
        let (trouble, term, term_ends_at, is_datagrams_term, status_at, losses) = Default::default();
        let (shortfall, acked) = Default::default();
        Choice {
            datagrams_cost_less: false,
            trouble,
            term,
            term_ends_at,
            is_datagrams_term,
            status_at,
            written_since_status: 0,
            losses,
            tcp_rate: Rate::assume(0, CHUNK_TIME / 4),
            shortfall,
            acked,
            busy_at: NEVER,
        }
    }
}

impl Choice {
    #[inline]
    pub fn prefers_datagrams(&self, now: Instant) -> bool {
        if now < self.term_ends_at { self.is_datagrams_term } else { self.datagrams_cost_less }
    }

    /// The kernel's counts start over with each connection, and what came between two says nothing of TCP's rate.
    pub fn note_new_connection(&mut self) {
        (self.losses, self.busy_at) = (0, NEVER);
    }

    /// The most to give TCP in one record. The end of each costs a short packet, and a long one holds up the other lane.
    #[inline]
    pub fn largest_chunk(&self) -> usize {
        self.tcp_rate.amount_in(CHUNK_TIME).clamp(CHUNKS.0, CHUNKS.1) as usize
    }

    /// The peer's get waits behind our push. On a slow network the two directions would so take turns.
    #[inline]
    pub fn longest_push(&self) -> usize {
        self.tcp_rate.amount_in(PUSH_TIME) as usize
    }

    /// TCP has taken `len` more bytes. `status` is asked now and then.
    #[inline]
    pub fn note_written(&mut self, len: u64, status: impl FnOnce() -> Status, now: Instant) {
        if now < self.term_ends_at {
            return;
        }
        self.trouble = self.trouble.saturating_sub(len);
        if self.trouble == 0 {
            self.term = Duration::ZERO;
        }
        self.written_since_status += len;
        if now >= self.status_at + STATUS_INTERVAL && self.written_since_status >= STATUS_BYTES {
            let Status { losses, queueing, held_back, undelivered, .. } = status();
            let is_queued = undelivered >= QUEUE_FLIGHT && queueing >= QUEUE_THRESHOLD;
            if losses > self.losses || is_queued || held_back >= MOST_HELD_BACK {
                self.note_trouble(now);
            }
            (self.status_at, self.written_since_status, self.losses) = (now, 0, losses.max(self.losses));
        }
    }

    pub fn note_trouble(&mut self, now: Instant) {
        if now < self.term_ends_at {
            return;
        }
        self.trouble += TROUBLE_UNIT;
        if self.trouble > MOST_TROUBLE {
            self.term = (4 * self.term).clamp(TERMS.0, TERMS.1);
            (self.term_ends_at, self.is_datagrams_term) = (now + self.term, true);
            (self.trouble, self.shortfall) = (MOST_TROUBLE, 0);
        }
    }

    /// Call whenever either count may have changed. `acked` is all that the peer has ever acknowledged.
    #[inline]
    pub fn measure(&mut self, acked: u64, unacked: u64, now: Instant) {
        let bytes = acked - std::mem::replace(&mut self.acked, acked);
        if self.busy_at != NEVER {
            self.sample(bytes, (now - self.busy_at).min(LONGEST_WAIT), now);
        }
        self.busy_at = if unacked >= BUSY_FLIGHT { now } else { NEVER };
    }

    fn sample(&mut self, bytes: u64, time: Duration, now: Instant) {
        if !self.prefers_datagrams(now) {
            return self.tcp_rate.sample(bytes, time, RATE_MEMORY / time.max(nanos(1)));
        }
        self.shortfall = (self.shortfall + self.tcp_rate.amount_in(time) * 4 / 5).saturating_sub(bytes);
        if self.shortfall > self.tcp_rate.amount_in(LEEWAY).max(LEAST_LEEWAY) {
            let term = if now < self.term_ends_at { self.term } else { TERMS.1 };
            (self.term_ends_at, self.is_datagrams_term, self.shortfall) = (now + term, false, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Streams for 10 s at each link's rate, in bytes a microsecond. Returns the datagrams' share of the time.
    fn datagrams_share(tcp_rate: u64, udp_rate: u64, bytes_between_losses: u64) -> f64 {
        let (mut choice, mut acked, mut by_tcp, mut steps) = (Choice::default(), 0, 0, 0);
        for now in (1..=100_000).map(|step| Instant::at(step * micros(100))) {
            if choice.prefers_datagrams(now) {
                (acked, steps) = (acked + 100 * udp_rate, steps + 1);
            } else {
                (acked, by_tcp) = (acked + 100 * tcp_rate, by_tcp + 100 * tcp_rate);
                let status =
                    || Status { losses: (by_tcp / bytes_between_losses) as u32, ..Status::default() };
                choice.note_written(100 * tcp_rate, status, now);
            }
            choice.measure(acked, BUSY_FLIGHT, now);
        }
        f64::from(steps) / 100_000.0
    }

    #[test]
    fn rare_losses_leave_the_traffic_with_tcp() {
        assert_eq!(datagrams_share(1000, 1000, 50 << 20), 0.0);
    }

    #[test]
    fn datagrams_take_a_lossy_network_unless_they_are_much_slower() {
        assert!(datagrams_share(1000, 900, 1 << 20) > 0.99);
        assert!(datagrams_share(1000, 400, 1 << 20) < 0.01);
    }
}
