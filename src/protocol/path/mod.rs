//! A path: one of our rails paired with one of the peer's. Each of its parts answers one question.

mod acks;
mod allowance;
mod congestion;
mod controller;
mod features;
mod flow;
mod flows;
mod grant;
mod hotel;
mod loss;
mod mtu;
mod pacer;
mod probing;
mod recovery;
mod rtt;
mod scouting;

pub use self::acks::{ACK_DELAY, AckTracker};
pub use self::allowance::{Allowance, BATCH_BYTES, Demand, Limit};
pub use self::congestion::Congestion;
pub use self::controller::{Controller, Feedback, NewController};
use self::features::Trials;
pub use self::flow::{Flow, SMALLEST_BATCH};
use self::flows::Flows;
use self::grant::Grant;
use self::hotel::Hotel;
pub use self::hotel::{Load, SentPacket};
use self::mtu::MtuDiscovery;
pub use self::mtu::{ETHERNET_PACKET, LARGEST_PACKET, SMALLEST_PACKET};
use self::pacer::Pacer;
use self::probing::Prober;
pub use self::probing::SLOWEST_PROBES;
use self::recovery::History;
pub use self::recovery::Outcome;
pub use self::rtt::Rtt;
use self::scouting::{LEAST_LEAD, Scouting};
use super::credit::{Claim, Credits, first_credit};
use super::shared::RailState;
use crate::link::{BufferCost, Route};
use crate::time::{Instant, NEVER};

/// A header and an ACK.
pub const USUAL_HEAD: u64 = 74;
/// However large the window, an ACK is asked for after this many Ethernet frames, so that lent memory comes back soon.
const FRAMES_BETWEEN_ACK_REQUESTS: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// The peer has never answered here.
    Unproven,
    Up,
    /// It fell silent while another path answered.
    Down,
}

pub struct Path {
    pub local: u8,
    pub remote: u8,
    /// The link's name for the remote rail, once resolved.
    pub route: Option<Route>,
    pub cost: BufferCost,
    pub health: Health,
    /// It is among the paths that carry data.
    pub chosen: bool,
    /// It is not one of the likeliest pairings, so it is tried only when those fail.
    pub fallback: bool,

    /// What we send.
    pub hotel: Hotel,
    pub flows: Flows,
    pub rtt: Rtt,
    pub prober: Prober,
    pub mtu: MtuDiscovery,
    pub trials: Trials,
    pub history: History,
    congestion: Box<dyn Controller>,
    grant: Grant,
    pacer: Pacer,
    /// Only a path that has met a queue has one.
    scouting: Option<Box<Scouting>>,
    /// The cost of what was sent since an ACK was last asked for.
    pub since_ack_request: u32,
    /// The last data left more behind it, so the credit is a busy sender's share.
    pub has_backlog: bool,

    /// What the peer sends.
    pub acks: AckTracker,
    pub claim: Claim,
}

impl Path {
    pub fn new((local, remote): (u8, u8), rail: &RailState, max_datagram: u16, jitter: u8) -> Self {
        let cost = rail.cost;
        Path {
            local,
            remote,
            route: None,
            cost,
            health: Health::Unproven,
            chosen: false,
            fallback: true,
            hotel: Hotel::new(cost),
            flows: Flows::new(rail.source_ports, rail.may_spread),
            rtt: Rtt::default(),
            prober: Prober::new(jitter),
            mtu: MtuDiscovery::new(max_datagram),
            trials: Trials::default(),
            history: History::default(),
            congestion: rail.new_controller(),
            grant: Grant::new(first_credit(cost)),
            pacer: Pacer::default(),
            scouting: None,
            since_ack_request: 0,
            has_backlog: false,
            acks: AckTracker::default(),
            claim: Claim::default(),
        }
    }

    /// What a full packet costs.
    #[inline]
    pub fn packet_cost(&self) -> u32 {
        self.cost.of(self.mtu.size())
    }

    /// How many packets `len` bytes fill.
    #[inline]
    pub fn packets_for(&self, len: u64) -> u64 {
        len.div_ceil(u64::from(self.mtu.size()) - USUAL_HEAD)
    }

    /// Call before a batch. If `len` bytes begin a flight, they may overdraw the credit.
    #[inline]
    pub fn begin_batch(&mut self, len: u64, rail: &mut Credits, now: Instant) {
        if self.hotel.is_empty() {
            let needed = self
                .packets_for(len)
                .saturating_mul(self.packet_cost().into())
                .try_into()
                .unwrap_or(u32::MAX);
            self.grant.begin_flight(len, needed, self.prober.is_crowded(), rail, now);
        }
    }

    /// Packets from `port` have joined the hotel. Those with data cost `data_cost`.
    #[inline]
    pub fn note_sent(&mut self, port: u8, data_cost: u32, now: Instant) {
        self.prober.note_sent(now);
        if data_cost > 0 {
            self.flows.note_sent(port, self.hotel.next_number() - 1, data_cost);
            self.pacer.note_batch(data_cost, self.pace(), now);
            self.grant.note_data(now);
        }
    }

    /// Whether a batch of so many `packets` should ask for an ACK before it needs one, so that the window keeps
    /// opening. `demand` is what is in flight or waits.
    #[inline]
    pub fn wants_ack(&self, demand: u64, packets: usize) -> bool {
        let window = self.window();
        (demand >= u64::from(window / 2) && self.since_ack_request >= window / 4)
            || (self.flows.is_spread() && packets > 1)
            || self.since_ack_request >= FRAMES_BETWEEN_ACK_REQUESTS * self.cost.of(ETHERNET_PACKET)
    }

    /// What flows other than that of `port` have in flight.
    #[inline]
    pub fn load_beside(&self, port: u8) -> Load {
        if self.flows.is_spread() { Load::new(self.flows.in_flight_beside(port)) } else { Load::default() }
    }

    /// The port from which a scout must follow the batch that has just left, if one is due.
    #[inline]
    pub fn scout_port(&mut self, now: Instant) -> Option<u8> {
        let queueing = self.rtt.outward_queueing();
        if queueing < 2 * LEAST_LEAD || self.room_for_flows() < 2 || self.hotel.is_full() {
            return None;
        }
        self.scouting.get_or_insert_default().after_batch(
            self.hotel.next_number(),
            queueing,
            &mut self.flows,
            now,
        )
    }

    fn room_for_flows(&self) -> usize {
        self.flows.room_in(self.window() / self.packet_cost())
    }

    /// When to probe, if something here is unacknowledged.
    #[inline]
    pub fn probe_at(&self) -> Instant {
        if self.hotel.is_empty() {
            return NEVER;
        }
        // Where loss is common and replies are prompt, a wasted probe costs less than a late one.
        let is_eager = self.history.acks_ride_on_replies && self.history.is_lossy(self.prober.timer_start);
        self.prober.probe_at(if is_eager { self.rtt.reply_timeout() } else { self.rtt.probe_timeout() })
    }

    /// A probe follows the oldest packet, since only a packet of the same flow can show that to be lost.
    pub fn probe_port(&mut self, now: Instant) -> u8 {
        let oldest = self.hotel.oldest().and_then(|(_, packet)| self.flows.get(packet.port));
        let usual = oldest.map_or(self.flows.main_port(), |flow| flow.port);
        self.prober.port(usual, self.flows.ports(), self.health != Health::Unproven, now)
    }

    /// Where a packet that only answers leaves from.
    #[inline]
    pub fn reply_port(&self) -> u8 {
        self.acks.port().unwrap_or_else(|| self.flows.main_port())
    }

    /// A probe has come, and has been recorded.
    pub fn note_probed(&mut self) {
        self.acks.note_probed(self.flows.main_port(), self.flows.ports());
    }

    /// The rail is full. A probe that cannot leave spends a number, which starts the clock of silence.
    pub fn note_jam(&mut self, now: Instant) {
        if self.prober.is_due && self.chosen && self.hotel.is_empty() {
            self.hotel.check_in(SentPacket::bare(self.flows.main_port(), now));
            self.prober.note_sent(now);
        }
    }

    #[inline]
    pub fn outage_since(&self, now: Instant) -> Option<Instant> {
        self.prober.outage_since(self.rtt.probe_timeout(), now)
    }

    /// When the peer was last heard here.
    pub fn heard_at(&self) -> Instant {
        self.prober.answered_at.max(self.acks.latest_arrived_at())
    }

    pub fn shrink(&mut self) {
        self.hotel.shrink();
        self.acks.shrink();
        self.flows.shrink();
    }
}
