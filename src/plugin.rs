//! The libfabric plug-in: one provider with both endpoint types. `plugin.c` exports it.

use libfabric_sys::{FI_EACCES, fi_provider, log_info, version};

use crate::engine::Settings;
use crate::ofi::domain::EndpointType;
use crate::ofi::info::PROVIDER_NAME;
use crate::ofi::object::Errno;
use crate::ofi::provider::{EndpointTypes, entry};
use crate::system::{key_path, print_line};
use crate::{rdm, udp};

/// A list that starts with `^` names those that are not wanted.
fn is_named_in(list: &str) -> bool {
    let is_ours = |name: &str| name.trim().as_bytes().eq_ignore_ascii_case(PROVIDER_NAME.to_bytes());
    !list.starts_with('^') && list.split([',', ';']).any(is_ours)
}

/// These are plain UDP, so a process that is to have a key gets none. The engine seals its own, and opens them directly.
const DATAGRAMS: EndpointType = EndpointType {
    list: |query, list| match check_no_key() {
        // SAFETY: the caller's promise.
        Ok(()) => unsafe { (udp::ENDPOINT_TYPE.list)(query, list) },
        Err(why) => query.refuse(why),
    },
    open: |domain, info, context| {
        check_no_key().inspect_err(|why| print_line(why)).map_err(|_| Errno(FI_EACCES))?;
        // SAFETY: the caller's promise.
        unsafe { (udp::ENDPOINT_TYPE.open)(domain, info, context) }
    },
    ..udp::ENDPOINT_TYPE
};

/// Settings that cannot be read might have named one.
fn check_no_key() -> Result<(), String> {
    match key_path(&Settings::gather([]).map_err(|error| error.to_string())?) {
        Some(path) => {
            Err(format!("datagram endpoints are not encrypted, and there is a key: {}", path.display()))
        }
        None => Ok(()),
    }
}

struct Plugin;

impl EndpointTypes for Plugin {
    const ALL: &[&EndpointType] = &[&rdm::ENDPOINT_TYPE, &DATAGRAMS];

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
    rdm::restore_aborts();
    &raw mut PROVIDER
}
