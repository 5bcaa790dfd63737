//! Finds the largest packet that a path carries, by trying. ICMP is not needed, and not trusted.

use crate::time::{Duration, Instant, LONG_AGO, seconds};

/// Every path is taken to carry this much.
pub const SMALLEST_PACKET: u16 = 512;
/// Larger packets gain nothing, and too few of them fit in a small socket buffer.
pub const LARGEST_PACKET: u16 = 16_000;
/// A full Ethernet frame's. It is the likeliest answer when the largest size fails.
pub const ETHERNET_PACKET: u16 = 1472;

const LOSSES_TO_NARROW: u8 = 3;
/// Many more, so that bad luck on a lossy path does not settle on a wrong size.
const LOSSES_TO_SETTLE: u8 = 16;
/// Rounds in which large packets vanished and small ones passed, before the size is doubted.
const STRIKES: u8 = 4;
const RETRY_AFTER: Duration = seconds(30);

pub struct MtuDiscovery {
    proven: u16,
    /// What both ends' interfaces allow.
    ceiling: u16,
    /// The least size thought to fail.
    refused: u16,
    losses: u8,
    probing: bool,
    /// No search before this time.
    settled_until: Instant,
    strikes: u8,
    suspect: u16,
    is_black_holed: bool,
}

impl MtuDiscovery {
    pub fn new(ceiling: u16) -> Self {
        let ceiling = ceiling.clamp(SMALLEST_PACKET, LARGEST_PACKET);
        let (proven, refused) = (SMALLEST_PACKET, ceiling + 1);
        MtuDiscovery {
            proven,
            ceiling,
            refused,
            losses: 0,
            probing: false,
            settled_until: LONG_AGO,
            strikes: 0,
            suspect: 0,
            is_black_holed: false,
        }
    }

    pub fn size(&self) -> u16 {
        self.proven
    }

    pub fn ceiling(&self) -> u16 {
        self.ceiling
    }

    /// Bare probes pass, but data does not even at the smallest size.
    pub fn is_black_holed(&self) -> bool {
        self.is_black_holed
    }

    pub fn wants_probe(&self, now: Instant) -> bool {
        self.proven < self.ceiling && !self.probing && now >= self.settled_until
    }

    /// The size of the probe to send now.
    pub fn start_probe(&mut self) -> u16 {
        self.probing = true;
        if self.refused > self.ceiling {
            self.ceiling
        } else if (self.proven + 1..self.refused).contains(&ETHERNET_PACKET) {
            ETHERNET_PACKET
        } else if self.proven == ETHERNET_PACKET {
            self.proven + 1
        } else {
            (self.proven + self.refused).div_ceil(2)
        }
    }

    pub fn probe_passed(&mut self, size: u16) {
        (self.proven, self.probing, self.losses) = (self.proven.max(size), false, 0);
        if self.refused <= self.proven {
            self.refused = self.ceiling + 1;
        }
    }

    /// Returns whether the search has just ended, below the ceiling.
    pub fn probe_lost(&mut self, size: u16, now: Instant) -> bool {
        (self.probing, self.losses) = (false, self.losses + 1);
        if size > self.proven + 1 && self.losses >= LOSSES_TO_NARROW {
            (self.refused, self.losses) = (size, 0);
        }
        let settled = self.losses >= LOSSES_TO_SETTLE;
        if settled {
            (self.refused, self.losses, self.settled_until) = (self.ceiling + 1, 0, now + RETRY_AFTER);
        }
        settled
    }

    /// The probe's fate will not be known.
    pub fn abandon_probe(&mut self) {
        self.probing = false;
    }

    /// Takes the largest data packets that one ACK showed as arrived and as lost; 0 for none.
    pub fn watch_for_black_hole(&mut self, largest_acked: u16, largest_lost: u16) {
        if (1..=self.proven).contains(&largest_lost) {
            (self.suspect, self.strikes) = (largest_lost, self.strikes + 1);
        }
        self.is_black_holed &= largest_acked < SMALLEST_PACKET;
        if largest_acked >= self.suspect {
            self.strikes = 0;
        } else if self.strikes >= STRIKES {
            self.strikes = 0;
            if self.suspect > SMALLEST_PACKET {
                *self = MtuDiscovery { probing: self.probing, ..MtuDiscovery::new(self.ceiling) };
            } else {
                self.is_black_holed = true;
            }
        }
    }
}
