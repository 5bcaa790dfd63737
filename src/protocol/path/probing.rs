//! When a path that hears nothing probes, and from which port (rules L4 to L7, and F5).

use crate::time::{Duration, Instant, LONG_AGO, NEVER, micros, millis, seconds};

/// Probes back off to this, and further only as a share of the silence so far.
const FAST_PROBES: Duration = millis(4);
/// About as long as TCP waits.
pub const SLOWEST_PROBES: Duration = millis(250);
/// With this many senders a rail counts as crowded.
const CROWD: u64 = 16;
/// Repeated probes are this far apart for each path that sends to the peer's rail. So however many wait
/// for a slow host, they soon send it only some 60,000 probes a second together.
const CROWD_SPACING: Duration = micros(25);
/// A silence of so many probes and this long is an outage, not a lost packet. After half as long other ports are tried.
const OUTAGE_PROBES: u8 = 3;
const OUTAGE: Duration = millis(15);
/// Each port costs a socket, and a peer that is only slow looks as silent. So only so many are tried at first.
const FIRST_PORTS: u8 = 8;
const ALL_PORTS_AFTER: Duration = seconds(1);

/// Counts the tries to get round a route that may be dead.
#[derive(Default)]
pub struct PortSearch(u8);

impl PortSearch {
    /// The port for one more, `silence` after the last answer. A firewall may pass only the port that
    /// receives, or the fault may have passed. So of each four tries one is from that port, and one from the usual one.
    pub fn next(&mut self, usual: u8, ports: u8, silence: Duration) -> u8 {
        self.0 = self.0.wrapping_add(1);
        let others = if silence < ALL_PORTS_AFTER { ports.min(FIRST_PORTS) } else { ports } - 1;
        match self.0 % 4 {
            0 => usual,
            1 if usual != 0 => 0,
            _ => (self.0 - 1 - self.0 / 4).checked_rem(others).map_or(0, |nth| nth + 1),
        }
    }
}

pub struct Prober {
    /// One is to leave as soon as the rail has room.
    pub is_due: bool,
    /// Probes since the last answer.
    pub count: u8,
    /// What the probe timer runs from.
    pub timer_start: Instant,
    /// The budget could not pay for a probe, and is asked again at this time.
    pub unaffordable_until: Instant,
    /// When the last new ACK came.
    pub answered_at: Instant,
    /// When the first packet left that has had no answer since; `NEVER` if none has.
    silent_since: Instant,
    /// About how many paths send to the peer's rail.
    senders: u64,
    /// A random number for this pair of processes.
    jitter: u8,
    search: PortSearch,
}

impl Prober {
    /// A peer that has yet to answer counts as crowded.
    pub fn new(jitter: u8) -> Self {
        Prober {
            is_due: false,
            count: 0,
            timer_start: LONG_AGO,
            unaffordable_until: LONG_AGO,
            answered_at: LONG_AGO,
            silent_since: NEVER,
            senders: CROWD,
            jitter,
            search: PortSearch::default(),
        }
    }

    #[inline]
    pub fn note_sent(&mut self, now: Instant) {
        self.silent_since = self.silent_since.min(now);
        // A trickle of new data must not put off the probing of a silent path.
        if self.count == 0 {
            self.timer_start = now;
        }
    }

    pub fn note_probe(&mut self, now: Instant) {
        (self.is_due, self.count, self.timer_start) = (false, self.count.saturating_add(1), now);
    }

    /// An ACK has named a new packet. `crowd` is its field of that name.
    #[inline]
    pub fn note_answer(&mut self, crowd: u8, is_more_out: bool, at: Instant) {
        (self.answered_at, self.timer_start) = (at, self.timer_start.max(at));
        (self.count, self.search, self.unaffordable_until) = (0, PortSearch::default(), LONG_AGO);
        (self.senders, self.silent_since) = (1 << crowd.min(20), if is_more_out { at } else { NEVER });
    }

    pub fn is_crowded(&self) -> bool {
        self.senders >= CROWD
    }

    /// When the silence became an outage, if it has.
    #[inline]
    pub fn outage_since(&self, timeout: Duration, now: Instant) -> Option<Instant> {
        let since = || self.silent_since + OUTAGE.max(4 * timeout);
        (self.count >= OUTAGE_PROBES).then(since).filter(|&since| now >= since)
    }

    /// The port for the next probe. On a path that has never worked, the third already tries another.
    pub fn port(&mut self, usual: u8, ports: u8, has_worked: bool, now: Instant) -> u8 {
        let silence = now - self.silent_since;
        let may_be_dead =
            if has_worked { self.count >= OUTAGE_PROBES && silence >= OUTAGE / 2 } else { self.count >= 2 };
        if may_be_dead { self.search.next(usual, ports, silence) } else { usual }
    }

    /// When to probe for a packet whose ACK should come within `timeout`.
    #[inline]
    pub fn probe_at(&self, timeout: Duration) -> Instant {
        if self.count == 0 {
            return self.timer_start + timeout;
        }
        let silence = self.timer_start - self.silent_since;
        let slowest = (silence / 8).clamp(FAST_PROBES, SLOWEST_PROBES).max(timeout);
        // In a crowd, probes would soon fill a paused peer's socket.
        let steep = (silence * (self.senders / CROWD).min(3)).min(SLOWEST_PROBES);
        self.timer_start
            + (timeout << self.count.into()).min(slowest).max(self.jittered(steep)).max(self.spacing())
    }

    /// The least time between two packets that the peer has not asked for, lest its senders together bury it.
    pub fn spacing(&self) -> Duration {
        self.jittered((self.senders * CROWD_SPACING).min(SLOWEST_PROBES))
    }

    /// From a quarter of `interval` to all of it, so that those who fell silent together do not probe together.
    fn jittered(&self, interval: Duration) -> Duration {
        interval - interval / 1024 * 3 * u64::from(self.jitter)
    }
}

#[test]
fn new_data_puts_off_only_the_first_probe() {
    let (mut prober, timeout, at) = (Prober::new(0), micros(100), |time| Instant::at(micros(time)));
    [1000, 1050].into_iter().for_each(|time| prober.note_sent(at(time)));
    assert_eq!(prober.probe_at(timeout), at(1150));
    prober.note_probe(at(1150));
    let second = prober.probe_at(timeout);
    prober.note_sent(at(1200));
    assert_eq!(prober.probe_at(timeout), second);
}
