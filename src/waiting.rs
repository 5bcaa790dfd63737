//! Who sleeps, and who wakes them.
//!
//! A thread sleeps on its [`Alarm`], and on the descriptors of the links. Whatever else it waits for has a lock, and
//! a list of [`Sleepers`] under that lock: an engine, a completion queue, a counter, or the tagged endpoint's chores.
//! Two rules then lose no wake-up:
//!
//! 1. A sleeper resets its alarm. Then, in one hold of each lock, it finds that there is nothing to do, and enrols.
//! 2. Whoever holds such a lock, and makes something due, tells the list before letting go.
//!
//! An alarm may ring early, so a sleeper always looks again. `tests/loom.rs` checks the rules under every interleaving.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::{Arc, PoisonError};

use crate::sync::Mutex;
use crate::time::{Instant, LONG_AGO, NEVER};

/// The kernel's part of a sleep. Each call is a system call.
pub trait Timer: Send + Sync {
    /// Ends the present sleep, or the next.
    fn ring(&self);

    /// Takes back `ring`.
    fn silence(&self);

    /// No sleep lasts beyond `at`, until it is set again.
    fn set(&self, at: Instant);

    /// It also ends while one of `links` is readable. Returns false after a signal.
    fn sleep(&self, links: &[RawFd]) -> bool;
}

/// A timer that several lists may set at once: it rings for the earliest.
pub struct Alarm {
    timer: Arc<dyn Timer>,
    setting: Mutex<Setting>,
}

struct Setting {
    is_rung: bool,
    due: Instant,
}

impl Alarm {
    pub fn new(timer: Arc<dyn Timer>) -> Arc<Alarm> {
        Arc::new(Alarm { timer, setting: Mutex::new(Setting { is_rung: false, due: NEVER }) })
    }

    /// [`LONG_AGO`] rings it now.
    pub fn ring_by(&self, at: Instant) {
        let mut setting = self.setting.lock().unwrap_or_else(PoisonError::into_inner);
        if at == LONG_AGO {
            if !std::mem::replace(&mut setting.is_rung, true) {
                self.timer.ring();
            }
        } else if at < setting.due {
            setting.due = at;
            self.timer.set(at);
        }
    }

    /// Silences it. A time that has yet to come is kept, so that a sleep like the last one costs no system call.
    pub fn reset(&self, now: Instant) {
        let mut setting = self.setting.lock().unwrap_or_else(PoisonError::into_inner);
        if std::mem::take(&mut setting.is_rung) {
            self.timer.silence();
        }
        if setting.due <= now {
            setting.due = NEVER;
            self.timer.set(NEVER);
        }
    }

    /// Returns false after a signal.
    pub fn sleep(&self, links: &[RawFd], deadline: Instant) -> bool {
        if deadline != NEVER {
            self.ring_by(deadline);
        }
        self.timer.sleep(links)
    }
}

/// The alarms of those who wait for one thing. `T` says what else its owner knows of each.
pub struct Sleepers<T = ()>(Vec<Sleeper<T>>);

struct Sleeper<T> {
    alarm: Arc<Alarm>,
    /// This list has had the alarm ring by then.
    until: Instant,
    role: T,
}

impl<T> Default for Sleepers<T> {
    fn default() -> Self {
        Sleepers(Vec::new())
    }
}

impl<T> Sleepers<T> {
    /// This is all that a program pays which never sleeps.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn roles(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|sleeper| &sleeper.role)
    }

    /// `until` is when something will be due, as far as is known now.
    pub fn enrol(&mut self, alarm: &Arc<Alarm>, until: Instant, role: T) {
        self.withdraw(alarm);
        if until != NEVER {
            alarm.ring_by(until);
        }
        self.0.push(Sleeper { alarm: alarm.clone(), until, role });
    }

    pub fn withdraw(&mut self, alarm: &Arc<Alarm>) {
        self.0.retain(|sleeper| !Arc::ptr_eq(&sleeper.alarm, alarm));
    }

    /// Something is due `at`, for those whom it `concerns`. Those whom this wakes at once leave the list.
    #[cold]
    pub fn wake_by(&mut self, at: Instant, concerns: impl Fn(&T) -> bool) {
        for sleeper in self.0.iter_mut().filter(|sleeper| at < sleeper.until && concerns(&sleeper.role)) {
            sleeper.until = at;
            sleeper.alarm.ring_by(at);
        }
        self.0.retain(|sleeper| sleeper.until != LONG_AGO);
    }

    #[inline]
    pub fn wake_all(&mut self) {
        if !self.is_empty() {
            self.wake_by(LONG_AGO, |_| true);
        }
    }
}
