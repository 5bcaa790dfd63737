//! What was posted and how it ended, judged by what an MPI promises.

use std::ffi::c_int;
use std::sync::LazyLock;

use libfabric_sys::*;

use crate::MIB;

/// Fills a buffer that is the application's, so that the endpoint's use of it shows.
const FILLER: u8 = 0xee;
const GUARD_BYTES: usize = 8;

fn payload(serial: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; 4 * MIB];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    });
    &NOISE[serial * 7919 % 65_521..][..len]
}

/// The messages that a send makes, or that a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// Only a receive may leave it open.
    pub from: Option<usize>,
    pub to: usize,
    /// Absent in `FI_MSG`.
    pub tag: Option<u64>,
    pub ignore: u64,
    pub len: usize,
}

impl Envelope {
    fn takes(&self, message: &Envelope) -> bool {
        let masked = |tag: Option<u64>| tag.map(|tag| tag & !self.ignore);
        self.to == message.to
            && self.from.is_none_or(|from| Some(from) == message.from)
            && masked(self.tag) == masked(message.tag)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send {
        needs_match: bool,
    },
    Receive,
    /// A peek that claims, and then receives what it has found.
    Probe,
}

/// Its index is its context, and for a send also its CQ data.
pub struct Operation {
    pub kind: Kind,
    pub envelope: Envelope,
    pub buffer: Vec<u8>,
    /// 0, or the error.
    pub outcome: Option<c_int>,
    /// A send's receive, or a receive's send.
    pub partner: Option<usize>,
    /// A later receive has had a message that would have suited this one.
    was_passed: bool,
}

impl Operation {
    pub fn is_send(&self) -> bool {
        matches!(self.kind, Kind::Send { .. })
    }

    pub fn host(&self) -> usize {
        self.envelope.from.filter(|_| self.is_send()).unwrap_or(self.envelope.to)
    }

    /// Whether it is between these two, or may be.
    fn joins(&self, one: usize, other: usize) -> bool {
        let Envelope { from, to, .. } = self.envelope;
        [(one, other), (other, one)].iter().any(|&ends| ends == (from.unwrap_or(ends.0), to))
    }
}

/// How a process has ended, unless it was killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Closed { has_finished_sends: bool },
    CloseFailed,
    Aborted,
}

#[derive(Default)]
pub struct Audit {
    /// In the order of posting.
    pub operations: Vec<Operation>,
    pub ends: [Option<End>; 8],
    /// The hosts that were told of a loss by an entry without a context.
    pub warned: Vec<usize>,
    pub refusals: usize,
    pub sleeps: usize,
    pub violation: Option<String>,
}

impl Audit {
    pub fn require(&mut self, condition: bool, otherwise: impl FnOnce() -> String) {
        if !condition {
            self.violation.get_or_insert_with(otherwise);
        }
    }

    pub fn describe(&self, serial: usize) -> String {
        let Operation { kind, envelope, outcome, partner, .. } = &self.operations[serial];
        format!("operation {serial} ({kind:?}, {envelope:?}, outcome {outcome:?}, partner {partner:?})")
    }

    fn require_of(&mut self, serial: usize, condition: bool, otherwise: &str) {
        if !condition && self.violation.is_none() {
            self.violation = Some(format!("{} {otherwise}", self.describe(serial)));
        }
    }

    pub fn post(&mut self, kind: Kind, envelope: Envelope) -> usize {
        let serial = self.operations.len();
        let buffer = match kind {
            Kind::Send { .. } => payload(serial, envelope.len).to_vec(),
            _ => vec![FILLER; envelope.len + GUARD_BYTES],
        };
        self.operations.push(Operation {
            kind,
            envelope,
            buffer,
            outcome: None,
            partner: None,
            was_passed: false,
        });
        serial
    }

    /// An inject has no entry, and ends with the default one.
    pub fn end(&mut self, serial: usize, entry: &fi_cq_err_entry) {
        let operation = &self.operations[serial];
        let (is_first, is_send, was_passed) =
            (operation.outcome.is_none(), operation.is_send(), operation.was_passed);
        self.require_of(serial, is_first, "has ended twice");
        self.require_of(
            serial,
            !was_passed || entry.err != FI_ECANCELED,
            "was passed over for a later receive",
        );
        self.operations[serial].outcome = Some(entry.err);
        if !is_send && entry.flags & FI_REMOTE_CQ_DATA != 0 {
            self.check_message(serial, entry.data as usize, entry);
        } else {
            self.require_of(serial, is_send || entry.err != 0, "has succeeded without a message");
        }
        self.operations[serial].buffer.fill(FILLER);
    }

    fn check_message(&mut self, receive: usize, send: usize, entry: &fi_cq_err_entry) {
        let (wanted, sent) = (self.operations[receive].envelope, self.operations[send].envelope);
        let is_first = self.operations[send].partner.replace(receive).is_none();
        self.operations[receive].partner = Some(send);
        self.require_of(send, is_first, "was delivered twice");
        self.require_of(
            receive,
            wanted.takes(&sent) && entry.tag == sent.tag.unwrap_or(0),
            "has another's message",
        );
        for earlier in &mut self.operations[..receive] {
            earlier.was_passed |=
                earlier.kind == Kind::Receive && earlier.outcome.is_none() && earlier.envelope.takes(&sent);
        }
        if entry.err == 0 || entry.err == FI_ETRUNC as c_int {
            let len = wanted.len.min(sent.len);
            let (placed, rest) = self.operations[receive].buffer.split_at(len);
            let is_whole = placed == payload(send, len) && is_untouched(rest);
            self.require_of(receive, is_whole, "has wrong bytes");
            let is_told = (entry.len, entry.olen, entry.err != 0) == (len, sent.len - len, len < sent.len);
            self.require_of(receive, is_told, "was told a wrong length");
        }
    }

    /// The first operation of a running host that has yet to end, among `which`.
    pub fn unfinished(
        &self,
        runs: impl Fn(usize) -> bool,
        which: impl Fn(&Operation) -> bool,
    ) -> Option<usize> {
        self.operations.iter().position(|it| it.outcome.is_none() && runs(it.host()) && which(it))
    }

    /// The first message that a running host has not received, although its sender believes so.
    pub fn undelivered(&self, runs: impl Fn(usize) -> bool) -> Option<usize> {
        self.operations.iter().position(|send| {
            let (from, to) = (send.host(), send.envelope.to);
            if !send.is_send() || !runs(to) {
                return false;
            }
            let is_believed = match self.ends[from] {
                Some(End::Closed { has_finished_sends: true }) => send.outcome.is_none_or(|error| error == 0),
                Some(End::Closed { .. }) => send.outcome == Some(0),
                _ => runs(from) && send.outcome == Some(0),
            };
            let tells = |it: &Operation| it.host() == from && it.joins(from, to) && is_failure(it.outcome);
            is_believed
                && send.partner.is_none_or(|receive| is_failure(self.operations[receive].outcome))
                && !self.warned.contains(&from)
                && !self.operations.iter().any(tells)
        })
    }

    /// What can be judged only at the end. `may_fail` says whether a host's operations with another may.
    pub fn finish(&mut self, may_fail: impl Fn(usize, usize) -> bool) {
        for serial in 0..self.operations.len() {
            let operation = &self.operations[serial];
            let Envelope { from, to, .. } = self.operations
                [operation.partner.filter(|_| !operation.is_send()).unwrap_or(serial)]
            .envelope;
            let is_excused = !is_failure(operation.outcome) || from.is_some_and(|from| may_fail(from, to));
            let is_left_alone = operation.outcome.is_none() || is_untouched(&operation.buffer);
            let is_in_order = !operation.is_send() || self.is_in_order(serial);
            self.require_of(serial, is_excused, "has failed between live hosts");
            self.require_of(serial, is_left_alone, "had its buffer written after its end");
            self.require_of(serial, is_in_order, "has overtaken an earlier message");
        }
    }

    /// Each earlier message of its sender that would have suited its receive has gone to an earlier receive.
    fn is_in_order(&self, send: usize) -> bool {
        let Operation { envelope, partner: Some(receive), .. } = self.operations[send] else { return true };
        let is_rival = |it: &&Operation| {
            it.is_send()
                && it.envelope.from == envelope.from
                && self.operations[receive].envelope.takes(&it.envelope)
        };
        // A host that has gone may have left a matched receive unfinished.
        let may_hold =
            |it: &Operation, message| !it.is_send() && it.outcome.is_none() && it.envelope.takes(message);
        self.operations[..send].iter().filter(is_rival).all(|earlier| match earlier.partner {
            Some(other) => other < receive,
            None => self.operations[..receive].iter().any(|it| may_hold(it, &earlier.envelope)),
        })
    }
}

pub fn is_failure(outcome: Option<c_int>) -> bool {
    outcome.is_some_and(|error| ![0, FI_ETRUNC as c_int, FI_ECANCELED, FI_ENOMSG].contains(&error))
}

fn is_untouched(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| chunk == &[FILLER; 4096][..chunk.len()])
}
