//! A host's connections and listening ports. They are served whether or not its process runs.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use seqlane::link::{Ending, NO_OWNER, NoDescriptor, Ready, Room};
use seqlane::time::{Instant, LONG_AGO, NEVER};

use super::stream::{Stream, refuse};
use super::{EndId, Kind};
use crate::agenda::Due;
use crate::machine::HostSpec;
use crate::network::{Network, Packet};

const USUAL_LIMIT: usize = 1024;
/// The descriptors that a process holds for other things.
const OTHER_DESCRIPTORS: usize = 16;
const READY_IN_A_POLL: usize = 64;
const EMFILE: i32 = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Listener,
    Process,
    /// It has been closed, and the kernel sends the rest.
    Nobody,
}

pub struct End {
    pub stream: Stream,
    pub owner: u64,
    pub awaits_room: bool,
    holder: Holder,
    /// The time of its live entry in the agenda.
    armed_at: Instant,
}

#[derive(Default)]
pub struct Kernel {
    host: usize,
    buffer: usize,
    pub is_listening: bool,
    /// The host has crashed.
    pub is_dead: bool,
    pub descriptor_limit: usize,
    /// How many connections the process holds.
    pub held: usize,
    /// When each other host last took more bytes from a connection that the process held. That shows nothing
    /// once it has closed the connection without a word, as any other program on that port might.
    pub answered_at: FxHashMap<usize, Instant>,
    ends: BTreeMap<EndId, End>,
    made: u32,
    /// A late copy of one of these openings is ignored, as sequence numbers see to.
    opened: BTreeSet<EndId>,
    /// Those that have something to read and await `accept`, as with `TCP_DEFER_ACCEPT`.
    acceptable: BTreeSet<EndId>,
    /// The last `accept` found no descriptor.
    is_paused: bool,
    ready: BTreeSet<EndId>,
    reported_last: EndId,
}

impl Kernel {
    pub fn new(host: usize, spec: &HostSpec) -> Self {
        let (buffer, is_listening) = (spec.tcp_buffer, spec.links.tcp);
        Kernel { host, buffer, is_listening, descriptor_limit: USUAL_LIMIT, ..Kernel::default() }
    }

    /// Lets `work` change a connection, and then does all that follows from that. `None` if it is gone.
    pub fn with<T>(
        &mut self,
        id: EndId,
        network: &mut Network,
        now: Instant,
        work: impl FnOnce(&mut End, &mut Network) -> T,
    ) -> Option<T> {
        let end = self.ends.get_mut(&id)?;
        let result = work(end, network);
        let End { stream, awaits_room, holder, armed_at, .. } = end;
        stream.transmit(network, now);
        if stream.timeout_at < *armed_at {
            *armed_at = stream.timeout_at;
            network.agenda.add(*armed_at, Due::Timeout(self.host, id));
        }
        if let Some((host, _)) = network.ports[stream.ports.1].rail.filter(|_| *holder == Holder::Process) {
            let answered_at = self.answered_at.entry(host).or_default();
            *answered_at = if stream.is_disowned() { LONG_AGO } else { stream.advanced_at.max(*answered_at) };
        }
        let is_ready = stream.can_read() || (*awaits_room && stream.can_write());
        for (set, member) in [(&mut self.acceptable, Holder::Listener), (&mut self.ready, Holder::Process)] {
            _ = if is_ready && *holder == member { set.insert(id) } else { set.remove(&id) };
        }
        if stream.is_finished() {
            self.ends.remove(&id);
        }
        Some(result)
    }

    fn insert(&mut self, id: EndId, ports: (usize, usize), holder: Holder, now: Instant) {
        let stream = Stream::new(id, ports, self.buffer, now);
        self.ends.insert(id, End { stream, owner: NO_OWNER, awaits_room: false, holder, armed_at: NEVER });
    }

    pub fn receive(&mut self, packet: &Packet, network: &mut Network) {
        let (Some(segment), now) = (packet.segment.filter(|_| !self.is_dead), network.agenda.now) else {
            return;
        };
        if matches!(segment.kind, Kind::Syn) && self.is_listening && !self.ends.contains_key(&segment.to) {
            if !self.opened.insert(segment.to) {
                return;
            }
            self.insert(segment.to, (packet.to, packet.from), Holder::Listener, now);
        }
        self.with(segment.to, network, now, |end, network| {
            end.stream.receive(segment.kind, packet, network, now)
        })
        .unwrap_or_else(|| refuse(packet, network, now));
    }

    pub fn on_timeout(&mut self, id: EndId, network: &mut Network) {
        let now = network.agenda.now;
        self.with(id, network, now, |end, network| {
            if end.armed_at == now {
                end.armed_at = NEVER;
            }
            if end.stream.timeout_at <= now {
                end.stream.on_timeout(network, now);
            }
        });
    }

    /// As `TcpConnector::room` in the product.
    pub fn room(&self) -> Room {
        match (OTHER_DESCRIPTORS + self.held, self.descriptor_limit) {
            (used, limit) if used < limit / 2 => Room::Ample,
            (used, limit) if used < limit - (limit / 8).min(64) => Room::Scarce,
            _ => Room::None,
        }
    }

    fn has_descriptor(&self) -> bool {
        OTHER_DESCRIPTORS + self.held < self.descriptor_limit
    }

    pub fn connect(&mut self, ports: (usize, usize), is_narrow: bool, now: Instant) -> Result<EndId, Ending> {
        if !self.has_descriptor() || !self.is_listening {
            return Err(Ending::Failed(EMFILE));
        }
        (self.made, self.held) = (self.made + 1, self.held + 1);
        let id = EndId { connection: (self.host, self.made), is_acceptor: false, is_narrow };
        self.insert(id, ports, Holder::Process, now);
        Ok(id)
    }

    /// Also gives our port.
    pub fn accept(
        &mut self,
        network: &mut Network,
        now: Instant,
    ) -> Result<Option<(EndId, usize)>, NoDescriptor> {
        self.is_paused = !self.has_descriptor() && !self.acceptable.is_empty();
        if self.is_paused {
            return Err(NoDescriptor);
        }
        let Some(&id) = self.acceptable.first() else { return Ok(None) };
        self.held += 1;
        Ok(self.with(id, network, now, |end, _| {
            end.holder = Holder::Process;
            (id, end.stream.ports.0)
        }))
    }

    fn can_accept(&self) -> bool {
        !self.is_paused && !self.acceptable.is_empty()
    }

    pub fn has_ready(&self) -> bool {
        self.can_accept() || !self.ready.is_empty()
    }

    /// Those that are ready take turns.
    pub fn poll(&mut self) -> Vec<Ready> {
        let turns = self.ready.range(self.reported_last..).chain(self.ready.range(..self.reported_last));
        let listener = Ready { owner: NO_OWNER, can_read: true, can_write: false };
        let mut ready = Vec::from_iter(self.can_accept().then_some(listener));
        for id in turns.take(READY_IN_A_POLL) {
            let End { stream, owner, awaits_room, .. } = &self.ends[id];
            let can_write = *awaits_room && stream.can_write();
            ready.push(Ready { owner: *owner, can_read: stream.can_read(), can_write });
            self.reported_last = *id;
        }
        ready
    }

    pub fn close(&mut self, id: EndId, network: &mut Network, now: Instant) {
        let holder = self.with(id, network, now, |end, network| {
            end.stream.close(network, now);
            std::mem::replace(&mut end.holder, Holder::Nobody)
        });
        self.held -= usize::from(holder == Some(Holder::Process));
    }

    /// The process has gone. A connection that it had not accepted is reset.
    pub fn exit(&mut self, network: &mut Network, now: Instant) {
        self.is_listening = false;
        if self.is_dead {
            *self = Kernel { is_dead: true, ..Kernel::default() };
        }
        for id in Vec::from_iter(self.ends.keys().copied()) {
            self.close(id, network, now);
        }
    }

    pub fn for_each(&mut self, network: &mut Network, work: impl Fn(&mut Stream, &mut Network)) {
        for id in Vec::from_iter(self.ends.keys().copied()) {
            self.with(id, network, network.agenda.now, |end, network| work(&mut end.stream, network));
        }
    }
}
