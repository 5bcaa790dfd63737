//! seqlane carries tagged fragments reliably over UDP and TCP. Its interface is `include/seqlane.h`.
//!
//! The Rust modules are visible only so that the project's own tool, simulator, models and fuzzers can use
//! them. They are not a stable interface.

mod capi;
mod descriptors;
#[doc(hidden)]
pub mod engine;
#[doc(hidden)]
pub mod fabric;
#[doc(hidden)]
pub mod link;
#[doc(hidden)]
pub mod ofi;
mod plugin;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod rdm;
#[doc(hidden)]
pub mod seal;
mod sync;
#[doc(hidden)]
pub mod system;
mod tcp;
#[doc(hidden)]
pub mod time;
mod timer;
mod udp;
#[doc(hidden)]
pub mod waiting;
#[doc(hidden)]
pub mod wire;
