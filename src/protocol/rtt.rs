//! A path's round-trip time, with the network's part kept apart from the peer's own slowness.

use super::acks::ACK_DELAY;
use super::time::{MICROSECOND, MILLISECOND, Nanos, SECOND};

/// The probe timeout before anything is known.
const FIRST_TIMEOUT: Nanos = MILLISECOND;
/// Scheduling noise that a steady path's variance does not show.
const JITTER: Nanos = 8 * MICROSECOND;
const LONGEST_PEER_DELAY: Nanos = 2 * MILLISECOND;
/// The unloaded time is forgotten after one to two of these, in case the route has changed.
const BASE_LIFETIME: Nanos = 10 * SECOND;
/// Two hosts' clocks differ in speed by less than one part in this many.
const DRIFT: Nanos = 5000;

#[derive(Default)]
pub struct Rtt {
    /// 0 until the first sample.
    smoothed: Nanos,
    variance: Nanos,
    /// How long the peer usually takes to answer.
    peer_delay: Nanos,
    /// The longest that it has taken lately, as of `sampled_at`.
    peak_peer_delay: Nanos,
    sampled_at: Nanos,
    latest: [Nanos; 2],
    /// How much of each of those was spent in queues on the way out.
    outward: [Nanos; 2],
    /// What a one-way sample is without queues.
    one_way_base: u32,
    /// The least sample of the last period, and of this one.
    base: [Nanos; 2],
    period_end: Nanos,
}

impl Rtt {
    /// `total` ran from a packet's departure to its ACK's arrival, and the peer held it for `held`.
    /// `one_way` is its arrival by the peer's clock, less its departure by ours.
    pub fn sample(&mut self, total: Nanos, held: Nanos, one_way: u32, now: Nanos) {
        let (network, elapsed) = (total.saturating_sub(held).max(1), now.saturating_sub(self.sampled_at));
        if self.smoothed == 0 {
            (self.smoothed, self.variance) = (network, network / 2);
            (self.latest, self.base) = ([network; 2], [network; 2]);
        }
        // One descheduled process must not slow the next recovery, so rises are believed gradually.
        let believed = network.min(4 * self.smoothed + 4 * JITTER);
        self.variance = (3 * self.variance + self.smoothed.abs_diff(believed)) / 4;
        self.smoothed = (7 * self.smoothed + believed) / 8;
        self.peer_delay =
            (3 * self.peer_delay + held.min(2 * self.peer_delay + ACK_DELAY).min(LONGEST_PEER_DELAY)) / 4;
        (self.peak_peer_delay, self.sampled_at) = (held.max(self.peak_peer_delay(now) / 4 * 3), now);
        self.latest = [self.latest[1], network];
        if now >= self.period_end {
            (self.base, self.period_end) = ([self.base[1], network], now + BASE_LIFETIME);
        }
        self.base[1] = self.base[1].min(network);
        // The clocks' offset is unknown, but the way out has between none and all of the queueing, and each
        // sample that meets a bound corrects it. What drift may have done counts against the way out.
        let measured = i64::from(one_way.wrapping_sub(self.one_way_base) as i32) + (elapsed / DRIFT) as i64;
        let outward = (measured.max(0) as Nanos).min(network - self.base());
        (self.outward, self.one_way_base) =
            ([self.outward[1], outward], one_way.wrapping_sub(outward as u32));
    }

    pub fn smoothed(&self) -> Nanos {
        self.smoothed
    }

    /// From a packet's departure to its ACK's arrival, the peer's slowness included.
    pub fn total(&self) -> Nanos {
        self.smoothed + self.peer_delay
    }

    /// It fades with time too, or one pause would slow a recovery long afterwards.
    pub fn peak_peer_delay(&self, now: Nanos) -> Nanos {
        self.peak_peer_delay.saturating_sub(now.saturating_sub(self.sampled_at) / 2)
    }

    pub fn base(&self) -> Nanos {
        self.base[0].min(self.base[1])
    }

    /// Time spent in the network's queues. The lesser of two samples, so that one outlier says nothing.
    pub fn queueing(&self) -> Nanos {
        self.latest[0].min(self.latest[1]).saturating_sub(self.base())
    }

    /// The part of that which our own packets meet. The rest is the ACKs', behind the peer's data.
    pub fn outward_queueing(&self) -> Nanos {
        self.outward[0].min(self.outward[1])
    }

    /// The same by the last sample alone.
    pub fn latest_outward_queueing(&self) -> Nanos {
        self.outward[1]
    }

    /// How long a silence must last before it is worth a probe.
    pub fn probe_timeout(&self) -> Nanos {
        self.timeout_allowing(self.peer_delay.max(ACK_DELAY))
    }

    /// The same, if the ACK is expected on a reply.
    pub fn reply_timeout(&self) -> Nanos {
        self.timeout_allowing(self.peer_delay)
    }

    fn timeout_allowing(&self, ack_delay: Nanos) -> Nanos {
        if self.smoothed == 0 {
            return FIRST_TIMEOUT;
        }
        self.smoothed + (4 * self.variance).max(JITTER) + ack_delay + self.peer_delay
    }
}
