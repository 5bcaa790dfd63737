//! The time of a blocking call.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use libfabric_sys::{FI_WAIT_FD, fi_wait_obj};

/// An arrival at a socket ends a nap at once. All else, such as other threads' completions and
/// signals, is seen this late, which spares every completion a wake-up call.
const NAP_MS: c_int = 1;
/// Unless it has asked for a descriptor, a waiter only yields at first, so that a prompt answer costs no wake-up.
const YIELD_FOR: Duration = Duration::from_millis(2);

pub struct BlockingWait {
    start: Instant,
    limit: Option<Duration>,
    spins: bool,
}

impl BlockingWait {
    /// A negative timeout means for ever.
    pub fn begin(timeout_ms: c_int, wait_object: fi_wait_obj) -> BlockingWait {
        BlockingWait {
            start: Instant::now(),
            limit: u64::try_from(timeout_ms).ok().map(Duration::from_millis),
            spins: wait_object != FI_WAIT_FD,
        }
    }

    pub fn is_over(&self) -> bool {
        self.left_ms() == Some(0)
    }

    pub fn is_spinning(&self) -> bool {
        self.spins && self.start.elapsed() < YIELD_FOR
    }

    /// Rounded up, and cut to what one sleep can take. `None` if there is no limit.
    pub fn left_ms(&self) -> Option<u16> {
        let left = self.limit?.saturating_sub(self.start.elapsed());
        Some(u16::try_from(left.as_nanos().div_ceil(1_000_000)).unwrap_or(u16::MAX))
    }

    /// One pause, for endpoints that have no thread.
    pub fn nap(&self, sockets: &mut [libc::pollfd]) {
        if sockets.is_empty() && self.start.elapsed() < YIELD_FOR {
            return std::thread::yield_now();
        }
        // SAFETY: the pointer and the count describe `sockets`.
        unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as libc::nfds_t, NAP_MS) };
    }
}
