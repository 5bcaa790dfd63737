//! What the background thread does while the application computes: it acknowledges, resends, answers gets and
//! reads offers ahead. It makes no upcalls, unless the engine's owner has asked it to stand in for polls.
//!
//! It learns of the application from a timestamp and a flag, not by being woken. So while messages flow it
//! costs a send no system call, and while the application polls it does not run at all.

use super::{Engine, Locked, Platform};
use crate::protocol::Pressure;
use crate::time::{Duration, Instant, NEVER, millis};

/// How often the thread looks for sends that a computing application has left held.
const TICK: Duration = millis(1);
/// It ticks only for one that sends without polling, and for this long after its last send.
const IDLE_AFTER: Duration = millis(2);
/// An application that has offered nothing may only be late for an exchange. If we read ahead, the peer's get would
/// then queue behind its own data, and the two directions would take turns. So offers wait this long for it.
const LATENESS: Duration = millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// The application polls, and so keeps putting the watchdog off, or waits and has stopped it. Packets do not end this sleep.
    UntilWatchdog,
    /// Until this time, or a packet.
    OnLinks(Instant),
}

#[derive(Default)]
pub struct Background {
    stepped_at: Instant,
    ticks_until: Instant,
    /// When this computation first had offers to read.
    offered_at: Option<Instant>,
}

impl Background {
    /// One round of the thread's loop. Returns how it is to sleep before the next. `stand_in` is called when
    /// there are upcalls to make. It may [`deliver`](Engine::deliver) them, and returns whether to ask again soon.
    pub fn step<P: Platform>(&mut self, engine: &Engine<P>, stand_in: Option<&dyn Fn() -> bool>) -> Sleep {
        let Engine { state, activity, idle, platform, .. } = engine;
        activity.forget_watchdog();
        let now = platform.now();
        let take_over =
            || (now > activity.computing_from()).then(|| state.try_lock().ok().map(Locked)).flatten();
        let stand_back = || {
            activity.stand_back(now, platform);
            Sleep::UntilWatchdog
        };
        let Some(mut state) = take_over() else { return stand_back() };
        if state.waiters.park_background() {
            activity.set_thread_idle(false);
            activity.stop_watchdog(platform);
            return Sleep::UntilWatchdog;
        }
        idle.end();
        let bulk_bytes = state.transport.bulk_bytes();
        state.poll(true, platform);
        let mut must_retry = false;
        if let Some(stand_in) = stand_in.filter(|_| !state.transport.events().is_empty()) {
            drop(state);
            must_retry = stand_in();
            let Some(again) = take_over() else { return stand_back() };
            idle.end();
            state = again;
        }
        let offered_at = self.offered_at.filter(|&at| at > activity.polled_at()).unwrap_or(now);
        self.offered_at = state.transport.has_offers_to_read().then_some(offered_at);
        let held_until = self.offered_at.map(|at| at + LATENESS);
        let held_until = held_until.filter(|&at| now < at && !state.transport.has_own_offers());
        if held_until.is_none() {
            state.transport.read_ahead();
        }
        state.transmit(platform);
        let mut pressure = state.transport.take_pressure();
        // What the thread has had to deal with is likely to come again. An offer that merely stands is no such thing.
        let is_offered = state.transport.has_offers_to_read() || state.transport.has_own_offers();
        pressure.raise_if(pressure == Pressure::Passing && !is_offered, Pressure::Lasting);
        if state.transport.bulk_bytes() != bulk_bytes {
            activity.note_overlap(now);
            pressure = Pressure::Lasting;
        }
        activity.note_pressure(pressure, now, platform);
        // Only the application's own work keeps the tick going: packets wake the thread themselves.
        let has_polled = std::mem::replace(&mut self.stepped_at, now) <= activity.polled_at();
        if (activity.take_work() && !has_polled) || must_retry {
            self.ticks_until = now + IDLE_AFTER;
        }
        let is_idle = now >= self.ticks_until;
        activity.set_thread_idle(is_idle);
        let has_upcalls = stand_in.is_some() && !must_retry && !state.transport.events().is_empty();
        let next_look = if has_upcalls {
            now
        } else if is_idle {
            NEVER
        } else {
            now + TICK
        };
        Sleep::OnLinks(state.next_deadline().min(next_look).min(held_until.unwrap_or(NEVER)))
    }
}
