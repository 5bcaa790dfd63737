//! Idle polls: those that make no system call and take no lock, because nothing is likely to have come.
//!
//! For a short while after traffic every poll reads the links, if answers usually come that soon. After that the
//! platform's doorbell, a flag in memory, says when to read. Without one, reads are thinned by time.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use crossbeam_utils::atomic::AtomicCell;

use super::activity::Activity;
use super::{Clock, Doorbell, Platform};
use crate::time::{Duration, Instant, LONG_AGO, micros, millis};

/// An answer that comes this soon after traffic is worth reading for: the doorbell would delay it by a few percent.
const ANSWER_TIME: Duration = micros(40);
const PATIENCE_STEP: Duration = micros(4);
/// After so many answers in a row that came while they were due, the doorbell rests.
const STREAK: u8 = 8;
/// Without a doorbell, the pause between reads is this part of the silence so far, up to a limit.
const THINNING: u64 = 16;
const LONGEST_PAUSE: Duration = micros(10);
/// A doorbell is trusted for this long. One whose thread has exited never rings.
const LONGEST_TRUST: Duration = millis(10);
/// Reading the clock would be most of an idle poll. So while readings are this close, ever more polls skip it.
const QUICK: Duration = micros(4);
/// Polls may turn slow at any time. Without a doorbell, the untimed ones then hold back packets, and not just timers.
const MOST_UNTIMED: u8 = 63;
const MOST_UNTIMED_UNWATCHED: u8 = 7;

/// Learns how long after traffic an answer is due. Each silence that ends soon adds a step, and each other halves it.
#[derive(Default)]
pub struct Patience {
    time: Duration,
    /// When the latest silence began, and whether it has outlasted `ANSWER_TIME`.
    busy_at: Instant,
    was_long: bool,
    streak: u8,
}

impl Patience {
    /// A poll at `now` has found nothing since `busy_at`. Returns the silence, unless an answer is still due.
    #[inline]
    pub fn note_silence(
        &mut self,
        busy_at: Instant,
        now: Instant,
        doorbell: &impl Doorbell,
    ) -> Option<Duration> {
        let silence = now - busy_at;
        if std::mem::replace(&mut self.busy_at, busy_at) != busy_at {
            if !std::mem::take(&mut self.was_long) {
                self.time = ANSWER_TIME.min(self.time + PATIENCE_STEP);
            }
            self.streak = self.streak.saturating_add(1);
            if self.streak == STREAK {
                doorbell.rest();
            }
        }
        if silence >= ANSWER_TIME && !std::mem::replace(&mut self.was_long, true) {
            self.time = self.time / 2;
        }
        (silence >= self.time).then_some(silence).inspect(|_| self.streak = 0)
    }
}

/// It is changed only under the engine's lock, and read without it.
#[derive(Default)]
pub struct Idle {
    /// When the links must next be read, or 0 if at every poll.
    until: AtomicCell<Instant>,
    heeds_doorbell: AtomicBool,
    /// How many more polls may skip the clock, and how many there were at first.
    untimed: AtomicU8,
    stride: AtomicU8,
}

impl Idle {
    /// Returns whether this poll may do nothing.
    #[inline(always)]
    pub fn poll(&self, activity: &Activity, platform: &impl Platform) -> bool {
        let until = self.until.load();
        if until == LONG_AGO || (self.heeds_doorbell.load(Relaxed) && platform.has_rung()) {
            return false;
        }
        if let untimed @ 1.. = self.untimed.load(Relaxed) {
            self.untimed.store(untimed - 1, Relaxed);
            return true;
        }
        self.poll_timed(until, activity, platform)
    }

    #[inline(never)]
    fn poll_timed(&self, until: Instant, activity: &Activity, clock: &impl Clock) -> bool {
        let (now, stride) = (clock.now(), self.stride.load(Relaxed));
        let most = if self.heeds_doorbell.load(Relaxed) { MOST_UNTIMED } else { MOST_UNTIMED_UNWATCHED };
        let stride = if now < activity.polled_at() + QUICK { most.min(2 * stride + 1) } else { stride / 4 };
        self.stride.store(stride, Relaxed);
        self.untimed.store(stride, Relaxed);
        activity.note_poll(now, clock);
        now < until
    }

    /// Until when the links are known to have been empty, if a doorbell has been watching them.
    #[inline]
    pub fn watched_until(&self, activity: &Activity) -> Option<Instant> {
        (self.until.load() != LONG_AGO && self.heeds_doorbell.load(Relaxed)).then(|| activity.polled_at())
    }

    /// Call after a poll at `now`, in a `silence` in which no answer is due. There is no work before `deadline`.
    pub fn begin(&self, now: Instant, silence: Duration, deadline: Instant, doorbell: &impl Doorbell) {
        if deadline <= now {
            return;
        }
        let is_armed = doorbell.arm();
        let pause = match ANSWER_TIME - silence {
            _ if !is_armed => LONGEST_PAUSE.min(silence / THINNING),
            // `Patience` must see whether the silence lasts.
            rest if !rest.is_zero() => rest,
            _ => LONGEST_TRUST,
        };
        self.heeds_doorbell.store(is_armed, Relaxed);
        self.untimed.store(0, Relaxed);
        self.stride.store(1, Relaxed);
        self.until.store(deadline.min(now + pause));
    }

    /// Whoever takes the engine's lock calls this, as it may leave work for the next poll.
    #[inline(always)]
    pub fn end(&self) {
        self.until.store(LONG_AGO);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[derive(Default)]
    struct Bell {
        rests: Cell<usize>,
    }

    impl Doorbell for Bell {
        fn arm(&self) -> bool {
            true
        }

        fn has_rung(&self) -> bool {
            false
        }

        fn rest(&self) {
            self.rests.update(|rests| rests + 1);
        }
    }

    /// Polls each microsecond through `silences`, which repeat. Returns how many of the last round's polls read.
    fn reads((patience, bell): &mut (Patience, Bell), silences: &[u64]) -> usize {
        let mut round = || {
            let through = |&length: &u64| {
                let began = patience.busy_at + millis(1);
                let polls =
                    (0..length).map(|step| patience.note_silence(began, began + step * micros(1), bell));
                polls.filter(Option::is_none).count()
            };
            silences.iter().map(through).sum::<usize>()
        };
        (0..20).fold(0, |_, _| round())
    }

    #[test]
    fn the_links_are_read_for_as_long_as_answers_usually_take() {
        let mut patience = Default::default();
        assert_eq!(reads(&mut patience, &[15]), 15);
        assert!(reads(&mut patience, &[5, 100]) < 16);
        assert!(reads(&mut patience, &[100]) < 2);
        assert!(
            reads(&mut patience, &[15; 10]) == 150 && reads(&mut patience, &[15, 15, 15, 15, 15, 100]) > 70
        );
    }

    #[test]
    fn the_doorbell_rests_once_when_answers_keep_coming_in_time() {
        let mut polls = Default::default();
        reads(&mut polls, &[5, 5, 100]);
        assert_eq!(polls.1.rests.get(), 0);
        reads(&mut polls, &[5; 20]);
        assert_eq!(polls.1.rests.get(), 1);
    }
}
