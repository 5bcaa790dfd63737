//! Idle polls: those that make no system call and take no lock, because nothing is likely to have come.
//!
//! While an answer is about to come, every poll reads the links. At other times the platform's doorbell, a flag in
//! memory, says when to read. Without one, reads are thinned by time.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use crossbeam_utils::atomic::AtomicCell;

use super::{Doorbell, Engine, Platform};
use crate::time::{Duration, Instant, LONG_AGO, micros, millis};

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
/// After so many polls with traffic and no idle one, the doorbell is not worth its cost.
const BUSY_POLLS_TO_REST: u8 = 64;

/// It is changed only under the engine's lock, and read without it.
#[derive(Default)]
pub struct Idle {
    /// When the links must next be read, or `LONG_AGO` if at every poll.
    until: AtomicCell<Instant>,
    heeds_doorbell: AtomicBool,
    /// How many more polls may skip the clock, and how many there were at first.
    untimed: AtomicU8,
    stride: AtomicU8,
    busy_polls: AtomicU8,
}

impl Idle {
    /// Returns whether this poll may do nothing.
    #[inline(always)]
    pub fn poll(&self, engine: &Engine<impl Platform>) -> bool {
        let until = self.until.load();
        if until == LONG_AGO || (self.heeds_doorbell.load(Relaxed) && engine.platform.has_rung()) {
            return false;
        }
        if let untimed @ 1.. = self.untimed.load(Relaxed) {
            self.untimed.store(untimed - 1, Relaxed);
            return true;
        }
        self.poll_timed(until, engine)
    }

    #[inline(never)]
    fn poll_timed(&self, until: Instant, engine: &Engine<impl Platform>) -> bool {
        let (now, stride) = (engine.platform.now(), self.stride.load(Relaxed));
        let most = if self.heeds_doorbell.load(Relaxed) { MOST_UNTIMED } else { MOST_UNTIMED_UNWATCHED };
        let stride =
            if now < engine.activity.polled_at() + QUICK { most.min(2 * stride + 1) } else { stride / 4 };
        self.stride.store(stride, Relaxed);
        self.untimed.store(stride, Relaxed);
        engine.note_poll(now);
        now < until
    }

    /// The doorbell stands in for reads, and does not say which link has rung it.
    #[inline]
    pub fn heeds_doorbell(&self) -> bool {
        self.until.load() != LONG_AGO && self.heeds_doorbell.load(Relaxed)
    }

    /// Call after a poll at `now`, in a `silence` in which no answer is due. There is no work before `deadline`.
    pub fn begin(&self, now: Instant, silence: Duration, deadline: Instant, doorbell: &impl Doorbell) {
        if deadline <= now {
            return;
        }
        let is_armed = doorbell.arm();
        let pause = if is_armed { LONGEST_TRUST } else { LONGEST_PAUSE.min(silence / THINNING) };
        self.heeds_doorbell.store(is_armed, Relaxed);
        self.busy_polls.store(0, Relaxed);
        self.untimed.store(0, Relaxed);
        self.stride.store(1, Relaxed);
        self.until.store(deadline.min(now + pause));
    }

    /// Call after a poll with traffic.
    #[inline]
    pub fn note_busy(&self, doorbell: &impl Doorbell) {
        let count = self.busy_polls.load(Relaxed).saturating_add(1);
        self.busy_polls.store(count, Relaxed);
        if count == BUSY_POLLS_TO_REST {
            doorbell.rest();
        }
    }

    /// Whoever takes the engine's lock calls this, as it may leave work for the next poll.
    #[inline(always)]
    pub fn end(&self) {
        self.until.store(LONG_AGO);
    }
}
