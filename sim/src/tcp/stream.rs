//! One end of a connection: two bounded buffers, and Reno with selective ACKs and Linux's timeouts.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use seqlane::link::{Ending, Status};
use seqlane::time::{Duration, Instant, LONG_AGO, NEVER, millis, seconds};

use super::{EndId, Kind, Segment};
use crate::network::{IP_HEADERS, Network, Packet};

/// How much longer TCP's header is than UDP's. A packet's bytes begin with as many zeros.
pub const HEADER: usize = 24;
const FIRST_WINDOW: f64 = 10.0;
const SYN_TIMEOUT: Duration = seconds(1);
const TIMEOUTS: (Duration, Duration) = (millis(200), seconds(120));
/// After so many timeouts in a row the kernel gives up.
const MOST_TIMEOUTS: u8 = 15;
const ETIMEDOUT: i32 = 110;
/// A connection leaves this much of its host's queue to others, in packets.
const SPARED_ROOM: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Connecting,
    Established,
    Ended(Ending),
}

struct Sent {
    number: u64,
    range: Range<u64>,
    at: Instant,
}

pub struct Stream {
    id: EndId,
    /// Our port of the network, and the other end's.
    pub ports: (usize, usize),
    pub state: State,
    /// Its segments vanish until then, both ways.
    pub stalled_until: Instant,
    pub timeout_at: Instant,
    /// When the other end's kernel last took more of our bytes.
    pub advanced_at: Instant,
    capacity: usize,

    /// All from the offset `acked` on. A FIN takes the offset after the last byte.
    unacked: VecDeque<u8>,
    acked: u64,
    sent: u64,
    limit: u64,
    fin_at: Option<u64>,
    flight: VecDeque<Sent>,
    lost: VecDeque<Range<u64>>,
    number: u64,
    /// In segments.
    window: f64,
    threshold: f64,
    /// Losses up to this number have had their cut.
    cut_at: u64,
    timeouts: u8,
    backoff: u32,
    losses: u32,
    heard_at: Instant,
    rtt: Duration,
    least_rtt: Duration,

    unread: VecDeque<u8>,
    received: u64,
    early: BTreeMap<u64, Vec<u8>>,
    other_fin_at: Option<u64>,
    advertised: u64,
}

impl Stream {
    /// Each buffer holds `capacity` bytes.
    pub fn new(id: EndId, ports: (usize, usize), capacity: usize, now: Instant) -> Self {
        Stream {
            id,
            ports,
            state: if id.is_acceptor { State::Established } else { State::Connecting },
            stalled_until: LONG_AGO,
            timeout_at: NEVER,
            advanced_at: LONG_AGO,
            capacity,
            unacked: VecDeque::new(),
            acked: 0,
            sent: 0,
            limit: 1,
            fin_at: None,
            flight: VecDeque::new(),
            lost: VecDeque::new(),
            number: 0,
            window: FIRST_WINDOW,
            threshold: f64::MAX,
            cut_at: 0,
            timeouts: 0,
            backoff: 0,
            losses: 0,
            heard_at: now,
            rtt: Duration::ZERO,
            least_rtt: Duration::MAX,
            unread: VecDeque::new(),
            received: 0,
            early: BTreeMap::new(),
            other_fin_at: None,
            advertised: 0,
        }
    }

    fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    fn has_fin(&self) -> bool {
        self.other_fin_at == Some(self.received)
    }

    /// The other end has closed it, and sent nothing.
    pub fn is_disowned(&self) -> bool {
        self.received == 0 && (self.has_fin() || self.state == State::Ended(Ending::Closed))
    }

    pub fn can_read(&self) -> bool {
        !self.unread.is_empty() || self.has_fin() || self.has_ended()
    }

    pub fn can_write(&self) -> bool {
        self.has_ended() || (self.state == State::Established && self.unacked.len() <= self.capacity * 2 / 3)
    }

    /// It has been closed, and the kernel has nothing left to send.
    pub fn is_finished(&self) -> bool {
        self.fin_at.is_some_and(|at| self.acked > at || self.has_ended())
    }

    /// The cause is told only once.
    fn take_ending(&mut self) -> Result<(), Ending> {
        let State::Ended(ending) = &mut self.state else { return Ok(()) };
        Err(std::mem::replace(ending, Ending::Closed))
    }

    pub fn write(&mut self, parts: &[&[u8]]) -> Result<usize, Ending> {
        self.take_ending()?;
        let before = self.unacked.len();
        for part in parts.iter().filter(|_| self.state == State::Established) {
            self.unacked.extend(&part[..part.len().min(self.capacity - self.unacked.len())]);
        }
        Ok(self.unacked.len() - before)
    }

    /// What came before a reset can still be read.
    pub fn read(&mut self, most: usize, network: &mut Network, now: Instant) -> Result<Vec<u8>, Ending> {
        if self.unread.is_empty() {
            self.take_ending()?;
            return if self.has_fin() { Err(Ending::Closed) } else { Ok(Vec::new()) };
        }
        let bytes = copy(&self.unread, 0..most.min(self.unread.len()));
        self.unread.drain(..bytes.len());
        if self.window_end() >= self.advertised + self.capacity as u64 / 2 && !self.has_ended() {
            self.acknowledge(0, network, now);
        }
        Ok(bytes)
    }

    /// With bytes unread that is a reset, and what has not been sent is lost.
    pub fn close(&mut self, network: &mut Network, now: Instant) {
        self.fin_at.get_or_insert(self.acked + self.unacked.len() as u64);
        if self.state == State::Connecting {
            self.end(Ending::Closed);
        } else if !self.unread.is_empty() {
            self.reset(network, now);
        }
    }

    pub fn reset(&mut self, network: &mut Network, now: Instant) {
        if !self.has_ended() {
            self.send(Kind::Reset, &[], network, now);
            self.end(Ending::Closed);
        }
    }

    fn end(&mut self, ending: Ending) {
        (self.state, self.timeout_at) = (State::Ended(ending), NEVER);
        (self.unacked, self.flight) = Default::default();
    }

    pub fn status(&self, now: Instant) -> Status {
        let is_waiting = !self.flight.is_empty() || self.timeouts > 0;
        Status {
            timeouts: self.timeouts,
            unanswered_for: if is_waiting { now - self.heard_at } else { Duration::ZERO },
            losses: self.losses,
            queueing: (self.rtt - self.least_rtt),
            held_back: 0,
            undelivered: self.unacked.len() as u64,
        }
    }

    fn send(&self, kind: Kind, bytes: &[u8], network: &mut Network, now: Instant) {
        if now >= self.stalled_until {
            send(Segment { to: self.id.other(), kind }, bytes, self.ports, network, now);
        }
    }

    fn window_end(&self) -> u64 {
        self.received + (self.capacity - self.unread.len().min(self.capacity)) as u64
    }

    fn acknowledge(&mut self, number: u64, network: &mut Network, now: Instant) {
        self.advertised = self.window_end();
        let received = self.received + u64::from(self.has_fin());
        self.send(Kind::Ack { number, received, limit: self.advertised }, &[], network, now);
    }

    pub fn receive(&mut self, kind: Kind, packet: &Packet, network: &mut Network, now: Instant) {
        let bytes = &packet.bytes[HEADER..];
        match (self.state, kind) {
            _ if now < self.stalled_until => {}
            (State::Ended(_), _) => refuse(packet, network, now),
            (State::Connecting, Kind::Reset) => self.end(Ending::Refused),
            (_, Kind::Reset) => self.end(Ending::Closed),
            (State::Connecting, Kind::SynAck) => {
                (self.state, self.heard_at) = (State::Established, now);
                (self.timeout_at, self.timeouts, self.backoff) = (NEVER, 0, 0);
                self.limit = self.capacity as u64;
            }
            (State::Connecting, _) | (_, Kind::SynAck) => {}
            (_, Kind::Syn) => {
                self.limit = self.limit.max(self.capacity as u64);
                self.send(Kind::SynAck, &[], network, now)
            }
            // Nobody will read them.
            (_, Kind::Data { offset, .. })
                if self.fin_at.is_some() && offset + bytes.len() as u64 > self.received =>
            {
                self.reset(network, now)
            }
            (_, Kind::Data { number, offset, is_fin }) => {
                self.heard_at = now;
                self.store(offset, bytes, is_fin);
                self.acknowledge(number, network, now);
            }
            (_, Kind::Ack { number, received, limit }) => self.on_ack(number, received, limit, now),
        }
    }

    /// A segment is always sent again with the same bounds, so none overlap.
    fn store(&mut self, offset: u64, bytes: &[u8], is_fin: bool) {
        if is_fin {
            self.other_fin_at = Some(offset);
        } else if offset == self.received {
            self.unread.extend(bytes);
            self.received += bytes.len() as u64;
        } else if offset > self.received && !bytes.is_empty() {
            self.early.insert(offset, bytes.into());
        }
        while let Some(bytes) = self.early.remove(&self.received) {
            self.unread.extend(&bytes);
            self.received += bytes.len() as u64;
        }
    }

    fn on_ack(&mut self, number: u64, received: u64, limit: u64, now: Instant) {
        (self.heard_at, self.timeouts) = (now, 0);
        if received > self.acked || limit > self.limit {
            (self.timeout_at, self.backoff) = (NEVER, 0);
        }
        self.limit = self.limit.max(limit);
        if received > self.acked {
            self.unacked.drain(..self.unacked.len().min((received - self.acked) as usize));
            (self.acked, self.advanced_at) = (received, now);
        }
        while let Some(sent) = self.flight.front()
            && (sent.number <= number || sent.range.end <= self.acked)
        {
            if sent.number == number {
                let rtt = now - sent.at;
                self.rtt = if self.rtt == Duration::ZERO { rtt } else { (7 * self.rtt + rtt) / 8 };
                self.least_rtt = self.least_rtt.min(rtt);
                self.window += if self.window < self.threshold { 1.0 } else { 1.0 / self.window };
            } else if sent.range.end > self.acked {
                self.lost.push_back(sent.range.clone());
                if sent.number > self.cut_at {
                    self.threshold = (self.window.min(self.flight.len() as f64) / 2.0).max(2.0);
                    (self.window, self.cut_at) = (self.threshold, self.number);
                }
            }
            self.flight.pop_front();
        }
    }

    pub fn on_timeout(&mut self, network: &mut Network, now: Instant) {
        (self.timeout_at, self.timeouts, self.backoff) = (NEVER, self.timeouts + 1, self.backoff + 1);
        if self.timeouts > MOST_TIMEOUTS {
            self.end(Ending::Failed(ETIMEDOUT));
        } else if !self.flight.is_empty() {
            self.lost.extend(self.flight.drain(..).map(|sent| sent.range));
            self.lost.make_contiguous().sort_by_key(|range| range.start);
            (self.threshold, self.window, self.cut_at) = ((self.window / 2.0).max(2.0), 1.0, self.number);
        } else if self.state == State::Established {
            self.send(Kind::Data { number: 0, offset: self.acked, is_fin: false }, &[], network, now);
        }
    }

    /// Sends what the windows allow, and sets the timeout. Call it after anything else.
    pub fn transmit(&mut self, network: &mut Network, now: Instant) {
        if self.state == State::Connecting && self.timeout_at == NEVER {
            self.send(Kind::Syn, &[], network, now);
            self.timeout_at = now + (SYN_TIMEOUT << self.backoff);
        }
        if self.state != State::Established {
            return;
        }
        let size = [self.ports.0, self.ports.1].map(|port| network.ports[port].cable.mtu - IP_HEADERS);
        let size = u64::from(size[0].min(size[1])) - HEADER as u64;
        let size = if self.id.is_narrow { size.min(seqlane::link::NARROW_SEGMENT.into()) } else { size };
        let (written, is_quiet) = (self.acked + self.unacked.len() as u64, self.flight.is_empty());
        while self.flight.is_empty()
            || (self.flight.len() < self.window as usize
                && network.ports[self.ports.0].room(now) > SPARED_ROOM)
        {
            let range = match self.lost.pop_front() {
                Some(range) if range.end <= self.acked => continue,
                Some(range) => {
                    self.losses += 1;
                    range
                }
                None if self.fin_at == Some(self.sent) => self.sent..self.sent + 1,
                None if self.sent < written.min(self.limit) => {
                    self.sent..written.min(self.limit).min(self.sent + size)
                }
                None => break,
            };
            let is_fin = self.fin_at == Some(range.start);
            let start = (range.start - self.acked) as usize;
            let len = if is_fin { 0 } else { (range.end - range.start) as usize };
            (self.number, self.sent) = (self.number + 1, self.sent.max(range.end));
            let kind = Kind::Data { number: self.number, offset: range.start, is_fin };
            self.send(kind, &copy(&self.unacked, start..start + len), network, now);
            self.flight.push_back(Sent { number: self.number, range, at: now });
        }
        if self.flight.is_empty() && self.unacked.is_empty() {
            self.timeout_at = NEVER;
        } else if self.timeout_at == NEVER || (is_quiet && !self.flight.is_empty()) {
            self.timeout_at = now + ((TIMEOUTS.0 + self.rtt) << self.backoff.min(16)).min(TIMEOUTS.1);
        }
    }
}

fn copy(bytes: &VecDeque<u8>, range: Range<usize>) -> Vec<u8> {
    let (front, back) = bytes.as_slices();
    let [start, end] = [range.start, range.end].map(|at| at.min(front.len()));
    [&front[start..end], &back[range.start - start..range.end - end]].concat()
}

fn send(segment: Segment, bytes: &[u8], (from, to): (usize, usize), network: &mut Network, now: Instant) {
    let mut packet = network.packet(from, to, [&[0; HEADER], bytes].into_iter());
    // Switches hash each connection by itself.
    (packet.segment, packet.source_port) = (Some(segment), !segment.to.connection.1 as u8);
    network.inject(packet, now);
}

/// Answers a segment that belongs to no connection.
pub fn refuse(packet: &Packet, network: &mut Network, now: Instant) {
    if let Some(reset) = packet.segment.and_then(Segment::refusal) {
        send(reset, &[], (packet.to, packet.from), network, now);
    }
}
