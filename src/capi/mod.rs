//! The C ABI. `include/seqlane.h` is its documentation, and states what each pointer must be.

mod context;
mod describe;
mod handlers;
mod handles;
#[cfg(test)]
mod header_check;
mod messages;
mod one_sided;
mod status;
mod waiting;

use std::ffi::{CStr, c_char};
use std::ptr::NonNull;

use self::status::Fault;
use crate::system::Span;

/// Where a result goes. Checked before anything is done, so that a failed call has done nothing.
fn output<T>(pointer: *mut T, name: &'static str) -> Result<NonNull<T>, Fault> {
    NonNull::new(pointer).ok_or(Fault::Null(name))
}

/// # Safety
/// `pointer` is null or a C string that outlives `'a`.
unsafe fn text<'a>(pointer: *const c_char, name: &'static str) -> Result<&'a str, Fault> {
    // SAFETY: not null, so a C string.
    let bytes = unsafe { CStr::from_ptr(output(pointer.cast_mut(), name)?.as_ptr()) };
    bytes.to_str().map_err(|_| Fault::Argument("a text is not UTF-8"))
}

/// # Safety
/// As for [`Span::new`], except that `start` may be null.
#[inline]
unsafe fn span<T>(start: *const T, len: usize, name: &'static str) -> Result<Span, Fault> {
    if start.is_null() && len > 0 {
        return Err(Fault::Null(name));
    }
    if len > isize::MAX as usize || start.addr().checked_add(len).is_none() {
        return Err(Fault::Argument("a length runs past the end of memory"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { Span::new(start.cast(), len) })
}
