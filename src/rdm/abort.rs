//! An MPICH rank that finds no provider exits, and its launcher then waits for ever. For one that dies of a signal, the
//! launcher ends the job and names the host. So where `seqlane run` cannot look for the provider itself, it has every
//! abort end in a signal. A process that has loaded the provider takes that back, and `MPI_Abort` keeps its status.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use super::loaded::function;

/// The weakest of the control variable's three names, so that a user's own choice can be told from it.
pub const ABORT_BY_SIGNAL: (&str, &str) = ("MPICH_COREDUMP_ON_ABORT", "ON");
const VARIABLE: &CStr = c"MPIR_CVAR_COREDUMP_ON_ABORT";
const STRONGER_NAMES: [&str; 2] = ["MPIR_CVAR_COREDUMP_ON_ABORT", "MPIR_PARAM_COREDUMP_ON_ABORT"];
/// Python loads them outside the global scope.
const LIBRARIES: [&CStr; 4] = [c"libmpi.so.12", c"libmpich.so.12", c"libmpi_abi.so.0", c"libmpi_abi.so.1"];
const THREAD_SINGLE: c_int = 0;

pub fn restore_aborts() {
    let is_ours = env::var(ABORT_BY_SIGNAL.0).is_ok_and(|value| value == ABORT_BY_SIGNAL.1);
    if is_ours && STRONGER_NAMES.iter().all(|name| env::var_os(name).is_none()) {
        LIBRARIES.into_iter().find(is_mpich).and_then(|library| switch_off(library, VARIABLE));
    }
}

fn is_mpich(library: &&CStr) -> bool {
    // SAFETY: it is not called. Open MPI has no such function.
    unsafe { function::<fn()>(library, c"MPIR_Err_create_code") }.is_some()
}

fn switch_off(library: &CStr, name: &CStr) -> Option<()> {
    type Handle = *mut c_void;
    type Init = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
    type GetIndex = unsafe extern "C" fn(*const c_char, *mut c_int) -> c_int;
    type Alloc = unsafe extern "C" fn(c_int, *mut c_void, *mut Handle, *mut c_int) -> c_int;
    type Write = unsafe extern "C" fn(Handle, *const c_int) -> c_int;
    type Free = unsafe extern "C" fn(*mut Handle) -> c_int;
    let check = |status: c_int| (status == 0).then_some(());
    let (mut index, mut handle, mut unused) = (0, null_mut(), 0);
    // SAFETY: these are the standard's types, and it allows the calls at any time. The variable is one `int`.
    unsafe {
        let get_index = function::<GetIndex>(library, c"PMPI_T_cvar_get_index")?;
        if get_index(name.as_ptr(), &mut index) != 0 {
            // MPI_T_finalize would free the variables that MPICH still uses.
            check(function::<Init>(library, c"PMPI_T_init_thread")?(THREAD_SINGLE, &mut unused))?;
            check(get_index(name.as_ptr(), &mut index))?;
        }
        check(function::<Alloc>(library, c"PMPI_T_cvar_handle_alloc")?(
            index,
            null_mut(),
            &mut handle,
            &mut unused,
        ))?;
        function::<Write>(library, c"PMPI_T_cvar_write")?(handle, &0);
        check(function::<Free>(library, c"PMPI_T_cvar_handle_free")?(&mut handle))
    }
}
