//! How much of this thread's stack is free, which is what limits calls of `progress` from handlers.

use std::ops::Range;

/// The free share of the stack, in eighths. 0 where that is unknown, as on a coroutine's stack.
#[cold]
pub fn free_eighths() -> usize {
    thread_local! {
        static STACK: Range<usize> = bounds();
    }
    let marker = 0u8;
    let here = (&raw const marker).addr();
    let free = |stack: &Range<usize>| {
        if stack.contains(&here) { (here - stack.start) / stack.len().div_ceil(8) } else { 0 }
    };
    STACK.try_with(free).unwrap_or(0)
}

fn bounds() -> Range<usize> {
    let (mut start, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read only if the first call filled them in, and then freed.
    unsafe {
        let mut attributes = std::mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut start, &mut len);
            libc::pthread_attr_destroy(&mut attributes);
        }
    }
    start.addr()..start.addr() + len
}
