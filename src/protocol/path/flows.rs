//! Which source ports carry a path's data, and which are left alone (rules F3 and F4).

use smallvec::SmallVec;

use super::flow::{Flow, Forecast};
use crate::time::{Duration, Instant, LONG_AGO, seconds};
use crate::wire::PacketNumber;

const MOST_FLOWS: u8 = 16;
/// A window makes room for a flow with each of so many packets.
const PACKETS_FOR_A_FLOW: u32 = 8;
/// A flow that was passed over for this many batches is too slow to keep.
const IDLE_BATCHES: u8 = 8 * MOST_FLOWS;
/// A port that failed, or was too slow, is left alone for about this long.
const BENCH_TIME: Duration = seconds(10);
/// How often in that time a lone flow moves. If that does not help, every route loses packets.
const MOST_TRADES: u8 = 3;

pub struct Flows {
    /// Oldest first. At least one is not leaving.
    flows: SmallVec<[Flow; 1]>,
    /// How many ports the link has.
    ports: u8,
    /// Otherwise a port is left only once it is dead.
    may_spread: bool,
    last_tried: u8,
    trades: u8,
    /// A bit for each port that is left alone.
    benched: u64,
    benched_until: Instant,
}

impl Flows {
    pub fn new(ports: u8, may_spread: bool) -> Self {
        let flows = SmallVec::from_buf([Flow::default()]);
        Flows { flows, ports, may_spread, last_tried: 0, trades: 0, benched: 0, benched_until: LONG_AGO }
    }

    pub fn ports(&self) -> u8 {
        self.ports
    }

    pub fn active(&self) -> impl Iterator<Item = &Flow> + Clone {
        self.flows.iter().filter(|flow| !flow.is_leaving)
    }

    /// How many a window of so many packets is worth.
    pub fn room_in(&self, packets: u32) -> usize {
        let most = if self.may_spread { self.ports.min(MOST_FLOWS) } else { 1 };
        (packets / PACKETS_FOR_A_FLOW).min(most.into()) as usize
    }

    #[inline]
    pub fn is_spread(&self) -> bool {
        self.flows.len() > 1
    }

    /// The oldest flow's port, which takes small messages and ACKs.
    #[inline]
    pub fn main_port(&self) -> u8 {
        self.active().next().map_or(0, |flow| flow.port)
    }

    #[inline]
    pub fn get(&self, port: u8) -> Option<&Flow> {
        self.flows.iter().find(|flow| flow.port == port)
    }

    #[inline]
    pub fn get_mut(&mut self, port: u8) -> Option<&mut Flow> {
        self.flows.iter_mut().find(|flow| flow.port == port)
    }

    /// A batch with more behind it has gone to the flow of `port`, or to another path. A flow that keeps being passed over is
    /// left. The last one is taken to be faster instead, since what was slow once must be tried again some day.
    pub fn pass_over_all_but(&mut self, port: Option<u8>) {
        for index in 0..self.flows.len() {
            let is_alone = self.active().count() == 1;
            let flow = &mut self.flows[index];
            flow.passed_over = if port == Some(flow.port) { 0 } else { flow.passed_over + 1 };
            if flow.passed_over == IDLE_BATCHES {
                flow.passed_over = 0;
                flow.forecast.rate.double();
                flow.is_leaving |= !is_alone;
                self.benched |= u64::from(!is_alone) << flow.port;
            }
        }
        self.tidy();
    }

    #[inline]
    pub fn in_flight_beside(&self, port: u8) -> u32 {
        self.flows.iter().filter(|flow| flow.port != port).map(|flow| flow.in_flight).sum()
    }

    /// Data has left, in packets up to number `last`.
    #[inline]
    pub fn note_sent(&mut self, port: u8, last: PacketNumber, cost: u32) {
        if let Some(flow) = self.get_mut(port) {
            (flow.last_sent, flow.in_flight) = (last, flow.in_flight + cost);
        }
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

    pub fn add(&mut self, port: u8, forecast: Forecast) {
        match self.get_mut(port) {
            Some(flow) => (flow.is_leaving, flow.passed_over) = (false, 0),
            None => self.flows.push(Flow { port, forecast, ..Flow::default() }),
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
        if let Some(flow) = self.get(port).filter(|_| self.active().all(|flow| flow.port == port)) {
            self.add(heir, flow.forecast);
        }
        self.shed(|flow| flow.port == port);
    }

    /// Ends a flow that loses more than another does, or moves a lone one to try its luck. Returns whether it did.
    pub fn leave_lossy(&mut self, now: Instant) -> bool {
        let mut judged = self.flows.iter_mut().filter(|flow| !flow.is_leaving && self.may_spread);
        let Some(port) = judged.find_map(|flow| flow.losses.have_become_many().then_some(flow.port)) else {
            return false;
        };
        self.clear_bench(now);
        let heir = if self.active().count() > 1 {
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

#[test]
fn a_port_that_failed_rests_for_a_while() {
    let (mut flows, now) = (Flows::new(2, true), Instant::at(seconds(1)));
    flows.bench(0, 1, now);
    assert_eq!(
        (flows.main_port(), flows.spare_port(now), flows.spare_port(now + BENCH_TIME)),
        (1, None, Some(0))
    );
}
