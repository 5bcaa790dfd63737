//! The fabric object: the root from which domains and event queues are opened.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;

use super::cq::Cq;
use super::object::{Errno, Kind, Object, array, require, status_of, table, unsupported};
use super::{domain, eq};

pub struct Fabric;

impl Kind for Fabric {
    type Header = fid_fabric;
    const CLASS: u32 = FI_CLASS_FABRIC;
}

static FID_OPS: fi_ops = fi_ops { close: Some(Object::<Fabric>::close), ..unsupported() };
static OPS: fi_ops_fabric = fi_ops_fabric {
    domain: Some(domain::open),
    eq_open: Some(eq::open),
    trywait: Some(trywait),
    ..unsupported()
};

pub unsafe extern "C" fn open(
    _attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    status_of(|| {
        let header =
            fid_fabric { fid: Object::<Fabric>::fid(&FID_OPS, context), ops: table(&OPS), api_version: 0 };
        // SAFETY: `out` is writable.
        unsafe { out.write(Object::publish(header, Fabric)) };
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
