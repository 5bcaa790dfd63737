//! What `src/sync.rs` uses in a model. loom runs all its threads on one of the system's.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZeroUsize;
use std::sync::OnceLock;

use loom::sync::atomic::{AtomicBool, Ordering};
pub use loom::sync::{Mutex, MutexGuard};
use parking_lot::lock_api;

pub struct RawThreadId;

// SAFETY: a model's few threads have different hashes.
unsafe impl lock_api::GetThreadId for RawThreadId {
    const INIT: Self = RawThreadId;

    fn nonzero_thread_id(&self) -> NonZeroUsize {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(loom::thread::current().id());
        NonZeroUsize::MIN | hash as usize
    }
}

/// loom's types cannot be made in a constant. So a model must use this once before it spawns threads.
pub struct RawMutex(OnceLock<AtomicBool>);

// SAFETY: the flag is held by one thread at a time.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = RawMutex(OnceLock::new());
    type GuardMarker = lock_api::GuardNoSend;

    fn lock(&self) {
        while !self.try_lock() {}
    }

    fn try_lock(&self) -> bool {
        let is_held = self.0.get_or_init(AtomicBool::default).swap(true, Ordering::Acquire);
        // The caller may try again at once, and loom must let the holder go on.
        if is_held {
            loom::thread::yield_now();
        }
        !is_held
    }

    unsafe fn unlock(&self) {
        self.0.get_or_init(AtomicBool::default).swap(false, Ordering::Release);
    }
}
