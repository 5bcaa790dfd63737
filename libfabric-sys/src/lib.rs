//! Bindings to libfabric's headers that never link libfabric.so.
//!
//! Nearly all of the API is inline functions that follow an object's ops table. The few exported
//! functions are reached through [`Core`], so one binary serves libfabric 1.17 and 2.x, or none.

mod info;
mod library;
mod logging;
mod socket_name;

#[allow(non_camel_case_types, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    use libc::iovec;
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

use std::ffi::c_void;

pub use bindings::*;
pub use info::{InfoList, data_progress, malloc_copy};
pub use library::Core;
pub use logging::{Flags, log_info};
pub use socket_name::SocketName;

// Macros with casts or arguments, which bindgen leaves out.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    (major << 16) | minor
}

// The calls made for each datagram or poll follow the ops tables here, where they can be inlined.

/// # Safety
/// As fi_msg(3) says.
#[inline]
pub unsafe fn fi_sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: providers fill every entry of an open endpoint's message table.
    unsafe { (*(*ep).msg).sendmsg.unwrap_unchecked()(ep, msg, flags) }
}

/// # Safety
/// As fi_msg(3) says.
#[inline]
pub unsafe fn fi_recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
    // SAFETY: providers fill every entry of an open endpoint's message table.
    unsafe { (*(*ep).msg).recvmsg.unwrap_unchecked()(ep, msg, flags) }
}

/// # Safety
/// As fi_cq(3) says.
#[inline]
pub unsafe fn fi_cq_read(cq: *mut fid_cq, entries: *mut c_void, count: usize) -> isize {
    // SAFETY: providers fill every entry of an open queue's table.
    unsafe { (*(*cq).ops).read.unwrap_unchecked()(cq, entries, count) }
}
