//! The functions that libfabric.so exports, found at run time.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{fi_fabric_attr, fi_info, fid_fabric};

/// libfabric 2.x kept the name.
const SONAME: &str = "libfabric.so.1";

type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;

/// libfabric's core. It is never unloaded, so the pointers stay valid.
#[derive(Clone, Copy)]
pub struct Core {
    pub version: unsafe extern "C" fn() -> u32,
    pub getinfo: GetInfo,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
}

impl Core {
    /// Loads the library, which runs the constructors of all that it links.
    pub fn load() -> Result<Core, libloading::Error> {
        Core::open(0)
    }

    /// The library, if this process already holds it.
    pub fn loaded() -> Option<Core> {
        Core::open(libc::RTLD_NOLOAD).ok()
    }

    fn open(flags: c_int) -> Result<Core, libloading::Error> {
        // SAFETY: the types are those of <rdma/fabric.h>, and the library is never closed.
        unsafe {
            let library = Library::open(Some(SONAME), RTLD_NOW | RTLD_LOCAL | flags)?;
            let core = Core {
                version: *library.get("fi_version")?,
                getinfo: *library.get("fi_getinfo")?,
                freeinfo: *library.get("fi_freeinfo")?,
                fabric: *library.get("fi_fabric")?,
            };
            library.into_raw();
            Ok(core)
        }
    }
}

/// One more function of the library, if this process already holds it.
///
/// # Safety
/// `F` is the function's type.
pub(crate) unsafe fn loaded_function<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller's promise, and the library is never closed.
    unsafe {
        let library = Library::open(Some(SONAME), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NOLOAD).ok()?;
        let function = library.get::<F>(name).ok().map(|symbol| *symbol);
        library.into_raw();
        function
    }
}
