//! A deterministic network simulator. It runs the shipping [`seqlane::engine::Engine`] on a
//! virtual clock, and checks every run against the delivery promise. One seed replays one run exactly.
#![deny(unsafe_code)]

mod agenda;
mod cable_options;
mod cubic;
mod ledger;
mod machine;
mod memory;
#[expect(unsafe_code, reason = "an allocator cannot be written without it")]
mod meter;
mod net;
mod net_file;
mod network;
mod one_sided;
mod process;
mod report;
mod routes;
mod script;
mod socket;
mod syntax;
mod tampering;
mod tcp;
mod traffic;
mod world;

pub use cubic::Cubic;
pub use ledger::{Delivery, Ending, Violation};
pub use machine::{HostSpec, Machine, Sealing, Simulated};
pub use net::{Cable, Net, NodeKind, PortId};
pub use net_file::NetFile;
pub use network::{Coalescing, Faults, Firewall, PortCounters};
pub use one_sided::Operation;
pub use process::Program;
pub use report::{Latency, Memory, PortReport, Report};
pub use script::Script;
pub use syntax::ParseError;
pub use traffic::{Pattern, Traffic, TrafficError, simulate};
pub use world::{Mode, World};
