//! What all endpoints share: their bindings, and the calls that set them up.

use std::cell::{Cell, OnceCell};
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::sync::Arc;

use libfabric_sys::*;

use super::av::Av;
use super::counter::Counter;
use super::cq::{Cq, ProgressSource};
use super::direction::{Direction, bind_counter, bind_cq};
use super::domain::Domain;
use super::eq::EventQueue;
use super::object::{Errno, Object, ObjectState, Result, copy_out, require, status_of, unsupported};

pub struct Bindings {
    pub domain: Arc<Object<Domain>>,
    pub transmit: Direction,
    pub receive: Direction,
    av: OnceCell<Arc<Object<Av>>>,
    enabled: Cell<bool>,
}

impl Bindings {
    /// # Safety
    /// The pointers of `info` are null or valid.
    pub unsafe fn new(domain: Arc<Object<Domain>>, info: &fi_info) -> Bindings {
        // SAFETY: the caller's promise.
        let (tx, rx) = unsafe { (info.tx_attr.as_ref(), info.rx_attr.as_ref()) };
        Bindings {
            domain,
            transmit: Direction::new(tx.map_or(0, |tx| tx.op_flags)),
            receive: Direction::new(rx.map_or(0, |rx| rx.op_flags)),
            av: OnceCell::new(),
            enabled: Cell::new(false),
        }
    }

    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.enabled.get()
    }

    /// The address vector, once the endpoint is enabled.
    #[inline]
    pub fn av(&self) -> Result<&Av> {
        self.av.get().filter(|_| self.is_enabled()).map(|av| &***av).ok_or(Errno::BAD_STATE)
    }

    /// An endpoint must call this when it is dropped.
    pub fn detach(&self, endpoint: *const dyn ProgressSource) {
        let _lock = self.domain.lock();
        self.transmit.detach(endpoint);
        self.receive.detach(endpoint);
    }
}

/// The domain's lock is held in each call.
pub trait AnyEndpoint:
    ObjectState<Header = fid_ep> + Deref<Target = Bindings> + ProgressSource + 'static
{
    fn name(&self) -> &[u8];
    /// The first `fi_enable` has succeeded.
    fn on_enabled(&self) {}
    fn cancel(&self, context: *mut c_void) -> Result;
    fn min_multi_recv(&self) -> usize;
    fn set_min_multi_recv(&self, bytes: usize) -> Result;
}

pub const fn fid_ops<E: AnyEndpoint>() -> fi_ops {
    fi_ops {
        close: Some(Object::<E>::close),
        bind: Some(bind::<E>),
        control: Some(control::<E>),
        ..unsupported()
    }
}

pub const fn ep_ops<E: AnyEndpoint>() -> fi_ops_ep {
    fi_ops_ep {
        cancel: Some(cancel::<E>),
        getopt: Some(getopt::<E>),
        setopt: Some(setopt::<E>),
        ..unsupported()
    }
}

pub const fn cm_ops<E: AnyEndpoint>() -> fi_ops_cm {
    fi_ops_cm { getname: Some(getname::<E>), ..unsupported() }
}

/// Runs `call` on the endpoint, under its domain's lock.
///
/// # Safety
/// `handle` is an open endpoint of kind `E`.
#[inline(always)]
pub unsafe fn enter<E: AnyEndpoint, H>(handle: *mut H, call: impl FnOnce(&E) -> Result) -> c_int {
    status_of(|| {
        // SAFETY: the caller's promise.
        let endpoint = unsafe { Object::<E>::of(handle) };
        let _lock = endpoint.domain.lock();
        call(endpoint)
    })
}

unsafe extern "C" fn bind<E: AnyEndpoint>(ep: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the contract of fi_endpoint(3). An endpoint lives in its `Object`, and detaches itself when dropped.
    unsafe {
        enter(ep, |ep: &E| {
            require(!ep.is_enabled(), Errno::BAD_STATE)?;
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
                FI_CLASS_CNTR if ep.domain.endpoint_type.has_counters => {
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

unsafe extern "C" fn control<E: AnyEndpoint>(ep: *mut fid, command: c_int, _argument: *mut c_void) -> c_int {
    let enable = |ep: &E| {
        require(command as u32 == FI_ENABLE, Errno::UNSUPPORTED)?;
        ep.av.get().ok_or(Errno(FI_ENOAV as c_int))?;
        ep.transmit.cq().or(ep.receive.cq())?;
        if !ep.enabled.replace(true) {
            ep.on_enabled();
        }
        Ok(())
    };
    // SAFETY: the contract of fi_control(3).
    unsafe { enter(ep, enable) }
}

unsafe extern "C" fn cancel<E: AnyEndpoint>(ep: *mut fid, context: *mut c_void) -> isize {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe { enter(ep, |ep: &E| ep.cancel(context)) as isize }
}

fn require_min_multi_recv(level: c_int, option: c_int) -> Result {
    require((level as u32, option as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), Errno(FI_ENOPROTOOPT))
}

unsafe extern "C" fn getopt<E: AnyEndpoint>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe {
        enter(ep, |ep: &E| {
            require_min_multi_recv(level, option)?;
            copy_out(&ep.min_multi_recv().to_ne_bytes(), out, len)
        })
    }
}

unsafe extern "C" fn setopt<E: AnyEndpoint>(
    ep: *mut fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the contract of fi_endpoint(3).
    unsafe {
        enter(ep, |ep: &E| {
            require_min_multi_recv(level, option)?;
            require(len == size_of::<usize>(), Errno::INVALID)?;
            ep.set_min_multi_recv(value.cast::<usize>().read_unaligned())
        })
    }
}

unsafe extern "C" fn getname<E: AnyEndpoint>(ep: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the contract of fi_cm(3).
    unsafe { enter(ep, |ep: &E| copy_out(ep.name(), out, len)) }
}
