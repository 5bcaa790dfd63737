//! The TCP link: byte streams to peers, through calls that never wait.

use std::net::SocketAddr;
use std::ops::Range;

use crate::time::Duration;

/// The owner of the listening ports, and of each socket that has yet to be given one.
pub const NO_OWNER: u64 = 0;

/// The most that one write is given.
pub const MOST_PARTS: usize = 64;

/// The most bytes in a segment of a narrow connection. With their headers they fit IPv6's least MTU.
pub const NARROW_SEGMENT: u16 = 1200;

/// A connection that is to be made.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub rail: usize,
    pub to: SocketAddr,
    pub owner: u64,
    /// Both ends keep to [`NARROW_SEGMENT`].
    pub is_narrow: bool,
}

/// Makes and accepts the connections of all rails. Each rail listens on its own address and port.
/// `M` is the application's memory.
pub trait Connector<M> {
    type Socket: Socket<M>;

    /// Whether the process can spare another descriptor.
    fn room(&mut self) -> Room;

    /// Starts a connection. It takes no bytes until it is established.
    fn connect(&mut self, call: Call) -> Result<Self::Socket, Ending>;

    /// The next connection that has come, with its rail. After an error, none is reported until the next call.
    fn accept(&mut self) -> Result<Option<(Self::Socket, usize)>, NoDescriptor>;

    /// Adds a bounded number of the sockets that are ready. Each stays so until it is read or written.
    fn poll(&mut self, ready: &mut Vec<Ready>);
}

/// One connection. Dropping it closes it; what has been written is still sent.
pub trait Socket<M> {
    fn set_owner(&mut self, owner: u64);

    /// Returns how many bytes it took. If those were not all, it is reported once it takes more.
    fn write(&mut self, parts: &[&[u8]]) -> Result<usize, Ending>;

    /// Fills `place` and then `rest`, as far as bytes have come, and counts them.
    fn read(&mut self, place: Option<Place<'_, M>>, rest: &mut [u8]) -> Result<usize, Ending>;

    fn status(&self) -> Status;
}

/// Where bytes belong, so that they need no copy after they are read.
pub enum Place<'a, M> {
    Memory(&'a mut M, Range<usize>),
    Bytes(&'a mut [u8]),
    /// So many more at the end of the vector, which has the capacity.
    Append(&'a mut Vec<u8>, usize),
}

impl<M> Place<'_, M> {
    pub fn size(&self) -> usize {
        match self {
            Place::Memory(_, range) => range.len(),
            Place::Bytes(bytes) => bytes.len(),
            Place::Append(_, len) => *len,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Ample,
    /// Only for a connection that a job cannot do without.
    Scarce,
    /// What is left is the application's.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoDescriptor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ready {
    pub owner: u64,
    /// A read would bring bytes, or the connection's end.
    pub can_read: bool,
    pub can_write: bool,
}

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The other end answered our opening with a reset: nothing listens there, or a firewall says so.
    Refused,
    /// The other end closed it or reset it.
    Closed,
    /// Anything else, with its error number. An ICMP error is this, since any router may send one.
    Failed(i32),
}

/// What the kernel knows of a connection. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// How many timeouts in a row the other host has left unanswered.
    pub timeouts: u8,
    /// How long ago that host was last heard, or 0 if it owes nothing.
    pub unanswered_for: Duration,
    /// A count of the segments that were lost, or marked as congested.
    pub losses: u32,
    /// How much longer than the least a round trip now takes.
    pub queueing: Duration,
    /// How much waits for the network's sake, although the other end has room for it.
    pub held_back: u64,
    /// What has been written, and has yet to reach the other host.
    pub undelivered: u64,
}

/// For a transport that has no TCP link.
pub enum NoConnector {}

impl<M> Connector<M> for NoConnector {
    type Socket = NoConnector;

    fn room(&mut self) -> Room {
        match *self {}
    }

    fn connect(&mut self, _: Call) -> Result<Self, Ending> {
        match *self {}
    }

    fn accept(&mut self) -> Result<Option<(Self, usize)>, NoDescriptor> {
        match *self {}
    }

    fn poll(&mut self, _: &mut Vec<Ready>) {}
}

impl<M> Socket<M> for NoConnector {
    fn set_owner(&mut self, _: u64) {}

    fn write(&mut self, _: &[&[u8]]) -> Result<usize, Ending> {
        match *self {}
    }

    fn read(&mut self, _: Option<Place<'_, M>>, _: &mut [u8]) -> Result<usize, Ending> {
        match *self {}
    }

    fn status(&self) -> Status {
        match *self {}
    }
}
