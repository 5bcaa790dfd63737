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
    /// The least sample of the last period, and of this one.
    base: [Nanos; 2],
    period_end: Nanos,
}

impl Rtt {
    /// `total` ran from a packet's departure to its ACK's arrival, and the peer held it for `held`.
    pub fn sample(&mut self, total: Nanos, held: Nanos, now: Nanos) {
        let network = total.saturating_sub(held).max(1);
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
