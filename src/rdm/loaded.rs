//! The functions of a library that the application has loaded, such as its MPI.

use std::ffi::CStr;

/// If `library` is not loaded, the global scope is searched.
///
/// # Safety
/// `F` is the type of that function.
pub unsafe fn function<F: Copy>(library: &CStr, name: &CStr) -> Option<F> {
    // SAFETY: this loads nothing, and the handle is never closed. A null one searches the global scope. The type is the
    // caller's promise.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let address = libc::dlsym(handle, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}
