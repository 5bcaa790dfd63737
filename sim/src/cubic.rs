//! CUBIC, as RFC 9438 gives it: what most TCP obeys, and so the rival with which our controller must share.

use seqlane::protocol::{Controller, Feedback, Rtt};
use seqlane::time::{Instant, LONG_AGO};
use seqlane::wire::PacketNumber;

const BETA: f64 = 0.7;
const C: f64 = 0.4;
/// The step in a round trip that makes a cut to `BETA` as fast as Reno.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
const INITIAL: f64 = 10.0;
const LEAST: f64 = 2.0;

/// Windows are in frames.
pub struct Cubic {
    frame: f64,
    window: f64,
    slow_start_threshold: f64,
    /// Where the curve is flat, and what Reno's window would be.
    plateau: f64,
    reno: f64,
    cut_at: Instant,
    recovery_start: PacketNumber,
}

impl Cubic {
    pub fn boxed(frame: u32) -> Box<dyn Controller> {
        Box::new(Cubic {
            frame: frame.into(),
            window: INITIAL,
            slow_start_threshold: f64::MAX,
            plateau: 0.0,
            reno: 0.0,
            cut_at: LONG_AGO,
            recovery_start: PacketNumber::default(),
        })
    }

    fn grow(&mut self, acked: f64, rtt: &Rtt, now: Instant) {
        if self.window < self.slow_start_threshold {
            return self.window += acked;
        }
        let time_to_plateau = ((self.plateau - self.slow_start_threshold).max(0.0) / C).cbrt();
        let time = (now + rtt.smoothed() - self.cut_at).as_secs_f64();
        let target =
            (C * (time - time_to_plateau).powi(3) + self.plateau).clamp(self.window, 1.5 * self.window);
        self.reno += if self.reno < self.plateau { ALPHA } else { 1.0 } * acked / self.window;
        self.window = self.reno.max(self.window + (target - self.window) * acked / self.window);
    }
}

impl Controller for Cubic {
    fn window(&self) -> u32 {
        (self.window * self.frame) as u32
    }

    fn update(&mut self, feedback: &Feedback, rtt: &Rtt) -> bool {
        let has_recovered = feedback.largest_acked >= self.recovery_start;
        let is_lost = feedback.lost_packets > 0 && feedback.newest_lost >= self.recovery_start;
        let must_cut = is_lost || (feedback.marked_packets > 0 && has_recovered);
        if must_cut {
            // Fast convergence: a flow that is losing ground makes room.
            self.plateau = self.window * if self.window < self.plateau { (1.0 + BETA) / 2.0 } else { 1.0 };
            self.window = (self.window * BETA).max(LEAST);
            (self.slow_start_threshold, self.reno) = (self.window, self.window);
            (self.cut_at, self.recovery_start) = (feedback.at, feedback.next_number);
        } else if has_recovered && feedback.was_limited {
            self.grow(f64::from(feedback.acked) / self.frame, rtt, feedback.at);
        }
        must_cut
    }

    fn restart(&mut self, next_number: PacketNumber) {
        (self.window, self.recovery_start) = (self.window.min(LEAST), next_number);
    }
}
