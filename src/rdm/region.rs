//! Memory regions. Under `FI_MR_ENDPOINT` each belongs to one endpoint's engine, and otherwise to the domain.

use std::cell::{Cell, OnceCell};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libc::iovec;
use libfabric_sys::*;

use super::domain_regions::{DomainRegions, Exposure};
use super::{Caller, Host, RdmEndpoint};
use crate::ofi::domain::Domain;
use crate::ofi::object::{Errno, Object, ObjectState, array, require, status_of, unsupported};
use crate::protocol::Access;
use crate::system::Span;

/// What an application must accept to have `FI_RMA` or `FI_ATOMIC`. A key that it chose could be guessed.
pub const LEAST_MR_MODE: c_int = FI_MR_PROV_KEY | FI_MR_ALLOCATED;
/// `FI_MR_BASIC`, which is no flag, and stands for that with `FI_MR_VIRT_ADDR`.
const BASIC: c_int = 1;

/// Our `mr_mode` for an application that accepts these bits.
pub fn choose_mr_mode(accepted: c_int) -> Option<c_int> {
    let modes = [FI_MR_ENDPOINT, FI_MR_VIRT_ADDR, 0].map(|addition| LEAST_MR_MODE | addition);
    modes.into_iter().find(|&mode| accepted & mode == mode).or((accepted == BASIC).then_some(BASIC))
}

fn is_domain_wide(mr_mode: c_int) -> bool {
    choose_mr_mode(mr_mode).is_some_and(|mode| mode & FI_MR_ENDPOINT == 0)
}

struct MemoryRegion {
    domain: Arc<Object<Domain>>,
    memory: iovec,
    access: Access,
    endpoint: OnceCell<Arc<Object<RdmEndpoint>>>,
    key: Cell<Option<u64>>,
}

impl ObjectState for MemoryRegion {
    type Header = fid_mr;
    const CLASS: u32 = FI_CLASS_MR;
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        let Some(key) = self.key.get() else { return };
        if is_domain_wide(self.domain.mr_mode) {
            let _lock = self.domain.lock();
            self.domain.shared::<DomainRegions>().remove(key);
        } else if let Some(endpoint) = self.endpoint.get() {
            withdraw(endpoint, key);
        }
    }
}

/// An engine that refuses has stopped, and touches nothing any more.
pub(super) fn withdraw<H: Host>(endpoint: &RdmEndpoint<H>, key: u64) {
    let engine = &endpoint.engine;
    // Open MPI's btl/ofi, which asks for this level, caches registrations and closes one only some time after its
    // memory was freed. Every read of it is complete by then, but its ACK may still be on the way.
    let may_be_freed =
        endpoint.caller != Caller::Mpich && endpoint.transmit.flags(None) & FI_DELIVERY_COMPLETE != 0;
    let _ = if may_be_freed { engine.deregister_freed(key) } else { engine.deregister(key) };
}

pub static MR_OPS: fi_ops_mr =
    fi_ops_mr { reg: Some(reg), regv: Some(regv), regattr: Some(regattr), ..unsupported() };
static FID_OPS: fi_ops = fi_ops {
    close: Some(Object::<MemoryRegion>::close),
    bind: Some(bind),
    control: Some(control),
    ..unsupported()
};

unsafe extern "C" fn reg(
    domain: *mut fid,
    buffer: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let memory = iovec { iov_base: buffer.cast_mut(), iov_len: len };
    // SAFETY: the same contract.
    unsafe { regv(domain, &memory, 1, access, offset, key, flags, out, context) }
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the same contract. Only the fields of every version are read.
    unsafe {
        // The first field is `mr_iov`, which later headers hide in an anonymous union.
        let (parts, count, context) = (*attr.cast::<*const iovec>(), (*attr).iov_count, (*attr).context);
        regv(domain, parts, count, (*attr).access, (*attr).offset, 0, flags, out, context)
    }
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    parts: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    _requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the contract of fi_mr(3).
    status_of(|| unsafe {
        let &[memory] = array(parts, count) else { return Err(Errno::INVALID) };
        require(offset == 0 && memory.iov_len <= isize::MAX as usize, Errno::INVALID)?;
        require(flags == 0, Errno::BAD_FLAGS)?;
        let right = |flag: u64, right: Access| if access & flag != 0 { right.0 } else { 0 };
        let rights = right(FI_REMOTE_READ, Access::GET) | right(FI_REMOTE_WRITE, Access::PUT);
        let access = Access(rights | Access::UPDATE_AS_GET_AND_PUT.0);
        let domain = Object::<Domain>::share(domain)?;
        let add_to_domain = || {
            let is_virtual = domain.mr_mode & (FI_MR_VIRT_ADDR | BASIC) != 0;
            let base = if is_virtual { memory.iov_base.addr() as u64 } else { 0 };
            let _lock = domain.lock();
            domain.shared::<DomainRegions>().add(Exposure { memory, access, base })
        };
        let key = is_domain_wide(domain.mr_mode).then(add_to_domain).transpose()?;
        let fid = Object::<MemoryRegion>::fid(&FID_OPS, context);
        let header = fid_mr { fid, mem_desc: std::ptr::null_mut(), key: key.unwrap_or(FI_KEY_NOTAVAIL) };
        let region = MemoryRegion { domain, memory, access, endpoint: OnceCell::new(), key: Cell::new(key) };
        out.write(Object::publish(header, region));
        Ok(())
    })
}

unsafe extern "C" fn bind(region: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the contract of fi_mr(3). An endpoint with our table is a reliable one.
    status_of(|| unsafe {
        let region = Object::<MemoryRegion>::of(region);
        let _lock = region.domain.lock();
        require(other.as_ref().is_some_and(super::ops::is_reliable_endpoint), Errno::UNSUPPORTED)?;
        require(flags == 0, Errno::BAD_FLAGS)?;
        let endpoint = Object::<RdmEndpoint>::share(other)?;
        require(Arc::ptr_eq(&endpoint.domain, &region.domain), Errno(FI_EDOMAIN as c_int))?;
        region.endpoint.set(endpoint).map_err(|_| Errno::INVALID)
    })
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    // SAFETY: the contract of fi_mr(3): the memory stays valid until the region is closed.
    status_of(|| unsafe {
        require(command as u32 == FI_ENABLE, Errno::UNSUPPORTED)?;
        let region = Object::<MemoryRegion>::of(handle);
        let _lock = region.domain.lock();
        if region.key.get().is_none() {
            let endpoint = region.endpoint.get().ok_or(Errno::BAD_STATE)?;
            let memory = Span::new(region.memory.iov_base.cast(), region.memory.iov_len);
            let key = endpoint.engine.register(memory, region.access)?;
            region.key.set(Some(key));
            (*handle.cast::<fid_mr>()).key = key;
        }
        Ok(())
    })
}
