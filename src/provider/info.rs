//! `fi_getinfo`: the reliable endpoint first, then a datagram endpoint for each local address.

use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::{iter, mem, ptr};

use libfabric_sys::*;

use super::interfaces::{self, Interface};
use super::object::{Errno, Result, array, require, status_of};
use super::{NAME, dgram, hints, rdm};

/// The core's private flag on a request from a layering provider, such as ofi_rxd. Its entries
/// would be listed before ours, under a name that Open MPI takes for ours.
const FROM_LAYERING_PROVIDER: u64 = 1 << 59;
/// From here on `mr_mode` is a set of bits and error entries carry `err_data_size`.
const OLDEST_API: u32 = version(1, 5);
/// No release has this number. MPICH 4 lists the providers with it, and then asks its choice for a real one.
const ANY_API: u32 = 0;

pub unsafe extern "C" fn getinfo(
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
        let (query, interfaces) =
            (Query { node, service, flags, hints: hints.as_ref() }, interfaces::list()?);
        let mut list = InfoList::default();
        query.list_datagram(&interfaces, &mut list);
        query.list_reliable(&interfaces, &mut list);
        require(list.iter().next().is_some(), Errno::NO_DATA)?;
        out.write(list.into_raw());
        Ok(())
    })
}

/// The arguments of `fi_getinfo`. The methods are unsafe because they follow its pointers.
struct Query<'a> {
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: Option<&'a fi_info>,
}

impl Query<'_> {
    /// What the node and the service name, if either is given.
    unsafe fn named(&self) -> Option<Vec<SocketAddr>> {
        let is_given = !self.node.is_null() || !self.service.is_null();
        // SAFETY: each is null or a C string.
        is_given.then(|| unsafe { resolve(self.node, self.service, self.flags) })
    }

    /// Puts the entry that `fill` makes first in `list`, if it meets the hints.
    unsafe fn offer(&self, list: &mut InfoList, domain: &str, fill: impl FnOnce(&mut fi_info)) {
        let mut candidate = InfoList::default();
        // SAFETY: the entry is fresh, and the hints are valid.
        unsafe {
            let info = &mut *candidate.push_front();
            describe(info, domain);
            fill(info);
            if self.hints.is_none_or(|hints| hints::apply(hints, info)) {
                info.next = mem::replace(list, candidate).into_raw();
            }
        }
    }

    /// One entry for each local address that suits.
    unsafe fn list_datagram(&self, interfaces: &[Interface], list: &mut InfoList) {
        // SAFETY: the hints are valid, and `offer` passes a whole entry.
        unsafe {
            let (Ok(mut sources), Ok(mut destinations)) = (
                hinted(self.hints.map(|hints| (hints.src_addr, hints.src_addrlen))),
                hinted(self.hints.map(|hints| (hints.dest_addr, hints.dest_addrlen))),
            ) else {
                return;
            };
            if let Some(named) = self.named() {
                *(if self.flags & FI_SOURCE != 0 { &mut sources } else { &mut destinations }) = Some(named);
            }
            for interface in interfaces.iter().rev() {
                if let Some(ends) = Ends::on(interface.ip, sources.as_deref(), destinations.as_deref()) {
                    self.offer(list, &interface.name, |info| {
                        ends.describe(info);
                        dgram::describe(info, interface);
                    });
                }
            }
        }
    }

    /// One entry: for the interface that the source or the hints name, or else for all. A reliable
    /// endpoint's name holds a random key, so it can be neither chosen nor made of a host and a port.
    /// The port of a source is ignored, as no peer could find the endpoint by it.
    unsafe fn list_reliable(&self, interfaces: &[Interface], list: &mut InfoList) {
        // SAFETY: the hints are valid, and `offer` passes a whole entry.
        unsafe {
            let hints = self.hints.copied().unwrap_or_default();
            let given = |name: *mut c_void, len| (!name.is_null()).then(|| array(name.cast::<u8>(), len));
            let (source, destination) =
                (given(hints.src_addr, hints.src_addrlen), given(hints.dest_addr, hints.dest_addrlen));
            let named = self.named();
            if destination.is_some_and(|name| rdm::Name::parse(name).is_none())
                || (named.is_some() && self.flags & FI_SOURCE == 0)
            {
                return;
            }
            let is_source = |ip: Option<IpAddr>| {
                let names = |asked: &SocketAddr| asked.ip().is_unspecified() || Some(asked.ip()) == ip;
                named.as_ref().is_none_or(|named| named.iter().any(names))
            };
            let single = interfaces.iter().map(|interface| (interface.name.as_str(), Some(interface.ip)));
            let entries_before = list.iter().count();
            for (domain, _) in
                iter::once((rdm::EVERY_INTERFACE, None)).chain(single).filter(|(_, ip)| is_source(*ip))
            {
                let own = rdm::source_name(domain);
                if source.is_some_and(|source| source != own) {
                    continue;
                }
                self.offer(list, domain, |info| {
                    (info.src_addr, info.src_addrlen) = (malloc_copy(&own), own.len());
                    rdm::describe(
                        info,
                        hints.caps,
                        hints.domain_attr.as_ref().map_or(!0, |attr| attr.mr_mode),
                    );
                    if let Some(name) = destination {
                        (info.dest_addr, info.dest_addrlen) = (malloc_copy(name), name.len());
                    }
                });
                if list.iter().count() > entries_before {
                    break;
                }
            }
        }
    }
}

/// The addresses of a datagram entry.
struct Ends {
    source: SocketAddr,
    destination: Option<SocketAddr>,
}

impl Ends {
    /// `None` if the local address `ip` is not among the sources asked for or, when only
    /// destinations are given, is not the one from which the kernel would reach them.
    fn on(ip: IpAddr, sources: Option<&[SocketAddr]>, destinations: Option<&[SocketAddr]>) -> Option<Ends> {
        let same_family = |address: &&SocketAddr| address.is_ipv4() == ip.is_ipv4();
        let port = match sources {
            Some(sources) => sources
                .iter()
                .filter(same_family)
                .find(|asked| asked.ip() == ip || asked.ip().is_unspecified())?
                .port(),
            None => 0,
        };
        let destination = match destinations {
            Some(destinations) => {
                let reachable = |to: &&SocketAddr| sources.is_some() || routed_source(**to) == Some(ip);
                Some(*destinations.iter().filter(same_family).find(reachable)?)
            }
            None => None,
        };
        Some(Ends { source: SocketAddr::new(ip, port), destination })
    }

    fn describe(&self, info: &mut fi_info) {
        let copy = |address: SocketAddr| {
            let name = SocketName::from(address);
            (malloc_copy(name.as_bytes()), name.as_bytes().len())
        };
        info.addr_format = if self.source.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 };
        (info.src_addr, info.src_addrlen) = copy(self.source);
        (info.dest_addr, info.dest_addrlen) = self.destination.map_or((ptr::null_mut(), 0), copy);
    }
}

/// Connecting a UDP socket looks up the route and sends nothing.
fn routed_source(destination: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if destination.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(destination).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// # Safety
/// The pointer is null or has that many bytes.
unsafe fn hinted(hint: Option<(*mut c_void, usize)>) -> Result<Option<Vec<SocketAddr>>> {
    let Some((address, len)) = hint.filter(|(address, _)| !address.is_null()) else { return Ok(None) };
    require(len >= size_of::<libc::sockaddr_in>(), Errno::NO_DATA)?;
    // SAFETY: the caller's promise.
    let bytes = unsafe { array(address.cast::<u8>(), len) };
    // The length may be that of a `sockaddr_storage`.
    let name = (1..=len).find_map(|len| SocketName::parse(&bytes[..len])).ok_or(Errno::NO_DATA)?;
    Ok(Some(vec![name.address()]))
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
    fabric.name = malloc_copy(NAME.to_bytes());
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
