//! What the endpoint does for an application that sleeps, and so no longer polls in vain.
//!
//! The engine's descriptor tells of packets and of the protocol's timers. A timer of our own tells of the chores
//! that are otherwise done in idle polls.

use std::cell::{Cell, OnceCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::RdmEndpoint;
use crate::engine::Error;
use crate::ofi::object::Result;
use crate::system::clock;
use crate::time::{Instant, NEVER};

/// An application that polls more often than this between two sleeps has turned to spinning.
const POLLS_BETWEEN_SLEEPS: u8 = 4;

struct ChoreTimer {
    fd: TimerFd,
    set_for: Cell<Instant>,
}

impl ChoreTimer {
    /// This also takes back an expiry.
    fn set(&self, at: Instant) {
        self.set_for.set(at);
        // Zero would turn it off. Either call fails only for a bad descriptor or time.
        let once = Expiration::OneShot(Duration::from_nanos(at.as_nanos().max(1)).into());
        let _ = match at {
            NEVER => self.fd.unset(),
            _ => self.fd.set(once, TimerSetTimeFlags::TFD_TIMER_ABSTIME),
        };
    }
}

#[derive(Default)]
pub struct Waiting {
    /// Made for the first sleep.
    timer: OnceCell<ChoreTimer>,
    /// How often the descriptors have been handed out.
    users: Cell<usize>,
    /// How many more polls count as a sleeper's.
    polls_left: Cell<u8>,
}

impl Waiting {
    /// Whether this poll must read the links, as one after a sleep must.
    #[inline]
    pub fn take_sleepers_poll(&self) -> bool {
        self.polls_left.get().checked_sub(1).map(|left| self.polls_left.set(left)).is_some()
    }
}

impl RdmEndpoint {
    pub(super) fn descriptors(&self) -> Result<Vec<RawFd>> {
        let timer = match self.waiting.timer.get() {
            Some(timer) => timer,
            None => {
                let fd = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)
                    .map_err(io::Error::from)?;
                self.waiting.timer.get_or_init(|| ChoreTimer { fd, set_for: Cell::new(NEVER) })
            }
        };
        self.waiting.users.update(|count| count + 1);
        Ok(vec![self.engine.descriptor()?, timer.fd.as_fd().as_raw_fd()])
    }

    /// Returns whether the descriptors are quiet, and will tell of the next work.
    pub(super) fn prepare_to_sleep(&self) -> Result<bool> {
        self.waiting.polls_left.set(POLLS_BETWEEN_SLEEPS);
        if !self.is_enabled() {
            return Ok(self.engine.arm_descriptor()?);
        }
        let now = clock();
        self.use_idle_time(now);
        // A timer that is early is left to expire, which is cheaper than moving it for each message.
        if let Some(timer) = self.waiting.timer.get().filter(|timer| timer.set_for.get() <= now) {
            timer.set(self.next_chore());
        }
        self.schedule_chores();
        Ok(self.engine.arm_descriptor()?
            || (self.poll_as_sleeper().is_ok() && self.engine.arm_descriptor()?))
    }

    pub(super) fn end_sleep(&self) {
        // Another queue's sleeper would rely on the descriptor. An error shows in the next poll.
        if self.waiting.users.get() == 1 {
            let _ = self.engine.disarm_descriptor();
        }
    }

    pub(super) fn poll_as_sleeper(&self) -> std::result::Result<usize, Error> {
        let upcalls = self.engine.poll_as_waiter(|upcall| self.on_upcall(upcall));
        self.schedule_chores();
        upcalls
    }

    /// Must follow all that may bring a chore forward, since another thread may be asleep.
    #[inline]
    pub(super) fn schedule_chores(&self) {
        if let Some(timer) = self.waiting.timer.get() {
            Some(self.next_chore()).filter(|&at| at < timer.set_for.get()).inspect(|&at| timer.set(at));
        }
    }

    /// When `use_idle_time` will next have something to do.
    #[inline(never)]
    fn next_chore(&self) -> Instant {
        let housekeeping = self.housekeeping.borrow().next_work(self.sends.borrow().awaits_peers());
        housekeeping.min(self.receives.borrow().next_look())
    }
}
