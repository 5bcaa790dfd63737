//! What the background thread does: it acknowledges and resends while the application computes, and makes
//! no upcalls.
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
    /// One round of the thread's loop. Returns how it is to sleep before the next.
    pub fn step<P: Platform>(&mut self, engine: &Engine<P>) -> Sleep {
        let Engine { state, activity, idle, platform, .. } = engine;
        activity.forget_watchdog();
        let now = platform.now();
        let Some(mut state) = (now > activity.computing_from()).then(|| state.try_lock().ok()).flatten()
        else {
            activity.set_thread_idle(false);
            activity.set_watchdog(activity.computing_from().max(now + TICK), platform);
            return Sleep::UntilWatchdog;
        };
        idle.end();
        state.poll(true, platform);
        state.transmit(platform);
        // Only the application's own work keeps the tick going: packets wake the thread themselves.
        if activity.take_work() {
            self.active_at = now;
        }
        let is_idle = now > self.active_at + IDLE_AFTER;
        activity.set_thread_idle(is_idle);
        Sleep::OnLinks(state.next_deadline().min(if is_idle { NEVER } else { now + TICK }))
    }
}
