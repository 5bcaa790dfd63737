//! Our exit port, and the questions about those of peers. `protocol/endpoint/exit.rs` says what they are for.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use socket2::{Domain, SockFilter, Socket, Type};

use crate::link::RailName;
use crate::protocol::{AskHost, Question};
use crate::wire::RailAddress;

/// Each holds a descriptor for each path.
const MOST_OPEN_QUESTIONS: usize = 32;
/// A port that is free on the first address may be taken on another.
const PORTS_TRIED: usize = 8;
/// Where `struct tcp_info` counts the segments received, in words. libc's declaration stops short of it.
const SEGMENTS_IN: usize = 35;

fn tcp_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.bind(&address.into()).map(|()| socket)
}

/// A TCP port on each of our addresses. It drops every segment, so nobody can connect, or make us allocate anything.
pub struct ExitPort {
    pub number: u16,
    _listeners: Vec<Socket>,
}

impl ExitPort {
    /// It is outside `port_range`, since a restarted process must not get the same one.
    pub fn open(rails: &[RailAddress]) -> io::Result<ExitPort> {
        let ip_of = |rail: &RailAddress| match rail.name {
            RailName::Socket(socket) => Ok(socket.ip()),
            RailName::Opaque(_) => Err(io::Error::other("the provider has no IP addresses")),
        };
        let mut ips = rails.iter().map(ip_of).collect::<io::Result<Vec<_>>>()?;
        ips.sort();
        ips.dedup();
        (1..PORTS_TRIED).fold(Self::listen(&ips), |outcome, _| outcome.or_else(|_| Self::listen(&ips)))
    }

    fn listen(ips: &[IpAddr]) -> io::Result<ExitPort> {
        let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
        let (mut number, mut listeners) = (0, Vec::new());
        for &ip in ips {
            let listener = tcp_socket((ip, number).into())?;
            listener.attach_filter(std::slice::from_ref(&drop_all))?;
            listener.listen(0)?;
            number = listener.local_addr()?.as_socket().ok_or(io::ErrorKind::InvalidData)?.port();
            listeners.push(listener);
        }
        Ok(ExitPort { number, _listeners: listeners })
    }
}

struct Connections {
    /// Empty if one could not be started.
    sockets: Vec<Socket>,
    _place: Arc<()>,
}

impl Question for Connections {
    fn is_reset(&self) -> bool {
        // An ICMP error gives the same error number as a reset, but is no segment.
        let is_reset = |socket: &Socket| {
            matches!(socket.take_error(), Ok(Some(error)) if error.kind() == io::ErrorKind::ConnectionRefused)
                && segments_received(socket) > 0
        };
        !self.sockets.is_empty() && self.sockets.iter().all(is_reset)
    }
}

fn segments_received(socket: &Socket) -> u32 {
    let mut info = [0u32; SEGMENTS_IN + 1];
    let (place, mut len) = (info.as_mut_ptr().cast(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes. If it fails or knows fewer, the count stays 0.
    unsafe { libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len) };
    info[SEGMENTS_IN]
}

fn start_connection(&(from, to): &(SocketAddr, SocketAddr)) -> io::Result<Socket> {
    let socket = tcp_socket(from)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

pub fn asker() -> AskHost {
    let places = Arc::new(());
    Box::new(move |ends| {
        (Arc::strong_count(&places) <= MOST_OPEN_QUESTIONS).then(|| {
            let sockets = ends.iter().map(start_connection).collect::<io::Result<_>>().unwrap_or_default();
            Box::new(Connections { sockets, _place: places.clone() }) as _
        })
    })
}
