//! The libfabric plug-in: one provider with both endpoint types. `plugin.c` exports it.

use std::sync::Once;

use libfabric_sys::{Core, fi_provider, log_info};

use crate::ofi::domain::EndpointType;
use crate::ofi::info::PROVIDER_NAME;
use crate::ofi::provider::{EndpointTypes, entry};
use crate::{rdm, udp};

/// Lists of providers. The MPIs' own are here because they choose from an answer, and put no name in the hints.
const NAMING_VARIABLES: [&str; 5] = [
    "FI_PROVIDER",
    "I_MPI_OFI_PROVIDER",
    "OMPI_MCA_mtl_ofi_provider_include",
    "OMPI_MCA_btl_ofi_provider_include",
    "OMPI_MCA_opal_common_ofi_provider_include",
];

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
        let is_named_by = |variable| std::env::var(variable).is_ok_and(|list| is_named_in(&list));
        is_named_in(provider) || is_named_in(fabric) || NAMING_VARIABLES.into_iter().any(is_named_by)
    }

    fn report_refusal(reason: &str) {
        // SAFETY: only a caller that has the entry gets here.
        unsafe { log_info(&raw const PROVIDER, c"fi_getinfo", reason) }
    }
}

/// It is mutable because the core writes `context`.
static mut PROVIDER: fi_provider = entry::<Plugin>();

// For plugin.c alone: rustc would export the symbol from libseqlane.so.
std::arch::global_asm!(".hidden seqlane_fi_provider");

#[unsafe(no_mangle)]
pub extern "C" fn seqlane_fi_provider() -> *mut fi_provider {
    static VERSIONED: Once = Once::new();
    VERSIONED.call_once(|| {
        // The core skips a provider that claims less than the application asks for, which may be
        // the running core's own version. We use nothing that changed after 1.5.
        if let Some(core) = Core::loaded() {
            // SAFETY: `fi_version` has no preconditions, and nobody has the entry's address yet.
            unsafe { PROVIDER.fi_version = (core.version)() };
        }
    });
    &raw mut PROVIDER
}
