//! The one rule for whether a message leaves at once, or is held to share packets with those that follow.
//!
//! A burst is a series of sends with no poll and no pause between them. A peer's first message in a burst
//! leaves at once. Holding a later one saves a system call, but delays it if the program computes next. So
//! it is held only if one of these makes that unlikely:
//!
//! - The program will wait for it, which flushes it, and it directly follows a message to the same peer.
//! - The program has usually polled soon after its bursts.

use rustc_hash::FxHashSet;

use super::activity::Activity;
use crate::protocol::Peer;
use crate::time::{Duration, Instant, micros};

/// A pause this long ends a burst.
const PAUSE: Duration = micros(10);

#[derive(Default)]
pub struct Burst {
    /// Those that it has sent to: the latest, and the others.
    latest: Option<Peer>,
    others: FxHashSet<Peer>,
    /// Some peer got a second message, which could have been held.
    has_followers: bool,
}

impl Burst {
    #[inline]
    pub fn holds(&mut self, peer: Peer, is_awaited: bool, now: Instant, activity: &Activity) -> bool {
        if now > activity.sent_at() + PAUSE {
            self.end(activity, || now);
        }
        (is_awaited && self.latest == Some(peer))
            || (self.has_sent_to(peer) && activity.polls_soon_after_bursts())
    }

    /// Call only for a send that has succeeded.
    #[inline]
    pub fn add(&mut self, peer: Peer, activity: &Activity) {
        if self.has_sent_to(peer) {
            self.has_followers = true;
            activity.note_follower();
        }
        if let Some(latest) = self.latest.replace(peer).filter(|&latest| latest != peer) {
            self.others.insert(latest);
        }
    }

    /// The program polls, or has paused.
    #[inline]
    pub fn end(&mut self, activity: &Activity, clock: impl FnOnce() -> Instant) {
        if std::mem::take(&mut self.has_followers) {
            activity.note_flush(clock());
        }
        if self.latest.take().is_some() {
            self.others.clear();
        }
    }

    #[inline]
    pub fn has_sent_to(&self, peer: Peer) -> bool {
        self.latest == Some(peer) || self.others.contains(&peer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::millis;

    #[derive(Default)]
    struct Program(Burst, Activity);

    impl Program {
        fn trusted() -> Program {
            let mut program = Program::default();
            program.held(30, &[1; 64], micros(1));
            program
        }

        fn send(&mut self, peer: u64, is_awaited: bool, gap: Duration) -> bool {
            let now = self.1.sent_at() + gap;
            let is_held = self.0.holds(Peer(peer), is_awaited, now, &self.1);
            self.0.add(Peer(peer), &self.1);
            self.1.note_send(now);
            is_held
        }

        /// Sends copies to each of `peers`, computes for `pause` and polls, `rounds` times. Counts what was held.
        fn held(&mut self, rounds: usize, peers: &[u64], pause: Duration) -> usize {
            let mut count = 0;
            for _ in 0..rounds {
                count += peers.iter().filter(|&&peer| self.send(peer, false, micros(1))).count();
                self.0.end(&self.1, || self.1.sent_at() + pause);
            }
            count
        }
    }

    #[test]
    fn bursts_that_end_in_a_poll_come_to_share_packets() {
        assert_eq!(Program::default().held(1, &[1; 64], micros(1)), 0);
        assert_eq!(Program::trusted().held(1, &[1; 64], micros(1)), 63);
        assert_eq!(Program::trusted().held(1, &[1, 2, 1, 2, 3], micros(1)), 2);
    }

    #[test]
    fn awaited_messages_to_one_peer_share_packets_from_the_start() {
        let mut program = Program::default();
        let sends = [(1, 1), (1, 1), (2, 1), (1, 1), (1, 10), (1, 11)];
        let held = sends.map(|(peer, gap)| program.send(peer, true, micros(gap)));
        assert_eq!(held, [false, true, false, false, true, false]);
    }

    #[test]
    fn a_lone_message_never_waits() {
        let mut program = Program::trusted();
        assert_eq!(program.held(100, &[1, 2, 3, 4], micros(1)), 0);
        assert!((1..100).all(|more| !program.send(1, more % 2 == 0, PAUSE + micros(more))));
    }

    #[test]
    fn a_message_does_not_follow_its_own_failed_attempt() {
        let mut program = Program::trusted();
        assert!(!program.0.holds(Peer(2), false, program.1.sent_at(), &program.1));
        assert_eq!([2, 2].map(|peer| program.send(peer, false, micros(1))), [false, true]);
    }

    #[test]
    fn sends_before_a_computation_do_not_wait() {
        assert_eq!(Program::default().held(10_000, &[1; 8], micros(100)), 0);
        assert_eq!(Program::trusted().held(10_000, &[1; 8], millis(15)), 7);
    }

    #[test]
    fn a_stream_that_never_polls_shares_packets() {
        assert!(Program::default().held(1, &[1; 10_000], millis(2)) > 9000);
    }
}
