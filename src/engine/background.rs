//! What the background thread does while the application computes: it acknowledges, resends, answers gets and
//! reads offers ahead. It makes no upcalls, unless the engine's owner has asked it to stand in for polls.
//!
//! It learns of the application from a timestamp and a flag, not by being woken. So while messages flow it
//! costs a send no system call, and while the application polls it does not run at all.

use super::{Engine, Locked, Platform};
use crate::protocol::Transport;
use crate::time::{Duration, Instant, NEVER, millis};

/// For this long after a send, the thread looks for further ones by itself, which spares each of them a system call.
const TICK: Duration = millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// The application polls, and so keeps putting the watchdog off, or waits and has stopped it. Packets do not end this sleep.
    UntilWatchdog,
    /// Until this time, or a packet.
    OnLinks(Instant),
}

impl<P: Platform> Engine<P> {
    /// One round of the thread's loop. Returns how it is to sleep before the next. `stand_in` is called when
    /// there are upcalls to make. It may [`deliver`](Engine::deliver) them, and returns whether to ask again soon.
    pub fn step_background(&self, stand_in: Option<&dyn Fn() -> bool>) -> Sleep {
        let Engine { state, activity, watchdog, idle, platform, .. } = self;
        watchdog.forget();
        let now = platform.now();
        let is_computing = || now > activity.polled_at() + activity.grace();
        let take_over = || is_computing().then(|| state.try_lock().ok().map(Locked)).flatten();
        let stand_back = || {
            watchdog.start(activity, now, platform);
            Sleep::UntilWatchdog
        };
        let Some(mut state) = take_over() else { return stand_back() };
        if state.waiters.park_background() {
            watchdog.stop(platform);
            return Sleep::UntilWatchdog;
        }
        idle.end();
        state.poll(true, platform);
        let mut must_retry = false;
        if let Some(stand_in) = stand_in.filter(|_| !state.transport.events().is_empty()) {
            drop(state);
            must_retry = stand_in();
            let Some(again) = take_over() else { return stand_back() };
            idle.end();
            state = again;
        }
        let reads_at = self.read_offers(&mut state.transport, now);
        state.transmit(platform);
        if state.transport.take_unfinished() {
            activity.note_overlap(now);
        }
        let ticks = must_retry || now < activity.sent_at() + TICK;
        watchdog.set_needs_waking(!ticks);
        let has_upcalls = stand_in.is_some() && !must_retry && !state.transport.events().is_empty();
        let next_look = if has_upcalls {
            now
        } else if ticks {
            now + TICK
        } else {
            NEVER
        };
        Sleep::OnLinks(state.next_deadline().min(next_look).min(reads_at))
    }

    /// Returns when to call again, if no packet comes first.
    fn read_offers(&self, transport: &mut Transport<P>, now: Instant) -> Instant {
        if transport.has_offers_to_read() {
            self.activity.note_offer(now);
            self.activity.note_overlap(now);
            // The application's own offer may be about to follow. The peer's get for that would queue behind the data
            // that we had asked for, and the two directions would take turns.
            if now < self.activity.late_until() && !transport.has_own_offers() {
                return self.activity.late_until();
            }
            transport.read_ahead();
        }
        NEVER
    }
}
