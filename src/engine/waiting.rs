//! The application's threads, asleep until the engine has something for them. [`crate::waiting`] has the rules.
//!
//! Whoever releases the engine's lock tells the sleepers what it leaves behind, so no other call knows of them.
//! *Work* only makes a sleeper poll. *News* ends its wait: another thread's upcalls, [`Engine::wake`], or traffic
//! after a call that said to try again. News is kept for each thread until that thread has heard it.

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::Arc;

use smallvec::SmallVec;

use super::state::State;
use super::{Engine, Error, Platform, Threads, Upcall};
use crate::sync::{MutexGuard, Thread, this_thread};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis};
use crate::waiting::{Alarm, Sleepers};

/// A timer this far off is checked for being stale. Nearer ones move too often for that to pay.
const DISTANT: Duration = millis(1);
/// What ends a sleep this short is new enough to need no timestamp, and so is read faster.
const SHORT_SLEEP: Duration = micros(50);
/// The longest sleep where a link has nothing to sleep on.
const POLLING_INTERVAL: Duration = millis(1);
/// A thread that asks for the descriptor, and has not served it after this long, has handed it to another.
const HAND_OVER: Duration = millis(10);

/// Where a thread is while its alarm is enrolled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sleeping {
    /// In a call of ours, so that it can do the background thread's work.
    InCall,
    /// In its own event loop, unless it computes.
    OnDescriptor,
}

struct Role {
    thread: Thread,
    sleeping: Sleeping,
    /// Another thread is in its upcalls, so this one could take no packet. It heeds only news.
    is_shut_out: bool,
}

/// What a thread that would sleep is to do.
enum Next<'a> {
    HearNews,
    Poll,
    SleepOn(&'a [RawFd]),
}

/// The thread to which the descriptor tells what there is.
struct Watcher {
    alarm: Arc<Alarm>,
    thread: Thread,
    /// From then on, any thread that serves it becomes the watcher.
    vacant_from: Instant,
}

#[derive(Default)]
pub struct Waiters {
    sleepers: Sleepers<Role>,
    spare: Vec<Arc<Alarm>>,
    watcher: Option<Watcher>,
    /// The threads that have heard all news. `None` until there has been any.
    informed: Option<SmallVec<[Thread; 2]>>,
    /// How many polls are in their upcalls. They are nested on one thread.
    upcall_depth: usize,
    /// When the rails were last active before a call said to try again.
    refused_at: Option<Instant>,
    is_background_parked: bool,
    /// No sleeper's timer need fire before this.
    timers_rest_until: Instant,
}

impl Waiters {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sleepers.is_empty()
    }

    #[inline]
    pub fn begin_upcalls(&mut self) {
        self.upcall_depth += 1;
    }

    #[inline]
    pub fn end_upcalls(&mut self) {
        self.upcall_depth -= 1;
        let thread = this_thread();
        if !self.is_empty() || self.informed.as_deref() != Some(&[thread]) {
            self.announce(Some(thread));
        }
    }

    /// The news is none to its `source`.
    #[cold]
    fn announce(&mut self, source: Option<Thread>) {
        let informed = self.informed.get_or_insert_with(|| source.into_iter().collect());
        informed.retain(|thread| Some(*thread) == source);
        self.sleepers.wake_by(LONG_AGO, |role| Some(role.thread) != source);
    }

    /// Returns whether a sleeper does the background thread's work. If so, it restarts the watchdog on waking.
    pub fn park_background(&mut self) -> bool {
        let is_relieved = self.sleepers.roles().any(|it| it.sleeping == Sleeping::InCall && !it.is_shut_out);
        self.is_background_parked |= is_relieved;
        is_relieved
    }

    /// The descriptor's alarm, if the calling thread watches it.
    fn claim_descriptor(&mut self, now: Instant) -> Option<Arc<Alarm>> {
        let watcher = self.watcher.as_mut()?;
        if watcher.thread != this_thread() && now < watcher.vacant_from {
            // If the caller has been handed it, and waits for edges, this brings it back.
            watcher.alarm.ring_by(watcher.vacant_from);
            return None;
        }
        (watcher.thread, watcher.vacant_from) = (this_thread(), NEVER);
        Some(watcher.alarm.clone())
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
        let work_at = self.next_work();
        let work_at = if work_at == LONG_AGO { work_at } else { work_at.max(self.waiters.timers_rest_until) };
        self.waiters.sleepers.wake_by(work_at, |role| !role.is_shut_out);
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
}

impl<P: Threads> Engine<P> {
    /// Makes progress until it has made upcalls, and returns their number. Returns 0 when [`sleep`](Self::sleep) says so.
    pub fn wait(
        &self,
        deadline: Instant,
        mut upcall: impl FnMut(Upcall<'_, P::Token>),
    ) -> Result<usize, Error> {
        loop {
            let goes_on = self.sleep(deadline)?;
            let count = self.poll_as_waiter(&mut upcall)?;
            if count > 0 || !goes_on {
                return Ok(count);
            }
        }
    }

    /// Sleeps until a poll may have work, and returns true. Returns false instead at `deadline`, after a signal, or if
    /// there is news for the calling thread. It makes no upcalls.
    pub fn sleep(&self, deadline: Instant) -> Result<bool, Error> {
        let mut state = self.lock()?;
        let alarm = match state.waiters.spare.pop() {
            Some(alarm) => alarm,
            None => Alarm::new(self.platform.new_timer().map_err(Error::cannot_wait)?),
        };
        alarm.reset(self.platform.now());
        let goes_on = match self.enrol(&mut state, &alarm, Sleeping::InCall) {
            Next::HearNews => false,
            Next::Poll => true,
            Next::SleepOn(links) => {
                drop(state);
                let goes_on = alarm.sleep(links, deadline);
                state = self.lock()?;
                self.withdraw(&mut state, &alarm);
                goes_on
            }
        };
        state.waiters.spare.push(alarm);
        Ok(goes_on && (deadline == NEVER || self.platform.now() < deadline))
    }

    /// Makes the calling thread the one that watches the descriptor, whose alarm this is.
    pub fn assign_descriptor(&self, alarm: &Arc<Alarm>) -> Result<(), Error> {
        let (watcher, thread) = (&mut self.lock()?.waiters.watcher, this_thread());
        if watcher.as_ref().is_none_or(|watcher| watcher.thread != thread) {
            alarm.ring_by(LONG_AGO);
            let vacant_from = self.platform.now() + HAND_OVER;
            *watcher = Some(Watcher { alarm: alarm.clone(), thread, vacant_from });
        }
        Ok(())
    }

    /// A wait that does not sleep. The caller has then heard its news, and done a bounded amount of the work.
    /// So the descriptor that it watches, if any, stays readable only if there is more.
    pub fn look(&self, mut upcall: impl FnMut(Upcall<'_, P::Token>)) -> Result<usize, Error> {
        let (mut state, now) = (self.lock()?, self.platform.now());
        self.take_news(&mut state);
        let Some(alarm) = state.waiters.claim_descriptor(now) else {
            drop(state);
            return self.poll_as_waiter(upcall);
        };
        self.withdraw(&mut state, &alarm);
        drop(state);
        alarm.reset(now);
        let mut count = 0;
        // Only a read that finds nothing shows that the links are empty.
        for _ in 0..2 {
            count += self.poll_as_waiter(&mut upcall)?;
            if self.watch(&alarm, Sleeping::OnDescriptor)? {
                return Ok(count);
            }
        }
        alarm.ring_by(LONG_AGO);
        Ok(count)
    }

    /// Has `alarm` ring for the next work or news, beside the platform's links. Returns false if there is some already.
    pub fn watch(&self, alarm: &Arc<Alarm>, sleeping: Sleeping) -> Result<bool, Error> {
        Ok(matches!(self.enrol(&mut *self.lock()?, alarm, sleeping), Next::SleepOn(_)))
    }

    /// Must follow a sleep [`InCall`](Sleeping::InCall).
    pub fn unwatch(&self, alarm: &Arc<Alarm>) -> Result<(), Error> {
        self.lock().map(|mut state| self.withdraw(&mut state, alarm))
    }

    /// Returns whether there was any that the calling thread had not heard.
    fn take_news(&self, state: &mut State<P>) -> bool {
        let thread = this_thread();
        state.announce_retry();
        // Others may wait for what this callback has done so far, and it for them.
        if self.is_delivering() {
            state.waiters.announce(Some(thread));
        }
        let unaware = state.waiters.informed.as_mut().filter(|informed| !informed.contains(&thread));
        unaware.map(|informed| informed.push(thread)).is_some()
    }

    fn enrol(&self, state: &mut State<P>, alarm: &Arc<Alarm>, sleeping: Sleeping) -> Next<'_> {
        if self.take_news(state) {
            return Next::HearNews;
        }
        let (links, is_shut_out) =
            (self.platform.links(), state.waiters.upcall_depth > 0 && !self.is_delivering());
        let role = Role { thread: this_thread(), sleeping, is_shut_out };
        if is_shut_out {
            state.waiters.sleepers.enrol(alarm, NEVER, role);
            return Next::SleepOn(&[]);
        }
        if links.are_exact && sleeping == Sleeping::InCall {
            state.assume_links_empty();
        }
        let Some(mut until) = self.wind_down(state) else { return Next::Poll };
        if links.must_poll {
            until = until.min(self.platform.now() + POLLING_INTERVAL);
        }
        state.waiters.sleepers.enrol(alarm, until, role);
        // In a sleep that may be long, the watchdog would wake the background thread only for it to park.
        if until > self.watchdog.at() && state.waiters.park_background() {
            self.watchdog.stop(&self.platform);
        }
        Next::SleepOn(&links.fds)
    }

    fn withdraw(&self, State { waiters, rails, .. }: &mut State<P>, alarm: &Arc<Alarm>) {
        let now = self.platform.now();
        self.activity.note_waking(now);
        if now < rails.polled_at + SHORT_SLEEP {
            rails.note_empty(now);
        }
        waiters.sleepers.withdraw(alarm);
        if std::mem::take(&mut waiters.is_background_parked) {
            self.watchdog.start(&self.activity, now, &self.platform);
        }
    }

    /// Sends what is held. Returns when there will next be work, unless there is some.
    fn wind_down(&self, state: &mut State<P>) -> Option<Instant> {
        state.burst.end(&self.activity, || self.platform.now());
        state.transmit(&self.platform);
        let now = self.platform.now();
        if state.next_work() <= now || (self.is_delivering() && self.deliveries.lock().borrow().has_any()) {
            return None;
        }
        state.transport.drop_stale_timers(now + DISTANT, now);
        state.waiters.timers_rest_until = self.activity.timers_rest_until();
        Some(state.next_work()).filter(|&at| at > now).map(|at| at.max(state.waiters.timers_rest_until))
    }
}
