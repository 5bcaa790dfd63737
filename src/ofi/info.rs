//! What every endpoint type needs to answer `fi_getinfo`.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::net::SocketAddr;
use std::{iter, mem, ptr};

use libfabric_sys::*;

use super::hints;
use super::interfaces::Interface;

pub const PROVIDER_NAME: &CStr = c"seqlane";

/// The arguments of `fi_getinfo`. The methods are unsafe because they follow its pointers.
pub struct Query<'a> {
    pub api: u32,
    pub node: *const c_char,
    pub service: *const c_char,
    pub flags: u64,
    pub hints: Option<&'a fi_info>,
    pub interfaces: Vec<Interface>,
    /// Why entries were left out, each reason once.
    pub refusals: RefCell<Vec<String>>,
}

impl Query<'_> {
    pub fn refuse(&self, reason: String) {
        let refusals = &mut self.refusals.borrow_mut();
        if !refusals.contains(&reason) {
            refusals.push(reason);
        }
    }

    /// What the node and the service name, if either is given.
    pub unsafe fn named(&self) -> Option<Vec<SocketAddr>> {
        let is_given = !self.node.is_null() || !self.service.is_null();
        // SAFETY: each is null or a C string.
        is_given.then(|| unsafe { resolve(self.node, self.service, self.flags) })
    }

    /// Puts the entry that `fill` makes first in `list`, if it meets the hints. Returns whether it does.
    pub unsafe fn offer(
        &self,
        list: &mut InfoList,
        domain: &str,
        send_flags: u64,
        fill: impl FnOnce(&mut fi_info),
    ) -> bool {
        let mut candidate = InfoList::default();
        // SAFETY: the entry is fresh, and the hints are valid.
        unsafe {
            let info = &mut *candidate.push_front();
            describe(info, domain);
            fill(info);
            let verdict = self.hints.map_or(Ok(()), |hints| hints::apply(hints, info, send_flags));
            verdict
                .map(|()| info.next = mem::replace(list, candidate).into_raw())
                .map_err(|reason| self.refuse(reason))
                .is_ok()
        }
    }
}

/// The addresses that `node` and `service` name; none if they name nothing.
///
/// # Safety
/// Each is null or a C string.
pub unsafe fn resolve(node: *const c_char, service: *const c_char, flags: u64) -> Vec<SocketAddr> {
    let flag = |ours: u64, theirs: c_int| if flags & ours != 0 { theirs } else { 0 };
    let mut head = ptr::null_mut();
    // SAFETY: all zeroes is a valid request, and the list is read only until it is freed.
    unsafe {
        let request = libc::addrinfo {
            ai_flags: flag(FI_SOURCE, libc::AI_PASSIVE) | flag(FI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_socktype: libc::SOCK_DGRAM,
            ..mem::zeroed()
        };
        if libc::getaddrinfo(node, service, &request, &mut head) != 0 {
            return Vec::new();
        }
        let entries = iter::successors(head.as_ref(), |entry| entry.ai_next.as_ref());
        let found =
            entries.filter_map(|entry| Some(SocketName::read(entry.ai_addr.cast())?.address())).collect();
        libc::freeaddrinfo(head);
        found
    }
}

/// Fills in what does not depend on the endpoint type. The core adds the provider's name.
///
/// # Safety
/// `info` came fresh from `InfoList::push_front`.
unsafe fn describe(info: &mut fi_info, domain_name: &str) {
    // SAFETY: the caller's promise.
    let (fabric, domain) = unsafe {
        data_progress(info.domain_attr).write(FI_PROGRESS_MANUAL);
        (&mut *info.fabric_attr, &mut *info.domain_attr)
    };
    fabric.name = malloc_copy(PROVIDER_NAME.to_bytes());
    domain.name = malloc_copy(domain_name.as_bytes());
    domain.caps = FI_LOCAL_COMM | FI_REMOTE_COMM;
    domain.threading = FI_THREAD_DOMAIN;
    domain.control_progress = FI_PROGRESS_AUTO;
    domain.resource_mgmt = FI_RM_ENABLED;
    domain.av_type = FI_AV_TABLE;
    // Only memory and descriptors limit these.
    let many = 1 << 16;
    (domain.cq_cnt, domain.ep_cnt, domain.tx_ctx_cnt, domain.rx_ctx_cnt) = (many, many, many, many);
    (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
}
