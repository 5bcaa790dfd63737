//! A deterministic fabric simulator. It runs the shipping [`seqlane::protocol::Transport`] on a
//! virtual clock, and checks every run against the delivery promise. One seed replays one run exactly.
#![deny(unsafe_code)]

mod agenda;
mod fabric;
mod ledger;
mod memory;
#[expect(unsafe_code, reason = "an allocator cannot be written without it")]
mod meter;
mod net;
mod one_sided;
mod process;
mod routes;
mod world;

pub use fabric::{Faults, PortCounters};
pub use ledger::{Delivery, Ending, Violation};
pub use net::{Link, Net, NodeKind, PortId};
pub use one_sided::Operation;
pub use process::HostSpec;
pub use world::{Mode, World};
