//! The libfabric objects that every endpoint type shares. They know a type only by its
//! [`domain::EndpointType`].
//!
//! Each `extern "C"` function here, and in the endpoints, relies on the contract of its libfabric man
//! page: its pointers are valid, and its first argument is the object whose table it was found in.

pub mod av;
mod counter;
pub mod cq;
pub mod direction;
pub mod domain;
pub mod endpoint;
mod eq;
pub mod extension;
pub mod hints;
pub mod info;
pub mod interfaces;
pub mod object;
pub mod provider;
mod sources;
