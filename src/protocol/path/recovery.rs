//! What a path learns from ACKs: which packets arrived, which were lost, and how long they took.

use std::ops::Range;

use super::{Health, Path};
use crate::link::Features;
use crate::protocol::congestion::{Congestion, Feedback};
use crate::protocol::features::Evidence;
use crate::protocol::flows::Delivered;
use crate::protocol::hotel::SentPacket;
use crate::protocol::mtu::ETHERNET_PACKET;
use crate::protocol::scouting::{Limits, Sighting};
use crate::time::{Duration, Instant, LONG_AGO, NEVER, millis, nanos, seconds};
use crate::wire::{Ack, expand_number};

/// How long the sight of loss, or of reordering, changes a path's habits.
const MEMORY: Duration = seconds(1);
/// A flow is dead if a packet of another arrives that left this long after the flow's last sign of life.
const LEAST_PATIENCE: Duration = millis(2);
const LOST_RUNS_KEPT: usize = 16;
/// A packet with less than this many full ones in flight is timed as if it were alone.
const LIGHT_LOAD: u32 = 3;

/// What an ACK or a timer changed.
#[derive(Default)]
pub struct Outcome {
    /// A packet was acknowledged for the first time.
    pub answered: bool,
    pub delivered_data: bool,
    pub found_loss: bool,
    pub cut_window: bool,
    pub undid_cut: bool,
    pub added_port: bool,
    pub dropped_ports: u8,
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
    largest_delivered: u16,
    largest_lost: u16,
    /// The departure and the port of the newest packet that has just been acknowledged.
    newest: Option<(Instant, u8)>,
}

impl Path {
    /// When a packet will have been overtaken for too long.
    pub fn loss_at(&self) -> Instant {
        if self.hotel.is_empty() { NEVER } else { self.loss_at }
    }

    /// `None` if the ACK names a packet that was never sent.
    pub fn on_ack(
        &mut self,
        ack: &Ack<'_>,
        at: Instant,
        known_bad: Features,
        lost: impl FnMut(Range<u64>),
    ) -> Option<Outcome> {
        let largest = expand_number(ack.largest, self.hotel.next_number());
        if largest >= self.hotel.next_number() {
            return None;
        }
        let mut found = Findings::default();
        found.feedback.was_limited = self.hotel.in_flight() >= self.congestion.window() / 2;
        found.feedback.peer_flight = u32::from(self.peer_flight) * self.packet_cost();
        self.resume_pacing(at);
        let was_out = self.outage_since(at).is_some();
        if largest >= self.largest_acked {
            self.grant.renew(ack.credit, at);
            self.crowd = ack.crowd;
            found.feedback.marked = std::mem::replace(&mut self.marks, ack.marks) != ack.marks;
        }
        // A delay that overflowed its field makes the sample worthless.
        let latest = self.hotel.get(largest.saturating_sub(ack.latest_below.into()));
        if let Some(&packet) = latest.filter(|_| ack.delay != u32::MAX) {
            self.time(&packet, ack, at);
            found.feedback.is_timed = true;
        }
        ack.ranges(largest).for_each(|numbers| self.deliver(numbers, at, &mut found));
        found.outcome.answered = largest > self.largest_acked || found.newest.is_some();
        if found.outcome.answered {
            (self.largest_acked, self.answered_at) = (self.largest_acked.max(largest), at);
            (self.timer_start, self.unaffordable_until) = (self.timer_start.max(at), LONG_AGO);
            (self.probes, self.probe_tries) = (0, 0);
        }
        if found.outcome.delivered_data {
            (self.reply_port, self.reply_tries) = (None, 0);
        }
        if ack.reordered && !self.lost_runs.is_empty() {
            found.outcome.undid_cut = self.pardon(ack, largest, at);
        }
        if self.scouting.is_some() {
            found.outcome.added_port = self.follow_scout(ack, largest, at);
        }
        self.settle(at, known_bad, &mut found, lost);
        if was_out && found.feedback.lost_packets > 0 {
            self.congestion.restart(self.hotel.next_number());
        }
        if found.outcome.answered {
            // Probes that are still on their way have done their job, and must not bring on more.
            while self.hotel.oldest().is_some_and(|(_, packet)| packet.is_bare_probe()) {
                self.evict(1, |_| {});
            }
            self.silent_since = if self.hotel.is_empty() { NEVER } else { at };
        }
        Some(found.outcome)
    }

    pub fn on_loss_timer(
        &mut self,
        now: Instant,
        known_bad: Features,
        lost: impl FnMut(Range<u64>),
    ) -> Outcome {
        let mut found = Findings::default();
        self.settle(now, known_bad, &mut found, lost);
        found.outcome
    }

    #[inline]
    fn time(&mut self, packet: &SentPacket, ack: &Ack<'_>, at: Instant) {
        let (total, one_way) =
            (at - packet.sent_at, ack.arrived_at.wrapping_sub(packet.sent_at.as_nanos() as u32));
        self.rtt.sample(total, nanos(ack.delay.into()), one_way, at);
        let (time, light) =
            ((total - nanos(ack.delay.into())).max(nanos(1)), LIGHT_LOAD * self.packet_cost());
        let load = packet.load.cost();
        self.pace.sample(load, load < light, time);
        if load < light && !self.has_backlog && !self.flows.is_spread() {
            return self.grant.forget_pipe();
        }
        let flow_load = load.saturating_sub(packet.beside.cost());
        self.largest_load = self.largest_load.max(load);
        if let Some(flow) = self.flows.get_mut(packet.port).filter(|_| packet.chunk_len > 0) {
            flow.pace.sample(flow_load, flow_load < light, time);
            flow.feared_time = Duration::ZERO;
        }
        if let Some(scouting) = self.scouting.as_mut().filter(|_| load >= light) {
            scouting.sample(load, time, &mut self.flows, at);
        }
        if self.has_backlog {
            self.grant.measure_pipe(load, time, total, &self.rtt);
        } else {
            self.grant.forget_pipe();
        }
    }

    #[inline]
    fn deliver(&mut self, numbers: Range<u64>, at: Instant, found: &mut Findings) {
        let Findings { outcome, feedback, evidence, largest_delivered, newest, .. } = found;
        let mut close = |run: Delivered| {
            if run.last > 0 {
                self.flows.note_delivered(&run, at);
                outcome.delivered_data |= run.data_packets > 0;
                *newest = Some((run.sent_at, run.port)).max(*newest);
            }
        };
        let mut run = Delivered::default();
        self.hotel.check_out(numbers, |number, packet| {
            if packet.port != run.port {
                close(std::mem::replace(&mut run, Delivered { port: packet.port, ..Delivered::default() }));
            }
            let cost = self.cost.of(packet.size);
            (run.last, run.sent_at) = (number, packet.sent_at);
            if packet.chunk_len > 0 {
                (run.data_packets, run.data_cost) = (run.data_packets + 1, run.data_cost + cost);
            }
            (feedback.acked, feedback.acked_packets) = (feedback.acked + cost, feedback.acked_packets + 1);
            *largest_delivered = packet.size.max(*largest_delivered);
            evidence.note_delivered(&packet);
            if packet.is_size_probe() {
                self.mtu.probe_passed(packet.size);
            }
        });
        close(run);
    }

    #[inline(never)]
    fn follow_scout(&mut self, ack: &Ack<'_>, largest: u64, at: Instant) -> bool {
        let sighting = Sighting {
            covers: |number| ack.ranges(largest).any(|numbers| numbers.contains(&number)),
            at: (at - nanos(ack.delay.into())),
            peer_clock: ack.arrived_at,
        };
        let path = Limits { room: self.room_for_flows(), packet: self.packet_cost(), base: self.rtt.base() };
        let Path { scouting, hotel, flows, .. } = self;
        scouting.as_mut().is_some_and(|scouting| scouting.on_ack(sighting, hotel, flows, path))
    }

    /// Looks for packets that were judged lost, and have arrived after all. Returns whether that undid a cut.
    #[cold]
    fn pardon(&mut self, ack: &Ack<'_>, largest: u64, at: Instant) -> bool {
        let mut undid_cut = false;
        for arrived in ack.ranges(largest) {
            for run in self.lost_runs.iter_mut().filter(|run| arrived.contains(&run.start)) {
                let late = run.start..run.end.min(arrived.end);
                (run.start, self.reordering_until) = (late.end, at + MEMORY);
                undid_cut |= self.congestion.pardon(late);
            }
            self.lost_runs.retain(|run| !run.is_empty());
        }
        undid_cut
    }

    /// Judges what has been overtaken, and draws every conclusion from what arrived and what did not.
    #[inline]
    fn settle(
        &mut self,
        now: Instant,
        known_bad: Features,
        found: &mut Findings,
        lost: impl FnMut(Range<u64>),
    ) {
        self.loss_at = NEVER;
        if self.hotel.oldest().is_some_and(|(number, _)| number < self.largest_acked) {
            self.evict_overtaken(now, found, lost);
        }
        self.flows.tidy();
        let numbers = self.largest_acked..self.hotel.next_number();
        found.outcome.cut_window = self.congestion.update(&found.feedback, &self.rtt, numbers, now);
        self.mtu.watch_for_black_hole(found.largest_delivered, found.largest_lost);
        found.outcome.dropped = self.trials.judge(&found.evidence, self.mtu.size(), known_bad, now);
        // Those losses were not congestion.
        if found.outcome.dropped != Features::default() {
            self.congestion = Congestion::new(self.cost.of(ETHERNET_PACKET));
        }
    }

    #[inline(never)]
    fn evict_overtaken(&mut self, now: Instant, found: &mut Findings, mut lost: impl FnMut(Range<u64>)) {
        let (mut next, mut run) = (0, 0);
        while let Some((number, &packet)) = self.hotel.first_in(next..self.largest_acked) {
            next = number + 1;
            let Some(flow) = self.flows.get(packet.port) else {
                self.give_up(number..next, None, &mut lost);
                continue;
            };
            if number > flow.largest_acked {
                // Other flows may overtake it, but only by so much.
                let patience = LEAST_PATIENCE.max(4 * flow.pace.round_trip() + self.rtt.probe_timeout());
                let dead_at = packet.sent_at.max(flow.acked_at) + patience;
                if let Some((_, heir)) = found.newest.filter(|&(sent_at, _)| sent_at >= dead_at) {
                    self.drop_flow(packet.port, heir, now, found, &mut lost);
                }
                continue;
            }
            // On a route that keeps order, a hole is a loss.
            let lost_at = packet.sent_at + self.rtt.smoothed() + self.rtt.probe_timeout();
            if packet.sent_at < self.reordering_until && now < lost_at {
                self.loss_at = self.loss_at.min(lost_at);
                continue;
            }
            self.hotel.check_out(number..next, |_, _| {});
            found.outcome.found_loss |= !packet.is_size_probe();
            if packet.is_size_probe() {
                found.outcome.settled_small |= self.mtu.probe_lost(packet.size, now);
            } else if packet.chunk_len > 0 {
                lost(packet.chunk());
                run = if found.feedback.newest_lost + 1 == number { run + 1 } else { 1 };
                self.note_loss(number, &packet, run, found);
                self.lossy_until = now + MEMORY;
            }
        }
        self.grant.note_loss(found.feedback.lost_packets, now);
        if found.feedback.lost_packets > 0 && self.is_adaptive && self.flows.leave_lossy(now) {
            found.outcome.dropped_ports += 1;
            self.scouting.iter_mut().for_each(|scouting| scouting.note_failure(4));
        }
    }

    /// The packet is number `run` of those that were lost in a row.
    fn note_loss(&mut self, number: u64, packet: &SentPacket, run: u32, found: &mut Findings) {
        let Findings { feedback, evidence, largest_lost, .. } = found;
        evidence.note_lost(packet);
        feedback.longest_lost_run = feedback.longest_lost_run.max(run);
        (feedback.newest_lost, feedback.lost_packets) = (number, feedback.lost_packets + 1);
        *largest_lost = packet.size.max(*largest_lost);
        self.flows.note_gone(packet.port, self.cost.of(packet.size), Some(run));
        match self.lost_runs.last_mut() {
            Some(last) if last.end == number => last.end += 1,
            _ => {
                self.lost_runs.drain(..self.lost_runs.len().saturating_sub(LOST_RUNS_KEPT - 1));
                self.lost_runs.push(number..number + 1);
            }
        }
    }

    /// Its losses say nothing of sizes or features. Those of a lone flow may be the peer's socket overflowing.
    #[cold]
    fn drop_flow(
        &mut self,
        port: u8,
        heir: u8,
        now: Instant,
        found: &mut Findings,
        lost: impl FnMut(Range<u64>),
    ) {
        let (is_alone, next_number) = (self.flows.count() == 1, self.hotel.next_number());
        let packets = self.give_up(0..next_number, Some(port), lost);
        if is_alone && packets > 0 {
            let feedback = &mut found.feedback;
            (feedback.newest_lost, feedback.lost_packets) =
                (next_number - 1, feedback.lost_packets + packets);
            feedback.longest_lost_run = feedback.longest_lost_run.max(packets);
        }
        self.flows.bench(port, heir, now);
        found.outcome.found_loss = true;
        found.outcome.dropped_ports += 1;
    }

    /// Takes `numbers` out of the hotel, or those of them that left from `port`. Returns how many had data.
    fn give_up(&mut self, numbers: Range<u64>, port: Option<u8>, mut lost: impl FnMut(Range<u64>)) -> u32 {
        let (mut next, mut with_data) = (numbers.start, 0);
        while let Some((number, &packet)) =
            self.hotel.first_in(next..numbers.end.min(self.hotel.next_number()))
        {
            next = number + 1;
            if port.is_some_and(|port| port != packet.port) {
                continue;
            }
            self.hotel.check_out(number..next, |_, _| {});
            if packet.is_size_probe() {
                self.mtu.abandon_probe();
            } else if packet.chunk_len > 0 {
                self.flows.note_gone(packet.port, self.cost.of(packet.size), None);
                lost(packet.chunk());
                with_data += 1;
            }
        }
        with_data
    }

    /// Gives up on the oldest `count` numbers without drawing conclusions.
    pub fn evict(&mut self, count: u16, lost: impl FnMut(Range<u64>)) {
        let oldest = self.hotel.next_number() - u64::from(self.hotel.span());
        self.give_up(oldest..oldest + u64::from(count), None, lost);
    }

    /// Takes the path out of use until it answers again.
    pub fn mark_down(&mut self, lost: impl FnMut(Range<u64>)) {
        self.evict(u16::MAX, lost);
        self.congestion.restart(self.hotel.next_number());
        (self.health, self.probe_due) = (Health::Down, true);
    }
}
