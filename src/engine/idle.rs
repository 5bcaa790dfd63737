//! Idle polls: those that make no system call and take no lock, because nothing is likely to have come.
//!
//! For a short while after traffic every poll reads the links, since an answer is then due. After that the
//! platform's doorbell, a flag in memory, says when to read. Without one, reads are thinned by time.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

use super::activity::Activity;
use super::{Doorbell, Platform};
use crate::protocol::time::{MICROSECOND, MILLISECOND, Nanos};

/// How long after traffic an answer is due. The doorbell delays one by about a hundredth of this.
const ANSWER_TIME: Nanos = 20 * MICROSECOND;
/// Without a doorbell, the pause between reads is this part of the silence so far, up to a limit.
const THINNING: Nanos = 16;
const LONGEST_PAUSE: Nanos = 10 * MICROSECOND;
/// A doorbell is trusted for this long. One whose thread has exited never rings.
const LONGEST_TRUST: Nanos = 10 * MILLISECOND;
/// Reading the clock would be most of an idle poll. So while readings are this close, this many polls skip it.
const QUICK: Nanos = 4 * MICROSECOND;
const MOST_UNTIMED: u8 = 7;

/// It is changed only under the engine's lock, and read without it.
#[derive(Default)]
pub struct Idle {
    /// When the links must next be read, or 0 if at every poll.
    until: AtomicU64,
    heeds_doorbell: AtomicBool,
    untimed: AtomicU8,
}

impl Idle {
    /// Returns whether this poll may do nothing.
    #[inline(always)]
    pub fn poll(&self, activity: &Activity, platform: &impl Platform) -> bool {
        let until = self.until.load(Relaxed);
        if until == 0 || (self.heeds_doorbell.load(Relaxed) && platform.has_rung()) {
            return false;
        }
        if let untimed @ 1.. = self.untimed.load(Relaxed) {
            self.untimed.store(untimed - 1, Relaxed);
            return true;
        }
        let now = platform.now();
        let is_quick = now < activity.polled_at() + QUICK;
        self.untimed.store(if is_quick { MOST_UNTIMED } else { 0 }, Relaxed);
        activity.note_poll(now, platform);
        now < until
    }

    /// Until when the links are known to have been empty, if a doorbell has been watching them.
    #[inline]
    pub fn watched_until(&self, activity: &Activity) -> Option<Nanos> {
        (self.until.load(Relaxed) != 0 && self.heeds_doorbell.load(Relaxed)).then(|| activity.polled_at())
    }

    /// Call after a poll at `now` that found nothing. `deadline` says when there will next be work.
    #[inline]
    pub fn consider(
        &self,
        now: Nanos,
        busy_at: Nanos,
        deadline: impl FnOnce() -> Nanos,
        doorbell: &impl Doorbell,
    ) {
        let silence = now.saturating_sub(busy_at);
        if silence >= ANSWER_TIME
            && let deadline = deadline()
            && deadline > now
        {
            let is_armed = doorbell.arm();
            let pause = if is_armed { LONGEST_TRUST } else { LONGEST_PAUSE.min(silence / THINNING) };
            self.heeds_doorbell.store(is_armed, Relaxed);
            self.untimed.store(0, Relaxed);
            self.until.store(deadline.min(now + pause), Relaxed);
        }
    }

    /// Whoever takes the engine's lock calls this, as it may leave work for the next poll.
    #[inline(always)]
    pub fn end(&self) {
        self.until.store(0, Relaxed);
    }
}
