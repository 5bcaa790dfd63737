//! The UDP socket and its options.

use std::ffi::{c_int, c_long};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use libfabric_sys::SocketName;
use socket2::{Domain, Type};

use crate::provider::object::{Errno, Result};

const ECT_0: c_int = 0b10;
/// A multicast group, so no unicast packet matches a socket that is bound to it. It is never joined.
const NOWHERE: Ipv4Addr = Ipv4Addr::new(239, 255, 0, 0);

pub struct Socket {
    socket: socket2::Socket,
    pub name: SocketName,
}

impl Socket {
    pub fn bind(address: SocketAddr) -> Result<Socket> {
        let socket = datagram_socket(address)?;
        socket.bind(&address.into())?;
        let name = socket.local_addr()?.as_socket().ok_or(Errno::INVALID)?.into();
        let socket = Socket { socket, name };
        socket.never_fragment()?;
        Ok(socket)
    }

    /// A socket connected to `to`, which sends from this one's address and port, and receives
    /// nothing. Bound to our port on a multicast address, it takes its source address from the route,
    /// while replies and ICMP errors still come to this socket.
    pub fn twin(&self, to: SocketAddr) -> io::Result<Socket> {
        let own = self.name.address();
        if own.is_ipv6() {
            // IPv4 looks the route up again once it knows the source. IPv6 does not.
            return Err(io::Error::other("it would ignore routing rules for the source address"));
        }
        let scout = datagram_socket(own)?;
        scout.connect(&to.into())?;
        if scout.local_addr()?.as_socket().map(|source| source.ip()) != Some(own.ip()) {
            return Err(io::Error::other("its route has another source address"));
        }
        let socket = datagram_socket(own)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((NOWHERE, own.port())).into())?;
        socket.connect(&to.into())?;
        // Linux reports twice what it was given.
        socket.set_send_buffer_size(self.socket.send_buffer_size()? / 2)?;
        socket.set_tos_v4(self.socket.tos_v4()?)?;
        let twin = Socket { socket, name: self.name };
        twin.never_fragment().map_err(|Errno(errno)| io::Error::from_raw_os_error(errno))?;
        Ok(twin)
    }

    /// This also ignores ICMP: whoever uses us finds the path's MTU by probing.
    fn never_fragment(&self) -> Result {
        if self.name.is_ipv4() {
            self.set(SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)
        } else {
            self.set(SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)
        }
    }

    #[inline]
    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// A kernel without GSO would ignore the control message and send one long datagram, so ask first.
    pub fn knows_gso(&self) -> bool {
        self.set(SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    pub fn try_gro(&self) -> bool {
        self.set(SOL_UDP, libc::UDP_GRO, 1).is_ok()
    }

    pub fn set_buffers(&self, bytes: usize) -> Result {
        let bytes = c_int::try_from(bytes).unwrap_or(c_int::MAX);
        self.set(SOL_SOCKET, libc::SO_RCVBUF, bytes)?;
        self.set(SOL_SOCKET, libc::SO_SNDBUF, bytes)
    }

    pub fn receive_buffer(&self) -> Result<usize> {
        Ok(self.socket.recv_buffer_size()?)
    }

    pub fn sense_congestion(&self) -> Result {
        let (level, report, mark) = if self.name.is_ipv4() {
            (SOL_IP, libc::IP_RECVTOS, libc::IP_TOS)
        } else {
            (SOL_IPV6, libc::IPV6_RECVTCLASS, libc::IPV6_TCLASS)
        };
        self.set(SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)?;
        self.set(level, report, 1)?;
        self.set(level, mark, ECT_0)
    }

    fn set(&self, level: c_int, option: c_int, value: c_int) -> Result {
        let len = size_of::<c_int>() as libc::socklen_t;
        // SAFETY: the pointer and the length describe `value`.
        outcome(unsafe { libc::setsockopt(self.fd(), level, option, (&raw const value).cast(), len) }.into())
            .map(drop)
    }
}

fn datagram_socket(family_of: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(family_of), Type::DGRAM.nonblocking(), None)
}

/// The result of a system call. The data path makes them through `libc::syscall`: the named
/// wrappers are cancellation points, which cost two atomic operations a call in a threaded process.
#[inline]
pub fn outcome(result: c_long) -> Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error().into())
}
