//! When a path that hears nothing probes, and from which port.

use super::{Health, Path};
use crate::protocol::credit::CROWD;
use crate::protocol::hotel::SentPacket;
use crate::time::{Duration, Instant, NEVER, micros, millis, seconds};

/// Probes back off to this, and further only as a share of the silence so far.
const FAST_PROBES: Duration = millis(4);
pub const SLOWEST_PROBES: Duration = millis(250);
/// Repeated probes are this far apart for each path that sends to the peer's rail. So however many wait
/// for a slow host, they soon send it only some 60,000 probes a second together.
const CROWD_SPACING: Duration = micros(25);
/// A silence this long is an outage, not a lost packet.
const OUTAGE: Duration = millis(15);
/// After a silence this long the port's route may be dead, so other ports are tried.
const DEAD_ROUTE: Duration = millis(8);
/// Each port costs a socket, and a peer that is only slow looks as silent. So only so many are tried at first.
const FIRST_PORTS: u8 = 8;
const ALL_PORTS_AFTER: Duration = seconds(1);

/// The port for one more try, `silence` after the last answer. A firewall may pass only the port that
/// receives, or the fault may have passed. So of each four tries one is from that port, and one from the usual one.
fn try_port(tries: &mut u8, usual: u8, ports: u8, silence: Duration) -> u8 {
    *tries = tries.wrapping_add(1);
    let others = if silence < ALL_PORTS_AFTER { ports.min(FIRST_PORTS) } else { ports } - 1;
    match *tries % 4 {
        0 => usual,
        1 if usual != 0 => 0,
        _ => (*tries - 1 - *tries / 4).checked_rem(others).map_or(0, |nth| nth + 1),
    }
}

impl Path {
    /// When the path's silence became an outage, if it has.
    pub fn outage_since(&self, now: Instant) -> Option<Instant> {
        let since = || self.silent_since + OUTAGE.max(4 * self.rtt.probe_timeout());
        (self.probes >= 3).then(since).filter(|&since| now >= since)
    }

    pub fn note_probe(&mut self, now: Instant) {
        (self.probe_due, self.probes, self.timer_start) = (false, self.probes.saturating_add(1), now);
    }

    /// The rail is full. A probe that cannot leave spends a number, which starts the clock of silence.
    pub fn note_jam(&mut self, now: Instant) {
        if self.probe_due && self.chosen && self.hotel.is_empty() {
            let port = self.flows.main_port();
            self.hotel.check_in(SentPacket::bare(port, now));
            self.note_sent(port, 0, now);
        }
    }

    /// A probe follows the oldest packet, since only a packet of the same flow can show that to be lost.
    pub fn probe_port(&mut self, now: Instant) -> u8 {
        let oldest = self.hotel.oldest().and_then(|(_, packet)| self.flows.get(packet.port));
        let usual = oldest.map_or(self.flows.main_port(), |flow| flow.port);
        let silence = now - self.silent_since;
        let may_be_dead = match self.health {
            Health::Unproven => self.probes >= 2,
            _ => self.probes >= 3 && silence >= DEAD_ROUTE,
        };
        if may_be_dead { try_port(&mut self.probe_tries, usual, self.flows.ports(), silence) } else { usual }
    }

    /// Where a packet that only answers leaves from.
    #[inline]
    pub fn reply_port(&self) -> u8 {
        self.reply_port.unwrap_or_else(|| self.flows.main_port())
    }

    /// A probe has come, and has been recorded. If the peer has not heard our answers, their route may be dead.
    pub fn check_reply_port(&mut self, arrived_at: Instant) {
        if let Some(silence) = self.acks.unheard_for(arrived_at) {
            self.reply_port =
                Some(try_port(&mut self.reply_tries, self.flows.main_port(), self.flows.ports(), silence));
        }
    }

    /// When to probe, if something here is unacknowledged.
    pub fn probe_at(&self) -> Instant {
        if self.hotel.is_empty() {
            return NEVER;
        }
        // Where loss is common and replies are prompt, a wasted probe costs less than a late one.
        let is_eager = self.acks_ride_on_replies && self.is_lossy(self.timer_start);
        let timeout = if is_eager { self.rtt.reply_timeout() } else { self.rtt.probe_timeout() };
        let silence = self.timer_start - self.silent_since;
        let slowest = (silence / 8).clamp(FAST_PROBES, SLOWEST_PROBES).max(timeout);
        let interval = (timeout << self.probes.into()).min(slowest);
        if self.probes == 0 {
            return self.timer_start + interval.max(self.crowd_delay());
        }
        // In a crowd, probes would soon fill a paused peer's socket.
        let steep = (silence * (self.senders() / CROWD).min(3)).min(SLOWEST_PROBES);
        self.timer_start + self.spaced(interval.max(self.jittered(steep)))
    }

    /// About how many paths send to the peer's rail. One that has yet to answer counts as crowded.
    pub(super) fn senders(&self) -> u64 {
        if self.health == Health::Unproven { CROWD } else { 1 << self.crowd.min(20) }
    }

    /// `interval`, or more where the peer has so many senders that it would bury it.
    pub fn spaced(&self, interval: Duration) -> Duration {
        interval
            .max(self.jittered((self.senders() * CROWD_SPACING).min(SLOWEST_PROBES)))
            .max(self.crowd_delay())
    }

    /// How long a crowded peer may take to answer. Probing it sooner would take the little time that it has.
    fn crowd_delay(&self) -> Duration {
        if self.senders() < CROWD {
            Duration::ZERO
        } else {
            (2 * self.rtt.peak_peer_delay(self.timer_start)).min(SLOWEST_PROBES)
        }
    }

    /// From a quarter of `interval` to all of it, so that those who fell silent together do not probe together.
    pub fn jittered(&self, interval: Duration) -> Duration {
        interval - interval / 1024 * 3 * u64::from(self.spread)
    }
}
