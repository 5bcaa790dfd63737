//! What the protocol asks of the program that runs it, and what it tells that program.

use std::ops::Range;

use super::bundle::Bundle;
use super::time::Nanos;
use crate::wire::{Atomic, RailName, Refusal};

/// The types that the protocol holds on behalf of its host.
pub trait Host {
    type Memory: Memory;
    /// Comes back in [`Event::Completed`].
    type Token;
}

/// Bytes that belong to the application. The protocol keeps every access within `bytes()`.
pub trait Memory: Sized {
    fn bytes(&self) -> &[u8];
    fn write(&mut self, at: usize, data: &[u8]);
    /// Part of the same bytes.
    fn view(&self, range: Range<usize>) -> Self;
    /// Applies `operation` to the word at `at`, and returns its old value. `None` if it is misaligned.
    fn update(&mut self, at: usize, operation: Atomic) -> Option<u64>;
}

/// Where packets go.
pub trait Outlet {
    /// A number by which `post` can name `remote`, or `None` if `rail` cannot address it.
    fn resolve(&mut self, rail: usize, remote: &RailName) -> Option<u64>;
    /// How many more datagrams `rail` takes now.
    fn room(&mut self, rail: usize) -> usize;
    /// Sends one datagram.
    fn post(&mut self, rail: usize, route: u64, handling: Handling, head: &[u8], body: &[&[u8]]);
    /// Nothing more will be posted to `route`.
    fn forget(&mut self, _rail: usize, _route: u64) {}
}

/// How a datagram is to travel. The default asks nothing of the network that TCP does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Handling {
    /// Switches may mark it as congested.
    pub is_ect: bool,
    /// It may go to the kernel in one piece with the datagram before it.
    pub joins_run: bool,
}

/// How a datagram came in.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub rail: usize,
    /// When it reached this host, which may be long before it was read.
    pub at: Nanos,
    /// It bore an ECN mark.
    pub congested: bool,
}

/// A peer, named by the key in its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Peer(pub u64);

pub enum Event<T> {
    /// Hand `data` back through `Transport::release`, which reopens the peer's window.
    Fragment { peer: Peer, tag: u8, data: Vec<u8> },
    /// Several fragments. Hand the bundle's buffer back in the same way.
    Bundle { peer: Peer, bundle: Bundle },
    /// A send or a one-sided operation is over. The value is an atomic's old word, otherwise 0.
    Completed { token: T, result: Result<u64, Failure> },
    /// Nothing more will pass to or from `peer`. `report` tells a user why.
    PeerEnded { peer: Peer, failure: Failure, report: Box<str> },
    /// `peer` has kept us waiting for `length`. Only `Transport::report_silences` makes these.
    Silent { peer: Peer, length: Nanos },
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
