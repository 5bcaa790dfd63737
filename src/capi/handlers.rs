//! The table from tags to handlers. Every fragment reads it, so reading takes no lock.

use std::ffi::c_void;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::context::Foreign;

pub type HandlerFn = unsafe extern "C" fn(*mut c_void, u64, u8, *const c_void, usize);
type Handler = (HandlerFn, Foreign<c_void>);

pub struct Handlers {
    by_tag: [AtomicPtr<Handler>; 256],
    /// Every distinct handler ever set, kept because another thread may still be reading a replaced one.
    owned: Mutex<FxHashMap<(usize, usize), std::sync::Arc<Handler>>>,
}

impl Default for Handlers {
    fn default() -> Self {
        Handlers { by_tag: std::array::from_fn(|_| AtomicPtr::default()), owned: Mutex::default() }
    }
}

impl Handlers {
    pub fn set(&self, tag: u8, handler: Option<Handler>) {
        let keep = |handler: Handler| {
            let identity = (handler.0 as usize, handler.1.0.addr());
            std::sync::Arc::as_ptr(self.owned.lock().entry(identity).or_insert_with(|| handler.into()))
        };
        self.by_tag[usize::from(tag)].store(handler.map_or(std::ptr::null(), keep).cast_mut(), Release);
    }

    #[inline]
    pub fn get(&self, tag: u8) -> Option<Handler> {
        // SAFETY: the pointer is null, or to an entry of `owned`, which never changes or goes.
        unsafe { self.by_tag[usize::from(tag)].load(Acquire).as_ref() }.copied()
    }
}
