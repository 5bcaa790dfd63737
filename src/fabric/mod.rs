//! Links over any libfabric `FI_EP_DGRAM` provider.
//!
//! A [`Provider`] lists [`RailSpec`]s, and a [`FabricLink`] is an open endpoint on one of them. All traffic
//! goes through `fi_*` calls, whether the provider is ours or one of libfabric's.

mod endpoint;
mod error;
mod inbox;
mod link;
mod outbox;
mod prefetch;
mod provider;
#[cfg(test)]
mod tests;

pub use self::error::Error;
pub use self::link::{FabricLink, LinkOptions, Offloads};
pub use self::provider::{Provider, RailSpec};
pub use crate::ofi::extension::SocketOptions;
