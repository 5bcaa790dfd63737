//! A provider's entry, and the calls that open its fabrics, domains and endpoints.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem;
use std::sync::Mutex;

use libfabric_sys::*;

use super::cq::Cq;
use super::domain::{Domain, EndpointType, Fabric};
use super::info::{PROVIDER_NAME, Query};
use super::object::{Errno, Object, UNSUPPORTED, array, require, status_of, table, unsupported};
use super::{av, counter, cq, eq, interfaces};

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
        require(
            (api == ANY_API || api >= OLDEST_API) && flags & FROM_LAYERING_PROVIDER == 0,
            Errno::NO_DATA,
        )?;
        let query = Query { node, service, flags, hints: hints.as_ref(), interfaces: interfaces::list()? };
        let mut list = InfoList::default();
        T::ALL.iter().rev().for_each(|endpoint_type| (endpoint_type.list)(&query, &mut list));
        require(list.iter().next().is_some(), Errno::NO_DATA)?;
        out.write(list.into_raw());
        Ok(())
    })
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
        // SAFETY: `out` is writable.
        unsafe { out.write(Object::publish(header, Fabric { endpoint_types: T::ALL })) };
        Ok(())
    })
}

unsafe extern "C" fn trywait(_fabric: *mut fid_fabric, queues: *mut *mut fid, count: c_int) -> c_int {
    status_of(|| {
        let count = usize::try_from(count).map_err(|_| Errno::INVALID)?;
        // SAFETY: `queues` holds `count` open objects.
        unsafe { array(queues, count) }.iter().try_for_each(|&queue| {
            // SAFETY: as above.
            require(unsafe { Object::<Cq>::share(queue) }?.may_sleep(), Errno::AGAIN)
        })
    })
}

static DOMAIN_FID_OPS: fi_ops = fi_ops { close: Some(Object::<Domain>::close), ..unsupported() };
static DOMAIN_OPS: fi_ops_domain = fi_ops_domain {
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    cntr_open: Some(counter::open),
    endpoint: Some(open_endpoint),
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
            lock: (!serialised || endpoint_type.has_thread).then(Mutex::default),
            address_format: info.addr_format,
            endpoint_type,
            name: name.map(|name| CStr::from_ptr(name).to_string_lossy().into()),
            _fabric: fabric,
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

/// # Safety
/// The pointers of `info` are null or valid.
unsafe fn asks_for(info: &fi_info, endpoint_type: &EndpointType) -> bool {
    // SAFETY: the caller's promise.
    unsafe { info.ep_attr.as_ref() }.is_some_and(|attr| attr.type_ == endpoint_type.ep_type)
}
