//! Takes packets out of a path's hotel as an ACK or a timer settles them, and tells the path's parts.

use std::ops::Range;

use super::controller::Feedback;
use super::features::Evidence;
use super::hotel::SentPacket;
use super::loss::{self, Fate, PathState};
use super::scouting::{Limits, Sighting};
use super::{Flow, Health, Path};
use crate::link::Features;
use crate::protocol::shared::RailState;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, nanos, seconds};
use crate::wire::{Ack, Offset, PacketNumber};

/// How long the sight of loss, or of reordering, changes a path's habits.
const MEMORY: Duration = seconds(1);
/// A packet with less than this many full ones in flight is timed as if it were alone.
const LIGHT_LOAD: u32 = 3;

/// What earlier ACKs have shown.
pub struct History {
    pub largest_acked: PacketNumber,
    /// The last ACK came with data, so the next is not likely to be delayed.
    pub acks_ride_on_replies: bool,
    marks: u16,
    /// When a packet that has been overtaken will have had its time.
    loss_at: Instant,
    /// The last run of packets that were judged lost, in case they turn up.
    last_lost: Range<PacketNumber>,
    lossy_until: Instant,
    reordering_until: Instant,
}

impl Default for History {
    fn default() -> Self {
        let (largest_acked, acks_ride_on_replies, marks, last_lost, lossy_until, reordering_until) =
            Default::default();
        History {
            largest_acked,
            acks_ride_on_replies,
            marks,
            loss_at: NEVER,
            last_lost,
            lossy_until,
            reordering_until,
        }
    }
}

impl History {
    pub fn is_lossy(&self, now: Instant) -> bool {
        now < self.lossy_until
    }
}

/// What an ACK or a timer changed.
#[derive(Default)]
pub struct Outcome {
    /// A packet was acknowledged for the first time.
    pub answered: bool,
    pub delivered_data: bool,
    pub found_loss: bool,
    pub dropped: Features,
    /// The search for the packet size ended below what the interfaces allow.
    pub settled_small: bool,
}

/// What is gathered while packets leave the hotel.
#[derive(Default)]
struct Findings {
    outcome: Outcome,
    feedback: Feedback,
    evidence: Evidence,
    /// The departure and the port of the newest packet that has just been acknowledged.
    newest: Option<(Instant, u8)>,
}

impl Path {
    /// When a packet will have been overtaken for too long.
    #[inline]
    pub fn loss_at(&self) -> Instant {
        if self.hotel.is_empty() { NEVER } else { self.history.loss_at }
    }

    /// `lost` is given each chunk that must be sent again. `None` if the ACK names a packet that was never sent.
    pub fn on_ack(
        &mut self,
        ack: &Ack<'_>,
        at: Instant,
        rail: &mut RailState,
        mut lost: impl FnMut(Range<Offset>),
    ) -> Option<Outcome> {
        let largest = self.hotel.next_number().nearest(ack.largest);
        if largest >= self.hotel.next_number() {
            return None;
        }
        let (mut found, was_out) = (Findings::default(), self.outage_since(at).is_some());
        found.feedback.was_limited = self.hotel.in_flight() >= self.congestion.window() / 2;
        found.feedback.peer_flight = u32::from(self.acks.peer_flight()) * self.packet_cost();
        // Pacing starts over when an ACK opens a shut window.
        if let Some(pace) = self.pace().filter(|pace| self.hotel.in_flight() > pace.window / 4 * 3) {
            self.pacer.hold_until(at, pace);
        }
        if largest >= self.history.largest_acked {
            self.grant.renew(ack.credit, at);
            found.feedback.marked_packets = ack.marks.wrapping_sub(self.history.marks).into();
            self.history.marks = ack.marks;
        }
        // A delay that overflowed its field makes the sample worthless.
        if let Some(&packet) =
            self.hotel.get(largest - u64::from(ack.latest_below)).filter(|_| ack.delay != u32::MAX)
        {
            found.feedback.delay = Some(self.time(&packet, ack, at));
        }
        for numbers in ack.ranges(largest) {
            if ack.reordered && numbers.contains(&self.history.last_lost.start) {
                self.history.reordering_until = at + MEMORY;
            }
            self.deliver(numbers, at, &mut found);
        }
        found.outcome.answered = largest > self.history.largest_acked || found.newest.is_some();
        self.history.largest_acked = self.history.largest_acked.max(largest);
        if found.outcome.delivered_data {
            self.acks.use_main_port();
        }
        if self.scouting.is_some() {
            rail.counters.ports_added += u64::from(self.follow_scout(ack, largest, at));
        }
        self.settle(at, rail, &mut found, &mut lost);
        if was_out && found.feedback.lost_packets > 0 {
            self.congestion.restart(self.hotel.next_number());
        }
        if found.outcome.answered {
            // Probes that are still on their way have done their job, and must not bring on more.
            while self.hotel.oldest().is_some_and(|(_, packet)| packet.is_bare_probe()) {
                self.abandon_oldest(&mut lost);
            }
            self.prober.note_answer(ack.crowd, !self.hotel.is_empty(), at);
        }
        Some(found.outcome)
    }

    pub fn on_loss_timer(
        &mut self,
        now: Instant,
        rail: &mut RailState,
        lost: impl FnMut(Range<Offset>),
    ) -> Outcome {
        let mut found = Findings::default();
        self.settle(now, rail, &mut found, lost);
        found.outcome
    }

    /// Returns how long the packet spent in queues on the way out.
    #[inline]
    fn time(&mut self, packet: &SentPacket, ack: &Ack<'_>, at: Instant) -> Duration {
        let (total, held) = (at - packet.sent_at, nanos(ack.delay.into()));
        let (time, load) = ((total - held).max(nanos(1)), packet.load.cost());
        let (flow_load, light) = (load.saturating_sub(packet.beside.cost()), LIGHT_LOAD * self.packet_cost());
        let one_way = ack.arrived_at.wrapping_sub(packet.sent_at.as_nanos() as u32);
        let delay = self.rtt.sample(time, held, one_way, load < light, at);
        if let Some(flow) = self.flows.get_mut(packet.port) {
            flow.forecast.sample(flow_load, flow_load < light, time);
        }
        if let Some(scouting) = self.scouting.as_mut().filter(|_| load >= light) {
            scouting.sample(load, time, &mut self.flows, at);
        }
        if self.has_backlog {
            self.grant.measure_pipe(load, time, total, &self.rtt);
        } else {
            self.grant.forget_pipe();
        }
        delay
    }

    #[inline]
    fn deliver(&mut self, numbers: Range<PacketNumber>, at: Instant, found: &mut Findings) {
        let Findings { outcome, feedback, evidence, newest } = found;
        self.hotel.check_out(numbers, |number, packet| {
            let (cost, has_data) = (self.cost.of(packet.size), packet.chunk_len > 0);
            (feedback.acked, feedback.acked_packets) = (feedback.acked + cost, feedback.acked_packets + 1);
            outcome.delivered_data |= has_data;
            *newest = Some((packet.sent_at, packet.port)).max(*newest);
            evidence.note_delivered(&packet);
            if let Some(flow) = self.flows.get_mut(packet.port) {
                (flow.largest_acked, flow.acked_at) = (flow.largest_acked.max(number), at);
                flow.in_flight -= if has_data { cost } else { 0 };
                flow.losses.count(has_data.into());
            }
            if packet.is_size_probe() {
                self.mtu.probe_passed(packet.size);
            }
        });
    }

    /// Returns whether a flow was added.
    #[inline(never)]
    fn follow_scout(&mut self, ack: &Ack<'_>, largest: PacketNumber, at: Instant) -> bool {
        let sighting = Sighting {
            covers: |number| ack.ranges(largest).any(|numbers| numbers.contains(&number)),
            at: at - nanos(ack.delay.into()),
            peer_clock: ack.arrived_at,
        };
        let path = Limits { room: self.room_for_flows(), packet: self.packet_cost() };
        let Path { scouting, hotel, flows, .. } = self;
        scouting.as_mut().is_some_and(|scouting| scouting.on_ack(sighting, hotel, flows, path))
    }

    /// Judges what has been overtaken, and draws every conclusion from what arrived and what did not.
    #[inline]
    fn settle(
        &mut self,
        now: Instant,
        rail: &mut RailState,
        found: &mut Findings,
        lost: impl FnMut(Range<Offset>),
    ) {
        self.history.loss_at = NEVER;
        if self.hotel.oldest().is_some_and(|(number, _)| number < self.history.largest_acked) {
            self.judge_overtaken(now, rail, found, lost);
        }
        self.flows.tidy();
        let Findings { outcome, feedback, evidence, .. } = found;
        (feedback.at, feedback.largest_acked) = (now, self.history.largest_acked);
        feedback.next_number = self.hotel.next_number();
        rail.counters.window_cuts += u64::from(self.congestion.update(feedback, &self.rtt));
        self.mtu.watch_for_black_hole(evidence.largest_delivered, evidence.largest_lost);
        outcome.dropped = self.trials.judge(evidence, self.mtu.size(), rail.failed_features, now);
        // Those losses were not congestion.
        if outcome.dropped != Features::default() {
            self.congestion = rail.new_controller();
            rail.failed_features.ecn |= outcome.dropped.ecn;
            rail.failed_features.gso |= outcome.dropped.gso;
        }
    }

    #[inline(never)]
    fn judge_overtaken(
        &mut self,
        now: Instant,
        rail: &mut RailState,
        found: &mut Findings,
        mut lost: impl FnMut(Range<Offset>),
    ) {
        let (newest_acked, heir) = found.newest.unwrap_or((LONG_AGO, 0));
        let (probe_timeout, mut next) = (self.rtt.probe_timeout(), PacketNumber::default());
        // On a route that keeps order, a hole is a loss.
        let reordering_allowed = if now < self.history.reordering_until {
            self.rtt.smoothed() + probe_timeout
        } else {
            Duration::ZERO
        };
        let path = PathState { newest_acked, reordering_allowed, probe_timeout };
        while let Some((number, &packet)) = self.hotel.first_in(next..self.history.largest_acked) {
            next = number + 1;
            match loss::judge(number, packet.sent_at, self.flows.get(packet.port).map(Flow::state), path, now)
            {
                Fate::OnItsWay => {}
                Fate::LostAt(at) => self.history.loss_at = self.history.loss_at.min(at),
                Fate::Lost => self.lose(number, &packet, now, found, &mut lost),
                Fate::FlowLost => {
                    self.lose_flow(packet.port, heir, now, found, &mut lost);
                    rail.counters.ports_dropped += 1;
                }
                Fate::Moot => self.remove(number, &mut lost),
            }
        }
        self.grant.note_loss(found.feedback.lost_packets, now);
        if found.feedback.lost_packets > 0 && self.flows.leave_lossy(now) {
            rail.counters.ports_dropped += 1;
            self.scouting.iter_mut().for_each(|scouting| scouting.note_failure(4));
        }
    }

    fn lose(
        &mut self,
        number: PacketNumber,
        packet: &SentPacket,
        now: Instant,
        found: &mut Findings,
        lost: impl FnMut(Range<Offset>),
    ) {
        self.remove(number, lost);
        if packet.is_size_probe() {
            return found.outcome.settled_small |= self.mtu.probe_lost(packet.size, now);
        }
        found.outcome.found_loss = true;
        if packet.chunk_len > 0 {
            let run = &mut self.history.last_lost;
            *run = if run.end == number { run.start } else { number }..number + 1;
            found.feedback.note_lost(number, 1, (run.end - run.start) as u32);
            found.evidence.note_lost(packet);
            self.flows
                .get_mut(packet.port)
                .into_iter()
                .for_each(|flow| flow.losses.count_lost(run.start == number));
            self.history.lossy_until = now + MEMORY;
        }
    }

    /// The loss of a lone flow may be the peer's socket overflowing, and so counts as congestion.
    #[cold]
    fn lose_flow(
        &mut self,
        port: u8,
        heir: u8,
        now: Instant,
        found: &mut Findings,
        mut lost: impl FnMut(Range<Offset>),
    ) {
        let (mut next, end, mut with_data) = (PacketNumber::default(), self.hotel.next_number(), 0);
        while let Some((number, &packet)) = self.hotel.first_in(next..end) {
            next = number + 1;
            if packet.port == port {
                with_data += u32::from(packet.chunk_len > 0);
                self.remove(number, &mut lost);
            }
        }
        if self.flows.active().count() == 1 && with_data > 0 {
            found.feedback.note_lost(end - 1, with_data, with_data);
        }
        self.flows.bench(port, heir, now);
        found.outcome.found_loss = true;
    }

    /// The one way out of the hotel for a packet that was not acknowledged. Its chunk is sent again.
    fn remove(&mut self, number: PacketNumber, mut lost: impl FnMut(Range<Offset>)) {
        self.hotel.check_out(number..number + 1, |_, packet| {
            if packet.is_size_probe() {
                self.mtu.abandon_probe();
            } else if packet.chunk_len > 0 {
                self.flows
                    .get_mut(packet.port)
                    .into_iter()
                    .for_each(|flow| flow.in_flight -= self.cost.of(packet.size));
                lost(packet.chunk());
            }
        });
    }

    /// Stops waiting for the oldest packet, without drawing conclusions.
    pub fn abandon_oldest(&mut self, lost: impl FnMut(Range<Offset>)) {
        if let Some((number, _)) = self.hotel.oldest() {
            self.remove(number, lost);
        }
    }

    pub fn abandon_all(&mut self, mut lost: impl FnMut(Range<Offset>)) {
        while !self.hotel.is_empty() {
            self.abandon_oldest(&mut lost);
        }
    }

    /// Takes the path out of use until it answers again.
    pub fn mark_down(&mut self, lost: impl FnMut(Range<Offset>)) {
        self.abandon_all(lost);
        self.congestion.restart(self.hotel.next_number());
        (self.health, self.prober.is_due) = (Health::Down, true);
    }
}
