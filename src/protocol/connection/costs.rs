//! Which link sends a message of a few packets with less of the processor's time, on one rail.
//!
//! Datagrams do where the NIC cuts them up, since they bring on no TCP ACK. Where it cuts up only TCP, each of
//! them costs a pass through the kernel. A NIC's flags do not tell, as a container's or a bond's hide the real
//! one's. So now and then a few sends are timed, in pairs of one on each link, and each pair casts a vote.

use super::byte_costs::ByteCosts;
use crate::protocol::path::BATCH_BYTES;
use crate::time::Duration;

const SENDS_IN_A_TRIAL: u16 = 16;
/// How many sends lie between two trials. It grows while the votes agree.
const PERIODS: (u16, u16) = (128, 8192);
/// A trial ends early at such a majority, and it takes more than one to overturn it.
const LARGEST_MAJORITY: i8 = 12;
/// Each power of two from 1 KiB up has its own verdict.
const CLASSES: usize = BATCH_BYTES.ilog2() as usize - 9;
/// The sender's time is not the whole. In a near tie a message under 8 KiB arrives sooner by TCP, whose time includes
/// its ACK. A longer one costs the receiver less in datagrams.
const SHORT_CLASSES: usize = 3;

#[derive(Clone, Copy, Default)]
struct Class {
    /// The votes for TCP, less those against.
    majority: i8,
    /// Sends since the trial began.
    step: u16,
    period: u16,
    /// That of the pair's first send.
    time: Duration,
}

impl Class {
    /// In a trial each link goes first as often, in an order that no pattern of the program's falls in with.
    fn wants_tcp(&self) -> bool {
        if self.step < SENDS_IN_A_TRIAL { self.step.count_ones() % 2 == 1 } else { self.majority > 0 }
    }
}

/// A send whose time is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub rail: usize,
    send: Timed,
}

#[derive(Clone, Copy, Debug)]
enum Timed {
    InPair { class: usize },
    Long { len: u64, by_tcp: bool },
}

impl Trial {
    /// For a batch of `len` bytes of a long message, which has just been sent.
    #[inline]
    pub(in crate::protocol) fn of_long(rail: usize, len: u64, by_tcp: bool) -> Trial {
        Trial { rail, send: Timed::Long { len, by_tcp } }
    }
}

#[derive(Default)]
pub struct SendCosts {
    classes: [Class; CLASSES],
    pub(in crate::protocol) long: ByteCosts,
}

/// `None` for more than a batch, which [`Choice`](super::Choice) alone may take from TCP.
#[inline]
fn class_of(len: u64) -> Option<usize> {
    (len < BATCH_BYTES as u64).then(|| (len >> 10).max(1).ilog2() as usize)
}

impl SendCosts {
    #[inline]
    pub fn wants_tcp(&self, len: u64) -> bool {
        class_of(len).is_none_or(|class| self.classes[class].wants_tcp())
    }

    /// `len` bytes are about to leave from `rail`, by TCP or not.
    #[inline]
    pub(in crate::protocol) fn note_send(&mut self, rail: usize, len: u64, by_tcp: bool) -> Option<Trial> {
        let index = class_of(len).filter(|&index| self.classes[index].wants_tcp() == by_tcp)?;
        let class = &mut self.classes[index];
        if class.step < SENDS_IN_A_TRIAL {
            return Some(Trial { rail, send: Timed::InPair { class: index } });
        }
        class.step = (class.step + 1) % class.period;
        None
    }

    pub fn note_time(&mut self, trial: Trial, time: Duration) {
        match trial.send {
            Timed::InPair { class } => self.note_in_pair(class, time),
            Timed::Long { len, by_tcp } => self.long.note_time(len, by_tcp, time),
        }
    }

    fn note_in_pair(&mut self, index: usize, time: Duration) {
        let class = &mut self.classes[index];
        let first = std::mem::replace(&mut class.time, time);
        if class.step % 2 == 1 {
            let (udp, tcp) = if class.wants_tcp() { (first, time) } else { (time, first) };
            let bar = if index < SHORT_CLASSES { udp + udp / 5 } else { udp - udp / 8 };
            let vote = if tcp < bar { 1 } else { -1 };
            class.majority = (class.majority + vote).clamp(-LARGEST_MAJORITY, LARGEST_MAJORITY);
        }
        class.step += 1;
        let is_confirmed = class.step.is_multiple_of(2) && class.majority.abs() == LARGEST_MAJORITY;
        if class.step == SENDS_IN_A_TRIAL || is_confirmed {
            class.step = SENDS_IN_A_TRIAL;
            let is_clear = class.majority.abs() >= LARGEST_MAJORITY / 2;
            class.period =
                if is_clear { 4 * class.period } else { class.period / 4 }.clamp(PERIODS.0, PERIODS.1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::nanos;

    /// How many of 100,000 sends of `len` bytes take TCP, if each link's cost is as given and now and then far more.
    fn by_tcp(costs: &mut SendCosts, len: u64, [udp, tcp]: [Duration; 2]) -> usize {
        let mut rng = fastrand::Rng::with_seed(len);
        let mut send = || {
            let by_tcp = costs.wants_tcp(len);
            if let Some(trial) = costs.note_send(0, len, by_tcp) {
                costs
                    .note_time(trial, if by_tcp { tcp } else { udp } * if rng.u8(..8) == 0 { 50 } else { 1 });
            }
            by_tcp
        };
        (0..100_000).filter(|_| send()).count()
    }

    #[test]
    fn each_size_finds_its_cheaper_link_and_follows_a_change() {
        let mut costs = SendCosts::default();
        assert!(by_tcp(&mut costs, 3000, [nanos(7), nanos(10)]) < 500);
        assert!(by_tcp(&mut costs, 40_000, [nanos(60), nanos(20)]) > 99_500);
        assert!(by_tcp(&mut costs, 3000, [nanos(12), nanos(9)]) > 75_000);
        assert_eq!(by_tcp(&mut costs, 100_000, [nanos(1), nanos(9)]), 100_000);
    }
}
