//! The pauses between the polls of a blocking call.

use std::ffi::c_int;
use std::time::{Duration, Instant};

/// An arrival at a descriptor ends a pause at once. All else, such as other threads' completions and
/// signals, is seen this late, which spares every completion a wake-up call.
const NAP_MS: c_int = 1;
/// With no descriptor to sleep on, a wait only yields at first, so that a prompt answer costs no nap.
const YIELD_FOR: Duration = Duration::from_millis(2);

pub struct BlockingWait {
    start: Instant,
    limit: Duration,
}

impl BlockingWait {
    /// A negative timeout means for ever.
    pub fn begin(timeout_ms: c_int) -> BlockingWait {
        BlockingWait {
            start: Instant::now(),
            limit: u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis),
        }
    }

    pub fn is_over(&self) -> bool {
        self.start.elapsed() >= self.limit
    }

    pub fn pause(&self, descriptors: &mut [libc::pollfd]) {
        if descriptors.iter().all(|each| each.fd < 0) && self.start.elapsed() < YIELD_FOR {
            return std::thread::yield_now();
        }
        // SAFETY: the pointer and the count describe `descriptors`.
        unsafe { libc::poll(descriptors.as_mut_ptr(), descriptors.len() as libc::nfds_t, NAP_MS) };
    }
}
