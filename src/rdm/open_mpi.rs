//! Guards against what goes wrong once Open MPI's btl/ofi has atomics, and so takes windows unasked.

use std::sync::LazyLock;

use libfabric_sys::FI_EOPNOTSUPP;

use crate::ofi::object::{Errno, Result};
use crate::system::print_line;
use crate::wire::{Datatype, Operator};

/// btl/ofi calls every integer unsigned, so its `MPI_MIN` and `MPI_MAX` are wrong between a negative and a positive
/// number. With `osc_rdma_acc_use_amo` off, Open MPI does the arithmetic itself.
static MAY_HIDE_SIGNS: LazyLock<bool> = LazyLock::new(|| {
    let setting = std::env::var("OMPI_MCA_osc_rdma_acc_use_amo").unwrap_or_default();
    !matches!(setting.as_str(), "0" | "f" | "false" | "no" | "disabled") && *IS_LOADED
});

static IS_LOADED: LazyLock<bool> = LazyLock::new(|| has_library("libopen-pal."));

pub fn is_loaded() -> bool {
    *IS_LOADED
}

/// Open MPI caches registrations, and closes one only some time after its memory was freed. Every read of it
/// is complete by then, but its ACK may still be on the way.
pub fn may_close_freed_regions() -> bool {
    *IS_LOADED
}

/// By its file, since Python and Julia keep Open MPI's symbols private.
fn has_library(name: &str) -> bool {
    std::fs::read("/proc/self/maps").is_ok_and(|maps| String::from_utf8_lossy(&maps).contains(name))
}

/// Before 5.0, atomics would move windows from osc/pt2pt to an osc/rdma that deadlocks on dynamic ones.
pub fn is_too_old_for_atomics() -> bool {
    has_library("libopen-pal.so.40")
}

/// A job that neither names btl/ofi nor guards against it keeps its windows where they give right results.
pub fn would_take_atomics_unasked() -> bool {
    let btls = std::env::var("OMPI_MCA_btl").unwrap_or_default();
    *MAY_HIDE_SIGNS && (btls.starts_with('^') || !btls.split(',').any(|btl| btl.trim() == "ofi"))
}

/// Whether the old value of a lone element must be fetched, and given to [`check_signs`].
pub fn is_doubtful(datatype: Datatype, operator: Operator) -> bool {
    matches!((datatype, operator), (Datatype::U32 | Datatype::U64, Operator::Min | Operator::Max))
        && *MAY_HIDE_SIGNS
}

/// We cannot know the true type, so where it matters the operation fails aloud.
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
