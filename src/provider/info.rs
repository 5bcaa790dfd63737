//! `fi_getinfo`: one entry for each local address that suits the request.

use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::{iter, mem, ptr};

use libfabric_sys::*;

use super::interfaces::{self, Interface};
use super::object::{Errno, Result, array, require, status_of};
use super::{NAME, dgram, hints};

/// The core's private flag on a request from a layering provider, such as ofi_rxd. Its entries
/// would be listed before ours, under a name that Open MPI takes for ours.
const FROM_LAYERING_PROVIDER: u64 = 1 << 59;
/// From here on `mr_mode` is a set of bits and error entries carry `err_data_size`.
const OLDEST_API: u32 = version(1, 5);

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
        require(api >= OLDEST_API && flags & FROM_LAYERING_PROVIDER == 0, Errno::NO_DATA)?;
        let hints = hints.as_ref();
        let mut sources = hinted(hints.map(|hints| (hints.src_addr, hints.src_addrlen)))?;
        let mut destinations = hinted(hints.map(|hints| (hints.dest_addr, hints.dest_addrlen)))?;
        if !node.is_null() || !service.is_null() {
            let named = if flags & FI_SOURCE != 0 { &mut sources } else { &mut destinations };
            *named = Some(resolve(node, service, flags));
        }

        let mut list = InfoList::default();
        for interface in interfaces::list()?.iter().rev() {
            let Some(ends) = Ends::on(interface.ip, sources.as_deref(), destinations.as_deref()) else {
                continue;
            };
            let mut candidate = InfoList::default();
            let info = &mut *candidate.push_front();
            describe(info, interface, &ends);
            dgram::describe(info, interface);
            if hints.is_none_or(|hints| hints::apply(hints, info)) {
                info.next = list.into_raw();
                list = candidate;
            }
        }
        require(list.iter().next().is_some(), Errno::NO_DATA)?;
        out.write(list.into_raw());
        Ok(())
    })
}

/// The addresses of one entry.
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
unsafe fn describe(info: &mut fi_info, interface: &Interface, ends: &Ends) {
    let copy = |address: SocketAddr| {
        let name = SocketName::from(address);
        (malloc_copy(name.as_bytes()), name.as_bytes().len())
    };
    info.addr_format = if interface.ip.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 };
    (info.src_addr, info.src_addrlen) = copy(ends.source);
    (info.dest_addr, info.dest_addrlen) = ends.destination.map_or((ptr::null_mut(), 0), copy);

    // SAFETY: the caller's promise.
    let (fabric, domain) = unsafe {
        data_progress(info.domain_attr).write(FI_PROGRESS_MANUAL);
        (&mut *info.fabric_attr, &mut *info.domain_attr)
    };
    fabric.name = malloc_copy(NAME.to_bytes());
    domain.name = malloc_copy(interface.name.as_bytes());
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
