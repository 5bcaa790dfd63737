//! What a path asks of a congestion controller. Sizes are buffer costs, as credit is.

use super::rtt::Rtt;
use crate::time::{Duration, Instant};
use crate::wire::PacketNumber;

/// What one ACK, or one timer, revealed.
#[derive(Default)]
pub struct Feedback {
    pub at: Instant,
    pub largest_acked: PacketNumber,
    pub next_number: PacketNumber,
    pub acked: u32,
    pub acked_packets: u32,
    pub marked_packets: u32,
    pub lost_packets: u32,
    pub longest_lost_run: u32,
    pub newest_lost: PacketNumber,
    /// How long the packet that it timed, if any, spent in queues on the way out.
    pub delay: Option<Duration>,
    /// What the peer has lately had in flight on this path.
    pub peer_flight: u32,
    /// Half of the congestion window or more was in use.
    pub was_limited: bool,
}

impl Feedback {
    /// `packets` more are lost, up to `newest`, which makes `run` in a row.
    pub(super) fn note_lost(&mut self, newest: PacketNumber, packets: u32, run: u32) {
        (self.newest_lost, self.lost_packets) = (newest, self.lost_packets + packets);
        self.longest_lost_run = self.longest_lost_run.max(run);
    }
}

pub trait Controller: Send {
    /// How much may be in flight. Below one packet, the path is paced.
    fn window(&self) -> u32;

    /// Returns whether a loss or a mark has cut the window.
    fn update(&mut self, feedback: &Feedback, rtt: &Rtt) -> bool;

    /// The path has been through an outage. Packets below `next_number` say nothing of congestion.
    fn restart(&mut self, next_number: PacketNumber);
}

/// Makes a path's controller, given the cost of a full Ethernet frame.
pub type NewController = fn(u32) -> Box<dyn Controller>;
