//! The protocol: delivers each fragment once, whole and in order for its peer, or reports the failure.
//!
//! It does no I/O and reads no clock. Time and packets go into a [`Transport`]; packets, events and
//! the next deadline come out. The engine and the simulator drive the same code.
#![forbid(unsafe_code)]

mod application;
mod assembler;
mod budget;
mod connection;
mod counters;
mod credit;
mod deadlines;
mod endpoint;
mod fetches;
mod gets;
mod lane;
mod opening;
mod operations;
mod outbound;
mod pairing;
mod path;
mod pending;
mod pool;
mod pushes;
mod rate;
mod regions;
mod reorder;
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
pub use opening::KeyMismatch;
pub use operations::{Loans, Operation, SendQueue, Sent, Target};
pub use path::{
    BATCH_BYTES, Congestion, Controller, Feedback, LARGEST_PACKET, NewController, Rtt, SMALLEST_PACKET,
};
pub use regions::Access;
pub use reorder::{MOST_UNREAD, WINDOW};
pub use shared::{Config, PathPolicy, RailState};
pub use transport::Transport;
pub use worst_peer::{Tally, WorstPeer};

#[cfg(test)]
mod tests;
