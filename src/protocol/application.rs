//! What the protocol asks of the program that runs it, and what it tells that program.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::connection::Trial;
use crate::link::{Connector, Handling, RailName, Route, joined};
use crate::time::{Duration, Instant};
use crate::wire::Refusal;

/// The types that the protocol holds on behalf of the application.
pub trait Application {
    type Memory: Memory;
    /// Comes back in [`Event::Completed`].
    type Token;
    type Connector: Connector<Self::Memory>;
}

/// Bytes that belong to the application. The protocol keeps every access within `len()`.
#[expect(clippy::len_without_is_empty, reason = "nothing would call it")]
pub trait Memory: Sized {
    fn len(&self) -> usize;
    /// Ask only for what is about to be copied: others may be writing the rest of a region.
    fn read(&self, range: Range<usize>) -> &[u8];
    fn write(&mut self, at: usize, data: &[u8]);
    /// Part of the same bytes.
    fn view(&self, range: Range<usize>) -> Self;
    /// The number in `range` starts at a multiple of its length.
    fn is_aligned(&self, range: Range<usize>) -> bool {
        range.start.is_multiple_of(range.len())
    }
    /// Replaces the number in `range`, of 1, 2, 4 or 8 bytes, with what `change` makes of it. Returns the old one.
    /// Memory that other threads may touch must do this atomically.
    fn modify(&mut self, range: Range<usize>, change: impl Fn(u64) -> u64) -> u64 {
        modify_plainly(self, range, change)
    }
}

/// [`Memory::modify`] as a read, and a write if the number changes.
pub fn modify_plainly(memory: &mut impl Memory, range: Range<usize>, change: impl Fn(u64) -> u64) -> u64 {
    let old = memory.view(range.clone()).read(0..range.len()).get_uint_ne(range.len());
    let (new, mut bytes) = (change(old), [0; 8]);
    if new != old {
        bytes.as_mut_slice().put_uint_ne(new, range.len());
        memory.write(range.start, &bytes[..range.len()]);
    }
    old
}

/// Where packets go.
pub trait Links {
    /// As the methods of [`Link`](crate::link::Link), on the link of `rail`.
    fn resolve(&mut self, rail: usize, remote: &RailName) -> Option<Route>;
    fn room(&mut self, rail: usize) -> usize;
    fn post_with(
        &mut self,
        rail: usize,
        route: Route,
        handling: Handling,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    );
    fn post(&mut self, rail: usize, route: Route, handling: Handling, head: &[u8], body: &[&[u8]]) {
        let (len, fill) = joined(head, body);
        self.post_with(rail, route, handling, len, fill);
    }
    fn forget(&mut self, _rail: usize, _route: Route) {}
    /// A connection has taken bytes.
    fn note_write(&mut self) {}
    /// Asks that the time of this batch be given to its rail's `send_costs`.
    fn time(&mut self, _trial: Trial) {}
}

pub trait Datagrams<'a>: Iterator<Item = &'a [u8]> + Clone {}

impl<'a, I: Iterator<Item = &'a [u8]> + Clone> Datagrams<'a> for I {}

/// How a datagram came in.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub rail: usize,
    /// When it reached this host, which may be long before it was read.
    pub at: Instant,
    /// It bore an ECN mark.
    pub congested: bool,
}

/// A peer, named by the id in its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub u64);

pub enum Event<T> {
    /// Hand `data` back through `Transport::release`, which reopens the peer's window.
    Fragment { peer: Peer, tag: u8, data: Vec<u8> },
    /// A send or a one-sided operation is over. The value is an atomic's old word, otherwise 0.
    Completed { token: T, result: Result<u64, Failure> },
    /// Nothing more will pass to or from `peer`. `report` tells a user why.
    PeerEnded { peer: Peer, failure: Failure, report: Box<str> },
    /// `peer` has kept us waiting for `length`. Only `Transport::report_silences` makes these.
    Silent { peer: Peer, length: Duration },
}

/// Why a call was refused, or an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("no such peer")]
    UnknownPeer,
    #[error("the peer cannot be reached")]
    Unreachable,
    #[error("the peer has closed")]
    PeerClosed,
    #[error("the peer's stream is corrupt")]
    Corrupt,
    #[error("there is no memory for the peer's fragment")]
    NoMemory,
    #[error("the transport was closed first")]
    Cancelled,
    #[error(transparent)]
    Refused(#[from] Refusal),
}
