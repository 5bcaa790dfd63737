//! The protocol: delivers each fragment once, whole and in order for its peer, or reports the failure.
//!
//! It does no I/O and reads no clock. Time and packets go into a [`Transport`]; packets, events and
//! the next deadline come out. The engine and the simulator drive the same code.
#![forbid(unsafe_code)]

mod acks;
mod application;
mod assembler;
mod budget;
mod congestion;
mod connection;
mod counters;
mod credit;
mod endpoint;
mod features;
mod fetches;
mod flows;
mod gets;
mod grant;
mod hotel;
mod lane;
mod mtu;
mod operations;
mod outbound;
mod pace;
mod pairing;
mod path;
mod pending;
mod pool;
mod pushes;
mod regions;
mod reorder;
mod rtt;
mod scouting;
mod shared;
mod silence;
mod switchboard;
mod transport;
mod watch;
mod worst_peer;

pub use application::{Application, Arrival, Event, Failure, Links, Memory, Peer, modify_plainly};
pub use assembler::footprint;
pub use connection::{MOST_SPARE_CONNECTIONS, Trial};
pub use counters::Counters;
pub use endpoint::BATCH_BYTES;
pub use hotel::FIRST_NUMBER;
pub use mtu::{LARGEST_PACKET, SMALLEST_PACKET};
pub use operations::{Loans, Operation, SendQueue, Sent, Target};
pub use regions::Access;
pub use reorder::{MOST_UNREAD, WINDOW};
pub use shared::{Config, PathPolicy, RailState};
pub use transport::Transport;
pub use worst_peer::{Tally, WorstPeer};

#[cfg(test)]
mod tests;
