//! A transport against strangers, and a peer that knows its id and follows no rule, on both links. It must not panic
//! or spin, must send only sound packets and records, must keep to its regions, and must complete each operation once.
#![no_main]

mod lines;

use std::ops::Range;

use arbitrary::Arbitrary;
use seqlane::link::{
    BufferCost, Capabilities, Ending, Features, Handling, LinkKinds, RailName, Route, Status,
};
use seqlane::protocol::{
    Access, Application, Arrival, Config, Event, Links, Memory, Operation, Peer, Sent, Target, Transport,
    footprint,
};
use seqlane::time::{Instant, micros, nanos, seconds};
use seqlane::wire::{
    Ack, Address, Frame, Greeting, HeadWriter, Header, Kind, MAX_FRAME_HEADER, Offset, Packet, PacketNumber,
    PathAck, RailAddress, Receipt, RecordBody, RecordHeader, RecordKind, Refusal, Update, pair_id,
};

use self::lines::{Line, Lines};

const US: u64 = 0x1111;
const THEM: u64 = 0x2222;
const MAX_DATAGRAM: u16 = 1472;
const OPEN_REGION: u64 = 0;
const READ_ONLY_REGION: u64 = 1;

static ZEROS: [u8; 1 << 18] = [0; 1 << 18];

/// It holds nothing, and panics on any access that the protocol should have refused.
struct Span {
    len: usize,
    is_writable: bool,
}

impl Memory for Span {
    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, range: Range<usize>) -> &[u8] {
        &ZEROS[..self.len][range]
    }

    fn write(&mut self, at: usize, data: &[u8]) {
        assert!(self.is_writable && at + data.len() <= self.len);
    }

    fn view(&self, range: Range<usize>) -> Self {
        Span { len: self.read(range).len(), is_writable: false }
    }
}

struct Victim;

impl Application for Victim {
    type Connector = Lines;
    type Memory = Span;
    type Token = usize;
}

/// Remembers what was sent, so that the fuzzer can answer it nearly right.
#[derive(Default)]
struct Tap {
    numbers: [u32; 2],
    /// In the stream, and in bulk.
    posted: [u64; 2],
    is_jammed: bool,
}

impl Links for Tap {
    fn resolve(&mut self, _: usize, _: &RailName) -> Option<Route> {
        Some(Route(0))
    }

    fn room(&mut self, rail: usize) -> usize {
        if self.is_jammed && rail == 0 { 0 } else { 64 }
    }

    fn post_with(&mut self, rail: usize, _: Route, _: Handling, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut datagram = vec![0; len];
        fill(&mut datagram);
        assert!(datagram.len() <= MAX_DATAGRAM.into() && self.room(rail) > 0);
        let Packet { header, body, .. } = Packet::parse(&datagram).unwrap();
        if header.kind != Kind::Ack {
            self.numbers[rail] = header.number;
        }
        if header.kind == Kind::Segment {
            let posted = &mut self.posted[usize::from(header.offset.is_bulk())];
            *posted = (header.offset.0 + body.len() as u64).max(*posted);
        }
    }
}

#[derive(Arbitrary, Debug)]
struct NearAck {
    below_sent: u8,
    below_posted: u16,
    fields: (u32, u32, u32, u16, bool),
    ranges: Vec<(u8, u8)>,
}

#[derive(Arbitrary, Debug)]
enum Body<'a> {
    None,
    Bytes(&'a [u8]),
    Zeros(u16),
    Request { kind: u8, key: u8, offset: u16, len: u16 },
}

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Stray(&'a [u8]),
    /// Any bytes, with the right id and length written over them.
    Keyed(&'a [u8]),
    Hello,
    /// A packet whose number and offset are near what is expected.
    Near {
        rails: [bool; 2],
        flags: [bool; 3],
        kind: u8,
        skip: i8,
        behind: u8,
        gap: i8,
        ack: Option<NearAck>,
        body: Body<'a>,
    },
    Bulk {
        offset: u32,
        len: u16,
    },
    ReadAhead,
    Wait(u16, bool),
    Send(u16, bool),
    Put(u16),
    Get(u16),
    FetchAdd,
    Deregister(bool),
    Remove,
    Jam(bool),
    Close,
    /// A connection comes, and brings these bytes.
    Call(&'a [u8]),
    /// One comes with a sound Hello.
    Greet {
        generation: u8,
        was_answered: bool,
        is_needed: bool,
    },
    Line(u8, LineStep<'a>),
    Shortage(u8),
}

#[derive(Arbitrary, Debug)]
enum LineStep<'a> {
    Bytes(&'a [u8]),
    Welcome,
    /// A record whose offset and receipt are near what is expected. Its last bytes may be missing.
    Near {
        kind: u8,
        flags: [bool; 4],
        gap: i8,
        bulk_offset: Option<u16>,
        below_posted: u16,
        window: u32,
        ack: Option<NearAck>,
        body: Body<'a>,
        missing: Option<u8>,
    },
    MakeRoom(u16),
    Status {
        timeouts: u8,
        unanswered_for: u32,
        losses: u32,
        undelivered: u32,
    },
    End(u8),
}

fn address(id: u64) -> Address {
    let rail = |interface| RailAddress {
        interface,
        max_datagram: MAX_DATAGRAM,
        name: RailName::Socket(([10, interface, 0, id as u8], 7000).into()),
    };
    let (label, rails) = (String::new(), vec![rail(0), rail(1)]);
    Address {
        id,
        host: id,
        rank: 0,
        checksum: false,
        label,
        release: None,
        fingerprint: None,
        links: LinkKinds::BOTH,
        rails,
    }
}

fn record(kind: RecordKind, offset: u64, body: &[u8]) -> Vec<u8> {
    let (mut bytes, header) =
        (Vec::new(), RecordHeader { kind, offset: Offset(offset), ..RecordHeader::default() });
    header.write(None, RecordBody::Whole { parts: &[body], checksummed: false }, &mut bytes);
    bytes
}

struct Run {
    transport: Transport<Victim>,
    tap: Tap,
    lines: Lines,
    now: Instant,
    number: u32,
    offset: u64,
    /// For each token, whether it has yet to come back.
    is_pending: Vec<bool>,
}

impl Run {
    /// As the engine does after a handler, so that the pool's buffers are used again.
    fn release(&mut self, peer: Peer, buffer: Vec<u8>) {
        self.transport.reopen(peer, footprint(&buffer));
        self.transport.recycle(buffer);
    }

    fn receive(&mut self, datagram: &[u8], rail: bool, congested: bool) {
        self.transport.receive(
            std::iter::once(datagram),
            Arrival { rail: rail.into(), at: self.now, congested },
            self.now,
        );
    }

    fn header(&self, kind: Kind) -> Header {
        let Run { number, offset, .. } = *self;
        Header {
            kind,
            rail: 0,
            ack_now: false,
            backlog: false,
            behind: 0,
            number,
            id: pair_id(THEM, US),
            offset: Offset(offset),
        }
    }

    /// `start` returns whether it kept the token.
    fn operate(&mut self, start: impl FnOnce(&mut Transport<Victim>, Target, usize) -> bool) {
        if let Ok(peer) = self.transport.add_peer(address(THEM)) {
            let is_pending =
                start(&mut self.transport, Target { peer, key: 0, offset: 0 }, self.is_pending.len());
            self.is_pending.push(is_pending);
        }
    }

    fn request(&mut self, operation: Operation<Span>) {
        self.operate(|transport, target, token| transport.request(target, operation, token).is_ok());
    }

    fn step(&mut self, step: Step) {
        let span = |len: u16, is_writable| Span { len: len.into(), is_writable };
        let mut head = HeadWriter::default();
        match step {
            Step::Stray(bytes) => self.receive(bytes, false, false),
            Step::Keyed(bytes) => {
                let mut datagram = bytes.to_vec();
                if let Some(id) = datagram.get_mut(8..16) {
                    id.copy_from_slice(&pair_id(THEM, US).to_le_bytes());
                }
                if let Some(len) = datagram.get_mut(24..26) {
                    len.copy_from_slice(&(bytes.len() as u16).to_le_bytes());
                }
                self.receive(&datagram, false, false);
            }
            Step::Hello => {
                let body = address(THEM).to_bytes();
                let datagram = [head.finish(&self.header(Kind::Hello), &[&body]), &body].concat();
                self.receive(&datagram, false, false);
            }
            Step::Near {
                rails,
                flags: [ack_now, backlog, congested],
                kind,
                skip,
                behind,
                gap,
                ack,
                body,
            } => {
                if let Some(ack) = ack {
                    self.add_ack(ack, rails[0].into(), &mut head);
                }
                let kinds = [Kind::Close, Kind::Hello, Kind::Padding, Kind::Ack];
                let kind = kinds.get(usize::from(255 - kind)).copied().unwrap_or(Kind::Segment);
                self.number = self.number.wrapping_add(1).wrapping_add_signed(skip.into());
                let (rail, behind, offset) =
                    (rails[1].into(), behind.into(), Offset(self.offset.saturating_add_signed(gap.into())));
                let (header, body) =
                    (Header { rail, ack_now, backlog, behind, offset, ..self.header(kind) }, body.bytes());
                self.offset += if gap == 0 { body.len() as u64 } else { 0 };
                self.receive(&[head.finish(&header, &[&body]), &body].concat(), rails[0], congested);
            }
            Step::Bulk { offset, len } => {
                self.number = self.number.wrapping_add(1);
                let header =
                    Header { offset: Offset::BULK_START + u64::from(offset), ..self.header(Kind::Segment) };
                let body = &ZEROS[..usize::from(len / 2)];
                self.receive(&[head.finish(&header, &[body]), body].concat(), false, false);
            }
            Step::ReadAhead => self.transport.read_ahead(),
            Step::Wait(time, is_long) => {
                self.now += u64::from(time) * if is_long { micros(20) } else { nanos(10) }
            }
            Step::Send(len, lend) => self.operate(|transport, target, token| {
                let parts = [span(len, false), span(len / 2, false)];
                transport.send(target.peer, 0, &parts, lend.then_some(token), |_| {}) == Ok(Sent::Pending)
            }),
            Step::Put(len) => self.request(Operation::Put(span(len, false))),
            Step::Get(len) => self.request(Operation::Get(span(len, true))),
            Step::FetchAdd => self.request(Operation::Update(Update::fetch_add(1))),
            Step::Deregister(which) => {
                _ = self.transport.deregister(which.into()).map(|loans| self.transport.recall(loans))
            }
            Step::Remove => _ = self.transport.remove_peer(Peer(THEM)),
            Step::Jam(is_jammed) => self.tap.is_jammed = is_jammed,
            Step::Close => self.transport.begin_close(),
            Step::Call(bytes) => self.lines.0.borrow_mut().call(bytes.into()),
            Step::Greet { generation, was_answered, is_needed } => {
                let (id, address) = (pair_id(THEM, US), &address(THEM).to_bytes());
                let body = Greeting { id, was_answered, is_needed, address }.to_bytes();
                self.lines.0.borrow_mut().call(record(RecordKind::Hello, generation.into(), &body));
            }
            Step::Line(age, step) => {
                if let Some(line) = self.lines.clone().0.borrow_mut().line(age) {
                    self.line_step(line, step);
                }
            }
            Step::Shortage(level) => self.lines.0.borrow_mut().shortage = level % 4,
        }
    }

    fn line_step(&mut self, line: &mut Line, step: LineStep) {
        match step {
            LineStep::Bytes(bytes) => line.input.extend(bytes),
            LineStep::Welcome => {
                line.input.extend(record(RecordKind::Welcome, 0, &pair_id(THEM, US).to_le_bytes()))
            }
            LineStep::Near {
                kind,
                flags: [ack_now, ping, pong, checksummed],
                gap,
                bulk_offset,
                below_posted,
                window,
                ack,
                body,
                missing,
            } => {
                let kinds = [RecordKind::Close, RecordKind::Hello, RecordKind::Welcome, RecordKind::Decline];
                let kind = kinds.get(usize::from(255 - kind)).copied().unwrap_or(RecordKind::Chunk);
                let [received, in_bulk] =
                    self.tap.posted.map(|posted| Offset(posted.saturating_sub(below_posted.into())));
                let receipt = Receipt { received, bulk_received: (in_bulk.0 > 0).then_some(in_bulk), window };
                let offset = bulk_offset
                    .map_or(Offset(self.offset.saturating_add_signed(gap.into())), |at| {
                        Offset::BULK_START + u64::from(at)
                    });
                let (body, mut head, mut bytes) = (body.bytes(), HeadWriter::default(), Vec::new());
                self.offset += if offset.0 == self.offset { body.len() as u64 } else { 0 };
                let path_ack = ack.map(|ack| {
                    self.add_ack(ack, 0, &mut head);
                    PathAck { senders_rail: 0, receivers_rail: 0, ack: head.ack_bytes() }
                });
                let header = RecordHeader { kind, ack_now, ping, pong, offset, receipt };
                header.write(path_ack, RecordBody::Whole { parts: &[&body], checksummed }, &mut bytes);
                line.input.extend(&bytes[..bytes.len().saturating_sub(missing.unwrap_or(0).into())]);
            }
            LineStep::MakeRoom(room) => line.room = 4 * usize::from(room),
            LineStep::Status { timeouts, unanswered_for, losses, undelivered } => {
                let (unanswered_for, undelivered) = (nanos(unanswered_for.into()), undelivered.into());
                line.status = Status {
                    timeouts,
                    unanswered_for,
                    losses,
                    queueing: unanswered_for,
                    held_back: undelivered,
                    undelivered,
                };
            }
            LineStep::End(how) => {
                line.ending =
                    Some([Ending::Closed, Ending::Refused, Ending::Failed(110)][usize::from(how % 3)])
            }
        }
    }

    fn add_ack(&self, ack: NearAck, rail: usize, head: &mut HeadWriter) {
        let largest = self.tap.numbers[rail].wrapping_sub(ack.below_sent.into());
        let [received, in_bulk] =
            self.tap.posted.map(|posted| Offset(posted.saturating_sub(ack.below_posted.into())));
        let (delay, window, credit, marks, reordered) = ack.fields;
        let ranges = ack.ranges.into_iter().scan(1 << 32, |above: &mut u64, (gap, len)| {
            let last = *above - 1 - u64::from(gap);
            *above = last - u64::from(len);
            Some(PacketNumber(*above)..PacketNumber(last + 1))
        });
        head.add_ack(
            &Ack {
                largest,
                latest_below: marks % 4,
                delay,
                arrived_at: credit,
                received,
                bulk_received: reordered.then_some(in_bulk),
                window,
                credit,
                marks,
                reordered,
                crowd: marks as u8 >> 1,
                encoded_ranges: &[],
            },
            ranges,
        );
    }

    fn poll(&mut self) {
        for _ in 0..10_000 {
            let was_ready = self.transport.poll_connections(self.now);
            self.transport.on_timers(self.now);
            self.take_events();
            self.transport.transmit(self.now, &mut self.tap);
            let waits = !self.transport.wants_to_transmit() || self.tap.is_jammed;
            let written = self.lines.0.borrow().posted;
            self.tap.posted = [0, 1].map(|lane| self.tap.posted[lane].max(written[lane]));
            if waits && !was_ready && self.transport.next_deadline() > self.now {
                return;
            }
        }
        panic!("the transport spins");
    }

    fn take_events(&mut self) {
        while let Some(event) = self.transport.events().pop_front() {
            match event {
                Event::Fragment { peer, data, .. } => self.release(peer, data),
                Event::Completed { token, .. } => assert!(std::mem::take(&mut self.is_pending[token])),
                Event::PeerEnded { .. } | Event::Silent { .. } => {}
            }
        }
    }
}

impl Body<'_> {
    fn bytes(&self) -> Vec<u8> {
        match *self {
            Body::None => Vec::new(),
            Body::Bytes(bytes) => bytes.to_vec(),
            Body::Zeros(len) => vec![0; len.into()],
            Body::Request { kind, key, offset, len } => {
                let (key, offset, len) = (key.into(), offset.into(), len.into());
                let frames = [
                    Frame::Put { key, offset, len },
                    Frame::Get { key, offset, len, is_ahead: kind >= 128 },
                    Frame::Update { key, offset, update: Update::fetch_add(len) },
                    Frame::Withheld {
                        start: Offset::BULK_START + offset,
                        end: Offset::BULK_START + len,
                        refusal: Refusal::Forbidden,
                    },
                    Frame::Offer { key, len: len * offset },
                    Frame::Retract { key },
                    Frame::Push { key, len },
                    Frame::Taken { key },
                    Frame::Done { value: len },
                ];
                frames[usize::from(kind) % frames.len()].write(&mut [0; MAX_FRAME_HEADER]).to_vec()
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let config = Config {
        peer_timeout: Some(seconds(2)),
        keep_alive: Some(seconds(1) / 2),
        features: Features { ecn: true, gso: true },
        read_ahead: 1 << 20,
        detects_exits: true,
        ..Config::default()
    };
    let (max_datagram, features, cost) = (MAX_DATAGRAM.into(), config.features, BufferCost::LINUX_SOCKET);
    let link = Capabilities { max_datagram, features, source_ports: 4, receive_capacity: 312 << 10, cost };
    let lines = Lines::default();
    let mut transport = Transport::new(config, address(US), &[link; 2], Some(lines.clone()), None);
    transport.register(OPEN_REGION, Span { len: 40_000, is_writable: true }, Access::ALL);
    transport.register(READ_ONLY_REGION, Span { len: 40_000, is_writable: false }, Access::GET);
    let (tap, is_pending) = Default::default();
    let mut run = Run {
        transport,
        tap,
        lines,
        now: Instant::at(seconds(1)),
        number: PacketNumber::FIRST.low_bits(),
        offset: 0,
        is_pending,
    };
    for step in steps {
        run.step(step);
        run.poll();
    }
    run.transport.begin_close();
    run.transport.finish_close();
    run.take_events();
    assert!(!run.is_pending.contains(&true), "an operation never completed");
});
