//! The UDP socket and its options.

use std::cell::Cell;
use std::ffi::{c_int, c_long};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, mem};

use libc::{SOL_IP, SOL_IPV6};
use libfabric_sys::SocketName;
use nix::sys::socket::{SetSockOpt, setsockopt, sockopt};
use nix::{setsockopt_impl, sockopt_impl};
use socket2::{Domain, Type};

use crate::descriptors;
use crate::ofi::object::{Errno, Result};

const ECT_0: c_int = 0b10;
const MSG_PROBE: c_int = 0x10;
/// Linux's default.
const USUAL_BUFFER: usize = 208 << 10;
/// A multicast group, so no unicast packet matches a socket that is bound to it. It is never joined.
const NOWHERE: Ipv4Addr = Ipv4Addr::new(239, 255, 0, 0);

sockopt_impl!(Ipv4MtuDiscover, SetOnly, SOL_IP, libc::IP_MTU_DISCOVER, c_int);
sockopt_impl!(Ipv6MtuDiscover, SetOnly, SOL_IPV6, libc::IPV6_MTU_DISCOVER, c_int);
sockopt_impl!(BusyPoll, SetOnly, libc::SOL_SOCKET, libc::SO_BUSY_POLL, c_int);

pub struct Socket {
    socket: socket2::Socket,
    pub name: SocketName,
    is_ect: Cell<bool>,
    /// The traffic class, without its two ECN bits.
    class: Cell<c_int>,
}

/// The control message that makes one send not ECN-capable.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NotEct {
    header: libc::cmsghdr,
    class: c_int,
    padding: c_int,
}

impl NotEct {
    #[inline(always)]
    pub fn new(socket: &Socket) -> NotEct {
        // SAFETY: all zeroes is a valid `cmsghdr`.
        let mut header: libc::cmsghdr = unsafe { mem::zeroed() };
        header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of::<c_int>()) as _;
        (header.cmsg_level, header.cmsg_type) =
            if socket.name.is_ipv4() { (SOL_IP, libc::IP_TOS) } else { (SOL_IPV6, libc::IPV6_TCLASS) };
        NotEct { header, class: socket.class.get(), padding: 0 }
    }
}

/// Sandboxed and old kernels lack options. Each costs a feature, and the first is warned of.
fn do_without(option: &str, loss: &str, outcome: io::Result<()>) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if let Err(error) = outcome {
        let level = if HAS_WARNED.swap(true, Relaxed) { log::Level::Info } else { log::Level::Warn };
        log::log!(level, "this system refuses {option}: {error}. Going on {loss}.");
    }
}

impl Socket {
    pub fn bind(address: SocketAddr) -> Result<Socket> {
        let socket = datagram_socket(address)?;
        socket.bind(&address.into())?;
        let name = socket.local_addr()?.as_socket().ok_or(Errno::INVALID)?.into();
        let socket = Socket { socket, name, is_ect: false.into(), class: 0.into() };
        do_without("IP_PMTUDISC_PROBE", "with packets that may be fragmented", socket.never_fragment());
        Ok(socket)
    }

    /// A socket connected to `to`, which sends from this one's address and port, and receives
    /// nothing. Bound to our port on a multicast address, it takes its source address from the route,
    /// while replies and ICMP errors still come to this socket.
    pub fn connected_to(&self, to: SocketAddr) -> io::Result<Socket> {
        let own = self.name.address();
        if own.is_ipv6() {
            // IPv4 looks the route up again once it knows the source. IPv6 does not.
            return Err(io::Error::other("it would ignore routing rules for the source address"));
        }
        let route_probe = datagram_socket(own)?;
        route_probe.connect(&to.into())?;
        if route_probe.local_addr()?.as_socket().map(|source| source.ip()) != Some(own.ip()) {
            return Err(io::Error::other("its route has another source address"));
        }
        let socket = datagram_socket(own)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from((NOWHERE, own.port())).into())?;
        socket.connect(&to.into())?;
        self.like_this(socket, self.name)
    }

    /// A socket that sends as this one does, but from `port`, or from any if that is 0. Nobody reads it.
    pub fn sibling_on(&self, port: u16) -> io::Result<Socket> {
        let mut address = self.name.address();
        address.set_port(port);
        let socket = datagram_socket(address)?;
        socket.bind(&address.into())?;
        socket.set_recv_buffer_size(0)?;
        let name = socket.local_addr()?.as_socket().unwrap_or(address).into();
        self.like_this(socket, name)
    }

    /// Gives `socket` the options of this one that bear on sending. The endpoint can do without it.
    fn like_this(&self, socket: socket2::Socket, name: SocketName) -> io::Result<Socket> {
        if !descriptors::can_spare(socket.as_raw_fd()) {
            return Err(io::Error::other("the process is short of descriptors"));
        }
        // Linux reports twice what it was given.
        socket.set_send_buffer_size(self.socket.send_buffer_size()? / 2)?;
        let copy = Socket { socket, name, is_ect: self.is_ect.clone(), class: self.class.clone() };
        let class = if self.name.is_ipv4() { self.socket.tos_v4()? } else { self.socket.tclass_v6()? };
        copy.set_class(class as c_int)?;
        copy.never_fragment()?;
        Ok(copy)
    }

    /// This also ignores ICMP: whoever uses us finds the path's MTU by probing.
    fn never_fragment(&self) -> io::Result<()> {
        if self.name.is_ipv4() {
            self.set(Ipv4MtuDiscover, libc::IP_PMTUDISC_PROBE)
        } else {
            self.set(Ipv6MtuDiscover, libc::IPV6_PMTUDISC_PROBE)
        }
    }

    #[inline]
    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// A kernel without GSO would ignore the control message and send one long datagram, so ask first.
    pub fn knows_gso(&self) -> bool {
        self.set(sockopt::UdpGsoSegment, 0).is_ok()
    }

    pub fn try_gro(&self) -> bool {
        self.set(sockopt::UdpGroSegment, true).is_ok()
    }

    pub fn set_buffers(&self, bytes: usize) {
        let bytes = bytes.min(c_int::MAX as usize);
        do_without("SO_RCVBUF", "with the default buffer", self.socket.set_recv_buffer_size(bytes));
        do_without("SO_SNDBUF", "with the default buffer", self.socket.set_send_buffer_size(bytes));
    }

    pub fn receive_buffer(&self) -> usize {
        self.socket.recv_buffer_size().unwrap_or(USUAL_BUFFER)
    }

    pub fn describe_arrivals(&self) {
        do_without("SO_TIMESTAMPNS", "without times of arrival", self.set(sockopt::ReceiveTimestampns, true));
        let outcome = self.set_by_family(sockopt::IpRecvTos, sockopt::Ipv6RecvTClass, true);
        do_without("IP_RECVTOS", "without seeing ECN marks", outcome);
    }

    pub fn set_dscp(&self, dscp: u8) {
        let class = c_int::from(dscp) << 2;
        do_without(
            "IP_TOS",
            "without the dscp setting",
            self.set_class(class).map(|()| self.class.set(class)),
        );
    }

    fn set_class(&self, class: c_int) -> io::Result<()> {
        self.set_by_family(sockopt::Ipv4Tos, sockopt::Ipv6TClass, class)
    }

    /// A socket that does not block polls once for each read, however many microseconds it is given.
    pub fn enable_busy_poll(&self) {
        do_without("SO_BUSY_POLL", "without the busy_poll setting", self.set(BusyPoll, 1));
    }

    /// Only where single sends can opt out again, as probes must.
    pub fn enable_ect(&self) {
        let outcome = self.try_not_ect().and_then(|()| self.set_class(self.class.get() | ECT_0));
        self.is_ect.set(outcome.is_ok());
        do_without("IP_TOS", "without ECN", outcome);
    }

    #[inline]
    pub fn is_ect(&self) -> bool {
        self.is_ect.get()
    }

    /// Has the kernel check an empty send to ourselves, and not make it.
    fn try_not_ect(&self) -> io::Result<()> {
        let control = NotEct::new(self);
        // SAFETY: all zeroes is a valid `msghdr`, and its pointers are to values that outlive the call.
        let sent = outcome(unsafe {
            let mut header: libc::msghdr = mem::zeroed();
            header.msg_name = self.name.as_bytes().as_ptr().cast_mut().cast();
            header.msg_namelen = self.name.as_bytes().len() as _;
            header.msg_control = (&raw const control).cast_mut().cast();
            header.msg_controllen = size_of::<NotEct>() as _;
            libc::sendmsg(self.fd(), &header, MSG_PROBE) as c_long
        });
        // Other errors speak of the route.
        match sent {
            Err(Errno(errno @ (libc::EINVAL | libc::ENOPROTOOPT | libc::EOPNOTSUPP))) => {
                Err(io::Error::from_raw_os_error(errno))
            }
            _ => Ok(()),
        }
    }

    fn set<T>(&self, option: impl SetSockOpt<Val = T>, value: T) -> io::Result<()> {
        Ok(setsockopt(&self.socket, option, &value)?)
    }

    fn set_by_family<T>(
        &self,
        v4: impl SetSockOpt<Val = T>,
        v6: impl SetSockOpt<Val = T>,
        value: T,
    ) -> io::Result<()> {
        if self.name.is_ipv4() { self.set(v4, value) } else { self.set(v6, value) }
    }
}

fn datagram_socket(family_of: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(family_of), Type::DGRAM.nonblocking(), None)
}

/// The result of a system call. The data path makes them through `libc::syscall`: the named
/// wrappers are cancellation points, which cost two atomic operations a call in a threaded process.
#[inline]
pub fn outcome(result: c_long) -> Result<usize> {
    usize::try_from(result).map_err(|_| Errno(nix::errno::Errno::last_raw()))
}
