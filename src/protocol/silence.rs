//! How long a peer has kept us waiting, and when to warn of it or give up.

use super::time::{MILLISECOND, NEVER, Nanos, SECOND};

const WARN_AFTER: Nanos = 5 * SECOND;
const COUNT_INTERVAL: Nanos = 250 * MILLISECOND;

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
    Warn,
    GiveUp,
}

#[derive(Default)]
pub struct Silence {
    wait: Wait,
    /// Not counting our own absences.
    length: Nanos,
    counted_at: Nanos,
    has_warned: bool,
}

impl Silence {
    pub fn length(&self) -> Nanos {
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

    /// Leaves the time up to `now` uncounted, if the user has been told why we wait. Returns whether it did.
    pub fn skip(&mut self, now: Nanos) -> bool {
        if self.has_warned {
            self.counted_at = now;
        }
        self.has_warned
    }

    /// Starts the count over if the wait is of a new kind, and returns when to call `count`.
    #[inline]
    pub fn watch(&mut self, wait: Wait, timeout: Option<Nanos>, now: Nanos) -> Nanos {
        if wait != self.wait {
            *self = Silence { wait, counted_at: now, ..Silence::default() };
        }
        if wait == Wait::Nothing || self.is_accepted() {
            return NEVER;
        }
        let patience = timeout.map_or(NEVER, |timeout| timeout.saturating_sub(self.length));
        self.counted_at + patience.min(COUNT_INTERVAL)
    }

    pub fn count(&mut self, wait: Wait, timeout: Option<Nanos>, now: Nanos) -> Option<Alarm> {
        if self.watch(wait, timeout, now) == NEVER {
            return None;
        }
        // A long gap means that we were stopped ourselves. It counts a little, in case we always are.
        let gap = now.saturating_sub(self.counted_at);
        self.length +=
            if gap > 2 * COUNT_INTERVAL { COUNT_INTERVAL.min(timeout.unwrap_or(NEVER) / 8) } else { gap };
        self.counted_at = now;
        let has_timed_out = timeout.is_some_and(|timeout| self.length >= timeout);
        if has_timed_out && wait == Wait::Answer {
            return Some(Alarm::GiveUp);
        }
        let is_long = has_timed_out || self.length >= WARN_AFTER;
        (is_long && !std::mem::replace(&mut self.has_warned, true)).then_some(Alarm::Warn)
    }
}
