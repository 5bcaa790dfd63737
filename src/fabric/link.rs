//! A link on one open datagram endpoint, however many peers it reaches.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use libfabric_sys::{FI_PROTO_UDP, SocketName};
use socket2::{Domain, Socket, Type};

use super::RailSpec;
use super::endpoint::FiEndpoint;
use super::error::{Error, check};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::prefetch::prefetch_beyond;
use super::provider::has_socket_names;
use crate::link::{
    BufferCost, Capabilities, Features, Handling, Link, Metadata, RailName, Route, SendErrors, joined,
    linux_socket_capacity,
};
use crate::ofi::extension::{Reading, SocketOptions, SocketStatus};

/// A receive that is posted to a NIC counts as this much socket buffer, beyond its bytes.
const DATAGRAM_OVERHEAD: usize = 832;

#[derive(Clone, Copy, Debug, Default)]
pub struct LinkOptions {
    /// 0 for any.
    pub port: u16,
    /// Asked of `SO_RCVBUF` and `SO_SNDBUF`, where the provider lets us; 0 for the system's default.
    pub socket_buffer: usize,
    /// Lets datagrams be ECN-capable, where the provider can.
    pub ecn: bool,
    /// How many ports to send from, where the provider can; 0 counts as 1.
    pub source_ports: u8,
    pub socket: SocketOptions,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub gso: bool,
    pub gro: bool,
}

pub struct FabricLink {
    outbox: Outbox,
    inbox: Inbox,
    /// Routes to free once what has been posted has left.
    forgotten: Vec<Route>,
    /// The provider sets its wait descriptor only after `fi_trywait`.
    needs_arming: bool,
    armed: bool,
    wait_fd: Option<RawFd>,
    reading: Reading,
    name: RailName,
    receive_buffer: usize,
    source_ports: u8,
    endpoint: FiEndpoint,
    /// Dropped last, as some providers keep pointers into their entry.
    spec: RailSpec,
}

// SAFETY: a link has a domain to itself, and FI_THREAD_DOMAIN asks only that calls do not overlap.
unsafe impl Send for FabricLink {}

impl FabricLink {
    pub fn open(spec: &RailSpec, options: &LinkOptions) -> Result<FabricLink, Error> {
        let mut endpoint = FiEndpoint::open(spec, options.port)?;
        let outbox = Outbox::new(&mut endpoint, spec.max_datagram)?;
        let inbox = Inbox::new(&mut endpoint, spec.max_datagram)?;
        let name = endpoint.name()?;
        let socket =
            SocketName::parse(&name).filter(|_| has_socket_names(spec.info())).map(|name| name.address());
        // SAFETY: `fi_getinfo` fills every attribute struct.
        let is_udp = unsafe { (*spec.info().ep_attr).protocol } == FI_PROTO_UDP;
        let receive_buffer = match socket {
            _ if endpoint.extension.is_some() => tune(&endpoint, options)?,
            // Only a NIC asks for room before the datagram. Without it, the provider has a socket.
            Some(address) if is_udp && endpoint.receive.prefix == 0 => default_socket_buffer(address)?,
            _ => inbox.slots() * (spec.max_datagram + DATAGRAM_OVERHEAD),
        };
        let wait_fd = endpoint.wait_fd();
        let needs_arming = wait_fd.is_some() && endpoint.extension.is_none();
        Ok(FabricLink {
            outbox,
            inbox,
            forgotten: Vec::new(),
            needs_arming,
            armed: needs_arming && endpoint.arm(),
            wait_fd,
            reading: Reading::Datagram,
            name: socket.map_or_else(|| RailName::Opaque(name.into()), RailName::Socket),
            receive_buffer,
            source_ports: if endpoint.extension.is_some() { options.source_ports.max(1) } else { 1 },
            endpoint,
            spec: spec.clone(),
        })
    }

    /// How much can wait unread, as `SO_RCVBUF` reports it.
    pub fn receive_buffer(&self) -> usize {
        self.receive_buffer
    }

    /// The provider has a socket whose buffers and offloads it lets us set.
    pub fn is_tunable(&self) -> bool {
        self.endpoint.extension.is_some()
    }

    /// The offloads in use now: GSO goes when a route refuses it. Costs a system call.
    pub fn offloads(&self) -> Offloads {
        let SocketStatus { gso, gro, .. } = status(&self.endpoint).unwrap_or_default();
        Offloads { gso, gro }
    }

    #[cold]
    fn free_routes(&mut self) {
        if self.outbox.is_empty() {
            self.forgotten.drain(..).for_each(|route| self.endpoint.remove(route.0));
        }
    }

    #[inline]
    fn set_reading(&mut self, reading: Reading) {
        if std::mem::replace(&mut self.reading, reading) != reading
            && let Some(extension) = self.endpoint.extension
        {
            // SAFETY: the table came from this endpoint. A refusal leaves it reading single datagrams.
            unsafe { (extension.set_reading)(self.endpoint.ep, reading) };
        }
    }

    /// `receive`, in the way of reading that was set last.
    #[inline]
    pub(super) fn read(&mut self, mut on_read: impl FnMut(&[u8], Metadata)) -> usize {
        if self.outbox.is_busy() {
            self.outbox.progress();
        }
        let (seen, delivered) = self.inbox.receive(&mut on_read);
        self.armed &= seen == 0;
        if self.needs_arming && !self.armed && delivered == 0 {
            self.armed = self.endpoint.arm();
            if !self.armed {
                // What came in between would never set the descriptor.
                return self.inbox.receive(&mut on_read).1;
            }
        }
        delivered
    }
}

impl Link for FabricLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_datagram: self.spec.max_datagram,
            features: Features { ecn: self.is_tunable(), gso: self.is_tunable() },
            source_ports: self.source_ports,
            receive_capacity: linux_socket_capacity(self.receive_buffer),
            cost: BufferCost::LINUX_SOCKET,
        }
    }

    fn name(&self) -> RailName {
        self.name.clone()
    }

    fn resolve(&mut self, remote: &RailName) -> Option<Route> {
        let socket;
        let name = match (&self.name, remote) {
            (RailName::Socket(ours), RailName::Socket(theirs)) if ours.is_ipv4() == theirs.is_ipv4() => {
                socket = SocketName::from(*theirs);
                socket.as_bytes()
            }
            (RailName::Opaque(ours), RailName::Opaque(theirs)) if ours.len() == theirs.len() => theirs,
            _ => return None,
        };
        // SAFETY: the name is of our own length and family.
        unsafe { self.endpoint.insert(name) }.ok().map(Route)
    }

    fn forget(&mut self, route: Route) {
        self.forgotten.push(route);
        self.free_routes();
    }

    #[inline]
    fn room(&mut self) -> usize {
        self.outbox.room()
    }

    #[inline(always)]
    fn post_with(&mut self, to: Route, handling: Handling, len: usize, fill: impl FnOnce(&mut [u8])) {
        self.outbox.post(to, handling, len, fill);
    }

    #[inline(always)]
    fn post(&mut self, to: Route, handling: Handling, head: &[u8], body: &[&[u8]]) {
        if let [whole] = body {
            prefetch_beyond(whole);
        }
        let (len, fill) = joined(head, body);
        self.post_with(to, handling, len, fill);
    }

    #[inline]
    fn flush(&mut self) {
        self.outbox.flush();
        if !self.forgotten.is_empty() {
            self.free_routes();
        }
    }

    #[inline]
    fn take_send_errors(&mut self) -> SendErrors {
        self.outbox.take_errors()
    }

    #[inline]
    fn receive(&mut self, needs_metadata: bool, on_read: impl FnMut(&[u8], Metadata)) -> usize {
        self.set_reading(if needs_metadata { Reading::Merged } else { Reading::Bare });
        self.read(on_read)
    }

    fn close_idle_sockets(&mut self) -> bool {
        // SAFETY: the table came from this endpoint.
        self.endpoint.extension.is_some_and(|extension| unsafe { (extension.sweep)(self.endpoint.ep) } != 0)
    }

    fn wait_fd(&self) -> Option<RawFd> {
        self.wait_fd
    }
}

fn default_socket_buffer(address: SocketAddr) -> Result<usize, Error> {
    let size = Socket::new(Domain::for_address(address), Type::DGRAM, None)
        .and_then(|socket| socket.recv_buffer_size());
    size.map_err(|error| Error::from_io("reading SO_RCVBUF", &error))
}

/// Sets up the provider's socket, and returns the receive buffer that it really got.
fn tune(endpoint: &FiEndpoint, options: &LinkOptions) -> Result<usize, Error> {
    if let Some(extension) = endpoint.extension {
        // SAFETY: the table came from this endpoint.
        unsafe {
            if options.socket_buffer > 0 {
                check(
                    "setting the socket's buffers",
                    (extension.set_socket_buffer)(endpoint.ep, options.socket_buffer),
                )?;
            }
            check("setting the socket's options", (extension.set_options)(endpoint.ep, options.socket))?;
            let describe = if options.ecn { extension.sense_congestion } else { extension.describe_arrivals };
            check("turning on timestamps", describe(endpoint.ep))?;
        }
    }
    Ok(status(endpoint)?.receive_buffer)
}

fn status(endpoint: &FiEndpoint) -> Result<SocketStatus, Error> {
    let mut status = SocketStatus::default();
    if let Some(extension) = endpoint.extension {
        // SAFETY: the table came from this endpoint.
        check("reading the socket's status", unsafe { (extension.status)(endpoint.ep, &mut status) })?;
    }
    Ok(status)
}
