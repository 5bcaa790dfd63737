//! An endpoint's side of the TCP link: at most one connection at a time, and what outlives it.

mod lifetime;
mod receive;
mod stalls;
mod transmit;

use super::Endpoint;
use crate::protocol::application::Application;
use crate::protocol::connection::{Choice, Connection, Dialler, SocketOf, Stage};
use crate::time::{Instant, NEVER};

pub use transmit::Way;

/// Most peers never have one.
pub struct Tcp<A: Application> {
    pub connection: Option<Box<Connection<SocketOf<A>>>>,
    pub dialler: Dialler,
    choice: Choice,
    /// When the peer last answered a Hello or a ping.
    pub answered_at: Instant,
    /// How many probes datagram paths have ignored, while the peer was heard here.
    ignored_probes: u8,
    /// When to stop trying to deliver our Close.
    closes_at: Instant,
}

impl<A: Application> Default for Tcp<A> {
    fn default() -> Self {
        let (connection, dialler, choice, answered_at, ignored_probes) = Default::default();
        Tcp { connection, dialler, choice, answered_at, ignored_probes, closes_at: NEVER }
    }
}

impl<A: Application> Endpoint<A> {
    #[inline]
    pub fn connection(&self) -> Option<&Connection<SocketOf<A>>> {
        self.tcp.as_ref()?.connection.as_deref()
    }

    #[inline]
    pub(super) fn connection_mut(&mut self) -> Option<&mut Connection<SocketOf<A>>> {
        self.tcp.as_mut()?.connection.as_deref_mut()
    }

    #[inline]
    pub(super) fn open_connection(&mut self) -> Option<&mut Connection<SocketOf<A>>> {
        self.connection_mut().filter(|connection| connection.stage == Stage::Open)
    }

    pub(super) fn has_connected(&self) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.dialler.has_connected)
    }

    /// Call when more has been queued or acknowledged.
    #[inline]
    pub(super) fn follow_lanes(&mut self, now: Instant) {
        if let Some(Tcp { connection: Some(connection), choice, .. }) = self.tcp.as_deref_mut() {
            connection.flight.check_out(&self.outbound, now);
            choice.measure(self.outbound.total_acked(), self.outbound.unacked(), now);
            choice.datagrams_cost_less &= self.outbound.unposted() > 0;
        }
    }
}
