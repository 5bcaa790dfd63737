//! A path's flows: the source ports that carry its data. Switches keep a flow on one route, so its packets
//! stay in order, and it has its own speed and losses. A port is named by its place among the link's, from 0.

use smallvec::SmallVec;

use super::pace::{Pace, with_tolerance};
use crate::time::{Duration, Instant, LONG_AGO, micros, millis, seconds};

const MOST_FLOWS: usize = 16;
/// A window makes room for a flow with each of so many packets.
const PACKETS_FOR_A_FLOW: u32 = 8;
pub const SMALLEST_BATCH: u32 = 4;
/// Large batches that meet on a link leave others idle meanwhile. So a batch has this many packets, or what
/// the path carries in this time if that is more, which bounds the rate of system calls.
const SMOOTH_BATCH: u64 = 8;
const BATCH_TIME: Duration = micros(12);
/// A flow that was passed over for this many batches is too slow to keep.
const IDLE_BATCHES: u32 = 8 * MOST_FLOWS as u32;
/// A flow is lossy if it has lost 3% of its last few thousand packets, on at least this many occasions.
const LOSSY_RUNS: u8 = 8;
const PACKETS_COUNTED: u16 = 4096;
/// A port that failed, or was too slow, is left alone for about this long.
const BENCH_TIME: Duration = seconds(10);
/// How often in that time a lone flow moves. If that does not help, every route loses packets.
const MOST_TRADES: u8 = 3;

#[derive(Default)]
pub struct Flow {
    pub port: u8,
    pub pace: Pace,
    /// Until it has carried data, the longest that its first batch may take.
    pub feared_time: Duration,
    pub largest_acked: u64,
    pub acked_at: Instant,
    /// The number of its last packet with data.
    last_sent: u64,
    /// The cost of its packets with data.
    in_flight: u32,
    last_batch: u32,
    losses: Losses,
    /// It gets no more data, and goes once it has none in flight.
    is_leaving: bool,
}

#[derive(Default)]
struct Losses {
    packets: u16,
    lost: u16,
    runs: u8,
}

impl Losses {
    #[inline]
    fn count(&mut self, packets: u16) {
        self.packets += packets;
        while self.packets >= PACKETS_COUNTED {
            *self = Losses { packets: self.packets / 2, lost: self.lost / 2, runs: self.runs / 2 };
        }
    }

    fn are_many(&self) -> bool {
        self.runs >= LOSSY_RUNS && self.lost > self.packets / 32
    }

    fn are_few(&self) -> bool {
        self.packets >= 64 && self.lost <= self.packets / 64
    }
}

/// Packets from one port that an ACK names.
#[derive(Default)]
pub struct Delivered {
    pub port: u8,
    /// The newest one's number and departure.
    pub last: u64,
    pub sent_at: Instant,
    pub data_packets: u16,
    pub data_cost: u32,
}

pub struct Flows {
    /// Oldest first. At least one is not leaving.
    flows: SmallVec<[Flow; 1]>,
    /// How many ports the link has.
    ports: u8,
    last_tried: u8,
    trades: u8,
    /// A wrapping count of the batches that had more data behind them.
    batches: u32,
    /// A bit for each port that is left alone.
    benched: u64,
    benched_until: Instant,
}

impl Flows {
    pub fn new(ports: u8) -> Self {
        let flows = SmallVec::from_buf([Flow::default()]);
        Flows { flows, ports, last_tried: 0, trades: 0, batches: 0, benched: 0, benched_until: LONG_AGO }
    }

    pub fn ports(&self) -> u8 {
        self.ports
    }

    fn active(&self) -> impl Iterator<Item = &Flow> {
        self.flows.iter().filter(|flow| !flow.is_leaving)
    }

    pub fn count(&self) -> usize {
        self.active().count()
    }

    /// How many a window of so many packets is worth.
    pub fn room_in(packets: u32) -> usize {
        MOST_FLOWS.min((packets / PACKETS_FOR_A_FLOW) as usize)
    }

    #[inline]
    pub fn is_spread(&self) -> bool {
        self.flows.len() > 1
    }

    /// The oldest flow's port, which takes small messages and ACKs.
    #[inline]
    pub fn main_port(&self) -> u8 {
        match &self.flows[..] {
            [only] => only.port,
            _ => self.active().next().map_or(0, |flow| flow.port),
        }
    }

    #[inline]
    pub fn get(&self, port: u8) -> Option<&Flow> {
        self.flows.iter().find(|flow| flow.port == port)
    }

    #[inline]
    pub fn get_mut(&mut self, port: u8) -> Option<&mut Flow> {
        self.flows.iter_mut().find(|flow| flow.port == port)
    }

    /// The port on which the next batch would arrive first, and the most packets for it. Each costs `packet`,
    /// and `waiting` of them could leave.
    pub fn pick(&mut self, window: u32, packet: u32, waiting: u64) -> (u8, usize) {
        let total: u64 = self.active().map(|flow| flow.pace.rate().per_millisecond()).sum();
        let smooth = SMOOTH_BATCH.max(total * BATCH_TIME / millis(1) / u64::from(packet));
        // At most half of its share of the window, so that a flow is refilled before it runs dry.
        let batch = |flow: &Flow| {
            let share = u64::from(window / packet) * flow.pace.rate().per_millisecond() / total.max(1);
            (share / 2).min(smooth).max(SMALLEST_BATCH.into())
        };
        let arrival = |flow: &Flow| {
            flow.pace.time_for(u64::from(flow.in_flight) + batch(flow).min(waiting) * u64::from(packet))
        };
        let all_sent = waiting.saturating_mul(packet.into()) * millis(1) / total.max(1);
        let best =
            self.active().min_by_key(|flow| (flow.feared_time > all_sent.max(arrival(flow)), arrival(flow)));
        let Some((main, best)) = self.active().next().zip(best) else { return (0, 0) };
        let flow = if waiting <= 1 && arrival(main) <= with_tolerance(arrival(best)) { main } else { best };
        let (port, most) = (flow.port, batch(flow));
        self.batches = self.batches.wrapping_add((waiting > most).into());
        for flow in &mut self.flows {
            if flow.port == port {
                flow.last_batch = self.batches;
            }
            if self.batches.wrapping_sub(flow.last_batch) > IDLE_BATCHES {
                flow.is_leaving = true;
                self.benched |= 1 << flow.port;
            }
        }
        self.tidy();
        (port, if self.count() > 1 { most as usize } else { usize::MAX })
    }

    #[inline]
    pub fn in_flight_beside(&self, port: u8) -> u32 {
        self.flows.iter().filter(|flow| flow.port != port).map(|flow| flow.in_flight).sum()
    }

    /// Data has left, in packets up to number `last`.
    #[inline]
    pub fn note_sent(&mut self, port: u8, last: u64, cost: u32) {
        if let Some(flow) = self.get_mut(port) {
            (flow.last_sent, flow.in_flight) = (last, flow.in_flight + cost);
        }
    }

    #[inline]
    pub fn note_delivered(&mut self, delivered: &Delivered, at: Instant) {
        if let Some(flow) = self.get_mut(delivered.port) {
            (flow.largest_acked, flow.acked_at) = (flow.largest_acked.max(delivered.last), at);
            flow.in_flight -= delivered.data_cost;
            flow.losses.count(delivered.data_packets);
        }
    }

    /// A packet with data has left the hotel unacknowledged. `place_in_run` counts from 1 if it was seen to be lost.
    pub fn note_gone(&mut self, port: u8, cost: u32, place_in_run: Option<u32>) {
        let Some(Flow { in_flight, losses, .. }) = self.get_mut(port) else { return };
        *in_flight -= cost;
        if let Some(place) = place_in_run {
            (losses.lost, losses.runs) = (losses.lost + 1, losses.runs.saturating_add((place == 1).into()));
            losses.count(1);
        }
    }

    /// The last packet of each, if all have one in flight.
    pub fn last_packets(&self) -> Option<impl Iterator<Item = u64>> {
        self.active().all(|flow| flow.in_flight > 0).then(|| self.active().map(|flow| flow.last_sent))
    }

    /// The next port that is neither in use nor benched.
    pub fn spare_port(&mut self, now: Instant) -> Option<u8> {
        self.clear_bench(now);
        let is_spare = |&port: &u8| self.benched >> port & 1 == 0 && self.get(port).is_none();
        self.last_tried =
            (1..=self.ports).map(|step| (self.last_tried + step) % self.ports).find(is_spare)?;
        Some(self.last_tried)
    }

    fn clear_bench(&mut self, now: Instant) {
        if now >= self.benched_until {
            (self.benched, self.trades, self.benched_until) = (0, 0, now + BENCH_TIME);
        }
    }

    pub fn add(&mut self, port: u8, pace: Pace, feared_time: Duration) {
        let last_batch = self.batches;
        match self.get_mut(port) {
            Some(flow) => (flow.is_leaving, flow.last_batch) = (false, last_batch),
            None => self.flows.push(Flow { port, pace, feared_time, last_batch, ..Flow::default() }),
        }
    }

    /// Ends the flows for which `leaves` holds, but never the last.
    pub fn shed(&mut self, leaves: impl Fn(&Flow) -> bool) {
        if self.active().any(|flow| !leaves(flow)) {
            self.flows.iter_mut().for_each(|flow| flow.is_leaving |= leaves(flow));
            self.tidy();
        }
    }

    /// Ends a flow that has failed. `heir` takes over if it was the last.
    pub fn bench(&mut self, port: u8, heir: u8, now: Instant) {
        self.clear_bench(now);
        self.benched |= 1 << port;
        if let Some(pace) =
            self.get(port).map(|flow| flow.pace).filter(|_| self.active().all(|flow| flow.port == port))
        {
            self.add(heir, pace, Duration::ZERO);
        }
        self.shed(|flow| flow.port == port);
    }

    /// Ends a flow that loses more than another does, or moves a lone one to try its luck. Returns whether it did.
    pub fn leave_lossy(&mut self, now: Instant) -> bool {
        let Some(flow) = self.flows.iter_mut().find(|flow| !flow.is_leaving && flow.losses.are_many()) else {
            return false;
        };
        // If it stays, it is judged again after a few more.
        flow.losses.runs = LOSSY_RUNS / 2;
        let port = flow.port;
        self.clear_bench(now);
        let heir = if self.count() > 1 {
            self.active().find(|flow| flow.port != port && flow.losses.are_few()).map(|flow| flow.port)
        } else {
            self.trades = self.trades.saturating_add(1);
            if self.trades <= MOST_TRADES { self.spare_port(now) } else { None }
        };
        heir.inspect(|&heir| self.bench(port, heir, now)).is_some()
    }

    #[inline]
    pub fn tidy(&mut self) {
        if self.is_spread() {
            self.flows.retain(|flow| !flow.is_leaving || flow.in_flight > 0);
        }
    }

    pub fn shrink(&mut self) {
        self.flows.shrink_to_fit();
    }
}
