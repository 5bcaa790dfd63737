//! A deterministic fabric simulator. It runs the shipping [`seqlane::protocol::Transport`] on a
//! virtual clock, and checks every run against the delivery promise. One seed replays one run exactly.
#![deny(unsafe_code)]

mod agenda;
mod fabric;
mod ledger;
mod link_options;
mod memory;
#[expect(unsafe_code, reason = "an allocator cannot be written without it")]
mod meter;
mod net;
mod net_file;
mod one_sided;
mod process;
mod report;
mod routes;
mod script;
mod syntax;
mod traffic;
mod world;

pub use fabric::{Faults, PortCounters};
pub use ledger::{Delivery, Ending, Violation};
pub use net::{Link, Net, NodeKind, PortId};
pub use net_file::NetFile;
pub use one_sided::Operation;
pub use process::HostSpec;
pub use report::{Latency, Memory, PortReport, Report};
pub use script::Script;
pub use syntax::ParseError;
pub use traffic::{Pattern, Traffic, TrafficError, simulate};
pub use world::{Mode, World};
