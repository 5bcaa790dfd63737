//! A provider's entry, and the calls that open its fabrics, domains and endpoints.

use std::cell::{OnceCell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::{io, mem};

use libfabric_sys::*;

use super::cq::Cq;
use super::domain::{Domain, EndpointType, Fabric};
use super::info::{PROVIDER_NAME, Query};
use super::object::{Errno, Object, UNSUPPORTED, array, require, status_of, table, unsupported};
use super::{av, counter, cq, eq, interfaces};
use crate::sync::Mutex;
use crate::time::Instant;
use crate::timer::{self, FdTimer};
use crate::waiting::Timer;

/// The core's private flag on a request from a layering provider, such as ofi_rxd. Its entries
/// would be listed before ours, under a name that Open MPI takes for ours.
const FROM_LAYERING_PROVIDER: u64 = 1 << 59;
/// From here on `mr_mode` is a set of bits and error entries carry `err_data_size`.
const OLDEST_API: u32 = version(1, 5);
/// No release has this number. MPICH 4 lists the providers with it, and then asks its choice for a real one.
const ANY_API: u32 = 0;

/// What a provider offers. It is a trait because libfabric gives a provider's calls no context.
pub trait EndpointTypes {
    /// In the order that `fi_getinfo` lists them. A domain that asks for none of them gets the last.
    const ALL: &[&EndpointType];

    /// Whether to answer an `fi_getinfo` that has these names of a provider and a fabric in its hints.
    fn is_wanted(_provider: &str, _fabric: &str) -> bool {
        true
    }

    /// Tells the user why `fi_getinfo` has found nothing.
    fn report_refusal(_reason: &str) {}

    /// The simulator has another, and other timers.
    fn clock() -> Instant {
        timer::clock()
    }

    fn new_timer() -> io::Result<Arc<dyn Timer>> {
        Ok(FdTimer::new()?)
    }
}

pub const fn entry<T: EndpointTypes>() -> fi_provider {
    const fn number(text: &str) -> u32 {
        if let Ok(number) = u32::from_str_radix(text, 10) { number } else { 0 }
    }
    fi_provider {
        version: version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR"))),
        fi_version: version(FI_MAJOR_VERSION, FI_MINOR_VERSION),
        name: PROVIDER_NAME.as_ptr(),
        getinfo: Some(getinfo::<T>),
        fabric: Some(open_fabric::<T>),
        // SAFETY: all zeroes is a valid `fi_provider`.
        ..unsafe { mem::zeroed() }
    }
}

unsafe extern "C" fn getinfo<T: EndpointTypes>(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the contract of fi_getinfo(3).
    status_of(|| unsafe {
        require(flags & FROM_LAYERING_PROVIDER == 0, Errno::NO_DATA)?;
        let hints = hints.as_ref();
        let fabric = hints.and_then(|hints| hints.fabric_attr.as_ref()).copied().unwrap_or_default();
        let text =
            |name: *mut c_char| name.as_ref().and_then(|_| CStr::from_ptr(name).to_str().ok()).unwrap_or("");
        if !T::is_wanted(text(fabric.prov_name), text(fabric.name)) {
            T::report_refusal("this provider serves only programs that name it, as FI_PROVIDER=seqlane does");
            return Err(Errno::NO_DATA);
        }
        let interfaces = interfaces::list()?;
        let query = Query { api, node, service, flags, hints, interfaces, refusals: RefCell::default() };
        let list = entries(T::ALL, &query).map_err(|reasons| {
            reasons.iter().for_each(|reason| T::report_refusal(reason));
            Errno::NO_DATA
        })?;
        out.write(list.into_raw());
        Ok(())
    })
}

/// The entries that suit the query, or why there are none.
///
/// # Safety
/// The pointers of `query` are null or valid.
unsafe fn entries(types: &[&EndpointType], query: &Query<'_>) -> Result<InfoList, Vec<String>> {
    let api = query.api;
    if api != ANY_API && api < OLDEST_API {
        return Err(vec![format!(
            "the API version is {}.{}, and the oldest on offer is 1.5",
            api >> 16,
            api as u16
        )]);
    }
    // SAFETY: the caller's promise.
    let asked =
        query.hints.and_then(|hints| unsafe { hints.ep_attr.as_ref() }).map_or(FI_EP_UNSPEC, |ep| ep.type_);
    let (mut list, mut reasons) = (InfoList::default(), Vec::new());
    for endpoint_type in types.iter().rev().filter(|each| asked == FI_EP_UNSPEC || asked == each.ep_type) {
        // SAFETY: as above.
        unsafe { (endpoint_type.list)(query, &mut list) };
        let mut refusals = query.refusals.take();
        if refusals.is_empty() {
            refusals.push("no interface suits the node, the service, src_addr and dest_addr".to_owned());
        }
        reasons.extend(refusals.iter().map(|why| format!("no {}: {why}", type_name(endpoint_type.ep_type))));
    }
    if reasons.is_empty() {
        reasons.push(format!("ep_attr->type asks for {}, which is not on offer", type_name(asked)));
    }
    if list.iter().next().is_some() { Ok(list) } else { Err(reasons) }
}

fn type_name(ep_type: fi_ep_type) -> &'static str {
    match ep_type {
        FI_EP_MSG => "FI_EP_MSG",
        FI_EP_DGRAM => "FI_EP_DGRAM",
        FI_EP_RDM => "FI_EP_RDM",
        _ => "an unknown type",
    }
}

static FABRIC_FID_OPS: fi_ops = fi_ops { close: Some(Object::<Fabric>::close), ..unsupported() };
static FABRIC_OPS: fi_ops_fabric = fi_ops_fabric {
    domain: Some(open_domain),
    eq_open: Some(eq::open),
    trywait: Some(trywait),
    ..unsupported()
};

unsafe extern "C" fn open_fabric<T: EndpointTypes>(
    _attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    status_of(|| {
        let fid = Object::<Fabric>::fid(&FABRIC_FID_OPS, context);
        let header = fid_fabric { fid, ops: table(&FABRIC_OPS), api_version: 0 };
        let fabric = Fabric { endpoint_types: T::ALL, clock: T::clock, new_timer: T::new_timer };
        // SAFETY: `out` is writable.
        unsafe { out.write(Object::publish(header, fabric)) };
        Ok(())
    })
}

unsafe extern "C" fn trywait(_fabric: *mut fid_fabric, queues: *mut *mut fid, count: c_int) -> c_int {
    status_of(|| {
        let count = usize::try_from(count).map_err(|_| Errno::INVALID)?;
        // SAFETY: `queues` holds `count` open objects.
        unsafe { array(queues, count) }.iter().try_for_each(|&queue| {
            // SAFETY: as above.
            require(unsafe { Object::<Cq>::share(queue) }?.may_sleep()?, Errno::AGAIN)
        })
    })
}

static DOMAIN_FID_OPS: fi_ops = fi_ops { close: Some(Object::<Domain>::close), ..unsupported() };
static DOMAIN_OPS: fi_ops_domain = fi_ops_domain {
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    cntr_open: Some(counter::open),
    endpoint: Some(open_endpoint),
    query_atomic: Some(query_atomic),
    ..unsupported()
};

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_domain(3).
    status_of(|| unsafe {
        let info = info.as_ref().ok_or(Errno::INVALID)?;
        let serialised = info.domain_attr.as_ref().is_some_and(|attr| attr.threading == FI_THREAD_DOMAIN);
        let name = info.domain_attr.as_ref().map(|attr| attr.name).filter(|name| !name.is_null());
        let fabric = Object::<Fabric>::share(fabric)?;
        let types = fabric.endpoint_types;
        let asked = types.iter().find(|endpoint_type| asks_for(info, endpoint_type));
        let endpoint_type = *asked.or(types.last()).ok_or(Errno::INVALID)?;
        let domain = Domain {
            lock: Mutex::default(),
            is_serialised: serialised && !endpoint_type.has_thread,
            address_format: info.addr_format,
            mr_mode: info.domain_attr.as_ref().map_or(0, |attr| attr.mr_mode),
            endpoint_type,
            shared: OnceCell::new(),
            name: name.map(|name| CStr::from_ptr(name).to_string_lossy().into()),
            fabric,
        };
        let mr = domain.endpoint_type.mr_ops.map_or(table(&UNSUPPORTED).cast(), table);
        let fid = Object::<Domain>::fid(&DOMAIN_FID_OPS, context);
        out.write(Object::publish(fid_domain { fid, ops: table(&DOMAIN_OPS), mr }, domain));
        Ok(())
    })
}

unsafe extern "C" fn open_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    status_of(|| unsafe {
        let info = info.as_ref().ok_or(Errno::INVALID)?;
        let domain = Object::<Domain>::share(domain)?;
        require(asks_for(info, domain.endpoint_type), Errno::INVALID)?;
        out.write((domain.endpoint_type.open)(domain, info, context)?);
        Ok(())
    })
}

unsafe extern "C" fn query_atomic(
    domain: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    // SAFETY: the contract of fi_atomic(3).
    status_of(|| unsafe {
        let query = Object::<Domain>::of(domain).endpoint_type.query_atomic.ok_or(Errno::UNSUPPORTED)?;
        *attr.as_mut().ok_or(Errno::INVALID)? = query(datatype, op, flags)?;
        Ok(())
    })
}

/// # Safety
/// The pointers of `info` are null or valid.
unsafe fn asks_for(info: &fi_info, endpoint_type: &EndpointType) -> bool {
    // SAFETY: the caller's promise.
    unsafe { info.ep_attr.as_ref() }.is_some_and(|attr| attr.type_ == endpoint_type.ep_type)
}
