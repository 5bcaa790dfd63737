//! Counts the heap, so that a transport's memory is measured and not estimated.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// Bytes held, and the calls that asked for some.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub bytes: isize,
    pub allocations: u64,
}

thread_local! {
    static USAGE: Cell<Usage> = const { Cell::new(Usage { bytes: 0, allocations: 0 }) };
}

/// Adds to `account` what `work` allocates and frees, apart from any `measure` nested in it.
pub fn measure<T>(account: &mut Usage, work: impl FnOnce() -> T) -> T {
    let outer = USAGE.replace(*account);
    let result = work();
    *account = USAGE.replace(outer);
    result
}

/// Keeps `work` out of the enclosing [`measure`].
pub fn exempt<T>(work: impl FnOnce() -> T) -> T {
    measure(&mut Usage::default(), work)
}

fn count(change: isize) {
    let Usage { bytes, allocations } = USAGE.get();
    USAGE.set(Usage { bytes: bytes.wrapping_add(change), allocations: allocations + u64::from(change > 0) });
}

struct Meter;

#[global_allocator]
static METER: Meter = Meter;

// SAFETY: every call goes to the system's allocator unchanged, and `count` never allocates.
unsafe impl GlobalAlloc for Meter {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}
