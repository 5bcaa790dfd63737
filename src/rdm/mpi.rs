//! What the endpoint does differently when its application is an MPI. That shows only in what it asks libfabric for,
//! and in having been started by a launcher.

use std::ffi::c_int;
use std::fmt::Display;
use std::time::Duration;

use libfabric_sys::*;

use crate::system::{launcher, print_line};

/// The tcp provider's. MPICH injects in `MPI_Isend` too, and tries a refused inject for ever. So beyond the receiver's
/// cap `MPI_Isend` would not return, as it must. A send that is no inject can wait in its buffer.
pub const MPICH_INJECT_SIZE: usize = 128;

/// The modes that MPICH and its descendants offer, beside `FI_CONTEXT2`.
const MPICH_MODES: u64 = FI_CONTEXT | FI_ASYNC_IOV | FI_RX_CQ_DATA;
/// We take this one up, though we have no need of it, so that the entry tells `fi_endpoint` whom it was made for.
pub const MPICH_MARK: u64 = FI_ASYNC_IOV;

/// What kind of program calls the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Plain,
    /// Any but MPICH, and any other program that a launcher has started.
    Mpi,
    /// Or one of its descendants, such as Intel MPI.
    Mpich,
}

impl Caller {
    pub fn of(info: &fi_info) -> Caller {
        match launcher::rank() {
            _ if info.mode == MPICH_MARK || are_mpichs(info) => Caller::Mpich,
            Some(_) => Caller::Mpi,
            None => Caller::Plain,
        }
    }
}

pub fn are_mpichs(hints: &fi_info) -> bool {
    hints.mode & !FI_CONTEXT2 == MPICH_MODES
}

/// Whether these are the hints of btl/ofi before Open MPI 5.0. Given atomics, it would move windows from osc/pt2pt to
/// an osc/rdma that deadlocks on dynamic ones.
pub fn would_deadlock_on_atomics(api: u32, hints: &fi_info, send: &fi_tx_attr) -> bool {
    api == version(1, 5)
        && hints.caps & (FI_ATOMIC | FI_TAGGED) == FI_ATOMIC
        && send.op_flags == FI_DELIVERY_COMPLETE
}

/// There is no other way to tell an MPI: MPICH ignores what `fi_close` returns, and Open MPI takes the context of
/// every error entry for a request.
pub fn fail_job() -> ! {
    log::error!("ending this process, because messages that it has sent were lost");
    end_job(libc::SIGABRT)
}

/// For a job that is wrongly set up, which needs no core file.
pub fn refuse_job(why: impl Display) -> ! {
    print_line(why);
    end_job(libc::SIGTERM)
}

/// A name seldom has room for its host's, so the peer gets a moment to say the same from its side.
pub fn refuse_peer(why: impl Display) -> ! {
    print_line(why);
    std::thread::sleep(Duration::from_millis(500));
    end_job(libc::SIGTERM)
}

/// MPICH's launcher ends the other ranks only for one that dies of a signal.
fn end_job(signal: c_int) -> ! {
    log::logger().flush();
    // SAFETY: the default action is always valid. A library that libfabric loads would turn the signal into an exit.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    std::process::abort()
}
