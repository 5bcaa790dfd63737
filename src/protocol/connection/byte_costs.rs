//! Which link sends long messages with less of the processor's time, on one rail.
//!
//! TCP nearly always does. The exception is a path that cuts its large packets up in software, as a traffic shaper
//! does. Every long send is timed, and now and then the link that has lost gets a few, to be timed again.

use crate::protocol::path::BATCH_BYTES;
use crate::time::{Duration, micros};

/// A TCP that writes a batch faster is not being cut up, and so datagrams are not even timed.
const SUSPECT_COST: Duration = micros(45);
/// A link's cost is the median of its latest sends.
const SAMPLES: usize = 5;
/// How many bytes the winner carries before the loser is timed again. It grows while the verdict stands.
const PERIODS: (u64, u64) = (32 << 20, 2 << 30);
/// The first period of datagrams, whose win may be owed to a few interrupted writes.
const PROBATION: u64 = 4 << 20;

/// Times for a batch's worth of bytes.
#[derive(Clone, Copy, Default)]
struct Samples {
    latest: [Duration; SAMPLES],
    count: usize,
}

impl Samples {
    fn median(mut self) -> Option<Duration> {
        (self.count >= SAMPLES).then(|| *self.latest.select_nth_unstable(SAMPLES / 2).1)
    }
}

#[derive(Default)]
pub struct ByteCosts {
    /// The datagrams', and TCP's.
    links: [Samples; 2],
    favours_datagrams: bool,
    /// The last verdict that rested on both links' samples, and the bytes timed since it was put to the test.
    verdict: bool,
    carried: u64,
    period: u64,
}

impl ByteCosts {
    /// Datagrams are cheaper, or may be and are yet to be timed.
    #[inline]
    pub fn favours_datagrams(&self) -> bool {
        self.favours_datagrams
    }

    pub fn note_time(&mut self, len: u64, by_tcp: bool, time: Duration) {
        let link = &mut self.links[usize::from(by_tcp)];
        link.latest[link.count % SAMPLES] = time * BATCH_BYTES as u64 / len;
        link.count += 1;
        self.carried += len;
        if let [Some(udp), Some(tcp)] = self.links.map(Samples::median) {
            // Datagrams also cost their receiver a copy, and so must win by a third.
            let verdict = udp + udp / 2 < tcp;
            if std::mem::replace(&mut self.verdict, verdict) != verdict || self.period == 0 {
                (self.carried, self.period) = (0, if verdict { PROBATION } else { PERIODS.0 });
            }
            if self.carried >= self.period {
                (self.carried, self.period) = (0, (4 * self.period).min(PERIODS.1));
                self.links[usize::from(verdict)].count = 0;
            }
        }
        let [udp, tcp] = self.links.map(Samples::median);
        self.favours_datagrams = tcp > Some(SUSPECT_COST) && (self.verdict || udp.is_none());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 100,000 batches take TCP, if each link's cost is as given, in microseconds, and now and then far more.
    fn by_tcp(costs: &mut ByteCosts, [udp, tcp]: [u64; 2]) -> usize {
        let mut rng = fastrand::Rng::with_seed(udp);
        let mut send = || {
            let by_tcp = !costs.favours_datagrams();
            let time = micros(if by_tcp { tcp } else { udp }) * if rng.u8(..50) == 0 { 50 } else { 1 };
            costs.note_time(BATCH_BYTES as u64, by_tcp, time);
            by_tcp
        };
        (0..100_000).filter(|_| send()).count()
    }

    #[test]
    fn tcp_keeps_long_messages_unless_it_costs_far_more() {
        let mut costs = ByteCosts::default();
        assert!(by_tcp(&mut costs, [100, 15]) > 99_000);
        assert!(by_tcp(&mut costs, [90, 100]) > 99_000);
        assert!(by_tcp(&mut costs, [30, 80]) < 10_000);
        assert!(by_tcp(&mut costs, [20, 15]) > 60_000);
    }
}
