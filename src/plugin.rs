//! The libfabric plug-in: one provider with both endpoint types. `plugin.c` exports it.

use std::sync::Once;

use libfabric_sys::{Core, fi_provider, log_info};

use crate::ofi::domain::EndpointType;
use crate::ofi::provider::{EndpointTypes, entry};
use crate::{rdm, udp};

struct Plugin;

impl EndpointTypes for Plugin {
    const ALL: &[&EndpointType] = &[&rdm::ENDPOINT_TYPE, &udp::ENDPOINT_TYPE];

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
