//! The libfabric provider `seqlane`.
//!
//! `dgram` holds what is particular to `FI_EP_DGRAM` and `rdm` to `FI_EP_RDM`; the rest serves both.
//! Each `extern "C"` function here relies on the contract of its libfabric man page: its pointers
//! are valid, and its first argument is the object whose table it was found in.

mod av;
mod counter;
mod cq;
mod dgram;
mod direction;
mod domain;
mod endpoint;
mod eq;
pub mod extension;
mod fabric;
mod hints;
mod info;
mod interfaces;
mod object;
mod rdm;
#[cfg(test)]
mod tests;
mod wait;

use std::ffi::CStr;
use std::sync::Once;
use std::{mem, ptr};

use libfabric_sys::{Core, FI_MAJOR_VERSION, FI_MINOR_VERSION, fi_provider, version};

const NAME: &CStr = c"seqlane";

// For entry.c alone: rustc would export the symbol from libseqlane.so.
std::arch::global_asm!(".hidden seqlane_fi_provider");

/// The provider's entry, for `fi_prov_ini` and for use without libfabric.so.
#[unsafe(no_mangle)]
pub extern "C" fn seqlane_fi_provider() -> *mut fi_provider {
    // SAFETY: all zeroes is a valid `fi_provider`. It is mutable because the core writes `context`.
    static mut PROVIDER: fi_provider = unsafe { mem::zeroed() };
    static FILLED: Once = Once::new();
    FILLED.call_once(|| {
        // The core skips a provider that claims less than the application asks for, which may be
        // the running core's own version. We use nothing that changed after 1.5.
        // SAFETY: `fi_version` has no preconditions.
        let running = Core::loaded().map(|core| unsafe { (core.version)() });
        let number = |text: &str| text.parse().unwrap_or(0);
        let provider = fi_provider {
            version: version(
                number(env!("CARGO_PKG_VERSION_MAJOR")),
                number(env!("CARGO_PKG_VERSION_MINOR")),
            ),
            fi_version: running.unwrap_or(version(FI_MAJOR_VERSION, FI_MINOR_VERSION)),
            name: NAME.as_ptr(),
            getinfo: Some(info::getinfo),
            fabric: Some(fabric::open),
            ..Default::default()
        };
        // SAFETY: nobody has the address before the first call returns.
        unsafe { ptr::write(&raw mut PROVIDER, provider) };
    });
    &raw mut PROVIDER
}
