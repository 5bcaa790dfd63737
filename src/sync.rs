//! The locks under which threads hand over to each other. With the feature `loom` they are the model checker's.

#[cfg(feature = "loom")]
#[path = "../tests/loom/locks.rs"]
mod locks;
#[cfg(not(feature = "loom"))]
mod locks {
    pub use std::sync::{Mutex, MutexGuard};

    pub use parking_lot::{RawMutex, RawThreadId};
}

use parking_lot::lock_api::{self, GetThreadId};

pub use self::locks::{Mutex, MutexGuard};

pub type ReentrantMutex<T> = lock_api::ReentrantMutex<locks::RawMutex, locks::RawThreadId, T>;
pub type Thread = std::num::NonZeroUsize;

#[inline]
pub fn this_thread() -> Thread {
    locks::RawThreadId::INIT.nonzero_thread_id()
}
