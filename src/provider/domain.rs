//! The domain object, which stands for one endpoint type on one interface, or on all, and
//! decides whether calls take a lock.

use std::ffi::{CStr, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use libfabric_sys::*;

use super::fabric::Fabric;
use super::object::{Errno, Kind, Object, UNSUPPORTED, status_of, table, unsupported};
use super::{av, counter, cq, dgram, rdm};

pub struct Domain {
    /// Absent under `FI_THREAD_DOMAIN`, where the application serialises its calls.
    lock: Option<Mutex<()>>,
    pub address_format: u32,
    pub is_reliable: bool,
    pub name: String,
    _fabric: Arc<Object<Fabric>>,
}

impl Kind for Domain {
    type Header = fid_domain;
    const CLASS: u32 = FI_CLASS_DOMAIN;
}

impl Domain {
    /// Must be held while any object of the domain is read or changed.
    #[inline]
    pub fn lock(&self) -> Option<MutexGuard<'_, ()>> {
        self.lock.as_ref().map(|lock| lock.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

static FID_OPS: fi_ops = fi_ops { close: Some(Object::<Domain>::close), ..unsupported() };
static OPS: fi_ops_domain = fi_ops_domain {
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    cntr_open: Some(counter::open),
    endpoint: Some(endpoint),
    ..unsupported()
};

pub unsafe extern "C" fn open(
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
        let domain = Domain {
            lock: (!serialised).then(Mutex::default),
            address_format: info.addr_format,
            is_reliable: info.ep_attr.as_ref().is_some_and(|attr| attr.type_ == FI_EP_RDM),
            name: name
                .map_or(rdm::EVERY_INTERFACE.into(), |name| CStr::from_ptr(name).to_string_lossy().into()),
            _fabric: Object::share(fabric)?,
        };
        let mr = if domain.is_reliable { table(&rdm::MR_OPS) } else { table(&UNSUPPORTED).cast() };
        let fid = Object::<Domain>::fid(&FID_OPS, context);
        out.write(Object::publish(fid_domain { fid, ops: table(&OPS), mr }, domain));
        Ok(())
    })
}

unsafe extern "C" fn endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    status_of(|| unsafe {
        let info = info.as_ref().ok_or(Errno::INVALID)?;
        let domain = Object::<Domain>::share(domain)?;
        match (info.ep_attr.as_ref().map(|attr| attr.type_), domain.is_reliable) {
            (Some(FI_EP_DGRAM), false) => out.write(dgram::open(domain, info, context)?),
            (Some(FI_EP_RDM), true) => out.write(rdm::open(domain, info, context)?),
            _ => return Err(Errno::INVALID),
        }
        Ok(())
    })
}
