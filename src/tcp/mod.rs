//! The TCP link on Linux's sockets. One epoll descriptor watches the listening ports and every connection.

mod socket;
mod status;

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use socket2::{Domain, Socket, Type};

pub use self::socket::{RawMemory, TcpSocket};
use crate::descriptors;
use crate::link::{Call, Connector, Ending, NARROW_SEGMENT, NO_OWNER, NoDescriptor, Ready, Room};

/// A stopped process keeps one connection from each peer that waits for it. The kernel caps this at `somaxconn`.
const BACKLOG: i32 = 4096;
/// The kernel keeps a connection that has sent nothing to itself for this many seconds.
const DEFERRAL: i32 = 1;
const READY_IN_A_POLL: usize = 64;

fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the kernel reads one integer.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn stream_socket(address: SocketAddr, dscp: u8) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // A kernel that refuses an option costs only speed. Accepted connections inherit these.
    let class = u32::from(dscp) << 2;
    let _ = socket.set_tcp_nodelay(true);
    if class > 0 {
        let _ = if address.is_ipv4() { socket.set_tos_v4(class) } else { socket.set_tclass_v6(class) };
    }
    Ok(socket)
}

/// One rail's port.
pub struct Listener {
    socket: Socket,
    address: SocketAddr,
}

impl Listener {
    pub fn open(address: SocketAddr, dscp: u8) -> io::Result<Listener> {
        let socket = stream_socket(address, dscp)?;
        // The connections of the last job on this port may linger.
        let _ = socket.set_reuse_address(true);
        let _ = set_option(&socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFERRAL);
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(Listener { socket, address })
    }

    fn has_caller(&self) -> bool {
        poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) != Ok(0)
    }
}

impl Drop for Listener {
    /// A forked child's copy would go on accepting.
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

pub struct TcpConnector {
    epoll: Arc<Epoll>,
    listeners: Vec<Listener>,
    dscp: u8,
    /// The listeners are not watched, since they would stay ready while no descriptor is free.
    is_paused: bool,
    /// Rails take turns to accept.
    next_rail: usize,
}

impl TcpConnector {
    /// There is one listener for each rail.
    pub fn new(listeners: Vec<Listener>, dscp: u8) -> io::Result<TcpConnector> {
        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        for listener in &listeners {
            epoll.add(&listener.socket, EpollEvent::new(EpollFlags::EPOLLIN, NO_OWNER))?;
        }
        Ok(TcpConnector { epoll, listeners, dscp, is_paused: false, next_rail: 0 })
    }

    pub fn fd(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    fn set_paused(&mut self, is_paused: bool) {
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            let mut event =
                EpollEvent::new(if is_paused { EpollFlags::empty() } else { EpollFlags::EPOLLIN }, NO_OWNER);
            // It allocates nothing, and so cannot fail.
            self.listeners.iter().for_each(|listener| _ = self.epoll.modify(&listener.socket, &mut event));
        }
    }

    fn start_connection(&self, Call { rail, to, owner, is_narrow }: Call) -> io::Result<TcpSocket> {
        let mut from = self.listeners[rail].address;
        from.set_port(0);
        let socket = stream_socket(from, self.dscp)?;
        // Without it each connection would take a port from all of the host's others.
        let _ = set_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        if is_narrow {
            socket.set_tcp_mss(NARROW_SEGMENT.into())?;
        }
        socket.bind(&from.into())?;
        match socket.connect(&to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => TcpSocket::new(socket, self.epoll.clone(), owner),
        }
    }
}

impl<M: RawMemory> Connector<M> for TcpConnector {
    type Socket = TcpSocket;

    fn room(&mut self) -> Room {
        self.epoll.0.try_clone().map_or(Room::None, |copy| descriptors::room_for(copy.as_raw_fd()))
    }

    fn connect(&mut self, call: Call) -> Result<TcpSocket, Ending> {
        self.start_connection(call).map_err(|error| Ending::Failed(error.raw_os_error().unwrap_or(0)))
    }

    fn accept(&mut self) -> Result<Option<(TcpSocket, usize)>, NoDescriptor> {
        for _ in 0..self.listeners.len() {
            let rail = self.next_rail;
            self.next_rail = (rail + 1) % self.listeners.len();
            let accepted = self.listeners[rail].socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
            match accepted.and_then(|(socket, _)| TcpSocket::new(socket, self.epoll.clone(), NO_OWNER)) {
                Ok(socket) => {
                    self.set_paused(false);
                    return Ok(Some((socket, rail)));
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted
                    ) => {}
                // Linux says that descriptors are lacking even if nobody has called.
                Err(_) if !self.listeners[rail].has_caller() => {}
                Err(_) => {
                    self.set_paused(true);
                    return Err(NoDescriptor);
                }
            }
        }
        self.set_paused(false);
        Ok(None)
    }

    fn poll(&mut self, ready: &mut Vec<Ready>) {
        let mut events = [EpollEvent::empty(); READY_IN_A_POLL];
        // A signal is the only failure, and the next poll makes up for it.
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        ready.extend(events[..count].iter().map(|event| Ready {
            owner: event.data(),
            can_read: event.events() != EpollFlags::EPOLLOUT,
            can_write: event.events().contains(EpollFlags::EPOLLOUT),
        }));
    }
}
