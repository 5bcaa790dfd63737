//! Which link sends a message of a few packets with less of the processor's time, on one rail.
//!
//! Datagrams do where the NIC cuts them up, since they bring on no TCP ACK. Where it cuts up only TCP, each of
//! them costs a pass through the kernel. A NIC's flags do not tell, as a container's or a bond's hide the real
//! one's. So now and then a few sends are timed on each link.

use crate::protocol::endpoint::BATCH_BYTES;
use crate::protocol::time::Nanos;

/// The least of so many times counts, as the first send finds the caches cold.
const SAMPLES: u16 = 4;
/// How many sends lie between two trials. It grows while their verdicts agree.
const PERIODS: (u16, u16) = (64, 2048);
/// Each power of two from 1 KiB up has its own verdict.
const CLASSES: usize = BATCH_BYTES.ilog2() as usize - 9;

#[derive(Clone, Copy, Default)]
struct Class {
    is_tcp_cheaper: bool,
    /// Sends since the trial began. It times the link in use, and then the other.
    step: u16,
    period: u16,
    least: [Option<Nanos>; 2],
}

impl Class {
    fn wants_tcp(&self) -> bool {
        self.is_tcp_cheaper != (SAMPLES..2 * SAMPLES).contains(&self.step)
    }
}

/// A send whose time is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub rail: usize,
    class: usize,
}

#[derive(Default)]
pub struct SendCosts([Class; CLASSES]);

/// `None` for more than a batch, which is always TCP's.
#[inline]
fn class_of(len: u64) -> Option<usize> {
    (len < BATCH_BYTES as u64).then(|| (len >> 10).max(1).ilog2() as usize)
}

impl SendCosts {
    #[inline]
    pub fn wants_tcp(&self, len: u64) -> bool {
        class_of(len).is_none_or(|class| self.0[class].wants_tcp())
    }

    /// `len` bytes are about to leave from `rail`, by TCP or not.
    #[inline]
    pub(in crate::protocol) fn note_send(&mut self, rail: usize, len: u64, by_tcp: bool) -> Option<Trial> {
        let index = class_of(len).filter(|&index| self.0[index].wants_tcp() == by_tcp)?;
        let class = &mut self.0[index];
        if class.step < 2 * SAMPLES {
            return Some(Trial { rail, class: index });
        }
        class.step = (class.step + 1) % class.period;
        None
    }

    pub fn note_time(&mut self, trial: Trial, time: Nanos) {
        let class = &mut self.0[trial.class];
        let least = &mut class.least[usize::from(class.wants_tcp())];
        *least = Some(least.unwrap_or(time).min(time));
        class.step += 1;
        if class.step == 2 * SAMPLES {
            let [udp, tcp] = std::mem::take(&mut class.least).map(Option::unwrap_or_default);
            // TCP's time includes its ACK, which delays no message. So a near thing is TCP's.
            let verdict = tcp < udp + udp / 7;
            let is_confirmed = std::mem::replace(&mut class.is_tcp_cheaper, verdict) == verdict;
            class.period = if is_confirmed { 4 * class.period } else { 0 }.clamp(PERIODS.0, PERIODS.1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 sends of `len` bytes take TCP, if each link's cost is as given and now and then far more.
    fn by_tcp(costs: &mut SendCosts, len: u64, [udp, tcp]: [Nanos; 2]) -> usize {
        let mut rng = fastrand::Rng::with_seed(len);
        let mut send = || {
            let by_tcp = costs.wants_tcp(len);
            if let Some(trial) = costs.note_send(0, len, by_tcp) {
                costs
                    .note_time(trial, if by_tcp { tcp } else { udp } * if rng.u8(..8) == 0 { 50 } else { 1 });
            }
            by_tcp
        };
        (0..10_000).filter(|_| send()).count()
    }

    #[test]
    fn each_size_finds_its_cheaper_link_and_follows_a_change() {
        let mut costs = SendCosts::default();
        assert!(by_tcp(&mut costs, 3000, [7, 9]) < 100);
        assert!(by_tcp(&mut costs, 40_000, [60, 20]) > 9900);
        assert!(by_tcp(&mut costs, 3000, [12, 9]) > 7900);
        assert_eq!(by_tcp(&mut costs, 100_000, [1, 9]), 10_000);
    }
}
