//! A path: one of our rails paired with one of the peer's. It numbers packets, and says how many may leave.

mod probing;
mod recovery;

use super::acks::AckTracker;
use super::congestion::Congestion;
use super::credit::{CROWD, Claim, Credits, first_credit};
use super::features::Trials;
use super::flows::Flows;
use super::grant::Grant;
use super::hotel::{FIRST_NUMBER, Hotel, Load};
use super::mtu::{ETHERNET_PACKET, MtuDiscovery};
use super::pace::Pace;
use super::rtt::Rtt;
use super::scouting::{LEAST_LEAD, Scouting};
use super::shared::RailState;
use crate::link::{BufferCost, Route};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, seconds};

pub use probing::SLOWEST_PROBES;
pub use recovery::Outcome;

/// A header and an ACK.
pub const USUAL_HEAD: u64 = 74;
/// A path that carries nothing is timed this many times at first, and then once in the interval.
const FIRST_TIMINGS: u8 = 3;
const TIMING_INTERVAL: Duration = seconds(1);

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
    /// It may spread over source ports, and trade them.
    pub is_adaptive: bool,
    pub probe_due: bool,
    /// Probes since the last answer.
    pub probes: u8,
    pub hotel: Hotel,
    pub rtt: Rtt,
    pub pace: Pace,
    /// The most that has been in flight and arrived.
    pub largest_load: u32,
    /// A wrapping count of the batches that other paths have taken since this one had one.
    pub passed_over: u8,
    pub flows: Flows,
    pub mtu: MtuDiscovery,
    pub trials: Trials,
    pub acks: AckTracker,
    pub claim: Claim,
    /// The cost of what was sent since an ACK was last asked for.
    pub since_ack_request: u32,
    /// The last data left more behind it, so the credit is a busy sender's share.
    pub has_backlog: bool,
    /// The last ACK came with data, so the next is not likely to be delayed.
    pub acks_ride_on_replies: bool,
    /// The most packets that the peer has lately had in flight here.
    peer_flight: u16,
    congestion: Congestion,
    grant: Grant,
    /// Only a path that has met a queue has one.
    scouting: Option<Box<Scouting>>,
    reply_port: Option<u8>,
    reply_tries: u8,
    probe_tries: u8,
    timings: u8,
    /// A random number for this pair of processes.
    spread: u8,
    /// As in the last ACK.
    crowd: u8,
    marks: u16,
    largest_acked: u64,
    /// When a packet that has been overtaken will have had its time.
    loss_at: Instant,
    /// The last runs of numbers that were judged lost, in case they turn up.
    lost_runs: Vec<std::ops::Range<u64>>,
    /// When the first packet left that has had no answer since; `NEVER` if none has.
    silent_since: Instant,
    /// When the last new ACK came.
    pub answered_at: Instant,
    /// What the probe timer runs from.
    pub timer_start: Instant,
    /// The budget could not pay for a probe, and is asked again at this time.
    pub unaffordable_until: Instant,
    data_sent_at: Instant,
    next_batch_at: Instant,
    lossy_until: Instant,
    reordering_until: Instant,
}

impl Path {
    pub fn new((local, remote): (u8, u8), rail: &RailState, max_datagram: u16, spread: u8) -> Self {
        let cost = rail.cost;
        Path {
            local,
            remote,
            route: None,
            cost,
            health: Health::Unproven,
            chosen: false,
            fallback: true,
            is_adaptive: false,
            probe_due: false,
            probes: 0,
            hotel: Hotel::new(cost),
            rtt: Rtt::default(),
            pace: Pace::default(),
            largest_load: 0,
            passed_over: 0,
            flows: Flows::new(rail.source_ports),
            mtu: MtuDiscovery::new(max_datagram),
            trials: Trials::default(),
            acks: AckTracker::default(),
            claim: Claim::default(),
            since_ack_request: 0,
            has_backlog: false,
            acks_ride_on_replies: false,
            peer_flight: 0,
            congestion: Congestion::new(cost.of(ETHERNET_PACKET)),
            grant: Grant::new(first_credit(cost)),
            scouting: None,
            reply_port: None,
            reply_tries: 0,
            probe_tries: 0,
            timings: 0,
            spread,
            crowd: 0,
            marks: 0,
            largest_acked: FIRST_NUMBER - 1,
            loss_at: NEVER,
            lost_runs: Vec::new(),
            silent_since: NEVER,
            answered_at: LONG_AGO,
            timer_start: LONG_AGO,
            unaffordable_until: LONG_AGO,
            data_sent_at: LONG_AGO,
            next_batch_at: LONG_AGO,
            lossy_until: LONG_AGO,
            reordering_until: LONG_AGO,
        }
    }

    /// How much may be in flight.
    #[inline]
    pub fn window(&self) -> u32 {
        self.congestion.window().min(self.grant.window())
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

    /// How many full packets may leave now. An idle path may always send one, or nothing would
    /// bring it more credit.
    #[inline]
    pub fn allowance(&self, now: Instant) -> usize {
        if self.hotel.is_full() || now < self.next_batch_at {
            return 0;
        }
        let packets = self.window().saturating_sub(self.hotel.in_flight()) / self.packet_cost();
        if packets > 0 {
            packets as usize
        } else {
            usize::from(self.hotel.is_empty() && now >= self.paced_until())
        }
    }

    /// Fits the credit to the `len` bytes that wait, if a flight begins. The part of a crowded peer's
    /// buffer that no credit covers is there to let a flight finish, which saves a round trip.
    /// Returns true if the flight should only ask for a turn, because turns are large and this credit is not.
    #[inline]
    pub fn plan_flight(&mut self, len: u64, is_starved: bool, rail: &mut Credits, now: Instant) -> bool {
        if is_starved {
            self.grant.forget_pipe();
        }
        if !self.hotel.is_empty() {
            return false;
        }
        self.grant.begin_flight();
        let (credit, packet) = (self.grant.window(), self.packet_cost());
        if len <= u64::from(credit / 4) {
            return false;
        }
        let needed = u32::try_from(self.packets_for(len).saturating_mul(packet.into())).unwrap_or(u32::MAX);
        if needed <= credit || self.grant.overdraw(len, needed, rail, now) || self.senders() < CROWD {
            return false;
        }
        if needed <= credit.saturating_add(credit / 3) {
            self.grant.set(needed);
            return false;
        }
        let asks = is_starved && !self.has_backlog && credit < 8 * packet && needed > packet;
        if asks {
            self.grant.set(credit.min(packet));
        }
        asks
    }

    /// The source port for a batch from the `len` bytes that wait, and the most packets for it.
    #[inline]
    pub fn pick_flow(&mut self, len: u64) -> (u8, usize) {
        if self.flows.is_spread() {
            self.flows.pick(self.window(), self.packet_cost(), self.packets_for(len).max(1))
        } else {
            (self.flows.main_port(), usize::MAX)
        }
    }

    /// A path that has spread is paced, at a window in a round trip. ACKs that have
    /// queued come in clumps, and the bursts that would answer them make more queues.
    #[inline]
    pub fn note_batch(&mut self, packets: usize, now: Instant) {
        if self.flows.is_spread() {
            let cost = packets as u64 * u64::from(self.packet_cost());
            let time = self.rtt.smoothed() * cost / cost.max(self.window().into()).max(1);
            self.next_batch_at = self.next_batch_at.max(now - self.rtt.smoothed()) + time;
        }
    }

    /// Pacing starts over when an ACK opens a shut window. It counts from the ACK's arrival, so a
    /// process that reads it late catches up.
    #[inline]
    fn resume_pacing(&mut self, arrived_at: Instant) {
        if self.flows.is_spread() && self.hotel.in_flight() > self.window() / 4 * 3 {
            self.next_batch_at = self.next_batch_at.max(arrived_at);
        }
    }

    /// The port from which a scout must follow the batch that has just left, if one is due.
    #[inline]
    pub fn scout_port(&mut self, now: Instant) -> Option<u8> {
        let queueing = self.rtt.outward_queueing();
        if queueing < 2 * LEAST_LEAD || !self.is_adaptive || self.room_for_flows() < 2 || self.hotel.is_full()
        {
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
        Flows::room_in(self.window() / self.packet_cost()).min(self.flows.ports().into())
    }

    /// Small messages take another path. Probes this one now and then, in case it is the faster.
    pub fn keep_timed(&mut self, now: Instant) {
        let is_due = self.timings < FIRST_TIMINGS || now >= self.answered_at + TIMING_INTERVAL;
        if is_due && self.hotel.is_empty() && !self.probe_due {
            (self.probe_due, self.timings) = (true, self.timings.saturating_add(1));
        }
    }

    pub fn fills_link(&self) -> bool {
        self.congestion.fills_link()
    }

    pub fn paced_until(&self) -> Instant {
        // An idle path's credit says nothing of how busy the receiver is.
        let window = if self.has_backlog { self.window() } else { self.congestion.window() };
        let gap = self.congestion.pacing_gap(window, &self.rtt);
        // A path that waits for its turn sends only in case the call was lost.
        let gap = if window == 0 { gap.max(4 * self.spaced(Duration::ZERO)) } else { gap };
        self.next_batch_at.max(self.data_sent_at + gap)
    }

    /// When the peer was last heard here.
    pub fn heard_at(&self) -> Instant {
        self.answered_at.max(self.acks.latest_arrived_at())
    }

    /// That packet or a later one.
    pub fn has_acked(&self, number: u64) -> bool {
        self.largest_acked >= number
    }

    pub fn is_lossy(&self, now: Instant) -> bool {
        now < self.lossy_until
    }

    /// What flows other than that of `port` have in flight.
    #[inline]
    pub fn load_beside(&self, port: u8) -> Load {
        if self.flows.is_spread() { Load::new(self.flows.in_flight_beside(port)) } else { Load::default() }
    }

    /// Packets from `port` have joined the hotel. Those with data cost `data_cost`.
    #[inline]
    pub fn note_sent(&mut self, port: u8, data_cost: u32, now: Instant) {
        self.silent_since = self.silent_since.min(now);
        // A trickle of new data must not put off the probing of a silent path.
        if self.probes == 0 {
            self.timer_start = now;
        }
        if data_cost > 0 {
            self.flows.note_sent(port, self.hotel.next_number() - 1, data_cost);
            self.data_sent_at = now;
            self.grant.note_data(now);
        }
    }

    /// A chunk has come whose sender had `behind` earlier packets out.
    #[inline]
    pub fn note_peer_flight(&mut self, behind: u16) {
        self.peer_flight = behind.saturating_add(1).max(self.peer_flight - self.peer_flight.div_ceil(32));
    }

    pub fn shrink(&mut self) {
        self.hotel.shrink();
        self.acks.shrink();
        self.flows.shrink();
        self.lost_runs = Vec::new();
    }
}
