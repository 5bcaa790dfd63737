//! The host's IP addresses.

use std::ffi::c_char;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::{io, iter, mem};

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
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
    let mut found: Vec<_> = getifaddrs()?.filter_map(|entry| describe(entry, &socket)).collect();
    found.sort_by_key(|interface| (interface.ip.is_loopback(), interface.ip.is_ipv6()));
    Ok(found)
}

fn describe(entry: InterfaceAddress, socket: &Socket) -> Option<Interface> {
    let address = entry.address.filter(|_| entry.flags.contains(InterfaceFlags::IFF_UP))?;
    let ip = match address.as_sockaddr_in() {
        Some(v4) => IpAddr::V4(v4.ip()),
        None => {
            IpAddr::V6(address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local())?)
        }
    };
    let label = entry.interface_name;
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
