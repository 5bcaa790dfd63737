//! The one rule for whether a message leaves at once, or is held to share packets with those that follow.
//!
//! A burst is a series of sends with no poll and no pause between them. A peer's first message in a burst
//! leaves at once. Holding a later one saves a system call, but delays it if the program computes next. So
//! it is held only if one of these makes that unlikely:
//!
//! - The program will wait for it, which flushes it, and it directly follows a message to the same peer.
//! - The program has usually polled soon after its bursts. A balance keeps track: each message that could be
//!   held adds what that would save, and each burst takes off the time until the next poll.

use rustc_hash::FxHashSet;

use crate::protocol::Peer;
use crate::time::{Duration, Instant, micros, nanos};

/// A pause this long ends a burst.
const PAUSE: Duration = micros(10);
/// About what a system call for one datagram costs.
const SAVING: Duration = micros(2);
/// By then the background thread has sent what was held. The balance must cover it.
const LONGEST_HOLD: Duration = micros(1500);
/// Under twice the longest hold, so that one such hold is the last.
const LARGEST_BALANCE: Duration = micros(2500);
/// Reading the clock is a large part of the cost of messages that follow each other faster than this,
const QUICK: Duration = nanos(600);
/// so this many go without it. Together they are shorter than a pause.
const MOST_UNTIMED: u64 = 15;

#[derive(Default)]
pub struct Coalescer {
    /// Those that the current burst has sent to: the latest, and the others.
    latest: Option<Peer>,
    others: FxHashSet<Peer>,
    /// Some peer got a second message, which could have been held.
    has_followers: bool,
    sent_at: Instant,
    /// The messages held since `sent_at`, and how many there may be that nobody waits for.
    untimed: u64,
    most_untimed: u64,
    balance: Duration,
}

/// The rule's answer for one message. It counts only once it is given back to `note_send`.
pub struct Ruling {
    peer: Peer,
    pub is_held: bool,
}

impl Coalescer {
    #[inline]
    pub fn rule_on(&mut self, peer: Peer, is_awaited: bool, now: Instant) -> Ruling {
        let is_quick = now < self.sent_at + (self.credit_untimed() + 1) * QUICK;
        if now > self.sent_at + PAUSE {
            self.end_burst(|| now);
        }
        let is_trusted = self.follows(peer) && self.balance + SAVING >= LONGEST_HOLD;
        self.most_untimed = if is_trusted && is_quick { MOST_UNTIMED } else { 0 };
        Ruling { peer, is_held: is_trusted || (is_awaited && self.latest == Some(peer)) }
    }

    /// `now` is after any system call, or that would pass for a pause.
    #[inline]
    pub fn note_send(&mut self, Ruling { peer, .. }: Ruling, now: Instant) {
        if self.follows(peer) {
            (self.has_followers, self.balance) = (true, LARGEST_BALANCE.min(self.balance + SAVING));
        }
        self.others.extend(self.latest.replace(peer).filter(|&latest| latest != peer));
        self.sent_at = now;
    }

    /// Tries `append`, if a message may join those that are held for `peer` with no look at the clock.
    /// Returns whether it has joined them.
    #[inline(always)]
    pub fn hold_untimed(&mut self, peer: Peer, is_awaited: bool, append: impl FnOnce() -> bool) -> bool {
        let may_join = is_awaited || (self.untimed < self.most_untimed && self.latest == Some(peer));
        let has_joined = may_join && append();
        // Outside a burst it is a handler's, which says nothing of the program's habit.
        self.untimed += u64::from(has_joined && self.latest.is_some());
        has_joined
    }

    /// The program polls, or has paused.
    #[inline]
    pub fn end_burst(&mut self, clock: impl FnOnce() -> Instant) {
        if std::mem::take(&mut self.has_followers) {
            self.credit_untimed();
            self.balance = self.balance - LONGEST_HOLD.min(clock() - self.sent_at);
        }
        if self.latest.take().is_some() {
            self.others.clear();
        }
    }

    #[inline]
    fn follows(&self, peer: Peer) -> bool {
        self.latest == Some(peer) || self.others.contains(&peer)
    }

    #[inline]
    fn credit_untimed(&mut self) -> u64 {
        self.balance = LARGEST_BALANCE.min(self.balance + self.untimed * SAVING);
        std::mem::take(&mut self.untimed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(rule: &mut Coalescer, peer: u64, is_awaited: bool, now: Instant) -> bool {
        let ruling = rule.rule_on(Peer(peer), is_awaited, now);
        let is_held = ruling.is_held;
        rule.note_send(ruling, now);
        is_held
    }

    /// Sends copies to each of `peers`, computes for `pause` and polls, `rounds` times. Counts what was held.
    fn held(rule: &mut Coalescer, rounds: usize, peers: &[u64], pause: Duration) -> usize {
        let mut count = 0;
        for _ in 0..rounds {
            let now = rule.sent_at + pause;
            count += peers.iter().filter(|&&peer| send(rule, peer, false, now)).count();
            rule.end_burst(|| now + pause);
        }
        count
    }

    fn trusting() -> Coalescer {
        let mut rule = Coalescer::default();
        held(&mut rule, 30, &[1; 64], micros(1));
        rule
    }

    #[test]
    fn bursts_that_end_in_a_poll_come_to_share_packets() {
        assert_eq!(held(&mut Coalescer::default(), 1, &[1; 64], micros(1)), 0);
        assert_eq!(held(&mut trusting(), 1, &[1; 64], micros(1)), 63);
        assert_eq!(held(&mut trusting(), 1, &[1, 2, 1, 2, 3], micros(1)), 2);
    }

    #[test]
    fn awaited_messages_to_one_peer_share_packets_from_the_start() {
        let mut rule = Coalescer::default();
        let sends = [(1, 0), (1, 1), (2, 2), (1, 3), (1, 4), (1, 5 + PAUSE.as_nanos())];
        assert_eq!(
            sends.map(|(peer, now)| send(&mut rule, peer, true, Instant::at(nanos(now)))),
            [false, true, false, false, true, false]
        );
    }

    #[test]
    fn a_lone_message_never_waits() {
        let mut rule = trusting();
        assert_eq!(held(&mut rule, 100, &[1, 2, 3, 4], micros(1)), 0);
        for pauses in 1..100 {
            let now = rule.sent_at + PAUSE + nanos(pauses);
            assert!(!send(&mut rule, 1, pauses % 2 == 0, now));
        }
    }

    #[test]
    fn a_message_does_not_follow_its_own_failed_attempt() {
        let mut rule = trusting();
        let now = rule.sent_at;
        assert!(!rule.rule_on(Peer(2), false, now).is_held);
        assert!(!send(&mut rule, 2, false, now));
        assert!(send(&mut rule, 2, false, now));
    }

    #[test]
    fn sends_before_a_computation_do_not_wait() {
        assert_eq!(held(&mut Coalescer::default(), 10_000, &[1; 8], micros(100)), 0);
        assert_eq!(held(&mut trusting(), 10_000, &[1; 8], 10 * LONGEST_HOLD), 7);
    }

    /// Sends `count` copies `gap` apart, as the engine does. Counts the untimed ones, and all that were held.
    fn stream(rule: &mut Coalescer, count: u64, gap: Duration) -> (u64, u64) {
        let (start, mut untimed, mut timed) = (rule.sent_at, 0, 0);
        for now in (1..=count).map(|step| start + step * gap) {
            if rule.hold_untimed(Peer(1), false, || true) {
                untimed += 1;
            } else {
                timed += u64::from(send(rule, 1, false, now));
            }
        }
        (untimed, untimed + timed)
    }

    #[test]
    fn only_quick_followers_go_untimed_and_as_many_are_held() {
        assert_eq!(stream(&mut trusting(), 65, QUICK - nanos(1)), (60, 64));
        assert_eq!(stream(&mut trusting(), 65, QUICK), (0, 64));
        assert_eq!(stream(&mut Coalescer::default(), 65, QUICK - nanos(1)), (0, 0));
    }

    #[test]
    fn nothing_goes_untimed_after_a_poll_or_to_another_peer() {
        let mut rule = trusting();
        stream(&mut rule, 3, QUICK - nanos(1));
        assert!(rule.hold_untimed(Peer(1), false, || true) && !rule.hold_untimed(Peer(2), false, || true));
        rule.end_burst(|| Instant::at(10 * LONGEST_HOLD));
        assert!(!rule.hold_untimed(Peer(1), false, || true));
        assert_eq!(stream(&mut rule, 1, QUICK - nanos(1)), (0, 0));
        assert!(!rule.hold_untimed(Peer(1), false, || true));
    }

    #[test]
    fn the_replies_of_handlers_earn_nothing() {
        let mut rule = Coalescer::default();
        (0..10_000).for_each(|_| assert!(rule.hold_untimed(Peer(1), true, || true)));
        assert_eq!(held(&mut rule, 1, &[1; 8], micros(1)), 0);
    }

    #[test]
    fn a_stream_that_never_polls_shares_packets() {
        assert!(held(&mut Coalescer::default(), 1, &[1; 10_000], LONGEST_HOLD) > 9000);
    }
}
