//! A path's congestion window. Loss alone does not shrink it: a drop counts as congestion only when
//! delay, its pattern or its rate says that a queue overflowed. An ECN mark always counts, and so
//! does a long queue.

use std::ops::Range;

use super::rtt::Rtt;
use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis, nanos, seconds};

/// These count full Ethernet frames, whatever the path's packet size. The first lets 64 KiB leave at once.
const INITIAL_FRAMES: u32 = 48;
const MOST_FRAMES: u32 = 2048;
const RESTART_FRAMES: u32 = 8;
const LEAST_FRAMES_AFTER_MARK: u32 = 2;
/// Below one frame the path is paced, down to this part of one. That lets a thousand senders share a port.
const SMALLEST_PART: u32 = 64;

/// Less delay than this can come from the hosts alone.
const HOST_DELAY: Duration = micros(200);
/// A NIC may hold its interrupt back for 256 us, so only more than this is surely a queue.
const QUEUE_THRESHOLD: Duration = micros(300);
/// This much shows a link that is full.
const FULL_LINK: Duration = micros(400);
/// A queue that stands is drained this often, or it would come to be taken for the path's own delay.
const DRAIN_INTERVAL: Duration = seconds(8);
/// Under a delay that may be a queue, a shorter run or a lower rate of loss counts.
const DELAYED_LOSS_RUN: u32 = 2;
const DELAYED_LOSS_RATE: u32 = RATE_ONE / 25;
/// Random loss of 10% makes a run this long once in 100,000 packets; a full queue makes it often.
const CONGESTION_LOSS_RUN: u32 = 5;
/// In parts of `RATE_ONE`.
const CONGESTION_LOSS_RATE: u32 = RATE_ONE / 4;
const RATE_ONE: u32 = 1 << 16;
/// How long growth stays slow after a queue has overflowed.
const SLOW_GROWTH_TIME: Duration = millis(200);
/// The same in round trips, when only the pattern of the losses said so.
const SLOW_GROWTH_ROUNDS: u64 = 8;

/// What one ACK, or one timer, revealed. Sizes are buffer costs, as credit is.
#[derive(Default)]
pub struct Feedback {
    pub acked: u32,
    pub acked_packets: u32,
    pub lost_packets: u32,
    pub longest_lost_run: u32,
    pub newest_lost: u64,
    pub marked: bool,
    /// It brought a round-trip sample.
    pub is_timed: bool,
    /// What the peer has in flight on this path.
    pub peer_flight: u32,
    /// The window held the sender back, so there is reason to grow it.
    pub was_limited: bool,
}

/// The state before a cut for loss, in case the packets were only late.
struct Undo {
    window: u32,
    slow_start_threshold: u32,
    slow_growth_until: Instant,
    /// The packets that the cut answers for. So many of them were judged lost, and have since arrived.
    numbers: Range<u64>,
    lost: u32,
    late: u32,
}

pub struct Congestion {
    /// The buffer cost of a full Ethernet frame.
    frame: u32,
    window: u32,
    /// Doubling ends here.
    slow_start_threshold: u32,
    /// Packets below this number left before the last cut, so they cannot justify another.
    recovery_start: u64,
    slow_growth_until: Instant,
    loss_rate: u32,
    /// The longest outward queue of the last few windows. A flight that starts finds none, however large it is.
    peak_queueing: Duration,
    /// The shortest outward queue of the last round trip, and of this one so far.
    standing: [Duration; 2],
    /// This round ends when that packet is acknowledged.
    round_end: u64,
    drain_at: Instant,
    /// Little may be in flight for the rest of this round.
    is_draining: bool,
    undo: Option<Undo>,
}

impl Congestion {
    pub fn new(frame: u32) -> Self {
        let (window, slow_start_threshold) = (INITIAL_FRAMES * frame, MOST_FRAMES * frame);
        Congestion {
            frame,
            window,
            slow_start_threshold,
            recovery_start: 0,
            slow_growth_until: LONG_AGO,
            loss_rate: 0,
            peak_queueing: Duration::ZERO,
            standing: [Duration::ZERO; 2],
            round_end: 0,
            drain_at: NEVER,
            is_draining: false,
            undo: None,
        }
    }

    /// The pause between packets that a window of less than one frame calls for.
    #[inline]
    pub fn pacing_gap(&self, window: u32, rtt: &Rtt) -> Duration {
        let frame = self.frame;
        if window >= frame {
            Duration::ZERO
        } else {
            rtt.total() * u64::from(frame) / u64::from(window.max(frame / SMALLEST_PART))
        }
    }

    pub fn window(&self) -> u32 {
        if self.is_draining { self.window.min(RESTART_FRAMES * self.frame) } else { self.window }
    }

    pub fn fills_link(&self) -> bool {
        self.peak_queueing > FULL_LINK
    }

    /// `numbers` runs from the largest acknowledged to the next to be sent. Returns whether it cut.
    #[inline]
    pub fn update(&mut self, feedback: &Feedback, rtt: &Rtt, numbers: Range<u64>, now: Instant) -> bool {
        // Light traffic on a calm path changes nothing, and its replies wait for this.
        let is_calm =
            rtt.latest_outward_queueing().max(self.peak_queueing).max(self.standing[0]) < HOST_DELAY;
        let is_clean = self.loss_rate == 0 && feedback.lost_packets == 0 && !feedback.marked;
        (feedback.was_limited || !is_calm || !is_clean) && self.respond(feedback, rtt, numbers, now)
    }

    #[inline(never)]
    fn respond(&mut self, feedback: &Feedback, rtt: &Rtt, numbers: Range<u64>, now: Instant) -> bool {
        self.track_loss_rate(feedback);
        self.track_peak_queueing(feedback, rtt);
        if feedback.is_timed {
            self.track_standing_queue(rtt, &numbers, now);
        }
        let (queueing, threshold) = (rtt.outward_queueing(), queue_threshold(rtt));
        let is_delayed = queueing > HOST_DELAY.max(rtt.base() / 4);
        let lost = feedback.lost_packets > 0 && feedback.newest_lost >= self.recovery_start;
        let marked = feedback.marked && numbers.start >= self.recovery_start;
        let standing = queueing.min(self.standing[0]);
        let overflowed = standing > 2 * threshold
            || feedback.longest_lost_run >= DELAYED_LOSS_RUN
            || self.loss_rate > DELAYED_LOSS_RATE;
        let (floor, slow_growth_time) = if is_delayed && (marked || (lost && overflowed)) {
            (self.frame / SMALLEST_PART, SLOW_GROWTH_TIME)
        } else if lost && standing > threshold && self.window > INITIAL_FRAMES * self.frame && !marked {
            // The two NICs together could still explain this much delay.
            (INITIAL_FRAMES * self.frame, SLOW_GROWTH_TIME)
        } else if marked {
            // With no queue to drain, pacing would only leave the link idle.
            ((LEAST_FRAMES_AFTER_MARK * self.frame).min(self.window), SLOW_GROWTH_TIME)
        } else if lost
            && (feedback.longest_lost_run >= CONGESTION_LOSS_RUN || self.loss_rate > CONGESTION_LOSS_RATE)
        {
            ((RESTART_FRAMES * self.frame).min(self.window), SLOW_GROWTH_ROUNDS * rtt.total())
        } else {
            if let Some(undo) = self.undo.as_mut().filter(|undo| undo.numbers.contains(&feedback.newest_lost))
            {
                undo.lost += feedback.lost_packets;
            }
            if feedback.was_limited && numbers.start >= self.recovery_start && !self.is_draining {
                self.grow(feedback, queueing > threshold, rtt, now);
            }
            return false;
        };
        let Congestion { window, slow_start_threshold, slow_growth_until, .. } = *self;
        let (answered_for, lost) = (self.recovery_start..numbers.end, feedback.lost_packets);
        let undo =
            Undo { window, slow_start_threshold, slow_growth_until, numbers: answered_for, lost, late: 0 };
        self.undo = (!marked).then_some(undo);
        // Heavy loss means that the window is far too large, not a little.
        let cut = match feedback.lost_packets > feedback.acked_packets {
            true => window / 2,
            false if is_delayed && !marked => self.without_queue(queueing, rtt),
            false => window / 10 * 7,
        };
        self.window = cut.max(floor);
        (self.slow_start_threshold, self.recovery_start) = (self.window, numbers.end);
        self.slow_growth_until = self.slow_growth_until.max(now + slow_growth_time);
        true
    }

    /// The window at which the queue would be shorter by `excess`, but 70% of this one at least.
    fn without_queue(&self, excess: Duration, rtt: &Rtt) -> u32 {
        let round = (rtt.base() + rtt.queueing()).max(excess).max(nanos(1));
        (self.window - (u64::from(self.window) * excess / round) as u32).max(self.window / 10 * 7)
    }

    /// `late` were judged lost, and have arrived. Takes the last cut back, and returns true, if most of its losses have.
    pub fn pardon(&mut self, late: Range<u64>) -> bool {
        let is_needless = |undo: &mut Undo| {
            undo.late += if undo.numbers.contains(&late.start) { (late.end - late.start) as u32 } else { 0 };
            2 * undo.late > undo.lost
        };
        let Some(undo) = self.undo.take_if(is_needless) else { return false };
        (self.window, self.slow_start_threshold) = (self.window.max(undo.window), undo.slow_start_threshold);
        (self.slow_growth_until, self.loss_rate) = (undo.slow_growth_until, 0);
        true
    }

    /// A queue that lasts a whole round trip only delays other traffic, so the window gives up what keeps it long.
    fn track_standing_queue(&mut self, rtt: &Rtt, numbers: &Range<u64>, now: Instant) {
        self.standing[1] = self.standing[1].min(rtt.latest_outward_queueing());
        if numbers.start < self.round_end {
            return;
        }
        let standing = self.standing[1];
        (self.standing, self.round_end) = ([standing, Duration::MAX], numbers.end);
        self.is_draining = standing > HOST_DELAY && now >= self.drain_at;
        if standing > HOST_DELAY && (self.is_draining || self.drain_at == NEVER) {
            self.drain_at = now + DRAIN_INTERVAL;
        }
        // A flow that heeds only loss keeps any queue long. The floor leaves us something beside it.
        let floor = INITIAL_FRAMES * self.frame;
        let excess = standing - queue_target(rtt);
        if !excess.is_zero() && self.window > floor {
            self.window = self.without_queue(excess, rtt).max(floor);
            self.slow_start_threshold = self.slow_start_threshold.min(self.window);
        }
    }

    /// It fades by an eighth with each window, and is capped so that a host's pause is soon forgotten.
    fn track_peak_queueing(&mut self, feedback: &Feedback, rtt: &Rtt) {
        let faded = nanos(
            (self.peak_queueing.as_nanos() * u64::from(feedback.acked.min(self.window)))
                .div_ceil(8 * u64::from(self.window)),
        );
        self.peak_queueing =
            rtt.outward_queueing().min(6 * queue_threshold(rtt)).max(self.peak_queueing - faded);
    }

    /// A moving average over about 128 packets.
    fn track_loss_rate(&mut self, feedback: &Feedback) {
        let packets = feedback.acked_packets + feedback.lost_packets;
        if let Some(rate) = (feedback.lost_packets * RATE_ONE).checked_div(packets) {
            let weight = packets.min(64);
            self.loss_rate = (self.loss_rate * (128 - weight) + rate * weight) / 128;
        }
    }

    fn grow(
        &mut self,
        &Feedback { acked, peer_flight, .. }: &Feedback,
        is_queued: bool,
        rtt: &Rtt,
        now: Instant,
    ) {
        if is_queued {
            self.slow_start_threshold = self.slow_start_threshold.min(self.window);
        }
        // Our ACKs wait behind the peer's flight, and a smaller one of ours leaves the way out idle meanwhile.
        if !is_queued && self.window < peer_flight && rtt.queueing() > rtt.outward_queueing() + HOST_DELAY {
            self.window = peer_flight.min(self.window + acked).min(MOST_FRAMES * self.frame);
            return;
        }
        let each_round = match (now < self.slow_growth_until, is_queued) {
            _ if self.window < self.slow_start_threshold => self.window,
            _ if self.peak_queueing > queue_target(rtt) * 4 / 3
                && self.window >= INITIAL_FRAMES * self.frame =>
            {
                0
            }
            (false, false) => self.window / 4,
            // A short queue keeps the link busy through the hosts' own pauses.
            (false, true) => self.window / 16,
            (true, false) => (self.window / 32).max((self.frame / 3).min(self.window / 12)),
            // Far below TCP's one packet, since each overflow costs a whole batch.
            (true, true) => (self.window / 256).max((self.frame / 8).min(self.window / 16)),
        };
        let step = u64::from(each_round) * u64::from(acked.min(self.window)) / u64::from(self.window);
        self.window = (self.window + step as u32).min(MOST_FRAMES * self.frame);
    }

    /// After an outage nothing is known of the path, and every sender comes back at once.
    pub fn restart(&mut self, next_number: u64) {
        self.slow_start_threshold = self.slow_start_threshold.max(self.window / 2);
        self.window = self.window.min(RESTART_FRAMES * self.frame);
        (self.recovery_start, self.loss_rate, self.undo) = (next_number, 0, None);
    }
}

/// The longest queue that may stand. Growth stops a third above it. ACKs that queue too come in
/// clumps, and it takes a longer queue to keep the link busy between them.
fn queue_target(rtt: &Rtt) -> Duration {
    let is_two_way = rtt.queueing() > rtt.outward_queueing() + HOST_DELAY;
    queue_threshold(rtt) * if is_two_way { 5 } else { 3 } / 2
}

/// A path counts as queued from this delay on.
fn queue_threshold(rtt: &Rtt) -> Duration {
    QUEUE_THRESHOLD.max(rtt.base() / 4)
}
