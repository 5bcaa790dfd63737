//! What the engine needs from the machine that it runs on: a real one, or the simulator's.

use crate::link::Link;
use crate::protocol::{Application, NewController};
use crate::time::{Duration, Instant};

pub trait Clock {
    fn now(&self) -> Instant;

    /// How long the calling thread has just waited for a core, given that it has not polled for `gap`.
    /// `None` if it computed or slept instead.
    fn wait_for_core(&self, gap: Duration, now: Instant) -> Option<Duration>;

    /// Sets the time at which [`Sleep::UntilWatchdog`](super::Sleep::UntilWatchdog) ends.
    fn set_watchdog(&self, at: Instant);

    /// Ends the background thread's sleep, of whichever kind.
    fn wake_background(&self);
}

/// Tells of a datagram's arrival at any link, for the price of a read of memory.
pub trait Doorbell {
    /// Returns false if it cannot watch. Otherwise it rings once a link has something to read, perhaps at once.
    fn arm(&self) -> bool;

    fn has_rung(&self) -> bool;

    /// It need not watch until it is next armed. A watch makes each arrival cost more, even when it is not armed.
    fn rest(&self) {}
}

pub trait Platform: Application + Clock + Doorbell {
    type Link: Link;

    /// A congestion controller to use instead of ours.
    fn rival_controller(&self) -> Option<NewController> {
        None
    }

    fn warn(&self, text: &str);

    /// A number that peers cannot guess.
    fn new_region_key(&self) -> u64;

    /// The free share of the calling thread's stack, in eighths. 0 where that is unknown.
    fn free_stack_eighths(&self) -> usize;

    /// The calling thread has panicked. Only a platform on which threads wait need say.
    fn is_unwinding() -> bool {
        false
    }
}
