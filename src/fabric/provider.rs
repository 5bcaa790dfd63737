//! Finding a provider, and the places where it can open an endpoint.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, ptr, slice};

use libfabric_sys::*;

use super::error::{Error, check};

/// The API that this layer is written to. Later libraries keep its behaviour for those who ask.
const API: u32 = version(1, 17);
/// The largest datagram that we use, whatever the provider allows.
const LARGEST_DATAGRAM: usize = 65507;

type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut std::ffi::c_void) -> c_int;

/// A provider's answer to `fi_getinfo`, and the way to open what it lists.
pub(super) struct Catalogue {
    list: InfoList,
    pub open_fabric: OpenFabric,
}

// SAFETY: the list is never changed, and libfabric lets any thread open a fabric or free a list.
unsafe impl Send for Catalogue {}
// SAFETY: as above.
unsafe impl Sync for Catalogue {}

/// One local address on which a rail can be opened.
#[derive(Clone)]
pub struct RailSpec {
    /// The network interface, or the provider's domain where addresses are not IP.
    pub interface: String,
    pub ip: Option<IpAddr>,
    pub max_datagram: usize,
    pub(super) catalogue: Arc<Catalogue>,
    position: usize,
}

impl RailSpec {
    pub(super) fn info(&self) -> &fi_info {
        self.catalogue.list.iter().nth(self.position).expect("a spec is made from an entry of its list")
    }
}

pub struct Provider {
    specs: Vec<RailSpec>,
}

impl Provider {
    /// Opens a provider through libfabric.so. Its IP addresses are kept to those of `local`, and named after
    /// them: libfabric's providers name domains as they please, and list link-local addresses too.
    pub fn load(name: &str, local: &[RailSpec]) -> Result<Provider, Error> {
        let mut provider = Provider::list(keeping_signal_handlers(|| ask_libfabric(name))?);
        provider.specs.retain_mut(|spec| {
            let known = local.iter().find(|local| local.ip == spec.ip);
            if let Some(local) = known {
                spec.interface.clone_from(&local.interface);
                spec.max_datagram = spec.max_datagram.min(local.max_datagram);
            }
            known.is_some() || spec.ip.is_none()
        });
        if provider.specs.is_empty() { Err(Error::NoProvider(name.to_owned())) } else { Ok(provider) }
    }

    /// Opens a provider that is linked in, without libfabric's core.
    ///
    /// # Safety
    /// `entry` is a static provider whose lists come from `InfoList::into_raw`.
    pub(crate) unsafe fn from_entry(name: &str, entry: *const fi_provider) -> Result<Provider, Error> {
        // SAFETY: the caller's promise.
        let (Some(getinfo), Some(open_fabric)) = (unsafe { ((*entry).getinfo, (*entry).fabric) }) else {
            return Err(Error::NoProvider(name.to_owned()));
        };
        // SAFETY: the arguments are as fi_getinfo(3) asks, and the list is as the caller promised.
        let list = unsafe {
            InfoList::from_raw(
                ask(name, |hints, out| getinfo(API, ptr::null(), ptr::null(), 0, hints, out))?,
                None,
            )
        };
        Ok(Provider::list(Catalogue { list, open_fabric }))
    }

    /// One for each address of each interface that is up, except IPv6 link-local ones.
    pub fn specs(&self) -> &[RailSpec] {
        &self.specs
    }

    fn list(catalogue: Catalogue) -> Provider {
        let catalogue = Arc::new(catalogue);
        let mut specs = Vec::<RailSpec>::new();
        for (position, info) in catalogue.list.iter().enumerate() {
            // SAFETY: `fi_getinfo` fills every attribute struct.
            let (domain, ep) = unsafe { (text((*info.domain_attr).name), &*info.ep_attr) };
            let spec = RailSpec {
                interface: domain,
                ip: source_address(info).map(|address| address.ip()),
                // Providers differ on whether the limit counts the prefix.
                max_datagram: ep.max_msg_size.saturating_sub(ep.msg_prefix_size).min(LARGEST_DATAGRAM),
                catalogue: catalogue.clone(),
                position,
            };
            let repeated =
                specs.iter().any(|other| (&other.interface, other.ip) == (&spec.interface, spec.ip));
            if !repeated && spec.max_datagram > 0 {
                specs.push(spec);
            }
        }
        Provider { specs }
    }
}

pub(super) fn has_socket_names(info: &fi_info) -> bool {
    matches!(info.addr_format, FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6)
}

fn source_address(info: &fi_info) -> Option<SocketAddr> {
    if !has_socket_names(info) || info.src_addr.is_null() {
        return None;
    }
    // SAFETY: an entry's address has the length that the entry states.
    let bytes = unsafe { slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen) };
    SocketName::parse(bytes).map(|name| name.address())
}

/// # Safety
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

/// Calls `getinfo` with hints that name every mode this layer honours.
fn ask(
    name: &str,
    getinfo: impl FnOnce(*const fi_info, *mut *mut fi_info) -> c_int,
) -> Result<*mut fi_info, Error> {
    // libfabric reads an empty name as any provider, and these characters as a list or its negation.
    if name.is_empty() || name.contains(['^', ';', ',', '\0']) {
        return Err(Error::NoProvider(name.to_owned()));
    }
    let mut owner = InfoList::default();
    let hints = owner.push_front();
    // SAFETY: `push_front` made the entry and its attribute structs.
    unsafe {
        (*hints).caps = FI_MSG;
        (*hints).mode = FI_MSG_PREFIX | FI_CONTEXT | FI_CONTEXT2;
        (*(*hints).ep_attr).type_ = FI_EP_DGRAM;
        (*(*hints).domain_attr).threading = FI_THREAD_DOMAIN;
        (*(*hints).domain_attr).mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
        (*(*hints).fabric_attr).prov_name = malloc_copy(name.as_bytes());
    }
    let mut head = ptr::null_mut();
    match getinfo(hints, &mut head) {
        result if result == -FI_ENODATA => Err(Error::NoProvider(name.to_owned())),
        result => check("fi_getinfo", result).map(|()| head),
    }
}

fn ask_libfabric(name: &str) -> Result<Catalogue, Error> {
    let core = Core::load().map_err(|error| Error::Library {
        provider: name.to_owned(),
        cause: error.source().map_or_else(|| error.to_string(), ToString::to_string),
    })?;
    // SAFETY: the arguments are as fi_getinfo(3) asks, and the core frees its own list.
    let list = unsafe {
        let api = API.min((core.version)());
        let head = ask(name, |hints, out| (core.getinfo)(api, ptr::null(), ptr::null(), 0, hints, out))?;
        InfoList::from_raw(head, Some(core.freeinfo))
    };
    Ok(Catalogue { list, open_fabric: core.fabric })
}

/// Debian's libfabric links libinfinipath, whose constructor takes over these signals: a crash then
/// leaves no core dump, and the application's own handlers never run.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    const SIGNALS: [c_int; 6] =
        [libc::SIGINT, libc::SIGILL, libc::SIGABRT, libc::SIGBUS, libc::SIGSEGV, libc::SIGTERM];
    // A second thread would save the intruder's handlers, and put them back.
    static LOADING: Mutex<()> = Mutex::new(());
    let _alone = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: all zeroes is a valid `sigaction`, and a null new action changes nothing.
    let saved = SIGNALS.map(|signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        (signal, action)
    });
    let loaded = load();
    for (signal, action) in saved {
        // SAFETY: this action was in force a moment ago.
        unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
    }
    loaded
}
