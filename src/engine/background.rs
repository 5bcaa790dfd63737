//! What the background thread does while the application computes: it acknowledges, resends, answers gets and
//! reads offers ahead. It makes no upcalls, unless the engine's owner has asked it to stand in for polls.
//!
//! It learns of the application from a timestamp and a flag, not by being woken. So while messages flow it
//! costs a send no system call, and while the application polls it does not run at all.

use super::{Engine, Platform};
use crate::protocol::time::{MILLISECOND, NEVER, Nanos};

/// How often the thread looks for sends that a computing application has left held.
const TICK: Nanos = MILLISECOND;
/// After this long without work from the application the thread stops ticking.
const IDLE_AFTER: Nanos = 20 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// The application polls, and so keeps putting the watchdog off. Packets do not end this sleep.
    UntilWatchdog,
    /// Until this time, or a packet.
    OnLinks(Nanos),
}

#[derive(Default)]
pub struct Background {
    active_at: Nanos,
}

impl Background {
    /// One round of the thread's loop. Returns how it is to sleep before the next. `stand_in` is called when
    /// there are upcalls to make. It may [`deliver`](Engine::deliver) them, and returns whether to ask again soon.
    pub fn step<P: Platform>(&mut self, engine: &Engine<P>, stand_in: Option<&dyn Fn() -> bool>) -> Sleep {
        let Engine { state, activity, idle, platform, .. } = engine;
        activity.forget_watchdog();
        let now = platform.now();
        let take_over = || (now > activity.computing_from()).then(|| state.try_lock().ok()).flatten();
        let stand_back = || {
            activity.stand_back(now, platform);
            Sleep::UntilWatchdog
        };
        let Some(mut state) = take_over() else { return stand_back() };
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
        state.transport.read_ahead();
        state.transmit(platform);
        if state.transport.bulk_bytes() != bulk_bytes {
            activity.note_overlap(now);
        }
        // Only the application's own work keeps the tick going: packets wake the thread themselves.
        if activity.take_work() || must_retry {
            self.active_at = now;
        }
        let is_idle = now > self.active_at + IDLE_AFTER;
        activity.set_thread_idle(is_idle);
        let has_upcalls = stand_in.is_some() && !must_retry && !state.transport.events().is_empty();
        let next_look = if has_upcalls {
            now
        } else if is_idle {
            NEVER
        } else {
            now + TICK
        };
        Sleep::OnLinks(state.next_deadline().min(next_look))
    }
}
