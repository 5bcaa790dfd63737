//! A safe layer over any libfabric `FI_EP_DGRAM` provider.
//!
//! A [`Provider`] lists [`Offer`]s, and a [`Rail`] is an open endpoint on one of them. All traffic
//! goes through `fi_*` calls, whether the provider is ours or one of libfabric's.

mod endpoint;
mod error;
mod inbox;
mod outbox;
mod prefetch;
mod provider;
mod rail;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use libfabric_sys::SocketName;
use smallvec::SmallVec;

pub use self::error::Error;
pub(crate) use self::prefetch::prefetch_beyond;
pub use self::provider::{Offer, Provider};
pub use self::rail::{Offloads, Rail, RailOptions};

/// A destination, as one rail knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route(pub u64);

/// What the provider saw of a datagram's journey.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arrival {
    /// It bore the ECN mark CE.
    pub congested: bool,
    /// How long it sat in the socket, or 0 if that is unknown.
    pub waited_ns: u64,
}

/// The name of the rail at `address`: the reverse of [`Rail::socket_address`].
pub fn socket_name(address: SocketAddr) -> SmallVec<[u8; 32]> {
    SmallVec::from_slice(SocketName::from(address).as_bytes())
}
