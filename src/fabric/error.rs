//! Why a provider or a link could not be opened.

use std::ffi::c_int;
use std::io;

use libfabric_sys::*;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{call} failed: {}", describe(*errno))]
    Call { call: &'static str, errno: c_int },
    #[error("the provider \"{provider}\" needs libfabric, which could not be loaded: {cause}")]
    Library { provider: String, cause: String },
    #[error("fi_getinfo found no provider \"{0}\" with a datagram endpoint on an interface that is up")]
    NoProvider(String),
}

impl Error {
    pub fn is_address_in_use(&self) -> bool {
        matches!(self, Error::Call { errno: FI_EADDRINUSE, .. })
    }

    pub(super) fn from_io(call: &'static str, error: &io::Error) -> Error {
        Error::Call { call, errno: error.raw_os_error().unwrap_or(FI_EOTHER as c_int) }
    }
}

/// Turns the negative result of a libfabric call into an error.
pub(super) fn check(call: &'static str, result: c_int) -> Result<(), Error> {
    if result < 0 { Err(Error::Call { call, errno: -result }) } else { Ok(()) }
}

/// `fi_strerror` lives in libfabric.so, which may not be loaded.
fn describe(errno: c_int) -> String {
    let text = match errno as u32 {
        system if system < FI_EOTHER => return io::Error::from_raw_os_error(errno).to_string(),
        FI_ETOOSMALL => "a buffer is too small",
        FI_EOPBADSTATE => "not permitted in the current state",
        FI_EBADFLAGS => "flags not supported",
        FI_EDOMAIN => "wrong resource domain",
        FI_ENOEQ | FI_ENOCQ | FI_ENOAV => "a queue or an address vector is missing",
        _ => "the provider gave no cause",
    };
    format!("{text} (libfabric error {errno})")
}
