//! What `fi_getinfo` says of the datagram endpoint.

use std::ffi::c_void;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ptr;

use libfabric_sys::*;

use super::{IOV_LIMIT, LARGEST_DATAGRAM, receive, send};
use crate::ofi::hints::SEND_FLAGS;
use crate::ofi::info::Query;
use crate::ofi::interfaces::Interface;
use crate::ofi::object::{Errno, Result, array, require};

const UDP_HEADER: usize = 8;

/// One entry for each local address that suits.
///
/// # Safety
/// The pointers of `query` are null or valid.
pub unsafe fn list(query: &Query<'_>, list: &mut InfoList) {
    // SAFETY: the hints are valid, and `offer` passes a whole entry.
    unsafe {
        let (Ok(mut sources), Ok(mut destinations)) = (
            hinted(query.hints.map(|hints| (hints.src_addr, hints.src_addrlen))),
            hinted(query.hints.map(|hints| (hints.dest_addr, hints.dest_addrlen))),
        ) else {
            return;
        };
        if let Some(named) = query.named() {
            *(if query.flags & FI_SOURCE != 0 { &mut sources } else { &mut destinations }) = Some(named);
        }
        for interface in query.interfaces.iter().rev() {
            if let Some(addresses) = Addresses::on(interface.ip, sources.as_deref(), destinations.as_deref())
            {
                query.offer(list, &interface.name, SEND_FLAGS, |info| {
                    addresses.describe(info);
                    describe(info, interface);
                });
            }
        }
    }
}

/// Fills in the attributes of a datagram endpoint on `interface`.
///
/// # Safety
/// The attribute pointers of `info` are valid.
unsafe fn describe(info: &mut fi_info, interface: &Interface) {
    let ip_header = if interface.ip.is_ipv4() { 20 } else { 40 };
    let max_datagram = interface.mtu.saturating_sub(ip_header + UDP_HEADER).min(LARGEST_DATAGRAM);
    // SAFETY: the caller's promise.
    let (ep, tx, rx) = unsafe { (&mut *info.ep_attr, &mut *info.tx_attr, &mut *info.rx_attr) };
    (ep.type_, ep.protocol, ep.protocol_version) = (FI_EP_DGRAM, FI_PROTO_UDP, 1);
    (ep.max_msg_size, ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (max_datagram, 1, 1);
    (tx.caps, tx.size, tx.iov_limit, tx.inject_size) =
        (FI_MSG | FI_SEND, send::BATCH, IOV_LIMIT, max_datagram);
    (rx.caps, rx.size, rx.iov_limit) = (FI_MSG | FI_RECV | FI_MULTI_RECV, receive::QUEUE, IOV_LIMIT);
    info.caps = tx.caps | rx.caps | FI_LOCAL_COMM | FI_REMOTE_COMM;
}

/// The addresses of a datagram entry.
struct Addresses {
    source: SocketAddr,
    destination: Option<SocketAddr>,
}

impl Addresses {
    /// `None` if the local address `ip` is not among the sources asked for or, when only
    /// destinations are given, is not the one from which the kernel would reach them.
    fn on(
        ip: IpAddr,
        sources: Option<&[SocketAddr]>,
        destinations: Option<&[SocketAddr]>,
    ) -> Option<Addresses> {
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
        Some(Addresses { source: SocketAddr::new(ip, port), destination })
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
