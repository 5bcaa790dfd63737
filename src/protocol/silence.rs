//! How long a peer has kept us waiting, and when to warn of it or give up.

use crate::time::{Duration, Instant, NEVER, millis, seconds};

const WARN_AFTER: Duration = seconds(5);
const COUNT_INTERVAL: Duration = millis(250);

/// What we wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wait {
    #[default]
    Nothing,
    /// Only a sign of life, from a peer that is kept however long it is silent.
    SignOfLife,
    /// An answer that must come, or the peer is given up.
    Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Warn(Wait),
    GiveUp,
}

#[derive(Default)]
pub struct Silence {
    wait: Wait,
    /// Not counting our own absences.
    length: Duration,
    /// How much of that does not count towards giving up, since the peer's host showed it to be there.
    excused: Duration,
    counted_at: Instant,
    has_warned: bool,
}

impl Silence {
    pub fn length(&self) -> Duration {
        self.length
    }

    /// Nothing is left to do about this silence but to hear it end.
    pub fn is_accepted(&self) -> bool {
        self.wait == Wait::SignOfLife && self.has_warned
    }

    /// The peer has made progress.
    #[inline]
    pub fn end(&mut self) {
        *self = Silence::default();
    }

    /// The peer's host has shown that the process was there at `at`.
    pub fn excuse(&mut self, at: Instant) {
        self.excused = self.excused.max(self.length - (self.counted_at - at));
    }

    /// For the last `time` the peer had no chance to answer.
    pub fn discount(&mut self, time: Duration) {
        self.excused = self.length.min(self.excused + time);
    }

    /// The peer's host has lately shown that the process is there.
    pub fn is_excused(&self, timeout: Option<Duration>) -> bool {
        self.excused > Duration::ZERO
            && self.length - self.excused < timeout.unwrap_or(Duration::MAX).min(WARN_AFTER / 2)
    }

    pub fn has_outlasted(&self, timeout: Option<Duration>) -> bool {
        timeout.is_some_and(|timeout| self.length - self.excused >= timeout)
    }

    /// Starts the count over if the wait is of a new kind.
    #[inline]
    pub fn watch(&mut self, wait: Wait, now: Instant) {
        if wait != self.wait {
            *self = Silence { wait, counted_at: now, ..Silence::default() };
        }
    }

    /// When to call `count`, at the latest.
    #[inline]
    pub fn count_at(&self, timeout: Option<Duration>) -> Instant {
        if self.wait == Wait::Nothing || self.is_accepted() {
            return NEVER;
        }
        let patience = timeout.map_or(Duration::MAX, |timeout| timeout - (self.length - self.excused));
        self.counted_at + patience.min(COUNT_INTERVAL)
    }

    pub fn count(&mut self, timeout: Option<Duration>, now: Instant) -> Option<Alarm> {
        if self.count_at(timeout) == NEVER {
            return None;
        }
        // A long gap means that we were stopped ourselves. It counts a little, in case we always are.
        let gap = now - self.counted_at;
        self.length += if gap > 2 * COUNT_INTERVAL {
            COUNT_INTERVAL.min(timeout.unwrap_or(Duration::MAX) / 8)
        } else {
            gap
        };
        self.counted_at = now;
        if self.wait == Wait::Answer && self.has_outlasted(timeout) {
            return Some(Alarm::GiveUp);
        }
        let is_long = self.length >= WARN_AFTER.min(timeout.unwrap_or(Duration::MAX));
        (is_long && !std::mem::replace(&mut self.has_warned, true)).then_some(Alarm::Warn(self.wait))
    }
}
