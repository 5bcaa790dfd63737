//! A rail: one open datagram endpoint, however many peers it reaches.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use libfabric_sys::SocketName;
use socket2::{Domain, Socket, Type};

use super::endpoint::Endpoint;
use super::error::{Error, check};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::provider::has_socket_names;
use super::{Arrival, Offer, Provider, Route};
use crate::ofi::extension::{Reading, SocketStatus};
use crate::protocol::Handling;

/// What Linux charges a socket for a datagram, beyond its bytes.
const DATAGRAM_OVERHEAD: usize = 832;

#[derive(Clone, Copy, Debug, Default)]
pub struct RailOptions {
    /// 0 for any.
    pub port: u16,
    /// Asked of `SO_RCVBUF` and `SO_SNDBUF`, where the provider lets us; 0 for the system's default.
    pub socket_buffer: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub gso: bool,
    pub gro: bool,
}

pub struct Rail {
    outbox: Outbox,
    inbox: Inbox,
    forgotten: Vec<Route>,
    /// The provider sets its wait descriptor only after `fi_trywait`.
    needs_arming: bool,
    reading: Reading,
    armed: bool,
    wait_fd: Option<RawFd>,
    name: Vec<u8>,
    socket_address: Option<SocketAddr>,
    max_datagram: usize,
    receive_buffer: usize,
    endpoint: Endpoint,
    /// Dropped last, as some providers keep pointers into their entry.
    _offer: Offer,
}

// SAFETY: a rail has a domain to itself, and FI_THREAD_DOMAIN asks only that calls do not overlap.
unsafe impl Send for Rail {}

impl Rail {
    pub fn open(provider: &Provider, offer: &Offer, options: &RailOptions) -> Result<Rail, Error> {
        let mut endpoint = Endpoint::open(offer, options.port)?;
        let max_datagram = offer.max_datagram;
        let outbox = Outbox::new(&mut endpoint, max_datagram)?;
        let inbox = Inbox::new(&mut endpoint, max_datagram)?;
        let name = endpoint.name()?;
        let socket_address =
            SocketName::parse(&name).filter(|_| has_socket_names(offer.info())).map(|name| name.address());
        let receive_buffer = match socket_address {
            _ if endpoint.extension.is_some() => tune(&endpoint, options)?,
            Some(address) if provider.name() == "udp" => {
                Socket::new(Domain::for_address(address), Type::DGRAM, None)
                    .and_then(|socket| socket.recv_buffer_size())
                    .map_err(|error| Error::from_io("reading SO_RCVBUF", &error))?
            }
            _ => inbox.slots() * (max_datagram + DATAGRAM_OVERHEAD),
        };
        let wait_fd = endpoint.wait_fd();
        let needs_arming = wait_fd.is_some() && endpoint.extension.is_none();
        Ok(Rail {
            outbox,
            inbox,
            forgotten: Vec::new(),
            needs_arming,
            reading: Reading::Datagram,
            armed: needs_arming && endpoint.arm(),
            wait_fd,
            name,
            socket_address,
            max_datagram,
            receive_buffer,
            endpoint,
            _offer: offer.clone(),
        })
    }

    /// What a peer passes to [`Rail::resolve`] to reach this rail.
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    pub fn socket_address(&self) -> Option<SocketAddr> {
        self.socket_address
    }

    pub fn max_datagram(&self) -> usize {
        self.max_datagram
    }

    /// How much can wait unread, in the kernel's way of counting.
    pub fn receive_buffer(&self) -> usize {
        self.receive_buffer
    }

    /// The offloads in use now: GSO goes when a route refuses it. Costs a system call.
    pub fn offloads(&self) -> Offloads {
        let SocketStatus { gso, gro, .. } = status(&self.endpoint).unwrap_or_default();
        Offloads { gso, gro }
    }

    /// Once `receive` has returned 0, this is readable when a datagram waits. Only poll it.
    pub fn wait_fd(&self) -> Option<RawFd> {
        self.wait_fd
    }

    pub fn resolve(&mut self, name: &[u8]) -> Result<Route, Error> {
        // The two socket families differ in length, so a valid name of our length is of our family.
        if name.len() != self.name.len()
            || (self.socket_address.is_some() && SocketName::parse(name).is_none())
        {
            return Err(Error::ForeignName { len: name.len() });
        }
        // SAFETY: checked above.
        unsafe { self.endpoint.insert(name) }.map(Route)
    }

    /// Frees `route`, once what has been posted has left.
    pub fn forget(&mut self, route: Route) {
        self.forgotten.push(route);
        self.free_routes();
    }

    #[cold]
    fn free_routes(&mut self) {
        if self.outbox.is_empty() {
            self.forgotten.drain(..).for_each(|route| self.endpoint.remove(route.0));
        }
    }

    /// Lets datagrams be ECN-capable, where the provider can.
    pub fn invite_marks(&mut self) {
        if let Some(extension) = self.endpoint.extension {
            // SAFETY: the table came from this endpoint.
            unsafe { (extension.sense_congestion)(self.endpoint.ep) };
        }
    }

    /// How many more datagrams of any size `post` takes now; 0 while the provider is backed up.
    #[inline]
    pub fn room(&mut self) -> usize {
        self.outbox.room()
    }

    /// Copies one datagram, to leave at the next `flush`. One that is too long, or finds no room, is
    /// dropped and counts as a send error. An empty one is never delivered.
    #[inline(always)]
    pub fn post_with(&mut self, to: Route, handling: Handling, head: &[u8], body: &[&[u8]]) {
        self.outbox.post(to, handling, head, body);
    }

    #[cfg(test)]
    pub fn post(&mut self, to: Route, head: &[u8], body: &[&[u8]]) {
        self.post_with(to, Handling { is_ect: true, joins_run: true }, head, body);
    }

    /// Sends what was posted. What the provider cannot take now is retried by the next `flush`,
    /// `room` or `receive`. A send that fails drops that datagram only.
    #[inline]
    pub fn flush(&mut self) {
        self.outbox.flush();
        if !self.forgotten.is_empty() {
            self.free_routes();
        }
    }

    /// Whether flushed datagrams wait for a retry, which `wait_fd` will not announce.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.outbox.is_backed_up()
    }

    /// How many sends failed since the last call, and the latest error number.
    pub fn take_send_errors(&mut self) -> (u64, Option<i32>) {
        self.outbox.take_errors()
    }

    /// From now on `receive` may pass on several datagrams as one: all of one size, but for the last.
    /// With `is_hurried` it is a little faster, and tells nothing of their arrival.
    #[inline]
    pub fn read_merged(&mut self, is_hurried: bool) {
        let reading = if is_hurried { Reading::Bare } else { Reading::Merged };
        if std::mem::replace(&mut self.reading, reading) != reading
            && let Some(extension) = self.endpoint.extension
        {
            // SAFETY: the table came from this endpoint. A refusal leaves it reading single datagrams.
            unsafe { (extension.set_reading)(self.endpoint.ep, reading) };
        }
    }

    /// Passes on a bounded number of datagrams, and counts them. More may be waiting unless it returns 0.
    #[inline]
    pub fn receive(&mut self, mut on_datagram: impl FnMut(&[u8], Arrival)) -> usize {
        if self.outbox.is_busy() {
            self.outbox.progress();
        }
        let (seen, delivered) = self.inbox.receive(&mut on_datagram);
        self.armed &= seen == 0;
        if self.needs_arming && !self.armed && delivered == 0 {
            self.armed = self.endpoint.arm();
            if !self.armed {
                // What came in between would never set the descriptor.
                return self.inbox.receive(&mut on_datagram).1;
            }
        }
        delivered
    }
}

/// Sets up our own provider's socket, and returns the receive buffer that it really got.
fn tune(endpoint: &Endpoint, options: &RailOptions) -> Result<usize, Error> {
    if let Some(extension) = endpoint.extension {
        if options.socket_buffer > 0 {
            // SAFETY: the table came from this endpoint.
            check("setting the socket's buffers", unsafe {
                (extension.set_socket_buffer)(endpoint.ep, options.socket_buffer)
            })?;
        }
        // SAFETY: as above.
        check("turning on timestamps", unsafe { (extension.describe_arrivals)(endpoint.ep) })?;
    }
    Ok(status(endpoint)?.receive_buffer)
}

fn status(endpoint: &Endpoint) -> Result<SocketStatus, Error> {
    let mut status = SocketStatus::default();
    if let Some(extension) = endpoint.extension {
        // SAFETY: the table came from this endpoint.
        check("reading the socket's status", unsafe { (extension.status)(endpoint.ep, &mut status) })?;
    }
    Ok(status)
}
