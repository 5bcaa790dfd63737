//! The judge of the delivery promise: each fragment arrives once, whole and in order for its peer,
//! each operation completes once, or the failure is reported.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;
use seqlane::protocol::Failure;
use seqlane::time::Instant;

use crate::memory::Buffer;
use crate::one_sided::{Operation, Region};

/// A way in which the protocol broke its promise.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Violation(pub String);

/// A message that reached its handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Delivery {
    pub from: usize,
    pub to: usize,
    pub len: usize,
    pub sent_at: Instant,
    pub at: Instant,
}

/// `host` was told that nothing more will pass to or from `peer`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub host: usize,
    pub peer: usize,
    pub at: Instant,
    pub failure: Failure,
    pub report: String,
}

struct Message {
    serial: u64,
    len: usize,
    sent_at: Instant,
}

/// A send or a one-sided operation that has not completed.
pub struct Unfinished {
    pub from: usize,
    pub to: usize,
    pub memory: Buffer,
    /// With the key of its region.
    pub operation: Option<(u64, Operation)>,
}

#[derive(Default)]
pub struct Ledger {
    pub deliveries: Vec<Delivery>,
    pub endings: Vec<Ending>,
    /// The results of one-sided operations, in the order of their completion.
    pub results: Vec<Result<u64, Failure>>,
    pub regions: BTreeMap<u64, Region>,
    pub unfinished: BTreeMap<u64, Unfinished>,
    /// Hosts that were killed, or whose close said that it abandoned data.
    pub excused: BTreeSet<usize>,
    pub violation: Option<Violation>,
    /// The hosts and peers of `endings`.
    told: BTreeSet<(usize, usize)>,
    undelivered: FxHashMap<(usize, usize), VecDeque<Message>>,
    serial: u64,
}

impl Ledger {
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Keeps the first violation, since later ones usually follow from it.
    pub fn violate(&mut self, what: String) {
        self.violation.get_or_insert(Violation(what));
    }

    pub fn sent(&mut self, from: usize, to: usize, serial: u64, len: usize, sent_at: Instant) {
        self.undelivered.entry((from, to)).or_default().push_back(Message { serial, len, sent_at });
    }

    pub fn delivered(&mut self, from: usize, to: usize, tag: u8, data: &[u8], at: Instant) {
        let next = self.undelivered.get_mut(&(from, to)).and_then(VecDeque::pop_front);
        let is_this = |next: &Message| {
            tag == next.serial as u8 && data == Buffer::payload(next.serial, next.len).bytes()
        };
        match next.filter(is_this) {
            Some(Message { len, sent_at, .. }) => {
                self.deliveries.push(Delivery { from, to, len, sent_at, at })
            }
            None => {
                self.violate(format!("host {to} got {} bytes that host {from} did not send next", data.len()))
            }
        }
    }

    pub fn completed(&mut self, serial: u64, result: Result<u64, Failure>) {
        let Some(Unfinished { from, to, memory, operation }) = self.unfinished.remove(&serial) else {
            return self.violate(format!("operation {serial} completed twice"));
        };
        if let Some((key, operation)) = operation {
            self.results.push(result);
            if !self.regions.get_mut(&key).is_some_and(|region| region.complete(operation, &memory, result)) {
                self.violate(format!("{operation:?} from host {from} to host {to} wrongly gave {result:?}"));
            }
        }
        if !memory.poison() {
            self.violate(format!("host {from} still holds the memory of a completed operation"));
        }
    }

    pub fn ended(&mut self, ending: Ending) {
        if !self.told.insert((ending.host, ending.peer))
            || matches!(ending.failure, Failure::Corrupt | Failure::NoMemory)
        {
            self.violate(format!("host {} was wrongly told: {}", ending.host, ending.report));
        }
        self.endings.push(ending);
    }

    pub fn killed(&mut self, host: usize) {
        self.excused.insert(host);
        self.unfinished.retain(|_, unfinished| {
            if let Some((key, operation)) = unfinished.operation.filter(|_| unfinished.from == host) {
                self.regions.entry(key).and_modify(|region| region.abandon(operation));
            }
            unfinished.from != host
        });
    }

    /// The checks that hold once nothing more will happen.
    pub fn audit(&mut self) -> Result<(), Violation> {
        self.violation.clone().map_or(Ok(()), Err)?;
        if let Some(Unfinished { from, to, .. }) = self.unfinished.values().next() {
            return Err(Violation(format!("an operation from host {from} to host {to} never completed")));
        }
        for (&(from, to), messages) in self.undelivered.iter().filter(|(_, messages)| !messages.is_empty()) {
            if !self.excused.contains(&from) && !self.told.contains(&(from, to)) {
                let count = messages.len();
                return Err(Violation(format!(
                    "{count} messages from host {from} to host {to} vanished unreported"
                )));
            }
        }
        for region in self.regions.values_mut() {
            if !region.matches_model() {
                let Region { origin, target, .. } = region;
                return Err(Violation(format!(
                    "host {target}'s region differs from what host {origin} wrote"
                )));
            }
        }
        Ok(())
    }
}
