//! One budget for all that a process sends unasked, so that slow hosts are not buried by those who wait for them.
//!
//! Probes that find losses pay for themselves. Those that only find a busy peer do not, and soon run the
//! budget dry. Then probes and keep-alives are put off, and ACKs wait longer for data to ride on.

use super::path::ACK_DELAY;
use crate::time::{Duration, Instant, LONG_AGO, micros, millis};

/// The balance is in parts of a probe.
const PROBE: u64 = 1 << 10;
const LARGEST_BALANCE: u64 = 32 * PROBE;
const LOW_BALANCE: u64 = 4 * PROBE;
/// A loss pays for the probe that found it, and for those that were lost or came too early.
const FOR_A_LOSS: u64 = 4 * PROBE;
const FOR_A_DELIVERY: u64 = PROBE / 32;
/// The time that earns a probe: the least with a core to oneself, and up to the most on a crowded host.
const INTERVAL: (Duration, Duration) = (micros(500), millis(40));

pub struct ProbeBudget {
    balance: u64,
    interval: Duration,
    earned_until: Instant,
}

impl Default for ProbeBudget {
    fn default() -> Self {
        ProbeBudget { balance: LARGEST_BALANCE, interval: INTERVAL.0, earned_until: LONG_AGO }
    }
}

impl ProbeBudget {
    #[inline]
    pub fn set_interval(&mut self, interval: Duration) {
        self.interval = interval.clamp(INTERVAL.0, INTERVAL.1);
    }

    #[inline]
    fn earn(&mut self, amount: u64) {
        self.balance = self.balance.saturating_add(amount).min(LARGEST_BALANCE);
    }

    fn earn_until(&mut self, now: Instant) {
        let probes = (now - self.earned_until) / self.interval;
        self.earned_until += probes * self.interval;
        self.earn(probes.saturating_mul(PROBE));
    }

    /// An ACK has shown that data arrived, or that packets were lost.
    #[inline]
    pub fn note_ack(&mut self, has_delivered: bool, has_found_loss: bool) {
        self.earn(u64::from(has_delivered) * FOR_A_DELIVERY + u64::from(has_found_loss) * FOR_A_LOSS);
    }

    /// When an ACK that nobody has asked for is due, for a packet that is read now.
    #[inline]
    pub fn ack_by(&mut self, now: Instant) -> Instant {
        if self.balance < LOW_BALANCE {
            self.earn_until(now);
        }
        now + if self.balance < LOW_BALANCE { 2 * self.interval } else { ACK_DELAY }
    }

    /// Pays for one probe, or else says when it could.
    pub fn spend(&mut self, now: Instant) -> Result<(), Instant> {
        self.earn_until(now);
        self.balance = self.balance.checked_sub(PROBE).ok_or(self.earned_until + self.interval)?;
        Ok(())
    }
}
