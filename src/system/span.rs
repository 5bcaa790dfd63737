//! The application's memory, as the protocol borrows it.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};

use crate::protocol::{Memory, modify_plainly};
use crate::tcp::RawMemory;

/// Laid out as an `iovec`.
#[repr(C)]
#[derive(Debug)]
pub struct Span {
    /// Null only if `len` is 0.
    start: *mut u8,
    len: usize,
}

// SAFETY: `Span::new` requires memory that any thread may touch.
unsafe impl Send for Span {}

impl Span {
    /// # Safety
    /// Unless `len` is 0, the bytes must be readable from any thread for as long as the engine call
    /// that takes the span says. They must be writable too if it is a get's destination, or a region
    /// that grants puts or atomics.
    #[inline]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Span { start: start.cast_mut(), len }
    }

    pub fn bytes(&self) -> &[u8] {
        self.read(0..self.len)
    }

    #[inline]
    fn pointer_to(&self, range: &Range<usize>) -> NonNull<u8> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the offset is within the span.
        unsafe { NonNull::new(self.start).unwrap_or(NonNull::dangling()).add(range.start) }
    }
}

// SAFETY: `pointer_to` checks the range, and the protocol places bytes only where `new` requires writable memory.
unsafe impl RawMemory for Span {
    #[inline]
    fn pointer(&mut self, range: Range<usize>) -> *mut u8 {
        self.pointer_to(&range).as_ptr()
    }
}

impl Memory for Span {
    #[inline]
    fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn read(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: in bounds, and readable by the contract of `new`.
        unsafe { std::slice::from_raw_parts(self.pointer_to(&range).as_ptr(), range.len()) }
    }

    #[inline]
    fn write(&mut self, at: usize, data: &[u8]) {
        let to = self.pointer_to(&(at..at + data.len()));
        // SAFETY: in bounds, and writable by the contract of `new`. `data` is in our own buffers.
        unsafe { to.as_ptr().copy_from_nonoverlapping(data.as_ptr(), data.len()) }
    }

    #[inline]
    fn view(&self, range: Range<usize>) -> Self {
        Span { start: self.pointer_to(&range).as_ptr(), len: range.len() }
    }

    fn is_aligned(&self, range: Range<usize>) -> bool {
        self.pointer_to(&range).addr().get().is_multiple_of(range.len())
    }

    fn modify(&mut self, range: Range<usize>, change: impl Fn(u64) -> u64) -> u64 {
        let number = self.pointer_to(&range);
        macro_rules! atomically {
            ($atomic:ty, $integer:ty) => {{
                // SAFETY: in bounds and aligned. It is written only if it changes, which takes a right to write.
                let number = unsafe { number.cast::<$atomic>().as_ref() };
                let changed = |old: $integer| Some(change(old.into()) as $integer).filter(|&new| new != old);
                number.fetch_update(SeqCst, SeqCst, changed).unwrap_or_else(|old| old).into()
            }};
        }
        match (range.len(), self.is_aligned(range.clone())) {
            (1, true) => atomically!(AtomicU8, u8),
            (2, true) => atomically!(AtomicU16, u16),
            (4, true) => atomically!(AtomicU32, u32),
            (8, true) => atomically!(AtomicU64, u64),
            _ => {
                // Several engines may share the region, and the processor has no such atomic.
                static MISALIGNED: Mutex<()> = Mutex::new(());
                let _lock = MISALIGNED.lock().unwrap_or_else(PoisonError::into_inner);
                modify_plainly(self, range, change)
            }
        }
    }
}
