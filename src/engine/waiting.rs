//! Threads that sleep until there is something for them, and the rules by which no wake-up is lost.
//!
//! A waiter sleeps on the links and on its [`Alarm`]. It enrols under the engine's lock, and whoever releases
//! that lock rings or resets the alarms for what it leaves behind. So no call needs to know about waiters.
//!
//! *Work* only makes a waiter poll. *News* ends its wait: another thread's upcalls, [`Engine::wake`], or traffic
//! after a call that said to try again. News is kept for each thread until that thread has heard it.

use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, MutexGuard};

use parking_lot::RawThreadId;
use parking_lot::lock_api::GetThreadId;
use smallvec::SmallVec;

use super::state::State;
use super::{Engine, Error, Platform, Upcall};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis};

/// A timer this far off is checked for being stale. Nearer ones move so often that resetting the alarm for each
/// would cost more than the needless wake-ups.
const DISTANT: Duration = millis(1);
/// What ends a sleep this short is new enough to need no timestamp, and so is read faster.
const SHORT_SLEEP: Duration = micros(50);

/// Ends one waiter's sleep. It is called with the engine's lock held.
pub trait Alarm: Send + Sync {
    fn ring(&self);

    /// Silences it until `at`.
    fn set(&self, at: Instant);
}

/// What a waiter is to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// There is news.
    Return,
    Poll,
    SleepOnLinks,
    /// Another thread is in its upcalls, so a packet could not be taken.
    SleepOnAlarm,
}

type Thread = NonZeroUsize;

#[inline]
fn this_thread() -> Thread {
    RawThreadId::INIT.nonzero_thread_id()
}

struct Waiter {
    alarm: Arc<dyn Alarm>,
    thread: Thread,
    /// What the alarm is set for. `None` if the waiter heeds only news.
    until: Option<Instant>,
    /// It sleeps inside our call. One that only watches a descriptor may be computing instead.
    is_blocked: bool,
}

#[derive(Default)]
pub struct Waiters {
    enrolled: Vec<Waiter>,
    /// The threads that have heard all news. `None` until there has been any.
    informed: Option<SmallVec<[Thread; 2]>>,
    /// How many polls are in their upcalls. They are nested on one thread.
    upcall_depth: usize,
    /// When the rails were last active before a call said to try again.
    refused_at: Option<Instant>,
    is_background_parked: bool,
}

impl Waiters {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.enrolled.is_empty()
    }

    #[inline]
    pub fn begin_upcalls(&mut self) {
        self.upcall_depth += 1;
    }

    #[inline]
    pub fn end_upcalls(&mut self) {
        self.upcall_depth -= 1;
        let thread = this_thread();
        if !self.enrolled.is_empty() || self.informed.as_deref() != Some(&[thread]) {
            self.announce(Some(thread));
        }
    }

    /// The news is none to its `source`.
    #[cold]
    fn announce(&mut self, source: Option<Thread>) {
        let informed = self.informed.get_or_insert_with(|| source.into_iter().collect());
        informed.retain(|thread| Some(*thread) == source);
        self.enrolled.extract_if(.., |waiter| Some(waiter.thread) != source).for_each(|it| it.alarm.ring());
    }

    /// Returns whether there was any that `thread` had not heard.
    fn take_news(&mut self, thread: Thread) -> bool {
        let unaware = self.informed.as_mut().filter(|informed| !informed.contains(&thread));
        unaware.map(|informed| informed.push(thread)).is_some()
    }

    fn withdraw(&mut self, alarm: &dyn Alarm) {
        self.enrolled.retain(|waiter| !std::ptr::addr_eq(&*waiter.alarm, alarm));
    }

    /// Returns whether a sleeping waiter does the background thread's work. If so, it restarts the watchdog on waking.
    pub fn park_background(&mut self) -> bool {
        let is_relieved = self.enrolled.iter().any(|waiter| waiter.is_blocked && waiter.until.is_some());
        self.is_background_parked |= is_relieved;
        is_relieved
    }
}

impl<P: Platform> State<P> {
    /// A call has said to try again, which may succeed after the next packet although that brings no upcall.
    #[cold]
    pub fn note_refusal(&mut self) {
        self.waiters.refused_at.get_or_insert(self.rails.active_at);
    }

    fn announce_retry(&mut self) {
        if self.waiters.refused_at.take_if(|at| *at != self.rails.active_at).is_some() {
            self.waiters.announce(None);
        }
    }

    fn next_work(&mut self) -> Instant {
        if self.transport.events().is_empty() { self.next_deadline() } else { LONG_AGO }
    }

    #[cold]
    fn alert_waiters(&mut self) {
        if P::is_unwinding() {
            return self.waiters.announce(None);
        }
        self.announce_retry();
        let (work_at, Waiters { enrolled, .. }) = (self.next_work(), &mut self.waiters);
        enrolled
            .extract_if(.., |waiter| work_at == LONG_AGO && waiter.until.is_some())
            .for_each(|it| it.alarm.ring());
        for waiter in enrolled.iter_mut().filter(|waiter| waiter.until.is_some_and(|until| work_at < until)) {
            waiter.until = Some(work_at);
            waiter.alarm.set(work_at);
        }
    }
}

/// The engine's lock, held.
pub struct Locked<'a, P: Platform>(pub MutexGuard<'a, State<P>>);

impl<P: Platform> Deref for Locked<'_, P> {
    type Target = State<P>;

    #[inline(always)]
    fn deref(&self) -> &State<P> {
        &self.0
    }
}

impl<P: Platform> DerefMut for Locked<'_, P> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State<P> {
        &mut self.0
    }
}

impl<P: Platform> Drop for Locked<'_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.waiters.is_empty() {
            self.alert_waiters();
        }
    }
}

impl<P: Platform> Engine<P> {
    /// As [`progress`](Self::progress), for a caller that sleeps when there is nothing: it always reads every link.
    pub fn poll_as_waiter(&self, upcall: impl FnMut(Upcall<'_, P::Token>)) -> Result<usize, Error> {
        self.poll_fully::<true>(upcall)
    }

    /// Ends the wait of every thread, or its next one.
    pub fn wake(&self) -> Result<(), Error> {
        self.lock()?.waiters.announce(None);
        Ok(())
    }

    /// Enrols the calling thread, if it is to sleep. It must then call [`end_sleep`](Self::end_sleep).
    /// `are_links_exact`: their descriptors need no empty read first.
    pub fn begin_sleep(&self, alarm: Arc<dyn Alarm>, are_links_exact: bool) -> Result<Next, Error> {
        let mut state = self.lock()?;
        state.announce_retry();
        // Others may wait for what this callback has done so far, and it for them.
        if self.is_delivering() {
            state.waiters.announce(Some(this_thread()));
        }
        if state.waiters.take_news(this_thread()) {
            return Ok(Next::Return);
        }
        if are_links_exact {
            state.assume_links_empty();
        }
        Ok(self.enrol(&mut state, alarm, true))
    }

    pub fn end_sleep(&self, alarm: &dyn Alarm) -> Result<(), Error> {
        let now = self.platform.now();
        self.activity.note_waking(now);
        let State { waiters, rails, .. } = &mut *self.lock()?;
        if now < rails.polled_at + SHORT_SLEEP {
            rails.note_empty(now);
        }
        waiters.withdraw(alarm);
        if std::mem::take(&mut waiters.is_background_parked) {
            self.watchdog.start(&self.activity, now, &self.platform);
        }
        Ok(())
    }

    /// Has `alarm` ring at the next work or news, for a thread that sleeps elsewhere, if at all. Earlier news counts
    /// as heard. Returns false if there is work already, and then rings it unless the caller is to poll anyway.
    pub fn watch(&self, alarm: Arc<dyn Alarm>, rings_for_work: bool) -> Result<bool, Error> {
        let mut state = self.lock()?;
        state.waiters.withdraw(&*alarm);
        state.announce_retry();
        state.waiters.take_news(this_thread());
        let has_work = self.enrol(&mut state, alarm.clone(), false) == Next::Poll;
        if has_work && rings_for_work {
            alarm.ring();
        }
        Ok(!has_work)
    }

    /// Spares the alarm the work of a poll that its own thread is about to make.
    pub fn unwatch(&self, alarm: &dyn Alarm) -> Result<(), Error> {
        self.lock()?.waiters.withdraw(alarm);
        Ok(())
    }

    fn enrol(&self, state: &mut State<P>, alarm: Arc<dyn Alarm>, is_blocked: bool) -> Next {
        let is_shut_out = state.waiters.upcall_depth > 0 && !self.is_delivering();
        let until = (!is_shut_out).then(|| self.wind_down(state));
        if until == Some(LONG_AGO) {
            return Next::Poll;
        }
        alarm.set(until.unwrap_or(NEVER));
        state.waiters.enrolled.push(Waiter { alarm, thread: this_thread(), until, is_blocked });
        // In a sleep that may be long, the watchdog would wake the background thread only for it to park.
        if until.is_some_and(|until| until > self.watchdog.at()) && state.waiters.park_background() {
            self.watchdog.stop(&self.platform);
        }
        if is_shut_out { Next::SleepOnAlarm } else { Next::SleepOnLinks }
    }

    /// Sends what is held. Returns when there will next be work, or 0 if there is some.
    fn wind_down(&self, state: &mut State<P>) -> Instant {
        state.burst.end(&self.activity, || self.platform.now());
        state.transmit(&self.platform);
        let now = self.platform.now();
        if state.next_work() <= now || (self.is_delivering() && self.deliveries.lock().borrow().has_any()) {
            return LONG_AGO;
        }
        state.transport.drop_stale_timers(now + DISTANT, now);
        state.next_work()
    }
}
