//! The libfabric plug-in: one provider with both endpoint types. `plugin.c` exports it.

use libfabric_sys::{fi_provider, log_info, version};

use crate::ofi::domain::EndpointType;
use crate::ofi::info::PROVIDER_NAME;
use crate::ofi::provider::{EndpointTypes, entry};
use crate::{rdm, udp};

/// A list that starts with `^` names those that are not wanted.
fn is_named_in(list: &str) -> bool {
    let is_ours = |name: &str| name.trim().as_bytes().eq_ignore_ascii_case(PROVIDER_NAME.to_bytes());
    !list.starts_with('^') && list.split([',', ';']).any(is_ours)
}

struct Plugin;

impl EndpointTypes for Plugin {
    const ALL: &[&EndpointType] = &[&rdm::ENDPOINT_TYPE, &udp::ENDPOINT_TYPE];

    /// A program that takes whatever libfabric finds would otherwise change its transport when we are installed.
    fn is_wanted(provider: &str, fabric: &str) -> bool {
        let chosen = std::env::var("FI_PROVIDER").unwrap_or_default();
        [provider, fabric, &chosen].into_iter().any(is_named_in)
    }

    fn report_refusal(reason: &str) {
        // SAFETY: only a caller that has the entry gets here.
        unsafe { log_info(&raw const PROVIDER, c"fi_getinfo", reason) }
    }
}

/// The core skips a provider that claims an older API than the application asks for, and itself refuses one that is newer
/// than its own. We use nothing that changed after 1.5. The core's version cannot be asked for where it is built into an MPI.
const EVERY_API: u32 = version(2, 0xffff);

/// It is mutable because the core writes `context`.
static mut PROVIDER: fi_provider = fi_provider { fi_version: EVERY_API, ..entry::<Plugin>() };

// For plugin.c alone: rustc would export the symbol from libseqlane.so.
std::arch::global_asm!(".hidden seqlane_fi_provider");

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_fi_provider() -> *mut fi_provider {
    &raw mut PROVIDER
}
