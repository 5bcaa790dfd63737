//! A guard against wrong results under Open MPI, whose btl/ofi calls every integer unsigned.
//!
//! Its `MPI_MIN` and `MPI_MAX` are therefore wrong between a negative and a positive number. We cannot know the
//! true type, so where the sign bits differ the operation fails aloud. With `osc_rdma_acc_use_amo` off, Open MPI
//! does the arithmetic itself.

use std::sync::LazyLock;

use libfabric_sys::FI_EOPNOTSUPP;

use crate::ofi::object::{Errno, Result};
use crate::system::print_line;
use crate::wire::{Datatype, Operator};

static MAY_HIDE_SIGNS: LazyLock<bool> = LazyLock::new(|| {
    let setting = std::env::var("OMPI_MCA_osc_rdma_acc_use_amo").unwrap_or_default();
    !matches!(setting.as_str(), "0" | "f" | "false" | "no" | "disabled") && is_open_mpi()
});

/// By its file, since Python and Julia keep Open MPI's symbols private.
fn is_open_mpi() -> bool {
    std::fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("/libopen-pal."))
}

/// Whether the old value of a lone element must be fetched, and given to [`check_signs`].
pub fn is_doubtful(datatype: Datatype, operator: Operator) -> bool {
    matches!((datatype, operator), (Datatype::U32 | Datatype::U64, Operator::Min | Operator::Max))
        && *MAY_HIDE_SIGNS
}

pub fn check_signs(operand: u64, old: u64, size: usize) -> Result {
    if (operand ^ old) >> (8 * size - 1) == 0 {
        return Ok(());
    }
    print_line(
        "Open MPI's btl/ofi takes all integers for unsigned, so this MPI_MIN or MPI_MAX on a window may be wrong. \
         Start the job with `seqlane run`, or with --mca osc_rdma_acc_use_amo 0",
    );
    Err(Errno(FI_EOPNOTSUPP))
}
