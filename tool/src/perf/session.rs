//! One end of a running test: posts messages, serves the other end's, and checks payloads.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use seqlane::engine::{Error, Upcall, Urgency};
use seqlane::protocol::{Access, Failure, Peer, Sent, Target};
use seqlane::system::Span;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::{self, Buffer};
use super::control::Control;
use super::plan::{self, Operation, Plan, Test};

const DATA: u8 = 0;
/// Answered by `MARKED`, once everything before it has arrived.
const MARK: u8 = 1;
const MARKED: u8 = 2;
/// No more `DATA` of this round will follow.
const DONE: u8 = 3;
const SUMMARY: u8 = 4;

/// To be verified, each message in flight needs bytes of its own. They may add up to this.
const MOST_VERIFIED_BYTES: usize = *plan::SIZES.end() as usize;
/// Verified gets take turns among this many offsets, so that each brings other bytes.
const GET_OFFSETS: u64 = 251;
/// Enough for the longest `--duration`.
const LONGEST_ROUND: Duration = Duration::from_secs(*plan::SECONDS.end() + 60);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const POLLS_BETWEEN_BREAKS: u32 = 256;
const CURE: &str = "SEQLANE_CHECKSUM=on drops packets that the network damages";

pub type Engine = seqlane::system::Runtime<Option<Message>>;

/// The token of an operation in flight.
#[derive(Clone, Copy)]
pub struct Message {
    operation: Operation,
    slot: usize,
    seed: u64,
}

/// An engine with the memory that it is lent.
pub struct Station {
    /// First, so that it stops before the buffers are freed.
    pub engine: Engine,
    local: Buffer,
    _region: Buffer,
    pub region_key: u64,
}

/// How many messages of `size` may be in flight, and how far apart their bytes lie.
fn slots(plan: &Plan, size: usize) -> (usize, usize) {
    let depth = plan.depth as usize;
    if plan.verify { (depth.min(MOST_VERIFIED_BYTES / size.max(1)), size) } else { (depth, 0) }
}

impl Station {
    pub fn new(engine: Engine, plan: &Plan) -> Result<Station> {
        let room = |size| (slots(plan, size).0 * slots(plan, size).1).max(size);
        let len = plan.sizes().into_iter().map(room).max().unwrap_or(0) + buffer::offset_of(GET_OFFSETS);
        let (region_len, access) = match plan.operation {
            Operation::Send => (0, Access(0)),
            Operation::Put => (len, Access(Access::PUT.0 | Access::GET.0)),
            Operation::Get => (len, Access::GET),
        };
        let (local, region) = (Buffer::new(len)?, Buffer::new(region_len)?);
        // SAFETY: the station keeps the region for longer than the engine.
        let region_key = engine.register(unsafe { region.span(0, region_len) }, access)?;
        Ok(Station { engine, local, _region: region, region_key })
    }
}

/// What has come from the other end. It may be a round ahead of us.
#[derive(Default)]
struct Received {
    messages: u64,
    marks: u64,
    rounds_done: usize,
    summary: Option<Vec<u8>>,
    /// Why no more will come. That is a failure only if we still wait for something.
    ending: Option<anyhow::Error>,
}

pub struct Session<'a> {
    station: Station,
    control: &'a Control,
    peer: Peer,
    remote_key: u64,
    plan: Plan,
    sizes: Vec<usize>,
    round: usize,
    round_began: Instant,
    checked_at: Instant,
    polls: u32,
    free_slots: Vec<usize>,
    posted: u64,
    completed: u64,
    received: Received,
    /// Scratch for `poll`.
    completions: Vec<Message>,
    resends_before: u64,
}

fn seed_of(number: u64) -> u64 {
    number << 24
}

impl<'a> Session<'a> {
    pub fn new(
        station: Station,
        control: &'a Control,
        plan: Plan,
        address: &[u8],
        remote_key: u64,
    ) -> Result<Self> {
        let peer = station.engine.add_peer(address)?;
        station.engine.check_on(peer)?;
        Ok(Session {
            station,
            control,
            peer,
            remote_key,
            plan,
            sizes: plan.sizes(),
            round: 0,
            round_began: Instant::now(),
            checked_at: Instant::now(),
            polls: 0,
            free_slots: Vec::new(),
            posted: 0,
            completed: 0,
            received: Received::default(),
            completions: Vec::new(),
            resends_before: 0,
        })
    }

    pub fn begin_round(&mut self, round: usize) {
        (self.round, self.round_began) = (round, Instant::now());
        self.free_slots = (0..slots(&self.plan, self.sizes[round]).0).collect();
    }

    fn is_ping_pong(&self) -> bool {
        self.plan.test == Test::Lat && self.plan.operation == Operation::Send
    }

    /// How many of our messages are finished so far: in a ping-pong, answered.
    pub fn finished(&self) -> u64 {
        if self.is_ping_pong() { self.completed.min(self.received.messages) } else { self.completed }
    }

    pub fn can_post(&self) -> bool {
        !self.free_slots.is_empty()
    }

    /// Where a slot's bytes start, and how many there are.
    fn place(&self, slot: usize) -> (usize, usize) {
        let size = self.sizes[self.round];
        (slot * slots(&self.plan, size).1, size)
    }

    pub fn post(&mut self) -> Result<()> {
        let slot = self.free_slots.pop().expect("the caller has asked `can_post`");
        let seed = match self.plan.operation {
            Operation::Get if self.plan.verify => self.posted % GET_OFFSETS,
            Operation::Get => 0,
            Operation::Send | Operation::Put => seed_of(self.posted),
        };
        self.posted += 1;
        self.start(Message { operation: self.plan.operation, slot, seed })
    }

    fn start(&mut self, message: Message) -> Result<()> {
        let (at, size) = self.place(message.slot);
        let Station { engine, local, .. } = &mut self.station;
        if self.plan.verify {
            // SAFETY: verified slots do not overlap, and this one is idle.
            let bytes = unsafe { local.bytes(at, size) };
            if message.operation == Operation::Get {
                bytes.fill(0)
            } else {
                buffer::fill(bytes, message.seed)
            }
        }
        let offset = if self.plan.operation == Operation::Get { buffer::offset_of(message.seed) } else { at };
        let target = Target { peer: self.peer, key: self.remote_key, offset: offset as u64 };
        // SAFETY: the station keeps the buffer for longer than the engine.
        let span = unsafe { local.span(at, size) };
        match message.operation {
            Operation::Put => engine.put(target, span, Some(message))?,
            Operation::Get => engine.get(target, span, Some(message))?,
            Operation::Send => {
                if engine.send(self.peer, DATA, &[span], Urgency::Normal, Some(message))? == Sent::Complete {
                    self.complete(message)?;
                }
            }
        }
        Ok(())
    }

    fn complete(&mut self, message: Message) -> Result<()> {
        match message.operation {
            // The target is passive, so a put is verified by reading it back.
            Operation::Put if self.plan.verify => {
                return self.start(Message { operation: Operation::Get, ..message });
            }
            Operation::Get if self.plan.verify => {
                let (at, size) = self.place(message.slot);
                // SAFETY: verified slots do not overlap, and this one's get is over.
                let bytes = unsafe { self.station.local.bytes(at, size) };
                ensure!(buffer::holds(bytes, message.seed), corrupt(self.completed, size));
            }
            _ => {}
        }
        self.completed += 1;
        self.free_slots.push(message.slot);
        Ok(())
    }

    pub fn poll(&mut self) -> Result<()> {
        if let Some(ending) = self.received.ending.take() {
            return Err(ending);
        }
        self.polls += 1;
        if self.polls == POLLS_BETWEEN_BREAKS {
            self.take_break()?;
        }
        let Session { station: Station { engine, .. }, received, completions, sizes, plan, .. } = self;
        let mut hear = |upcall: Upcall<'_, Option<Message>>| {
            match upcall {
                Upcall::Fragment { tag: DATA, data, .. } => {
                    let is_sound = sizes.get(received.rounds_done) == Some(&data.len())
                        && (!plan.verify || buffer::holds(data, seed_of(received.messages)));
                    ensure!(is_sound, corrupt(received.messages, data.len()));
                    received.messages += 1;
                }
                Upcall::Fragment { tag: MARK, peer, .. } => {
                    // Unlike `send_copy`, this is never refused for want of room.
                    engine.send(peer, MARKED, &[], Urgency::Normal, None)?;
                }
                Upcall::Fragment { tag: MARKED, .. } => received.marks += 1,
                Upcall::Fragment { tag: DONE, .. } => received.rounds_done += 1,
                Upcall::Fragment { tag: SUMMARY, data, .. } => received.summary = Some(data.to_vec()),
                Upcall::Fragment { tag, .. } => bail!("a message came with the unknown tag {tag}"),
                Upcall::Completed { token, result: Ok(_) } => completions.extend(token),
                // Both ends follow one plan, so a request that arrives whole is never refused.
                Upcall::Completed { result: Err(Failure::Refused(refusal)), .. } => {
                    bail!("a request arrived damaged ({refusal}); {CURE}");
                }
                Upcall::Completed { result: Err(failure), .. } => {
                    return Err(received.ending.take().unwrap_or(failure.into()));
                }
                Upcall::Silent { .. } => {}
                Upcall::PeerEnded { report, .. } => received.ending = Some(anyhow!("{report}")),
            }
            Ok(())
        };
        let mut outcome = Ok(());
        engine.progress(|upcall| {
            if outcome.is_ok() {
                outcome = hear(upcall);
            }
        })?;
        outcome?;
        for index in 0..self.completions.len() {
            self.complete(self.completions[index])?;
        }
        self.completions.clear();
        Ok(())
    }

    /// Lets the other end run if it shares our core, and looks for reasons to stop.
    #[cold]
    fn take_break(&mut self) -> Result<()> {
        self.polls = 0;
        std::thread::yield_now();
        if self.checked_at.elapsed() >= CHECK_INTERVAL {
            self.checked_at = Instant::now();
            ensure!(self.round_began.elapsed() < LONGEST_ROUND, "one size may take an hour at most");
            self.received.ending = self.control.check().err();
        }
        Ok(())
    }

    fn poll_until(&mut self, is_met: impl Fn(&Self) -> bool) -> Result<()> {
        while !is_met(self) {
            self.poll()?;
        }
        Ok(())
    }

    /// Waits for room behind the data, if it must.
    fn say(&mut self, tag: u8, bytes: &[u8]) -> Result<()> {
        loop {
            // SAFETY: the bytes are copied before the call returns.
            let span = unsafe { Span::new(bytes.as_ptr(), bytes.len()) };
            match self.station.engine.send_copy(self.peer, tag, &[span], Urgency::Normal) {
                Err(Error::Again) => self.poll()?,
                sent => return Ok(sent?),
            }
        }
    }

    /// Returns once the other end has taken delivery of everything that we have sent.
    pub fn flush(&mut self) -> Result<()> {
        let marks = self.received.marks;
        self.say(MARK, &[])?;
        self.poll_until(|session| session.received.marks > marks)
    }

    /// The part of an end that measures nothing: it answers pings until the round is done.
    pub fn serve(&mut self) -> Result<()> {
        while self.received.rounds_done <= self.round {
            self.poll()?;
            while self.is_ping_pong() && self.posted < self.received.messages && self.can_post() {
                self.post()?;
            }
        }
        Ok(())
    }

    /// Waits until both ends are done, and returns how many segments we resent in the round.
    pub fn end_round(&mut self) -> Result<u64> {
        self.say(DONE, &[])?;
        self.poll_until(|session| {
            session.received.rounds_done > session.round && session.completed == session.posted
        })?;
        let resends = self.station.engine.counters()?.segments_resent;
        Ok(resends - std::mem::replace(&mut self.resends_before, resends))
    }

    pub fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> Result<T> {
        self.say(SUMMARY, &serde_json::to_vec(ours)?)?;
        self.poll_until(|session| session.received.summary.is_some())?;
        serde_json::from_slice(&self.received.summary.take().unwrap_or_default())
            .with_context(|| format!("the summary of {} is malformed", self.control.other))
    }

    pub fn close(self) -> Result<()> {
        Ok(self.station.engine.close(|_| {})?)
    }
}

fn corrupt(number: u64, size: usize) -> String {
    format!("message {number} ({size} bytes) arrived damaged; {CURE}")
}
