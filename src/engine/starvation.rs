//! Tells an application that waits for a core from one that computes or sleeps. Only the others need
//! the background thread: on a crowded host it would only add to the crowd.

use std::cell::Cell;

use crate::protocol::time::{MICROSECOND, Nanos, SECOND};

#[derive(Clone, Copy, Default)]
struct Usage {
    at: Nanos,
    processor_time: Nanos,
    sleeps: i64,
    preemptions: i64,
}

/// Since this thread last asked, it was mostly ready to run and had under a quarter of a core.
pub fn is_starved(now: Nanos) -> bool {
    thread_local! {
        static LAST: Cell<Usage> = Cell::default();
    }
    let usage = usage(now);
    let before = LAST.replace(usage);
    usage.preemptions - before.preemptions > usage.sleeps - before.sleeps
        && 4 * usage.processor_time.saturating_sub(before.processor_time) < now.saturating_sub(before.at)
}

fn usage(at: Nanos) -> Usage {
    // SAFETY: all zeroes is a valid `rusage`, and after a failure it says that nothing is starved.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    let nanos = |time: libc::timeval| time.tv_sec as Nanos * SECOND + time.tv_usec as Nanos * MICROSECOND;
    let processor_time = nanos(usage.ru_utime) + nanos(usage.ru_stime);
    Usage { at, processor_time, sleeps: usage.ru_nvcsw, preemptions: usage.ru_nivcsw }
}
