//! Regions without `FI_MR_ENDPOINT`. Every enabled endpoint of the domain serves them, under one key.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::ptr;

use libc::iovec;
use libfabric_sys::*;
use rustc_hash::FxHashMap;

use super::{Host, OnLinux, RdmEndpoint};
use crate::ofi::object::{Errno, Result, require};
use crate::protocol::Access;
use crate::system::Span;

#[derive(Clone, Copy)]
pub struct Exposure {
    pub memory: iovec,
    pub access: Access,
    /// The address by which peers name the first byte.
    pub base: u64,
}

/// The domain's lock is held in each call.
pub struct DomainRegions<H: Host = OnLinux> {
    endpoints: RefCell<Vec<*const RdmEndpoint<H>>>,
    regions: RefCell<FxHashMap<u64, Exposure>>,
    key_secret: RandomState,
    keys_made: Cell<u64>,
}

impl<H: Host> Default for DomainRegions<H> {
    fn default() -> Self {
        let (endpoints, regions, key_secret, keys_made) = Default::default();
        DomainRegions { endpoints, regions, key_secret, keys_made }
    }
}

impl<H: Host> DomainRegions<H> {
    /// Returns the key.
    ///
    /// # Safety
    /// The memory stays valid, for the access that it grants, until it is removed.
    pub unsafe fn add(&self, exposure: Exposure) -> Result<u64> {
        let key = self.key_secret.hash_one(self.keys_made.replace(self.keys_made.get() + 1));
        require(!self.regions.borrow().contains_key(&key), Errno(FI_ENOKEY as c_int))?;
        let endpoints = self.endpoints.borrow();
        for (done, &endpoint) in endpoints.iter().enumerate() {
            // SAFETY: promised to `attach`.
            expose(unsafe { &*endpoint }, key, exposure)
                .inspect_err(|_| withdraw(&endpoints[..done], key))?;
        }
        self.regions.borrow_mut().insert(key, exposure);
        Ok(key)
    }

    pub fn remove(&self, key: u64) {
        self.regions.borrow_mut().remove(&key);
        withdraw(&self.endpoints.borrow(), key);
    }

    /// # Safety
    /// `endpoint` stays where it is until it is detached.
    pub(super) unsafe fn attach(&self, endpoint: &RdmEndpoint<H>) {
        self.endpoints.borrow_mut().push(endpoint);
        for (&key, &exposure) in self.regions.borrow().iter() {
            // A new engine has no key in use, and one that has stopped fails every other call too.
            let _ = expose(endpoint, key, exposure);
        }
    }

    /// A closing engine still serves its peers, and would not hear of a region's end.
    pub(super) fn detach(&self, endpoint: &RdmEndpoint<H>) {
        self.endpoints.borrow_mut().retain(|&other| !ptr::eq(other, endpoint));
        self.regions.borrow().keys().for_each(|&key| withdraw(&[endpoint], key));
    }
}

fn expose<H: Host>(
    endpoint: &RdmEndpoint<H>,
    key: u64,
    Exposure { memory, access, base }: Exposure,
) -> Result {
    // SAFETY: promised to `add`.
    let span = unsafe { Span::new(memory.iov_base.cast(), memory.iov_len) };
    require(endpoint.engine.register_as(key, base, span, access)?, Errno(FI_ENOKEY as c_int))
}

fn withdraw<H: Host>(endpoints: &[*const RdmEndpoint<H>], key: u64) {
    for &endpoint in endpoints {
        // SAFETY: promised to `attach`.
        super::region::withdraw(unsafe { &*endpoint }, key);
    }
}
