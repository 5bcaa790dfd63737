//! A path: one of our rails paired with one of the peer's. It numbers packets, learns their fate
//! from ACKs, and probes when it hears nothing.

use std::ops::Range;

use super::acks::AckTracker;
use super::congestion::{Congestion, Feedback};
use super::credit::{CROWD, Claim, first_credit};
use super::features::{Evidence, Trials};
use super::hotel::{FIRST_NUMBER, Hotel, SentPacket};
use super::mtu::{ETHERNET_PACKET, MtuDiscovery};
use super::rtt::Rtt;
use super::time::{MICROSECOND, MILLISECOND, NEVER, Nanos, SECOND};
use crate::link::{BufferCost, Features, Route};
use crate::wire::{Ack, Kind, expand_number};

/// Probes back off to this, and further only as a share of the silence so far.
const FAST_PROBES: Nanos = 4 * MILLISECOND;
pub const SLOWEST_PROBES: Nanos = 250 * MILLISECOND;
/// Repeated probes are this far apart for each path that sends to the peer's rail. So however many wait
/// for a slow host, they soon send it only some 60,000 probes a second together.
const CROWD_SPACING: Nanos = 25 * MICROSECOND;
/// A header and an ACK.
const USUAL_HEAD: u64 = 72;
/// A silence this long is an outage, not a lost packet.
const OUTAGE: Nanos = 15 * MILLISECOND;
/// How long the sight of loss, or of reordering, changes a path's habits.
const MEMORY: Nanos = SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// The peer has never answered here.
    Unproven,
    Up,
    /// It fell silent while another path answered.
    Down,
}

/// What an ACK or a timer changed.
#[derive(Default)]
pub struct Outcome {
    /// A packet was acknowledged for the first time.
    pub answered: bool,
    pub delivered_data: bool,
    pub found_loss: bool,
    pub cut_window: bool,
    pub dropped: Features,
    /// The search for the packet size ended below what the interfaces allow.
    pub settled_small: bool,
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
    pub probe_due: bool,
    /// Probes since the last answer.
    pub probes: u8,
    pub hotel: Hotel,
    pub rtt: Rtt,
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
    credit: u32,
    /// A random number for this pair of processes.
    spread: u8,
    /// As in the last ACK.
    crowd: u8,
    marks: u16,
    largest_acked: u64,
    /// When the first packet left that has had no answer since; `NEVER` if none has.
    silent_since: Nanos,
    /// When the last new ACK came.
    pub answered_at: Nanos,
    /// What the probe timer runs from.
    pub timer_start: Nanos,
    /// The budget could not pay for a probe, and is asked again at this time.
    pub unaffordable_until: Nanos,
    data_sent_at: Nanos,
    lossy_until: Nanos,
    reordering_until: Nanos,
}

impl Path {
    pub fn new(local: u8, remote: u8, max_datagram: u16, cost: BufferCost, spread: u8) -> Self {
        Path {
            local,
            remote,
            route: None,
            cost,
            health: Health::Unproven,
            chosen: false,
            fallback: true,
            probe_due: false,
            probes: 0,
            hotel: Hotel::new(cost),
            rtt: Rtt::default(),
            mtu: MtuDiscovery::new(max_datagram),
            trials: Trials::default(),
            acks: AckTracker::default(),
            claim: Claim::default(),
            since_ack_request: 0,
            has_backlog: false,
            acks_ride_on_replies: false,
            peer_flight: 0,
            congestion: Congestion::new(cost.of(ETHERNET_PACKET)),
            credit: first_credit(cost),
            spread,
            crowd: 0,
            marks: 0,
            largest_acked: FIRST_NUMBER - 1,
            silent_since: NEVER,
            answered_at: 0,
            timer_start: 0,
            unaffordable_until: 0,
            data_sent_at: 0,
            lossy_until: 0,
            reordering_until: 0,
        }
    }

    /// How much may be in flight.
    pub fn window(&self) -> u32 {
        self.congestion.window().min(self.credit)
    }

    /// How many full packets may leave now. An idle path may always send one, or nothing would
    /// bring it more credit.
    pub fn allowance(&self, now: Nanos) -> usize {
        if self.hotel.is_full() {
            return 0;
        }
        let packets = self.window().saturating_sub(self.hotel.in_flight()) / self.cost.of(self.mtu.size());
        (packets as usize).max(usize::from(self.hotel.is_empty() && now >= self.paced_until()))
    }

    /// Fits the credit to the `len` bytes that wait, as a flight to a crowded peer begins. The part of its
    /// buffer that no credit covers is there to let a flight finish, which saves a round trip.
    /// Returns true if the flight should only ask for a turn, because turns are large and this credit is not.
    #[inline]
    pub fn plan_flight(&mut self, len: u64, is_starved: bool) -> bool {
        if self.senders() < CROWD || !self.hotel.is_empty() {
            return false;
        }
        let packet = self.cost.of(self.mtu.size());
        let needed = len.div_ceil(u64::from(self.mtu.size()) - USUAL_HEAD).saturating_mul(packet.into());
        if needed <= u64::from(self.credit.saturating_add(self.credit / 3)) {
            self.credit = self.credit.max(needed as u32);
            return false;
        }
        let asks = is_starved && !self.has_backlog && self.credit < 8 * packet && needed > packet.into();
        if asks {
            self.credit = self.credit.min(packet);
        }
        asks
    }

    pub fn fills_link(&self) -> bool {
        self.congestion.fills_link()
    }

    pub fn paced_until(&self) -> Nanos {
        // An idle path's credit says nothing of how busy the receiver is.
        let window = if self.has_backlog { self.window() } else { self.congestion.window() };
        let gap = self.congestion.pacing_gap(window, &self.rtt);
        // A path that waits for its turn sends only in case the call was lost.
        self.data_sent_at + if window == 0 { gap.max(4 * self.spaced(0)) } else { gap }
    }

    /// About how long a new packet would take to be acknowledged.
    pub fn load(&self) -> u64 {
        let window = u64::from(self.window().max(1));
        self.rtt.smoothed().max(1) * (window + 4 * u64::from(self.hotel.in_flight())) / window
    }

    /// When the peer was last heard here.
    pub fn heard_at(&self) -> Nanos {
        self.answered_at.max(self.acks.largest_arrived_at())
    }

    pub fn is_lossy(&self, now: Nanos) -> bool {
        now < self.lossy_until
    }

    /// When the path's silence became an outage, if it has.
    pub fn outage_since(&self, now: Nanos) -> Option<Nanos> {
        let since = self.silent_since.saturating_add(OUTAGE.max(4 * self.rtt.probe_timeout()));
        (self.probes >= 3 && now >= since).then_some(since)
    }

    #[inline]
    pub fn check_in(&mut self, packet: SentPacket) {
        self.silent_since = self.silent_since.min(packet.sent_at);
        // A trickle of new data must not put off the probing of a silent path.
        if self.probes == 0 {
            self.timer_start = packet.sent_at;
        }
        if packet.chunk_len > 0 {
            self.data_sent_at = packet.sent_at;
        }
        self.hotel.check_in(packet);
    }

    /// A chunk has come whose sender had `behind` earlier packets out.
    #[inline]
    pub fn note_peer_flight(&mut self, behind: u16) {
        self.peer_flight = behind.saturating_add(1).max(self.peer_flight - self.peer_flight.div_ceil(32));
    }

    pub fn note_probe(&mut self, now: Nanos) {
        (self.probe_due, self.probes, self.timer_start) = (false, self.probes.saturating_add(1), now);
    }

    /// The rail is full. A probe that cannot leave spends a number, which starts the clock of silence.
    pub fn note_jam(&mut self, now: Nanos) {
        if self.probe_due && self.chosen && self.hotel.is_empty() {
            let (kind, is_ect) = (Kind::Segment, false);
            self.check_in(SentPacket {
                kind,
                sent_at: now,
                offset: 0,
                chunk_len: 0,
                size: 0,
                is_ect,
                place_in_run: 1,
            });
        }
    }

    /// When to probe, if something here is unacknowledged.
    pub fn probe_at(&self) -> Nanos {
        if self.hotel.is_empty() {
            return NEVER;
        }
        // Where loss is common and replies are prompt, a wasted probe costs less than a late one.
        let is_eager = self.acks_ride_on_replies && self.is_lossy(self.timer_start);
        let timeout = if is_eager { self.rtt.reply_timeout() } else { self.rtt.probe_timeout() };
        let silence = self.timer_start.saturating_sub(self.silent_since);
        let slowest = (silence / 8).clamp(FAST_PROBES, SLOWEST_PROBES).max(timeout);
        let interval = (timeout << self.probes.min(16)).min(slowest);
        if self.probes == 0 {
            return self.timer_start + interval.max(self.crowd_delay());
        }
        // In a crowd, probes would soon fill a paused peer's socket.
        let steep = (silence * (self.senders() / CROWD).min(3)).min(SLOWEST_PROBES);
        self.timer_start + self.spaced(interval.max(self.jittered(steep)))
    }

    /// About how many paths send to the peer's rail. One that has yet to answer counts as crowded.
    fn senders(&self) -> u64 {
        if self.health == Health::Unproven { CROWD } else { 1 << self.crowd.min(20) }
    }

    /// `interval`, or more where the peer has so many senders that it would bury it.
    pub fn spaced(&self, interval: Nanos) -> Nanos {
        interval
            .max(self.jittered((self.senders() * CROWD_SPACING).min(SLOWEST_PROBES)))
            .max(self.crowd_delay())
    }

    /// How long a crowded peer may take to answer. Probing it sooner would take the little time that it has.
    fn crowd_delay(&self) -> Nanos {
        if self.senders() < CROWD {
            0
        } else {
            (2 * self.rtt.peak_peer_delay(self.timer_start)).min(SLOWEST_PROBES)
        }
    }

    /// From a quarter of `interval` to all of it, so that those who fell silent together do not probe together.
    pub fn jittered(&self, interval: Nanos) -> Nanos {
        interval - interval / 1024 * 3 * Nanos::from(self.spread)
    }

    /// When the oldest packet will have been overtaken for too long.
    pub fn loss_at(&self) -> Nanos {
        match self.hotel.oldest() {
            Some((number, _)) if number >= self.largest_acked => NEVER,
            Some((_, packet)) if packet.sent_at < self.reordering_until => {
                packet.sent_at + self.rtt.smoothed() + self.rtt.probe_timeout()
            }
            // On a path that keeps order, a hole is a loss.
            Some(_) => 0,
            None => NEVER,
        }
    }

    /// `None` if the ACK names a packet that was never sent.
    pub fn on_ack(
        &mut self,
        ack: &Ack<'_>,
        at: Nanos,
        known_bad: Features,
        lost: impl FnMut(Range<u64>),
    ) -> Option<Outcome> {
        let largest = expand_number(ack.largest, self.hotel.next_number());
        if largest >= self.hotel.next_number() {
            return None;
        }
        if ack.reordered {
            self.reordering_until = at + MEMORY;
        }
        let mut feedback = Feedback {
            was_limited: self.hotel.in_flight() >= self.congestion.window() / 2,
            peer_flight: u32::from(self.peer_flight) * self.cost.of(self.mtu.size()),
            ..Feedback::default()
        };
        let mut outcome = Outcome { answered: largest > self.largest_acked, ..Outcome::default() };
        let was_out = outcome.answered && self.outage_since(at).is_some();
        if largest >= self.largest_acked {
            (self.credit, self.crowd) = (ack.credit, ack.crowd);
            feedback.marked = std::mem::replace(&mut self.marks, ack.marks) != ack.marks;
        }
        if outcome.answered {
            // A delay that overflowed its field makes the sample worthless.
            if let Some(packet) = self.hotel.get(largest).filter(|_| ack.delay != u32::MAX) {
                let one_way = ack.arrived_at.wrapping_sub(packet.sent_at as u32);
                self.rtt.sample(at.saturating_sub(packet.sent_at), ack.delay.into(), one_way, at);
            }
            (self.largest_acked, self.answered_at, self.probes) = (largest, at, 0);
            (self.timer_start, self.unaffordable_until) = (self.timer_start.max(at), 0);
        }
        let (mut largest_delivered, mut evidence) = (0, Evidence::default());
        for numbers in ack.ranges(largest) {
            self.hotel.check_out(numbers, |packet| {
                feedback.acked += self.cost.of(packet.size);
                feedback.acked_packets += 1;
                outcome.delivered_data |= packet.chunk_len > 0;
                largest_delivered = largest_delivered.max(packet.size);
                evidence.note_delivered(&packet);
                if packet.is_size_probe() {
                    self.mtu.probe_passed(packet.size);
                }
            });
        }
        let largest_lost = self.evict_overtaken(at, &mut feedback, &mut evidence, &mut outcome, lost);
        self.mtu.watch_for_black_hole(largest_delivered, largest_lost);
        self.judge_features(&evidence, known_bad, &mut outcome, at);
        if was_out && feedback.lost_packets > 0 {
            self.congestion.restart(self.hotel.next_number());
        }
        if outcome.answered {
            // Probes that are still on their way have done their job, and must not bring on more.
            while self.hotel.oldest().is_some_and(|(_, packet)| packet.is_bare_probe()) {
                self.evict(1, |_| {});
            }
            self.silent_since = if self.hotel.is_empty() { NEVER } else { at };
        }
        Some(outcome)
    }

    pub fn on_loss_timer(
        &mut self,
        now: Nanos,
        known_bad: Features,
        lost: impl FnMut(Range<u64>),
    ) -> Outcome {
        let (mut evidence, mut outcome) = Default::default();
        let largest_lost =
            self.evict_overtaken(now, &mut Feedback::default(), &mut evidence, &mut outcome, lost);
        self.mtu.watch_for_black_hole(0, largest_lost);
        self.judge_features(&evidence, known_bad, &mut outcome, now);
        outcome
    }

    #[inline]
    fn judge_features(&mut self, seen: &Evidence, known_bad: Features, outcome: &mut Outcome, now: Nanos) {
        outcome.dropped = self.trials.judge(seen, self.mtu.size(), known_bad, now);
        // Those losses were not congestion.
        if outcome.dropped != Features::default() {
            self.congestion = Congestion::new(self.cost.of(ETHERNET_PACKET));
        }
    }

    /// Judges packets lost, and tells congestion control. Returns the largest lost data packet's size.
    fn evict_overtaken(
        &mut self,
        now: Nanos,
        feedback: &mut Feedback,
        evidence: &mut Evidence,
        outcome: &mut Outcome,
        mut lost: impl FnMut(Range<u64>),
    ) -> u16 {
        let (mut run, mut largest_lost) = (0, 0);
        while let Some((number, &packet)) = self.hotel.oldest().filter(|_| self.loss_at() <= now) {
            self.hotel.check_out(number..number + 1, |_| {});
            outcome.found_loss |= !packet.is_size_probe();
            if packet.is_size_probe() {
                outcome.settled_small |= self.mtu.probe_lost(packet.size, now);
            } else if packet.chunk_len > 0 {
                lost(packet.chunk());
                evidence.note_lost(&packet);
                run = if feedback.newest_lost + 1 == number { run + 1 } else { 1 };
                feedback.longest_lost_run = feedback.longest_lost_run.max(run);
                (feedback.newest_lost, feedback.lost_packets) = (number, feedback.lost_packets + 1);
                (largest_lost, self.lossy_until) = (largest_lost.max(packet.size), now + MEMORY);
            }
        }
        let numbers = self.largest_acked..self.hotel.next_number();
        outcome.cut_window = self.congestion.update(feedback, &self.rtt, numbers, now);
        largest_lost
    }

    /// Gives up on the oldest `count` numbers without drawing conclusions.
    pub fn evict(&mut self, count: u16, mut lost: impl FnMut(Range<u64>)) {
        let oldest = self.hotel.next_number() - u64::from(self.hotel.span());
        self.hotel.check_out(oldest..oldest + u64::from(count), |packet| {
            if packet.is_size_probe() { self.mtu.abandon_probe() } else { lost(packet.chunk()) }
        });
    }

    /// Takes the path out of use until it answers again.
    pub fn mark_down(&mut self, lost: impl FnMut(Range<u64>)) {
        self.evict(u16::MAX, lost);
        self.congestion.restart(self.hotel.next_number());
        (self.health, self.probe_due) = (Health::Down, true);
    }
}
