//! Status codes, their texts, and the guard that keeps panics out of C.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::engine::Error;
use crate::protocol::Failure;

macro_rules! codes {
    ($($name:ident = $value:literal, $text:literal;)*) => {
        $(pub const $name: c_int = $value;)*
        pub const CODES: &[(&str, c_int, &CStr)] = &[$((stringify!($name), $name, $text),)*];
    };
}

codes! {
    OK = 0, c"success";
    PENDING = 1, c"in progress";
    ERR_ARGUMENT = -1, c"invalid argument";
    ERR_STALE = -2, c"no such context, peer or region";
    ERR_SETTING = -3, c"invalid setting";
    ERR_SYSTEM = -4, c"refused by the system or the provider";
    ERR_AGAIN = -5, c"make progress, then try again";
    ERR_UNREACHABLE = -6, c"the peer cannot be reached";
    ERR_PEER_CLOSED = -7, c"the peer has closed";
    ERR_CORRUPT = -8, c"the peer's stream is corrupt";
    ERR_CANCELLED = -9, c"the context was closed first";
    ERR_REFUSED = -10, c"the target refused the access";
    ERR_NO_HANDLER = -11, c"a fragment's tag has no handler";
    ERR_INTERNAL = -12, c"internal error";
    ERR_KEY = -13, c"the key file is unusable, or the peer's key is not the same";
}

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("`{0}` is null")]
    Null(&'static str),
    #[error("{0}")]
    Argument(&'static str),
    #[error("the context is closed, or never was one")]
    Stale,
    #[error("a fragment was dropped because tag {0} has no handler")]
    NoHandler(u8),
    #[error(transparent)]
    Engine(#[from] Error),
}

pub fn failure_code(failure: Failure) -> c_int {
    match failure {
        Failure::UnknownPeer => ERR_STALE,
        Failure::Unreachable => ERR_UNREACHABLE,
        Failure::PeerClosed => ERR_PEER_CLOSED,
        Failure::Corrupt => ERR_CORRUPT,
        Failure::NoMemory => ERR_SYSTEM,
        Failure::Cancelled => ERR_CANCELLED,
        Failure::Refused(_) => ERR_REFUSED,
    }
}

impl Fault {
    fn code(&self) -> c_int {
        match self {
            Fault::Null(_)
            | Fault::Argument(_)
            | Fault::Engine(Error::Address(_) | Error::OtherVersion(_)) => ERR_ARGUMENT,
            Fault::Stale | Fault::Engine(Error::UnknownRegion) => ERR_STALE,
            Fault::NoHandler(_) => ERR_NO_HANDLER,
            Fault::Engine(Error::Setting(_)) => ERR_SETTING,
            Fault::Engine(Error::Key(_)) => ERR_KEY,
            Fault::Engine(Error::System(_)) => ERR_SYSTEM,
            Fault::Engine(Error::NoCommonNetwork(_) | Error::Undrained) => ERR_UNREACHABLE,
            Fault::Engine(Error::Failure(failure)) => failure_code(*failure),
            Fault::Engine(Error::Again) => ERR_AGAIN,
            Fault::Engine(Error::Poisoned) => ERR_INTERNAL,
        }
    }
}

thread_local! {
    /// Kept unformatted, because `ERR_AGAIN` is on the fast path.
    static LAST_FAULT: RefCell<Option<Fault>> = const { RefCell::new(None) };
    static LAST_TEXT: RefCell<CString> = RefCell::default();
}

/// Makes `fault` the thread's last error, and returns its code.
#[cold]
pub fn record(fault: Fault) -> c_int {
    let code = fault.code();
    // The slot is gone if the thread is exiting, and then nobody can ask for it.
    let _ = LAST_FAULT.try_with(|last| last.replace(Some(fault)));
    code
}

/// Wraps the body of every entry point.
#[inline]
pub fn guard(body: impl FnOnce() -> Result<c_int, Fault>) -> c_int {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Error::Poisoned.into()))
        .unwrap_or_else(record)
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_strerror(status: c_int) -> *const c_char {
    CODES.iter().find(|(_, code, _)| *code == status).map_or(c"unknown status", |(.., text)| text).as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_last_error() -> *const c_char {
    let text = LAST_FAULT.try_with(|last| last.borrow().as_ref().map(Fault::to_string)).ok().flatten();
    let keep = |slot: &RefCell<CString>| {
        slot.replace(c_string(text.as_deref().unwrap_or("no error")));
        slot.borrow().as_ptr()
    };
    LAST_TEXT.try_with(keep).unwrap_or(c"the thread is exiting".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_code() {
        assert_eq!(guard(|| panic!("a test of the guard")), ERR_INTERNAL);
    }
}
