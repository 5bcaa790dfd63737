//! Tells an application that waits for a core from one that computes or sleeps. Only the others need
//! the background thread: on a crowded host it would only add to the crowd.

use std::cell::Cell;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::time::{Duration, Instant, millis, nanos};

/// Any process loses its core for a moment now and then, if only to its own background thread.
const SHORTEST_SPELL: Duration = millis(20);

#[derive(Clone, Copy)]
struct Usage {
    at: Instant,
    processor_time: Duration,
    sleeps: libc::c_long,
    preemptions: libc::c_long,
}

/// Since this thread's last verdict, it was mostly ready to run and had under a quarter of a core.
/// The first call has nothing to compare with.
pub fn is_starved(now: Instant) -> bool {
    thread_local! {
        static LAST: Cell<Option<Usage>> = const { Cell::new(None) };
        static VERDICT: Cell<bool> = const { Cell::new(false) };
    }
    if LAST.get().is_some_and(|before| now < before.at + SHORTEST_SPELL) {
        return VERDICT.get();
    }
    let Ok(usage) = getrusage(UsageWho::RUSAGE_THREAD) else { return false };
    let usage = Usage {
        at: now,
        processor_time: nanos((usage.user_time() + usage.system_time()).num_nanoseconds() as u64),
        sleeps: usage.voluntary_context_switches(),
        preemptions: usage.involuntary_context_switches(),
    };
    let Some(before) = LAST.replace(Some(usage)) else { return false };
    let is_starved = usage.preemptions - before.preemptions > usage.sleeps - before.sleeps
        && 4 * (usage.processor_time - before.processor_time) < now - before.at;
    VERDICT.set(is_starved);
    is_starved
}
