//! The congestion controller (rules C1 to C6). Like Swift, it holds the queue at a target delay. Unlike Swift and
//! CUBIC, it does not take each loss for congestion, since on a lossy network that would cost most of the speed.

use super::controller::{Controller, Feedback};
use super::rtt::Rtt;
use crate::time::{Duration, micros};
use crate::wire::PacketNumber;

/// These count full Ethernet frames, whatever the path's packet size. The first lets 64 KiB leave at once.
const INITIAL_FRAMES: u32 = 48;
const MOST_FRAMES: u32 = 2048;
/// With no queue to drain, a smaller window would only leave the link idle.
const FRAMES_WITHOUT_QUEUE: u32 = 4;
/// Behind a queue it may shrink to this part of a frame, which lets a thousand senders share a port.
const SMALLEST_PART: u32 = 64;

/// Less delay than this can come from the hosts alone. A NIC may hold its interrupt back for 256 us, so
/// only half as much again is surely a queue.
pub const HOST_DELAY: Duration = micros(200);
/// Below this loss rate, a few hundred packets have passed since the last loss.
const RARE_LOSS: u32 = Share::ALL / 2048;
/// The losses in a row, and the loss rate, that show an overflow. Random loss of 10% makes a run of five once in
/// 100,000 packets. Under a delay that may be a queue, less will do.
const OVERFLOW: (u32, u32) = (5, Share::ALL / 4);
const OVERFLOW_IF_DELAYED: (u32, u32) = (2, Share::ALL / 25);
/// So many cuts leave a hundredth of the window. If every packet is still marked, the marks mean nothing.
const FUTILE_CUTS: u8 = 13;
/// How long a cut is remembered, and how soon after its first loss an overflow shows.
const ROUNDS_OF_CAUTION: u16 = 512;
const ROUNDS_TO_OVERFLOW: u16 = 4;
/// A queue of our own would have fallen to its target in fewer round trips.
const FUTILE_ROUNDS: u8 = 20;
/// After so many more, we find out again whether the rival is still there.
const ROUNDS_OF_RIVALRY: u16 = 2048;

/// A moving average of the share of packets that met some fate.
#[derive(Default)]
struct Share(u32);

impl Share {
    const ALL: u32 = 1 << 16;
    /// In packets. One ACK counts for half of that at most.
    const MEMORY: u32 = 128;

    fn sample(&mut self, some: u32, all: u32) {
        if let Some(share) = (some.min(all) * Self::ALL).checked_div(all) {
            let weight = all.min(Self::MEMORY / 2);
            self.0 = (self.0 * (Self::MEMORY - weight) + share * weight) / Self::MEMORY;
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Round {
    /// It ends when this packet is acknowledged.
    end: PacketNumber,
    /// The queue that has stood throughout.
    least_delay: Option<Duration>,
    was_limited: bool,
}

pub struct Congestion {
    frame: u32,
    window: u32,
    /// Doubling ends here.
    slow_start_threshold: u32,
    /// Packets below this number left before the last cut, so they cannot justify another.
    recovery_start: PacketNumber,
    round: Round,
    /// The longest queue of the last few rounds. A flight that starts finds none, however large it is.
    peak_delay: Duration,
    lost: Share,
    /// How many cuts marks have caused since packets last passed without one.
    cuts_for_marks: u8,
    /// How many rounds in a row the queue has stood well above its target.
    futile_rounds: u8,
    /// For so many more rounds the queue is taken for that of a rival which heeds only loss.
    rivalry: u16,
    /// For so many more rounds growth is slow, because of a cut.
    caution: u16,
    /// The same for an overflow on a path that seldom loses packets, and so probably loses them for no other reason.
    contention: u16,
    /// For so many more rounds, losses belong to a series that began after a long time without any.
    fresh_losses: u16,
}

impl Congestion {
    pub fn boxed(frame: u32) -> Box<dyn Controller> {
        Box::new(Congestion {
            frame,
            window: INITIAL_FRAMES * frame,
            slow_start_threshold: u32::MAX,
            recovery_start: PacketNumber::default(),
            round: Round::default(),
            peak_delay: Duration::ZERO,
            lost: Share::default(),
            cuts_for_marks: 0,
            futile_rounds: 0,
            rivalry: 0,
            caution: 0,
            contention: 0,
            fresh_losses: 0,
        })
    }

    /// The window at which the queue would be shorter by `excess`, but 70% of this one at least.
    fn without(&self, excess: Duration, rtt: &Rtt) -> u32 {
        let round_trip = (rtt.base() + rtt.queueing()).max(excess);
        (self.window - (u64::from(self.window) * excess / round_trip) as u32).max(self.window / 10 * 7)
    }

    /// Gives up what keeps the queue above its target. If that does not shorten it, it is a rival's, and we
    /// enter it as a new TCP connection would.
    fn end_round(&mut self, next_number: PacketNumber, rtt: &Rtt) {
        let round = std::mem::replace(&mut self.round, Round { end: next_number, ..Round::default() });
        for rounds in [&mut self.rivalry, &mut self.caution, &mut self.contention, &mut self.fresh_losses] {
            *rounds = rounds.saturating_sub(1);
        }
        self.peak_delay = self.peak_delay * 7 / 8;
        let excess = round.least_delay.unwrap_or_default() - target(rtt);
        let yields = !excess.is_zero() && self.rivalry == 0 && round.was_limited;
        if yields {
            self.window = self.without(excess, rtt).max(self.frame.min(self.window));
            self.slow_start_threshold = self.window;
        }
        self.futile_rounds = if yields && excess > target(rtt) / 6 { self.futile_rounds + 1 } else { 0 };
        if self.futile_rounds == FUTILE_ROUNDS {
            (self.rivalry, self.slow_start_threshold) = (ROUNDS_OF_RIVALRY, u32::MAX);
        }
    }

    /// The queue is shared by loss, so we do as TCP does.
    fn is_contested(&self) -> bool {
        self.rivalry > 0 || (self.contention > 0)
    }

    /// Whether the marks, if there are any, call for a cut.
    fn heeds_marks(&mut self, feedback: &Feedback) -> bool {
        // Under light traffic a receiver looks for only some of them, and a lone packet may be a probe, which gets none.
        if feedback.marked_packets == 0 && feedback.was_limited && feedback.acked_packets > 1 {
            self.cuts_for_marks = 0;
        }
        if feedback.marked_packets == 0
            || feedback.largest_acked < self.recovery_start
            || self.cuts_for_marks > FUTILE_CUTS
        {
            return false;
        }
        self.cuts_for_marks += 1;
        if self.cuts_for_marks > FUTILE_CUTS {
            (self.slow_start_threshold, self.caution) = (u32::MAX, 0);
        }
        self.cuts_for_marks <= FUTILE_CUTS
    }

    /// The window that marks or losses call for, if they show congestion. `is_rare` if losses have been.
    fn cut(&mut self, feedback: &Feedback, is_rare: bool, rtt: &Rtt) -> Option<u32> {
        let is_delayed = rtt.outward_queueing() > HOST_DELAY.max(rtt.base() / 4);
        let (run, share) = if is_delayed { OVERFLOW_IF_DELAYED } else { OVERFLOW };
        let is_lost = feedback.lost_packets > 0 && feedback.newest_lost >= self.recovery_start;
        let has_overflowed = is_lost && (feedback.longest_lost_run >= run || self.lost.0 > share);
        let window = if has_overflowed && feedback.lost_packets > feedback.acked_packets.max(OVERFLOW.0 - 1) {
            self.window / 2
        } else if self.heeds_marks(feedback) || (has_overflowed && !is_delayed) {
            self.window / 10 * 7
        } else if has_overflowed
            || (is_lost && (is_rare || feedback.longest_lost_run > 1) && self.is_contested())
        {
            // Were it only chance, this would still leave the link full.
            self.without(rtt.outward_queueing(), rtt)
        } else {
            return None;
        };
        let floor = if is_delayed { self.frame / SMALLEST_PART } else { FRAMES_WITHOUT_QUEUE * self.frame };
        Some(window.max(floor.min(self.window)))
    }

    /// How much the window grows in a round trip.
    fn growth(&mut self, feedback: &Feedback, rtt: &Rtt) -> u32 {
        let is_queued = rtt.outward_queueing() > surely_a_queue(rtt);
        if rtt.queueing() > surely_a_queue(rtt) && self.rivalry == 0 {
            self.slow_start_threshold = self.slow_start_threshold.min(self.window);
        }
        // TCP's step for a cut to 70%. Many senders with tiny windows must not take so much between them.
        let fair_step = (self.window / 12).clamp(self.frame / 32, self.frame / 2);
        let is_standing = is_queued && self.round.least_delay.is_none_or(|least| least > surely_a_queue(rtt));
        let are_acks_queued = rtt.queueing() > rtt.outward_queueing() + HOST_DELAY;
        let is_large = self.window >= INITIAL_FRAMES * self.frame;
        if self.window < self.slow_start_threshold {
            self.window
        } else if !is_standing && are_acks_queued && self.window < feedback.peer_flight {
            // Our ACKs wait behind the peer's flight, and a smaller one of ours leaves the way out idle meanwhile.
            self.window
        } else if self.is_contested() {
            fair_step
        } else if is_large && self.peak_delay > target(rtt) * 4 / 3 {
            0
        } else if is_queued || self.caution > 0 {
            fair_step.max(self.window / 32)
        } else {
            self.window / 4
        }
    }
}

impl Controller for Congestion {
    fn window(&self) -> u32 {
        self.window
    }

    fn update(&mut self, feedback: &Feedback, rtt: &Rtt) -> bool {
        let is_rare = self.lost.0 < RARE_LOSS;
        if feedback.lost_packets > 0 && is_rare {
            self.fresh_losses = ROUNDS_TO_OVERFLOW;
        }
        self.lost.sample(feedback.lost_packets, feedback.acked_packets + feedback.lost_packets);
        self.round.was_limited |= feedback.was_limited;
        if let Some(delay) = feedback.delay {
            self.round.least_delay = Some(self.round.least_delay.map_or(delay, |least| least.min(delay)));
            // The cap lets a host's pause be soon forgotten.
            self.peak_delay = self.peak_delay.max(rtt.outward_queueing().min(6 * surely_a_queue(rtt)));
            if feedback.largest_acked >= self.round.end {
                self.end_round(feedback.next_number, rtt);
            }
        }
        if let Some(window) = self.cut(feedback, is_rare, rtt) {
            (self.window, self.slow_start_threshold, self.recovery_start) =
                (window, window, feedback.next_number);
            self.caution = ROUNDS_OF_CAUTION;
            if self.fresh_losses > 0 {
                self.contention = ROUNDS_OF_CAUTION;
            }
            return true;
        }
        if feedback.was_limited && feedback.largest_acked >= self.recovery_start {
            let step = u64::from(self.growth(feedback, rtt)) * u64::from(feedback.acked.min(self.window))
                / u64::from(self.window);
            self.window = (self.window + step as u32).min(MOST_FRAMES * self.frame);
        }
        false
    }

    /// Nothing is known of the path any more, and every sender comes back at once.
    fn restart(&mut self, next_number: PacketNumber) {
        self.slow_start_threshold = self.slow_start_threshold.max(self.window / 2);
        self.window = self.window.min(2 * FRAMES_WITHOUT_QUEUE * self.frame);
        (self.recovery_start, self.lost) = (next_number, Share::default());
        (self.caution, self.contention) = (0, 0);
    }
}

fn surely_a_queue(rtt: &Rtt) -> Duration {
    (HOST_DELAY * 3 / 2).max(rtt.base() / 4)
}

/// The longest queue that may stand. It keeps the link busy through the hosts' own pauses.
fn target(rtt: &Rtt) -> Duration {
    surely_a_queue(rtt) * 3 / 2
}

#[test]
fn a_window_grows_only_while_it_limits_its_sender() {
    for (was_limited, frames) in [(false, INITIAL_FRAMES), (true, INITIAL_FRAMES + 10)] {
        let mut congestion = Congestion::boxed(1000);
        congestion.update(
            &Feedback { acked: 10_000, acked_packets: 10, was_limited, ..Feedback::default() },
            &Rtt::default(),
        );
        assert_eq!(congestion.window(), frames * 1000);
    }
}
