//! Decides whether an injected message may wait for company.
//!
//! Nobody waits for an inject, so one that is held leaves with the application's next poll or, if it
//! turns to computing, a whole tick of the background thread later. Holding is thus a bet, and is
//! made only with savings: each message that could share a system call earns what that saves, each
//! burst pays for the time that its tail would wait, and the balance must cover the worst wait.
#![forbid(unsafe_code)]

use rustc_hash::FxHashSet;

use crate::protocol::Peer;
use crate::protocol::time::{MICROSECOND, Nanos};

/// A pause this long ends a burst.
const GAP: Nanos = 10 * MICROSECOND;
/// About what a system call for one datagram costs.
const SAVING: Nanos = 2 * MICROSECOND;
/// By then the background thread has sent what was held.
const WORST_WAIT: Nanos = 1500 * MICROSECOND;
/// Under twice the worst wait, so that one lost bet ends the betting.
const MOST_SAVED: Nanos = 2500 * MICROSECOND;
/// Reading the clock is a large part of the cost of messages that follow each other faster than this,
const QUICK: Nanos = 600;
/// so this many go without it. Together they are shorter than a gap.
const MOST_UNTIMED: u64 = 15;

#[derive(Default)]
pub struct Bursts {
    /// Those that the current burst has sent to: the latest, and the others.
    latest: Option<Peer>,
    others: FxHashSet<Peer>,
    /// Some peer got a second message, which could have been held.
    has_followers: bool,
    last_at: Nanos,
    /// The messages held since `last_at`, and how many there may be.
    untimed: u64,
    most_untimed: u64,
    balance: Nanos,
}

impl Bursts {
    /// Whether a message may skip `inject`, if those that were held for `peer` have yet to leave.
    #[inline(always)]
    pub fn may_join(&self, peer: Peer) -> bool {
        self.untimed < self.most_untimed && self.latest == Some(peer)
    }

    #[inline(always)]
    pub fn note_join(&mut self) {
        self.untimed += 1;
    }

    /// Calls `send`, telling it whether to hold the message. The first for a peer is never held.
    #[inline]
    pub fn inject<T, E>(
        &mut self,
        peer: Peer,
        clock: impl Fn() -> Nanos,
        send: impl FnOnce(bool) -> Result<T, E>,
    ) -> Result<T, E> {
        let (untimed, mut is_quick) = (self.credit_untimed(), false);
        if self.latest.is_some() {
            let now = clock();
            is_quick = now < self.last_at + (untimed + 1) * QUICK;
            if now > self.last_at + GAP {
                self.end(|| now);
            }
            self.last_at = now;
        }
        let follows = match self.latest.replace(peer) {
            Some(latest) if latest != peer => {
                self.others.insert(latest);
                self.others.contains(&peer)
            }
            latest => latest.is_some(),
        };
        if follows {
            (self.has_followers, self.balance) = (true, MOST_SAVED.min(self.balance + SAVING));
        }
        let holds = follows && self.balance >= WORST_WAIT;
        self.most_untimed = if holds && is_quick { MOST_UNTIMED } else { 0 };
        let outcome = send(holds);
        if !holds {
            self.last_at = clock();
        }
        // Or the next attempt would follow a message that was never sent.
        outcome.inspect_err(|_| self.end(clock))
    }

    /// The application polls, or has paused.
    #[inline]
    pub fn end(&mut self, clock: impl FnOnce() -> Nanos) {
        if std::mem::take(&mut self.has_followers) {
            self.credit_untimed();
            self.balance = self.balance.saturating_sub(WORST_WAIT.min(clock() - self.last_at));
        }
        self.latest = None;
        self.others.clear();
    }

    #[inline]
    fn credit_untimed(&mut self) -> u64 {
        self.balance = MOST_SAVED.min(self.balance + self.untimed * SAVING);
        std::mem::take(&mut self.untimed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_held(bursts: &mut Bursts, peer: u64, now: Nanos) -> bool {
        bursts.inject(Peer(peer), || now, Ok::<_, ()>).unwrap()
    }

    /// Injects to each of `peers`, computes for `pause` and polls, `housekeeping` times. Counts what was held.
    fn held(bursts: &mut Bursts, housekeeping: usize, peers: &[u64], pause: Nanos) -> usize {
        let mut count = 0;
        for _ in 0..housekeeping {
            let now = bursts.last_at + pause;
            count += peers.iter().filter(|&&peer| is_held(bursts, peer, now)).count();
            bursts.end(|| now + pause);
        }
        count
    }

    fn trusting() -> Bursts {
        let mut bursts = Bursts::default();
        held(&mut bursts, 30, &[1; 64], MICROSECOND);
        bursts
    }

    #[test]
    fn bursts_that_end_in_a_poll_come_to_share_packets() {
        assert_eq!(held(&mut Bursts::default(), 1, &[1; 64], MICROSECOND), 0);
        assert_eq!(held(&mut trusting(), 1, &[1; 64], MICROSECOND), 63);
        assert_eq!(held(&mut trusting(), 1, &[1, 2, 1, 2, 3], MICROSECOND), 2);
    }

    #[test]
    fn a_lone_message_never_waits() {
        let mut bursts = trusting();
        assert_eq!(held(&mut bursts, 100, &[1, 2, 3, 4], MICROSECOND), 0);
        for pauses in 1..100 {
            let now = bursts.last_at + GAP + pauses;
            assert!(!is_held(&mut bursts, 1, now));
        }
    }

    #[test]
    fn a_message_does_not_follow_its_own_failed_attempt() {
        let mut bursts = trusting();
        let now = bursts.last_at;
        assert_eq!(bursts.inject(Peer(2), || now, Err::<(), _>), Err(false));
        assert!(!is_held(&mut bursts, 2, now));
        assert!(is_held(&mut bursts, 2, now));
    }

    #[test]
    fn sends_before_a_computation_do_not_wait() {
        assert_eq!(held(&mut Bursts::default(), 10_000, &[1; 8], 100 * MICROSECOND), 0);
        assert_eq!(held(&mut trusting(), 10_000, &[1; 8], 10 * WORST_WAIT), 7);
    }

    /// Injects `count` messages `gap` apart, as the endpoint does. Counts the untimed ones, and all that were held.
    fn stream(bursts: &mut Bursts, count: u64, gap: Nanos) -> (u64, u64) {
        let (start, mut untimed, mut timed) = (bursts.last_at, 0, 0);
        for now in (1..=count).map(|step| start + step * gap) {
            if bursts.may_join(Peer(1)) {
                bursts.note_join();
                untimed += 1;
            } else {
                timed += u64::from(is_held(bursts, 1, now));
            }
        }
        (untimed, untimed + timed)
    }

    #[test]
    fn only_quick_followers_go_untimed_and_as_many_are_held() {
        assert_eq!(stream(&mut trusting(), 65, QUICK - 1), (60, 64));
        assert_eq!(stream(&mut trusting(), 65, QUICK), (0, 64));
        assert_eq!(stream(&mut Bursts::default(), 65, QUICK - 1), (0, 0));
    }

    #[test]
    fn nothing_goes_untimed_after_a_poll_or_to_another_peer() {
        let mut bursts = trusting();
        stream(&mut bursts, 3, QUICK - 1);
        assert!(bursts.may_join(Peer(1)) && !bursts.may_join(Peer(2)));
        bursts.end(|| 10 * WORST_WAIT);
        assert!(!bursts.may_join(Peer(1)));
        assert_eq!(stream(&mut bursts, 1, QUICK - 1), (0, 0));
        assert!(!bursts.may_join(Peer(1)));
    }

    #[test]
    fn a_stream_that_never_polls_shares_packets() {
        assert!(held(&mut Bursts::default(), 1, &[1; 10_000], WORST_WAIT) > 9000);
    }
}
