//! seqlane carries tagged fragments reliably over datagrams. Its interface is `include/seqlane.h`.

#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod wire;
#[doc(hidden)]
pub mod fabric;
mod provider;
