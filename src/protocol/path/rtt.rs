//! A path's round-trip time, with the network's part kept apart from the peer's own slowness.

use super::acks::ACK_DELAY;
use crate::time::{Duration, Instant, micros, millis, nanos, seconds};

/// The probe timeout before anything is known.
const FIRST_TIMEOUT: Duration = millis(1);
/// Scheduling noise that a steady path's variance does not show.
const JITTER: Duration = micros(8);
const LONGEST_PEER_DELAY: Duration = millis(2);
/// The unloaded time is forgotten after one to two of these, in case the route has changed.
const BASE_LIFETIME: Duration = seconds(10);
/// Two hosts' clocks differ in speed by less than one part in this many.
const DRIFT: u64 = 5000;

#[derive(Default)]
pub struct Rtt {
    samples: u8,
    smoothed: Duration,
    variance: Duration,
    /// How long the peer usually takes to answer.
    peer_delay: Duration,
    sampled_at: Instant,
    latest: [Duration; 2],
    /// How much of each of those was spent in queues on the way out.
    outward: [Duration; 2],
    /// What a one-way sample is without queues.
    one_way_base: u32,
    /// The least sample of the last period, and of this one.
    base: [Duration; 2],
    period_end: Instant,
}

impl Rtt {
    /// `network` ran from a packet's departure to its ACK's arrival, less the time for which the peer `held` it. `one_way` is
    /// its arrival by the peer's clock, less its departure by ours. Returns how long it spent in queues on the way out.
    pub(super) fn sample(
        &mut self,
        network: Duration,
        held: Duration,
        one_way: u32,
        was_alone: bool,
        now: Instant,
    ) -> Duration {
        let elapsed = now - self.sampled_at;
        self.samples = self.samples.saturating_add(1);
        if self.samples == 1 {
            (self.smoothed, self.variance) = (network, network / 2);
            (self.latest, self.base) = ([network; 2], [network; 2]);
        }
        // One descheduled process must not slow the next recovery, so rises are believed gradually.
        let believed = network.min(4 * self.smoothed + 4 * JITTER);
        self.variance = (3 * self.variance + self.smoothed.abs_diff(believed)) / 4;
        self.smoothed = (7 * self.smoothed + believed) / 8;
        self.peer_delay =
            (3 * self.peer_delay + held.min(2 * self.peer_delay + ACK_DELAY).min(LONGEST_PEER_DELAY)) / 4;
        self.sampled_at = now;
        self.latest = [self.latest[1], network];
        // A queue of our own must not come to count as part of the path.
        if now >= self.period_end && was_alone {
            (self.base, self.period_end) = ([self.base[1], network], now + BASE_LIFETIME);
        }
        self.base[1] = self.base[1].min(network);
        // The clocks' offset is unknown, but the way out has between none and all of the queueing, and each
        // sample that meets a bound corrects it. What drift may have done counts against the way out.
        let measured =
            i64::from(one_way.wrapping_sub(self.one_way_base) as i32) + (elapsed / DRIFT).as_nanos() as i64;
        let outward = nanos(measured.max(0) as u64).min(network - self.base());
        (self.outward, self.one_way_base) =
            ([self.outward[1], outward], one_way.wrapping_sub(outward.as_nanos() as u32));
        outward
    }

    pub fn samples(&self) -> u8 {
        self.samples
    }

    pub fn smoothed(&self) -> Duration {
        self.smoothed
    }

    /// From a packet's departure to its ACK's arrival, the peer's slowness included.
    pub fn total(&self) -> Duration {
        self.smoothed + self.peer_delay
    }

    pub fn base(&self) -> Duration {
        self.base[0].min(self.base[1])
    }

    /// Time spent in the network's queues. The lesser of two samples, so that one outlier says nothing.
    pub fn queueing(&self) -> Duration {
        self.latest[0].min(self.latest[1]) - self.base()
    }

    /// The part of that which our own packets meet. The rest is the ACKs', behind the peer's data.
    pub fn outward_queueing(&self) -> Duration {
        self.outward[0].min(self.outward[1])
    }

    /// How long a silence must last before it is worth a probe.
    pub fn probe_timeout(&self) -> Duration {
        self.timeout_allowing(self.peer_delay.max(ACK_DELAY))
    }

    /// The same, if the ACK is expected on a reply.
    pub fn reply_timeout(&self) -> Duration {
        self.timeout_allowing(self.peer_delay)
    }

    fn timeout_allowing(&self, ack_delay: Duration) -> Duration {
        if self.samples == 0 {
            return FIRST_TIMEOUT;
        }
        self.smoothed + (4 * self.variance).max(JITTER) + ack_delay + self.peer_delay
    }
}
