//! The reliable endpoint's C tables. The data calls are in `calls`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;

use super::{Endpoint, calls};
use crate::provider::av::Av;
use crate::provider::counter::Counter;
use crate::provider::cq::Cq;
use crate::provider::direction::{bind_counter, bind_cq};
use crate::provider::eq::EventQueue;
use crate::provider::object::{
    Errno, Object, Result, UNSUPPORTED, copy_out, require, status_of, table, unsupported,
};

static FID_OPS: fi_ops = fi_ops {
    close: Some(Object::<Endpoint>::close),
    bind: Some(bind),
    control: Some(control),
    ..unsupported()
};
static EP_OPS: fi_ops_ep =
    fi_ops_ep { cancel: Some(cancel), getopt: Some(getopt), setopt: Some(setopt), ..unsupported() };
static CM_OPS: fi_ops_cm = fi_ops_cm { getname: Some(getname), ..unsupported() };

pub fn header(context: *mut c_void) -> fid_ep {
    let none = table(&UNSUPPORTED);
    fid_ep {
        fid: Object::<Endpoint>::fid(&FID_OPS, context),
        ops: table(&EP_OPS),
        cm: table(&CM_OPS),
        msg: table(&calls::MSG_OPS),
        rma: table(&calls::RMA_OPS),
        tagged: table(&calls::TAGGED_OPS),
        atomic: none.cast(),
        collective: none.cast(),
    }
}

pub fn is_reliable_endpoint(object: &fid) -> bool {
    std::ptr::eq(object.ops, &FID_OPS)
}

/// Runs `call` on the endpoint, under its domain's lock.
///
/// # Safety
/// `handle` is an open reliable endpoint.
#[inline]
pub unsafe fn enter<H>(handle: *mut H, call: impl FnOnce(&Endpoint) -> Result) -> c_int {
    status_of(|| {
        // SAFETY: the caller's promise.
        let endpoint = unsafe { Object::<Endpoint>::of(handle) };
        let _lock = endpoint.domain.lock();
        call(endpoint)
    })
}

unsafe extern "C" fn bind(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the contract of fi_endpoint(3). An endpoint lives in its `Object`, and detaches itself when dropped.
    unsafe {
        enter(ep, |ep| {
            require(!ep.enabled.get(), Errno::BAD_STATE)?;
            let require_ours = |domain| require(Arc::ptr_eq(domain, &ep.domain), Errno(FI_EDOMAIN as c_int));
            let both = [&ep.transmit, &ep.receive];
            match other.as_ref().ok_or(Errno::INVALID)?.fclass as u32 {
                FI_CLASS_AV => {
                    require_ours(&Object::<Av>::of(other).domain)?;
                    ep.av.set(Object::share(other)?).map_err(|_| Errno::INVALID)
                }
                FI_CLASS_CQ => {
                    require_ours(&Object::<Cq>::of(other).domain)?;
                    bind_cq(ep, both, &Object::share(other)?, flags)
                }
                FI_CLASS_CNTR => {
                    require_ours(&Object::<Counter>::of(other).domain)?;
                    bind_counter(ep, both, &Object::share(other)?, flags)
                }
                // An endpoint without connections has no events to report.
                FI_CLASS_EQ => Object::<EventQueue>::share(other).map(drop),
                _ => Err(Errno::UNSUPPORTED),
            }
        })
    }
}

unsafe extern "C" fn control(ep: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    // SAFETY: the contract of fi_control(3).
    unsafe { enter(ep, |ep| if command as u32 == FI_ENABLE { ep.enable() } else { Err(Errno::UNSUPPORTED) }) }
}

unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe { enter(ep, |ep| ep.admit(&ep.receive).map(|_| ep.cancel(context))) as isize }
}

fn require_min_multi_recv(level: c_int, option: c_int) -> Result {
    require((level as u32, option as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), Errno(FI_ENOPROTOOPT))
}

unsafe extern "C" fn getopt(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe {
        enter(ep, |ep| {
            require_min_multi_recv(level, option)?;
            copy_out(&ep.receives.borrow().min_multi_recv.to_ne_bytes(), out, len)
        })
    }
}

unsafe extern "C" fn setopt(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe {
        enter(ep, |ep| {
            require_min_multi_recv(level, option)?;
            require(len == size_of::<usize>(), Errno::INVALID)?;
            ep.receives.borrow_mut().min_multi_recv = value.cast::<usize>().read_unaligned();
            Ok(())
        })
    }
}

unsafe extern "C" fn getname(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the contract of fi_cm(3).
    unsafe { enter(ep, |ep| copy_out(ep.name.as_bytes(), out, len)) }
}
