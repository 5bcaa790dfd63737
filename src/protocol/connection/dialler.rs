//! When to connect to a peer again, and what the failures say of it.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::link::Ending;
use crate::time::{Duration, Instant, LONG_AGO, millis, seconds};

/// The first and the longest pause after a failure. It doubles each time.
const NEEDED_PAUSES: (Duration, Duration) = (millis(5), millis(250));
const SPARE_PAUSES: (Duration, Duration) = (millis(50), seconds(30));
/// How long the peer's host has to accept. The kernel would repeat a lost opening only after a second.
const CONNECT_TIMES: (Duration, Duration) = (millis(100), millis(1500));
const LIKELY_TRIES: u32 = 4;
/// A process's last packets may be this far behind the first sign that it has gone.
const LAST_WORDS: Duration = millis(100);
/// How long the peer has to show that those signs were wrong.
const LAST_CHANCE: Duration = millis(500);
/// So many may be resets that happened to meet a new connection. An exit gives more in that time.
const CHANCE_SIGNS: usize = 3;
/// An outage jams one connection, and lets no other open. A path that drops large packets jams each at its first.
const JAMS_TO_NARROW: u8 = 3;
/// If this much has got through between two jams, the second is a new outage, or datagrams do the work.
const LARGE_PACKETS_PASS: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Datagrams would do, though more slowly.
    Spare,
    /// Datagrams do not pass, or the peer is silent.
    Needed,
}

/// Why an attempt or a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ended(Ending),
    Unanswered,
    /// The peer closed it, after it had been open.
    Closed,
    /// Something accepted the connection, and then closed it or answered nonsense.
    Disowned,
    /// One of the two processes has no room for it, or it has served its purpose.
    Unwanted,
}

#[derive(Default)]
pub struct Dialler {
    /// That of the pair's latest connection.
    pub generation: u64,
    /// A connection has been open, whichever end made it.
    pub has_connected: bool,
    /// One of ours has been.
    pub has_reached: bool,
    /// Since a connection last proved itself.
    pub failures: u32,
    pub failed_at: Instant,
    pub last_outcome: Option<Outcome>,
    /// The likeliest pairs of rails have all been silent, so every pair is tried.
    pub tries_all: bool,
    /// How many attempts in a row have found the process gone, and since when.
    signs_of_exit: usize,
    signs_since: Instant,
    /// The peer has been heard after such a sign, so they are a firewall's.
    is_firewalled: bool,
    /// How many open connections in a row have timed out, and how much had got through by the last.
    jams: u8,
    moved_at_jam: u64,
}

impl Dialler {
    fn backed_off(&self, (first, longest): (Duration, Duration)) -> Duration {
        (first << self.failures.min(16)).min(longest)
    }

    pub fn retry_at(&self, need: Need) -> Instant {
        let pauses = if need == Need::Needed { NEEDED_PAUSES } else { SPARE_PAUSES };
        // Up to a quarter less. Peers that compete for a descriptor would otherwise keep coming in the same order.
        let pause = self.backed_off(pauses);
        let jitter = FxBuildHasher.hash_one(self.failed_at) % (pause / 4);
        if self.failures == 0 { LONG_AGO } else { self.failed_at + pause - jitter }
    }

    pub fn connect_time(&self) -> Duration {
        self.backed_off(CONNECT_TIMES)
    }

    pub fn is_narrow(&self) -> bool {
        self.jams >= JAMS_TO_NARROW
    }

    /// An open connection has timed out, after `moved` bytes in all between the two. Returns whether that makes the next ones narrow.
    pub fn note_jam(&mut self, moved: u64) -> bool {
        if self.is_narrow() {
            return false;
        }
        let has_carried = moved >= std::mem::replace(&mut self.moved_at_jam, moved) + LARGE_PACKETS_PASS;
        self.jams = if has_carried { 1 } else { self.jams + 1 };
        self.is_narrow()
    }

    pub fn note_open(&mut self, is_ours: bool) {
        (self.has_connected, self.signs_of_exit, self.last_outcome) = (true, 0, None);
        if is_ours {
            (self.has_reached, self.is_firewalled) = (true, false);
        }
    }

    /// The peer was last heard at `heard_at`.
    pub fn note_failure(&mut self, outcome: Outcome, heard_at: Instant, now: Instant) {
        (self.failures, self.failed_at) = (self.failures.saturating_add(1), now);
        self.last_outcome = Some(outcome);
        let is_silent = matches!(outcome, Outcome::Unanswered | Outcome::Ended(Ending::Failed(_)));
        self.tries_all |= is_silent && !self.has_connected && self.failures >= LIKELY_TRIES;
        if self.signs_of_exit > 0 && heard_at > self.signs_since + LAST_WORDS {
            (self.is_firewalled, self.signs_of_exit) = (true, 0);
        }
        // Firewalls refuse too, so that counts only where connections have passed.
        let is_refused = outcome == Outcome::Ended(Ending::Refused) && self.has_connected;
        if self.is_firewalled || !(is_refused || outcome == Outcome::Disowned) {
            self.signs_of_exit = 0;
        } else if self.signs_of_exit == 0 {
            (self.signs_of_exit, self.signs_since) = (1, now);
        } else {
            self.signs_of_exit += 1;
        }
    }

    /// The peer's host has said so on each of the `ways` to it, and has kept saying so.
    pub fn shows_exit(&self, ways: usize) -> bool {
        self.signs_of_exit > ways.max(CHANCE_SIGNS) && self.failed_at >= self.signs_since + LAST_CHANCE
    }
}
