//! What the endpoint does differently when its application is an MPI.

use std::sync::LazyLock;

use super::setup::launched_rank;

/// The tcp provider's. MPICH injects in `MPI_Isend` too, and tries a refused inject for ever. So beyond the receiver's
/// cap `MPI_Isend` would not return, as it must. A send that is no inject can wait in its buffer.
pub const MPICH_INJECT_SIZE: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Library {
    None,
    OpenMpi,
    /// Or one of its descendants, such as Intel MPI.
    Mpich,
}

/// By its file, since Python and Julia keep an MPI's symbols private.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let has = |name| String::from_utf8_lossy(&maps).contains(name);
    match (has("/libopen-pal"), has("/libmpi")) {
        (true, _) => Library::OpenMpi,
        (_, true) => Library::Mpich,
        _ => Library::None,
    }
});

/// What kind of program calls the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Plain,
    /// Any but MPICH, or one that shows only by its launcher.
    Mpi,
    Mpich,
}

pub fn caller() -> Caller {
    match *LIBRARY {
        Library::Mpich => Caller::Mpich,
        Library::None if launched_rank().is_none() => Caller::Plain,
        _ => Caller::Mpi,
    }
}

/// One that is linked statically shows only by its launcher.
pub fn may_be_mpich() -> bool {
    *LIBRARY == Library::Mpich || (*LIBRARY == Library::None && launched_rank().is_some())
}

/// There is no other way to tell an MPI: MPICH ignores what `fi_close` returns, and Open MPI takes the context of
/// every error entry for a request. MPICH's launcher ends the other ranks only for one that dies of a signal.
pub fn fail_job() -> ! {
    log::error!("ending this process, because messages that it has sent were lost");
    log::logger().flush();
    // SAFETY: the default action is always valid. A library that libfabric loads would turn the signal into an exit.
    unsafe { libc::signal(libc::SIGABRT, libc::SIG_DFL) };
    std::process::abort()
}
