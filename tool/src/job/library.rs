//! The MPI library that a program links, and what it says of itself.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::answer_of;

/// The largest `MPI_MAX_LIBRARY_VERSION_STRING`: MPICH's, and that of the standard ABI.
const LONGEST_VERSION: usize = 8192;

pub fn linked_by(program: &Path) -> Option<PathBuf> {
    let mut magic = [0; 4];
    File::open(program).ok()?.read_exact(&mut magic).ok().filter(|()| magic == *b"\x7fELF")?;
    let listing = answer_of(Command::new("ldd").arg(program))?;
    listing.lines().find_map(|line| {
        let (name, found) = line.trim().split_once(" => ")?;
        let is_mpi = ["libmpi", "libmpich", "libmpi_abi"].contains(&name.split_once(".so")?.0);
        Some(found.rsplit_once(" (").filter(|_| is_mpi)?.0.into())
    })
}

/// Asked in another process, because such libraries install hooks and signal handlers as they load.
pub fn version(library: &Path) -> Option<String> {
    answer_of(Command::new(std::env::current_exe().ok()?).arg("identify").arg(library))
}

/// That other process.
pub fn load_version(library: &Path) -> Result<String> {
    let (mut text, mut len) = ([0u8; LONGEST_VERSION + 1], 0);
    // SAFETY: the job is about to load the same library. The standard gives the function's type, allows it
    // before MPI_Init, and bounds what it writes.
    unsafe {
        let library = libloading::Library::new(library)?;
        let get: libloading::Symbol<unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int> =
            library.get("MPI_Get_library_version")?;
        get(text.as_mut_ptr().cast(), &mut len);
    }
    Ok(CStr::from_bytes_until_nul(&text).context("the version has no end")?.to_string_lossy().into_owned())
}
