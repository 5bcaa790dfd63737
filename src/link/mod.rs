//! The two links, as traits: each rail's datagrams, and TCP's connections. They know nothing of the protocol.
#![forbid(unsafe_code)]

mod connector;

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use crate::time::Duration;

pub use self::connector::{
    Call, Connector, Ending, MOST_PARTS, NARROW_SEGMENT, NO_OWNER, NoConnector, NoDescriptor, Place, Ready,
    Room, Socket, Status,
};

/// Which links a process uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkKinds {
    pub udp: bool,
    pub tcp: bool,
}

impl LinkKinds {
    pub const BOTH: LinkKinds = LinkKinds { udp: true, tcp: true };
    pub const UDP: LinkKinds = LinkKinds { udp: true, tcp: false };
    pub const TCP: LinkKinds = LinkKinds { udp: false, tcp: true };

    pub fn overlaps(self, other: LinkKinds) -> bool {
        (self.udp && other.udp) || (self.tcp && other.tcp)
    }
}

/// Carries one rail's datagrams, and says what it can do.
pub trait Link {
    fn capabilities(&self) -> Capabilities;

    /// What a peer passes to `resolve` to reach this link.
    fn name(&self) -> RailName;

    /// `None` if the link cannot address `remote`.
    fn resolve(&mut self, remote: &RailName) -> Option<Route>;

    /// Nothing more will be posted to `route`.
    fn forget(&mut self, route: Route);

    /// How many more datagrams of any size `post` takes now.
    fn room(&mut self) -> usize;

    /// Has `fill` write one datagram of `len` bytes, to leave at the next `flush`. One that is too long, or finds no
    /// room, is dropped and counts as a send error. An empty one is never delivered.
    fn post_with(&mut self, to: Route, handling: Handling, len: usize, fill: impl FnOnce(&mut [u8]));

    /// As `post_with`, for a copy of `head` and `body`.
    fn post(&mut self, to: Route, handling: Handling, head: &[u8], body: &[&[u8]]) {
        let (len, fill) = joined(head, body);
        self.post_with(to, handling, len, fill);
    }

    /// Sends what was posted. What cannot leave now is retried by the next `flush`, `room` or `receive`.
    fn flush(&mut self);

    /// The sends that have failed since the last call. Each lost only its own datagram.
    fn take_send_errors(&mut self) -> SendErrors;

    /// Passes on a bounded number of reads, and counts them. More may be waiting unless it returns 0.
    ///
    /// A read is a datagram, or several from one sender back to back, all of one size but for the last.
    /// Without `needs_metadata` the link may leave the metadata blank, if that is faster.
    fn receive(&mut self, needs_metadata: bool, on_read: impl FnMut(&[u8], Metadata)) -> usize;

    /// Closes what it opened for sending, and has not used since the last call. Returns whether anything is left.
    fn close_idle_sockets(&mut self) -> bool {
        false
    }

    /// Once `receive` has returned 0, this is readable when a datagram waits. `None` if the link must be polled.
    fn wait_fd(&self) -> Option<RawFd>;
}

/// The length of the datagram that is `head` and `body`, and what copies it.
#[inline(always)]
pub fn joined(head: &[u8], body: &[&[u8]]) -> (usize, impl FnOnce(&mut [u8])) {
    let fill = move |mut rest: &mut [u8]| {
        for part in [head].iter().chain(body) {
            let place;
            (place, rest) = rest.split_at_mut(part.len());
            place.copy_from_slice(part);
        }
    };
    (head.len() + body.iter().map(|part| part.len()).sum::<usize>(), fill)
}

/// The most that `Capabilities::source_ports` can be.
pub const MOST_SOURCE_PORTS: u8 = 64;

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub max_datagram: usize,
    pub features: Features,
    /// How many ports it can send from. Switches pick among equal links by a hash of the ports.
    pub source_ports: u8,
    /// How much can wait unread, in the unit of `cost`.
    pub receive_capacity: u32,
    pub cost: BufferCost,
}

/// What a link may offer beyond plain datagrams. TCP gets by without either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// Datagrams that switches can mark as congested.
    pub ecn: bool,
    /// Runs of datagrams that the kernel or the NIC cuts up.
    pub gso: bool,
}

/// What a datagram takes of its receiver's buffer. Both ends of a path are links of one kind, so a
/// sender counts with its own link's cost.
#[derive(Clone, Copy, Debug)]
pub struct BufferCost {
    pub per_datagram: u16,
    pub per_kib: u16,
}

impl BufferCost {
    /// About what Linux charges a UDP socket.
    pub const LINUX_SOCKET: BufferCost = BufferCost { per_datagram: 704, per_kib: 1152 };

    #[inline]
    pub const fn of(self, size: u16) -> u32 {
        self.per_datagram as u32 + size as u32 * self.per_kib as u32 / 1024
    }
}

/// The `receive_capacity` of a socket with this `SO_RCVBUF`. Linux gives back the memory of datagrams
/// that have been read only a quarter of the buffer at a time.
pub fn linux_socket_capacity(reported: usize) -> u32 {
    u32::try_from(reported / 4 * 3).unwrap_or(u32::MAX)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RailName {
    Socket(SocketAddr),
    /// Whatever a provider without IP addresses calls its endpoint.
    Opaque(Box<[u8]>),
}

impl fmt::Display for RailName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            RailName::Socket(socket) => socket.fmt(f),
            RailName::Opaque(name) => name.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
        }
    }
}

/// A destination, as one link knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route(pub u64);

/// How a datagram is to travel. The default uses no feature.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handling {
    /// Switches may mark it as congested.
    pub is_ect: bool,
    /// It may go to the kernel in one piece with the datagram before it.
    pub joins_run: bool,
    /// Which of the link's ports it leaves from. 0 is the one that receives. Only datagrams from one port keep their order.
    pub source_port: u8,
}

/// What a link saw of a read's journey.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// It bore the ECN mark CE.
    pub congested: bool,
    /// How long it waited to be read, or 0 if that is unknown.
    pub waited: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SendErrors {
    pub count: u64,
    /// The latest error number.
    pub latest: Option<i32>,
}
