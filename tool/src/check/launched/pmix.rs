//! A broadcast by PMIx, which Open MPI's launcher speaks, and `srun --mpi=pmix`. Its library is loaded only here.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::Library;

// From the PMIx standard's ABI.
const STRING: u16 = 3;
const GLOBAL: u8 = 3;
const KEY: &CStr = c"seqlane";

#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    string: *const c_char,
    /// The rest of a union.
    other: [usize; 3],
}

type Init = unsafe extern "C" fn(*mut Process, *mut c_void, usize) -> c_int;
type Put = unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int;
type Commit = unsafe extern "C" fn() -> c_int;
type Fence = unsafe extern "C" fn(*const Process, usize, *const c_void, usize) -> c_int;
type Get =
    unsafe extern "C" fn(*const Process, *const c_char, *const c_void, usize, *mut *mut Value) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// `None` if the launcher does not speak it, or its library cannot be found.
pub fn broadcast(text: Option<&str>) -> Option<Result<String>> {
    std::env::var_os("PMIX_NAMESPACE")?;
    // The launcher's own copy is sure to understand it, and may lie outside the loader's search.
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", nix::unistd::getppid())).unwrap_or_default();
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let file = files.find(|file| file.contains("/libpmix.so")).unwrap_or("libpmix.so.2");
    // SAFETY: it is made to be loaded. It stays, as it may leave threads behind.
    let library = Box::leak(Box::new(unsafe { Library::new(file) }.ok()?));
    Some(exchange(library, text).context("cannot find rank 0 through the launcher's PMIx"))
}

fn exchange(library: &Library, text: Option<&str>) -> Result<String> {
    let check = |call: &str, status: c_int| {
        ensure!(status == 0, "PMIx_{call} fails with status {status}");
        Ok(())
    };
    let mut process = Process { namespace: [0; 256], rank: 0 };
    // SAFETY: the types are the standard's, each pointer outlives its call, and the value that `Get` returns is
    // read as a string only if it says that it is one.
    unsafe {
        check("Init", library.get::<Init>("PMIx_Init")?(&mut process, null_mut(), 0))?;
        if let Some(text) = text.map(CString::new).transpose()? {
            let mut value = Value { kind: STRING, string: text.as_ptr(), other: [0; 3] };
            check("Put", library.get::<Put>("PMIx_Put")?(GLOBAL, KEY.as_ptr(), &mut value))?;
        }
        check("Commit", library.get::<Commit>("PMIx_Commit")?())?;
        let fence = library.get::<Fence>("PMIx_Fence")?;
        check("Fence", fence(null(), 0, null(), 0))?;
        let (first, mut value) = (Process { rank: 0, ..process }, null_mut());
        check("Get", library.get::<Get>("PMIx_Get")?(&first, KEY.as_ptr(), null(), 0, &mut value))?;
        let value = value.as_ref().filter(|value| value.kind == STRING && !value.string.is_null());
        let text =
            CStr::from_ptr(value.context("PMIx_Get gives no string")?.string).to_string_lossy().into_owned();
        // Rank 0 must stay until all have fetched its value.
        check("Fence", fence(null(), 0, null(), 0))?;
        check("Finalize", library.get::<Finalize>("PMIx_Finalize")?(null(), 0))?;
        Ok(text)
    }
}
