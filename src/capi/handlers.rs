//! The table from tags to handlers. Every fragment reads it, so reading takes no lock.

use std::ffi::c_void;

use crossbeam_utils::atomic::AtomicCell;

use super::context::Foreign;

pub type HandlerFn = unsafe extern "C" fn(*mut c_void, u64, u8, *const c_void, usize);
type Handler = (HandlerFn, Foreign<c_void>);

/// A cell this wide is guarded by a sequence lock: a reader writes nothing, and never sees one handler's
/// function with another's argument. It takes a copy, so a running handler may replace itself.
pub struct Handlers([AtomicCell<Option<Handler>>; 256]);

impl Default for Handlers {
    fn default() -> Self {
        Handlers([const { AtomicCell::new(None) }; 256])
    }
}

impl Handlers {
    pub fn set(&self, tag: u8, handler: Option<Handler>) {
        self.0[usize::from(tag)].store(handler);
    }

    #[inline]
    pub fn get(&self, tag: u8) -> Option<Handler> {
        self.0[usize::from(tag)].load()
    }
}
