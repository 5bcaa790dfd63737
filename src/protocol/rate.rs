//! The one estimator of delivery rates.

use crate::time::{Duration, millis, nanos};

/// An amount over the time that it took. Both are fading sums, so a long sample weighs more than a short one.
#[derive(Clone, Copy, Default)]
pub struct Rate {
    amount: u64,
    time: Duration,
}

impl Rate {
    /// A guess, which counts as one sample.
    pub const fn assume(amount: u64, time: Duration) -> Rate {
        Rate { amount, time }
    }

    /// About `memory` samples count.
    #[inline]
    pub fn sample(&mut self, amount: u64, time: Duration, memory: u64) {
        self.amount = self.amount - self.amount / memory + amount;
        self.time = self.time - self.time / memory + time;
    }

    pub fn is_known(&self) -> bool {
        !self.time.is_zero()
    }

    /// The mean time of the samples that count.
    pub fn sample_time(&self, memory: u64) -> Duration {
        self.time / memory
    }

    /// None if the rate is unknown.
    pub fn time_for(&self, amount: u64) -> Duration {
        amount * self.time / self.amount.max(1)
    }

    /// 0 if the rate is unknown.
    pub fn amount_in(&self, time: Duration) -> u64 {
        self.amount * time / self.time.max(nanos(1))
    }

    pub fn per_millisecond(&self) -> u64 {
        self.amount_in(millis(1))
    }

    pub fn double(&mut self) {
        self.time = self.time / 2;
    }
}
