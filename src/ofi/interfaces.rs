//! The host's IP addresses.

use std::ffi::{CStr, c_char};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::{io, iter, mem, ptr};

use libfabric_sys::SocketName;
use socket2::{Domain, Socket, Type};

pub struct Interface {
    pub name: String,
    /// The name, or for an IPv4 alias one such as `eth0:1`.
    pub label: String,
    pub ip: IpAddr,
    pub mtu: usize,
}

/// Each address of each interface that is up: loopback last, and otherwise IPv4 first. IPv6
/// link-local addresses are left out, since their scope means nothing on another host.
pub fn list() -> io::Result<Vec<Interface>> {
    // Any socket answers for the interfaces of its network namespace.
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    let mut head = ptr::null_mut();
    // SAFETY: the list is read only between these two calls, and `describe` copies what it keeps.
    let mut found: Vec<_> = unsafe {
        if libc::getifaddrs(&mut head) != 0 {
            return Err(io::Error::last_os_error());
        }
        let entries = iter::successors(head.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter_map(|entry| describe(entry, &socket)).collect();
        libc::freeifaddrs(head);
        found
    };
    found.sort_by_key(|interface| (interface.ip.is_loopback(), interface.ip.is_ipv6()));
    Ok(found)
}

/// # Safety
/// `entry` came from `getifaddrs`.
unsafe fn describe(entry: &libc::ifaddrs, socket: &Socket) -> Option<Interface> {
    // SAFETY: the caller's promise.
    let (address, label) =
        unsafe { (SocketName::read(entry.ifa_addr.cast())?, CStr::from_ptr(entry.ifa_name)) };
    let ip = address.address().ip();
    if entry.ifa_flags & libc::IFF_UP as u32 == 0
        || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    {
        return None;
    }
    let label = label.to_string_lossy().into_owned();
    let name = label.split(':').next()?.to_owned();
    Some(Interface { mtu: mtu(&name, socket)?, name, label, ip })
}

fn mtu(name: &str, socket: &Socket) -> Option<usize> {
    // SAFETY: all zeroes is a valid request, its name keeps a final zero, and SIOCGIFMTU fills `ifru_mtu`.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        iter::zip(&mut request.ifr_name[..libc::IFNAMSIZ - 1], name.bytes())
            .for_each(|(to, from)| *to = from as c_char);
        let answered = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request) == 0;
        answered.then_some(request.ifr_ifru.ifru_mtu as usize)
    }
}
