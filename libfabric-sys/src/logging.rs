//! The core's log, which `FI_LOG_LEVEL` controls, and its names for flags. Neither loads the core.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use crate::library::loaded_function;
use crate::*;

type Enabled = unsafe extern "C" fn(*const fi_provider, fi_log_level, fi_log_subsys) -> c_int;
type Log = unsafe extern "C" fn(
    *const fi_provider,
    fi_log_level,
    fi_log_subsys,
    *const c_char,
    c_int,
    *const c_char,
    ...
);
type ToText = unsafe extern "C" fn(*mut c_char, usize, *const c_void, fi_type) -> *mut c_char;

/// Writes a line at the level `info`, as coming from `function` of `provider`.
///
/// # Safety
/// `provider` is an entry that was given to the core, if a core is loaded.
pub unsafe fn log_info(provider: *const fi_provider, function: &CStr, text: &str) {
    // SAFETY: the types are those of <rdma/providers/fi_log.h>, and the format takes one C string.
    unsafe {
        if let Some(enabled) = loaded_function::<Enabled>("fi_log_enabled")
            && enabled(provider, FI_LOG_INFO, FI_LOG_CORE) != 0
            && let (Some(log), Ok(text)) = (loaded_function::<Log>("fi_log"), CString::new(text))
        {
            log(provider, FI_LOG_INFO, FI_LOG_CORE, function.as_ptr(), 0, c"%s\n".as_ptr(), text.as_ptr());
        }
    }
}

/// A kind of set of flags.
#[derive(Clone, Copy)]
pub enum Flags {
    Caps,
    Operation,
    Order,
    MrMode,
    Unnamed,
}

impl Flags {
    /// Such as `FI_HMEM, FI_SOURCE`, or a number where the core has no names.
    pub fn names(self, bits: u64) -> String {
        self.names_from_core(bits).filter(|names| !names.is_empty()).unwrap_or_else(|| format!("{bits:#x}"))
    }

    fn names_from_core(self, bits: u64) -> Option<String> {
        let (wide, narrow) = ((&raw const bits).cast(), bits as c_int);
        let (value, kind): (*const c_void, _) = match self {
            Flags::Caps => (wide, FI_TYPE_CAPS),
            Flags::Operation => (wide, FI_TYPE_OP_FLAGS),
            Flags::Order => (wide, FI_TYPE_MSG_ORDER),
            Flags::MrMode => ((&raw const narrow).cast(), FI_TYPE_MR_MODE),
            Flags::Unnamed => return None,
        };
        let mut text = [0u8; 1024];
        // SAFETY: the type is that of <rdma/fabric.h>, and `value` has the width that `kind` reads.
        unsafe {
            loaded_function::<ToText>("fi_tostr_r")?(text.as_mut_ptr().cast(), text.len(), value, kind)
        };
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into())
    }
}
