//! How soon a path or a flow delivers, as its ACKs have shown.

use crate::time::{Duration, micros, millis, nanos};

/// Two latencies this close count as the same, so that noise does not move small messages to and fro.
pub fn with_tolerance(latency: Duration) -> Duration {
    latency + latency / 4 + micros(10)
}

/// A delivery rate: what was in flight as packets left, over their round trips. Both are fading sums.
#[derive(Clone, Copy, Default)]
pub struct Rate {
    load: u64,
    time: Duration,
}

impl Rate {
    /// About `memory` samples count.
    #[inline]
    pub fn sample(&mut self, load: u32, time: Duration, memory: u64) {
        self.load = self.load - self.load / memory + u64::from(load);
        self.time = self.time - self.time / memory + time;
    }

    /// 0 if nothing is known.
    pub fn time_for(&self, load: u64) -> Duration {
        load * self.time / self.load.max(1)
    }

    /// 0 if nothing is known.
    pub fn per_millisecond(&self) -> u64 {
        self.load * millis(1) / self.time.max(nanos(1))
    }
}

/// Loads are buffer costs, as credit is.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    rate: Rate,
    /// The last two round trips of packets that had the way to themselves; 0 before the first.
    idle: [u32; 2],
}

impl Pace {
    const MEMORY: u64 = 4;

    /// A guess that `load` takes `time`, and a lone packet `latency`.
    pub fn assume(load: u32, time: Duration, latency: Duration) -> Pace {
        Pace { rate: Rate { load: load.into(), time }, idle: [shorten(latency); 2] }
    }

    /// A packet left with `load` in flight, itself included, and its round trip took `time`.
    #[inline]
    pub fn sample(&mut self, load: u32, is_light: bool, time: Duration) {
        if self.idle[1] == 0 {
            self.idle = [shorten(time); 2];
        }
        if is_light {
            self.idle = [self.idle[1], shorten(time)];
        } else {
            self.rate.sample(load, time, Self::MEMORY);
            self.idle[1] = self.idle[1].min(shorten(time));
        }
    }

    /// The lesser of two samples, so that one outlier says nothing. 0 if unknown.
    #[inline]
    pub fn latency(&self) -> Duration {
        nanos(self.idle[0].min(self.idle[1]).into())
    }

    /// About what a round trip has lately taken under load.
    pub fn round_trip(&self) -> Duration {
        self.rate.time / Self::MEMORY
    }

    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// How long `load` would take to be acknowledged.
    pub fn time_for(&self, load: u64) -> Duration {
        self.rate.time_for(load).max(self.latency())
    }

    /// How much would be acknowledged within `time`.
    pub fn load_in(&self, time: Duration) -> u64 {
        match self.rate.time {
            _ if time < self.latency() => 0,
            Duration::ZERO => u64::MAX,
            spent => time * self.rate.load / spent,
        }
    }

    /// Doubles the rate. A way that was slow once must be tried again some day.
    pub fn hope(&mut self) {
        self.rate.time = self.rate.time / 2;
    }
}

fn shorten(time: Duration) -> u32 {
    time.as_nanos().try_into().unwrap_or(u32::MAX)
}
