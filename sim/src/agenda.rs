//! The virtual clock, and what is due to happen.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use seqlane::time::Instant;

use crate::network::Packet;
use crate::tcp::EndId;

pub enum Due {
    /// A host hands over a packet that it made ahead of the world's time.
    Departure(Box<Packet>),
    /// A packet reaches a port.
    Arrival(usize, Box<Packet>),
    /// A host's process looks for work.
    Run(usize),
    /// A host's kernel looks at a connection's timer.
    Timeout(usize, EndId),
}

struct Entry {
    at: Instant,
    /// Breaks ties, first come first served.
    serial: u64,
    due: Due,
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.at, other.serial).cmp(&(self.at, self.serial))
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl Eq for Entry {}

#[derive(Default)]
pub struct Agenda {
    pub now: Instant,
    entries: BinaryHeap<Entry>,
    serial: u64,
}

impl Agenda {
    pub fn add(&mut self, at: Instant, due: Due) {
        self.serial += 1;
        self.entries.push(Entry { at, serial: self.serial, due });
    }

    /// Moves the clock to the next entry, unless that is after `limit`.
    pub fn next(&mut self, limit: Instant) -> Option<Due> {
        self.entries.peek().filter(|entry| entry.at <= limit)?;
        let entry = self.entries.pop()?;
        self.now = entry.at;
        Some(entry.due)
    }

    pub fn has_packets(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.due, Due::Departure(_) | Due::Arrival(..)))
    }
}
