//! The fabric and domain objects, and what an endpoint type tells them of itself.

use std::any::Any;
use std::cell::OnceCell;
use std::ffi::{c_int, c_void};
use std::io;
use std::sync::{Arc, PoisonError, TryLockError};

use libfabric_sys::*;

use super::info::Query;
use super::object::{Object, ObjectState, Result};
use crate::sync::{Mutex, MutexGuard};
use crate::time::Instant;
use crate::waiting::Timer;

pub struct EndpointType {
    pub ep_type: fi_ep_type,
    /// `fi_getinfo`: puts the entries that suit the query first in the list.
    pub list: unsafe fn(&Query<'_>, &mut InfoList),
    /// `fi_endpoint`.
    pub open: unsafe fn(Arc<Object<Domain>>, &fi_info, *mut c_void) -> Result<*mut fid_ep>,
    /// Absent if its names are socket addresses.
    pub name_format: Option<NameFormat>,
    pub mr_ops: Option<&'static fi_ops_mr>,
    pub query_atomic: Option<QueryAtomic>,
    pub has_counters: bool,
    /// Whether a thread of its own completes operations, which is `FI_PROGRESS_AUTO`.
    pub has_thread: bool,
}

/// `fi_query_atomic`, with its flags last.
pub type QueryAtomic = fn(fi_datatype, fi_op, u64) -> Result<fi_atomic_attr>;

/// libfabric's `FI_NAME_MAX`.
pub const NAME_LEN: usize = 64;
/// A name that only its endpoint type can read.
pub type OpaqueName = [u8; NAME_LEN];

/// Each function returns `None` for an invalid name.
pub struct NameFormat {
    /// The number that all names of one peer share.
    pub peer: fn(&[u8]) -> Option<u64>,
    /// For `fi_av_straddr`.
    pub text: fn(&[u8]) -> Option<String>,
    /// What to insert in place of this name, if anything.
    pub successor: fn(&[u8]) -> Option<OpaqueName>,
}

pub struct Fabric {
    pub endpoint_types: &'static [&'static EndpointType],
    pub clock: fn() -> Instant,
    pub new_timer: fn() -> io::Result<Arc<dyn Timer>>,
}

impl ObjectState for Fabric {
    type Header = fid_fabric;
    const CLASS: u32 = FI_CLASS_FABRIC;
}

/// One endpoint type, on one interface or on all.
pub struct Domain {
    pub(super) lock: Mutex<()>,
    /// Under `FI_THREAD_DOMAIN` the application keeps its calls apart, which is enough unless an endpoint has a thread.
    pub(super) is_serialised: bool,
    pub address_format: u32,
    pub mr_mode: c_int,
    pub endpoint_type: &'static EndpointType,
    pub(super) shared: OnceCell<Box<dyn Any>>,
    pub name: Option<String>,
    pub(super) fabric: Arc<Object<Fabric>>,
}

impl ObjectState for Domain {
    type Header = fid_domain;
    const CLASS: u32 = FI_CLASS_DOMAIN;
}

impl Domain {
    /// What the objects of its endpoint type share. They must all ask for the same `T`, under the lock.
    pub fn shared<T: Any + Default>(&self) -> &T {
        self.shared.get_or_init(|| Box::new(T::default())).downcast_ref().expect("a domain shares one type")
    }

    /// Must be held while any object of the domain is read or changed.
    #[inline]
    pub fn lock(&self) -> Option<MutexGuard<'_, ()>> {
        (!self.is_serialised).then(|| self.lock_always())
    }

    /// For a wait and for `fi_cq_signal`, which even a serialised application makes at the same time.
    #[inline]
    pub fn lock_always(&self) -> MutexGuard<'_, ()> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For an endpoint's thread, which must not wait for a caller that may be waiting for it.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, ()>> {
        match self.lock.try_lock() {
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            outcome => outcome.ok(),
        }
    }
}
