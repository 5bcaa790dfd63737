//! How much may leave on a path now, and what limits that (rules S1 to S3).

use super::Path;
use super::congestion::HOST_DELAY;
use super::pacer::Pace;
use crate::time::{Instant, LONG_AGO};

/// With its Ethernet frames' headers this stays within 64 KiB, which is what a segmentation offload takes
/// whole, and a traffic shaper's usual burst. A shaper cuts a larger batch up, with a timer for each packet.
pub const BATCH_BYTES: usize = 64_000;
/// The most that every kernel takes as one run.
const BATCH_PACKETS: usize = 63;
/// Less than this part of a window is left to grow, since a batch costs little more than one packet.
const SLIVER: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The congestion window, the credit or the hotel is full, so only an ACK will let more leave.
    Window,
    Pacer,
    /// What is left is for another flow.
    Share,
    /// This host's queue is full.
    Link,
    /// Another batch may follow at once.
    Batch,
}

#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    pub packets: usize,
    pub limit: Limit,
}

/// What limits a batch from outside its path.
#[derive(Clone, Copy)]
pub struct Demand {
    /// The bytes that could leave if they waited for more of the window. 0 for a resend, which must not wait.
    pub patient_bytes: u64,
    /// In packets.
    pub share: usize,
    pub link_room: usize,
}

impl Path {
    #[inline]
    pub fn allowance(&self, demand: Demand, now: Instant) -> Allowance {
        if now < self.paced_until() {
            return Allowance { packets: 0, limit: Limit::Pacer };
        }
        let size = usize::from(self.mtu.size());
        // Where the link is the bottleneck a full batch saves nothing. It makes the queue lumpy, and empties a
        // shaper's bucket, so that each of its timers that is late wastes the link.
        let batch = if self.rtt.queueing() > 2 * HOST_DELAY { BATCH_BYTES / 2 } else { BATCH_BYTES };
        let (open, worthwhile) =
            (self.open_packets(), demand.patient_bytes.min((self.window() / SLIVER).into()));
        let is_sliver = ((open * size) as u64) < worthwhile.min(BATCH_BYTES as u64) && !self.hotel.is_empty();
        let limits = [
            (if is_sliver { 0 } else { open }, Limit::Window),
            (demand.share, Limit::Share),
            (demand.link_room, Limit::Link),
            ((batch / size).min(BATCH_PACKETS), Limit::Batch),
        ];
        let (packets, limit) =
            limits.into_iter().min_by_key(|&(packets, _)| packets).expect("there are four");
        Allowance { packets, limit }
    }

    /// Whether `len` bytes could leave at once, in however many batches.
    #[inline]
    pub fn could_send(&self, len: u64, now: Instant) -> bool {
        self.open_packets() as u64 >= self.packets_for(len) && now >= self.paced_until()
    }

    /// How much may be in flight.
    #[inline]
    pub fn window(&self) -> u32 {
        self.congestion.window().min(self.grant.window())
    }

    /// An idle path may always send one, or nothing would bring it more credit.
    #[inline]
    fn open_packets(&self) -> usize {
        let packets = self.window().saturating_sub(self.hotel.in_flight()) / self.packet_cost();
        if self.hotel.is_full() { 0 } else { (packets as usize).max(self.hotel.is_empty().into()) }
    }

    /// A window of less than a packet needs pacing. So do several flows: ACKs that have queued come in clumps, and
    /// the bursts that would answer them make more queues.
    #[inline]
    pub(super) fn pace(&self) -> Option<Pace> {
        // An idle path's credit says nothing of how busy the receiver is.
        let window = if self.has_backlog { self.window() } else { self.congestion.window() };
        let is_paced = window < self.packet_cost() || self.flows.is_spread();
        is_paced.then(|| match window {
            // A path that waits for its turn sends only in case the call was lost.
            0 => Pace {
                window: self.packet_cost(),
                round_trip: (64 * self.rtt.total()).max(4 * self.prober.spacing()),
            },
            _ => Pace { window, round_trip: self.rtt.total() },
        })
    }

    #[inline]
    pub fn paced_until(&self) -> Instant {
        self.pace().map_or(LONG_AGO, |pace| self.pacer.ready_at(pace))
    }
}
