//! A whole simulation: the fabric, a process on each host, and the ledger that judges them.

use rustc_hash::FxHashMap;
use seqlane::protocol::time::{NEVER, Nanos, SECOND};
use seqlane::protocol::{Access, Counters, Failure, Memory, Peer, Target, Transport};
use seqlane::wire::Address;

use crate::agenda::Due;
use crate::fabric::{Fabric, Faults, PortCounters};
use crate::ledger::{Delivery, Ending, Ledger, Unfinished, Violation};
use crate::memory::Buffer;
use crate::net::{Net, PortId};
use crate::one_sided::{Operation, Region};
use crate::process::{HostSpec, Process};

/// The protocol must not count on its clock's origin, so the world's is not 0.
const START: Nanos = 1000 * SECOND;

/// How a send hands over its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Copied,
    Lent,
    /// Lent, and left to the next poll, so that it shares packets with its neighbours.
    Queued,
}

/// Hosts are numbered by rank, and a host's rails by the order of its linked ports, both from 0.
pub struct World {
    fabric: Fabric,
    processes: Vec<Process>,
    hosts: FxHashMap<Peer, usize>,
    ledger: Ledger,
}

impl World {
    pub fn new(net: &Net, spec: HostSpec, seed: u64) -> Self {
        let mut fabric = Fabric::new(net, seed);
        fabric.agenda.now = START;
        let start =
            |(host, node): (usize, usize)| Process::new(host, node, &net.nodes[node].name, spec, &mut fabric);
        let processes: Vec<_> = net.host_nodes().enumerate().map(start).collect();
        let hosts = processes.iter().map(|process| (Peer(process.address().key), process.host)).collect();
        World { fabric, processes, hosts, ledger: Ledger::default() }
    }

    pub fn now(&self) -> Nanos {
        self.fabric.agenda.now
    }

    /// Lets the next thing happen. Returns false if nothing is due by `limit`, or the promise is broken.
    pub fn step(&mut self, limit: Nanos) -> bool {
        match self.fabric.agenda.next(limit) {
            Some(Due::Arrival(port, packet)) => {
                if let Some(packet) = self.fabric.arrive(port, packet)
                    && let Some((host, rail)) = self.fabric.ports[port].rail
                {
                    self.processes[host].deliver(rail, packet, &mut self.fabric);
                }
            }
            Some(Due::Poll(host)) if self.processes[host].poll_at == self.now() => {
                self.processes[host].poll(&mut self.fabric, &mut self.ledger, &self.hosts);
            }
            Some(Due::Poll(_)) => {}
            None => return false,
        }
        self.ledger.violation.is_none()
    }

    pub fn run_for(&mut self, duration: Nanos) {
        let limit = self.now() + duration;
        while self.step(limit) {}
        if self.ledger.violation.is_none() {
            self.fabric.agenda.now = limit;
        }
    }

    /// Runs until `count` messages in all have been delivered, for at most `patience`. Returns whether they have.
    pub fn run_until_delivered(&mut self, count: usize, patience: Nanos) -> bool {
        let limit = self.now() + patience;
        while self.deliveries().len() < count && self.step(limit) {}
        self.deliveries().len() >= count
    }

    /// Runs until nothing more is due, which must be within `patience`, and checks the promise.
    pub fn settle(&mut self, patience: Nanos) -> Result<(), Violation> {
        let limit = self.now() + patience;
        while self.step(limit) {}
        if !self.fabric.agenda.is_empty() {
            self.ledger.violate(format!("the hosts are still busy after {} s", patience / SECOND));
        }
        self.ledger.audit()
    }

    /// The part of the promise that can be judged before the end.
    pub fn verdict_so_far(&self) -> Result<(), Violation> {
        self.ledger.violation.clone().map_or(Ok(()), Err)
    }
}

/// What applications do.
impl World {
    /// Adds `to` as a peer of `from` if it is not one, and sees that `from` polls soon.
    fn peer(&mut self, from: usize, to: usize) -> Result<Peer, Failure> {
        let peer = Peer(self.address(to).key);
        if self.processes[from].has_exited {
            return Err(Failure::Cancelled);
        }
        self.processes[from].wake(0, &mut self.fabric);
        if self.processes[from].call(|transport| transport.backlog(peer)).err() != Some(Failure::UnknownPeer)
        {
            return Ok(peer);
        }
        let address = self.address(to).to_bytes();
        self.processes[from]
            .call(|transport| transport.add_peer(Address::parse(&address).expect("it is our own")))
    }

    pub fn send(&mut self, from: usize, to: usize, len: usize, mode: Mode) -> Result<(), Failure> {
        let (peer, serial, now) = (self.peer(from, to)?, self.ledger.next_serial(), self.now());
        let (process, memory) = (&mut self.processes[from], Buffer::payload(serial, len));
        // A header and a body, as MPI sends them.
        let parts = [0..len.min(14), len.min(14)..len].map(|range| memory.view(range));
        let tag = serial as u8;
        let has_joined = mode == Mode::Queued
            && process.call(|transport| transport.join_burst(peer, tag, &parts, &mut Some(serial)));
        let queue = |transport: &mut Transport<_>| transport.send(peer, tag, &parts, mode != Mode::Copied);
        let ticket = (!has_joined).then(|| process.call(queue)).transpose()?;
        drop(parts);
        if mode != Mode::Queued && now >= process.paused_until {
            process
                .transmit(&mut self.fabric, |transport, nic| _ = transport.transmit_to(peer, nic.clock, nic));
        }
        if mode == Mode::Copied {
            memory.poison();
        }
        self.ledger.sent(from, to, serial, len, now);
        self.ledger.unfinished.insert(serial, Unfinished { from, to, memory, operation: None });
        if ticket.is_some_and(|ticket| process.call(|transport| transport.complete(ticket, serial))) {
            self.ledger.completed(serial, Ok(0));
        }
        Ok(())
    }

    /// Registers `len` bytes at `target`, for `origin` alone to use. Returns the region's key.
    pub fn register(&mut self, origin: usize, target: usize, len: usize, access: Access) -> u64 {
        let (key, memory) = (self.fabric.rng.u64(..), Buffer::writable(self.ledger.next_serial(), len));
        assert!(self.processes[target].call(|transport| transport.register(key, memory.clone(), access)));
        self.ledger.regions.insert(key, Region::new(origin, target, memory, access));
        key
    }

    pub fn deregister(&mut self, key: u64) {
        let region = self.ledger.regions.get_mut(&key).expect("the key came from `register`");
        let was_registered = self.processes[region.target]
            .call(|transport| transport.deregister(key).map(|loans| transport.recall(loans)).is_some());
        if was_registered != std::mem::take(&mut region.is_registered) || !region.memory.poison() {
            self.ledger.violate("a region outlived its deregistration".into());
        }
    }

    pub fn operate(&mut self, key: u64, operation: Operation) -> Result<(), Failure> {
        let Region { origin: from, target: to, .. } = self.ledger.regions[&key];
        let (peer, serial) = (self.peer(from, to)?, self.ledger.next_serial());
        let memory = match operation {
            Operation::Put { len, .. } => Buffer::payload(serial, len),
            Operation::Get { len, .. } => Buffer::writable(serial, len),
            Operation::Atomic { .. } => Buffer::payload(serial, 0),
        };
        let target = |offset| Target { peer, key, offset };
        self.processes[from].call(|transport| match operation {
            Operation::Put { offset, .. } => transport.put(target(offset), memory.clone(), serial),
            Operation::Get { offset, .. } => transport.get(target(offset), memory.clone(), serial),
            Operation::Atomic { offset, operation } => transport.atomic(target(offset), operation, serial),
        })?;
        self.ledger
            .unfinished
            .insert(serial, Unfinished { from, to, memory, operation: Some((key, operation)) });
        Ok(())
    }

    /// Makes `host` ask whether `peer` is still there. The engine's keep-alive does so again and again,
    /// but a run with that would never come to rest.
    pub fn check_on(&mut self, host: usize, peer: usize) -> Result<(), Failure> {
        let peer = self.peer(host, peer)?;
        self.processes[host].call(|transport| transport.check_on(peer))
    }

    pub fn remove_peer(&mut self, host: usize, peer: usize) -> Result<(), Failure> {
        let peer = self.peer(host, peer)?;
        self.processes[host].call(|transport| transport.remove_peer(peer))
    }

    /// Drains for at most `linger`, and exits.
    pub fn close(&mut self, host: usize, linger: Nanos) {
        let process = &mut self.processes[host];
        if process.close_by == NEVER {
            process.close_by = self.fabric.agenda.now + linger;
            process.call(|transport| transport.begin_close());
            process.wake(0, &mut self.fabric);
        }
    }

    /// The handlers of `host` keep their fragments for this long, while the transport runs on.
    pub fn stall(&mut self, host: usize, duration: Nanos) {
        self.processes[host].stalled_until = self.now() + duration;
        self.processes[host].wake(0, &mut self.fabric);
    }
}

/// What goes wrong.
impl World {
    /// Stops the whole process, as a debugger or a busy scheduler does.
    pub fn pause(&mut self, host: usize, duration: Nanos) {
        self.processes[host].paused_until = self.now() + duration;
    }

    pub fn kill(&mut self, host: usize) {
        self.processes[host].has_exited = true;
        self.ledger.killed(host);
    }

    pub fn port(&self, host: usize, rail: usize) -> PortId {
        self.fabric.ports[self.processes[host].ports[rail]].id
    }

    /// Panics if `port` has no cable, as do the other methods that take one.
    pub fn faults(&mut self, port: PortId) -> &mut Faults {
        let port = self.index(port);
        &mut self.fabric.ports[port].faults
    }

    /// Sets the faults of every host's ports, so that each packet meets them once.
    pub fn set_faults(&mut self, faults: Faults) {
        self.fabric.ports.iter_mut().filter(|port| port.rail.is_some()).for_each(|port| port.faults = faults);
    }

    pub fn set_link(&mut self, port: PortId, is_up: bool) {
        self.fabric.set_link(self.index(port), is_up);
    }

    /// Stops a port from sending, as a storm of pause frames does. A host's outlet is full meanwhile.
    pub fn jam(&mut self, port: PortId, duration: Nanos) {
        let (port, until) = (self.index(port), self.now() + duration);
        self.fabric.ports[port].jam(until);
    }

    /// Puts any datagram in the socket of the first rail of `host`.
    pub fn inject(&mut self, host: usize, datagram: &[u8]) {
        let port = self.processes[host].ports[0];
        let packet = self.fabric.packet(port, port, std::iter::once(datagram));
        self.processes[host].deliver(0, packet, &mut self.fabric);
    }

    fn index(&self, port: PortId) -> usize {
        self.fabric.find(port).expect("the port has a cable")
    }
}

/// What can be seen.
impl World {
    pub fn hosts(&self) -> usize {
        self.processes.len()
    }

    pub fn address(&self, host: usize) -> &Address {
        self.processes[host].address()
    }

    pub fn deliveries(&self) -> &[Delivery] {
        &self.ledger.deliveries
    }

    pub fn endings(&self) -> &[Ending] {
        &self.ledger.endings
    }

    /// The results of one-sided operations, in the order of their completion.
    pub fn results(&self) -> &[Result<u64, Failure>] {
        &self.ledger.results
    }

    pub fn warnings(&self, host: usize) -> &[String] {
        &self.processes[host].warnings
    }

    /// `Some` once the process is gone, with whether it left nothing undelivered.
    pub fn exit_status(&self, host: usize) -> Option<bool> {
        self.processes[host].has_exited.then(|| !self.ledger.excused.contains(&host))
    }

    pub fn counters(&mut self, host: usize, rail: usize) -> Counters {
        self.processes[host].call(|transport| transport.rails()[rail].counters)
    }

    pub fn total_counters(&mut self) -> Counters {
        let of = |process: &mut Process| -> Counters {
            process.call(|transport| transport.rails().iter().map(|rail| rail.counters).sum())
        };
        self.processes.iter_mut().map(of).sum()
    }

    pub fn packet_size(&mut self, host: usize, rail: usize) -> u16 {
        self.processes[host].call(|transport| transport.rails()[rail].packet_size)
    }

    pub fn ports(&self) -> impl Iterator<Item = (PortId, PortCounters)> {
        self.fabric.ports.iter().map(|port| (port.id, port.counters))
    }

    pub fn port_counters(&self, port: PortId) -> PortCounters {
        self.fabric.ports[self.index(port)].counters
    }

    /// Packets that faults, queues and sockets have dropped or damaged.
    pub fn drops(&self) -> u64 {
        self.ports().map(|(_, counters)| counters.discards + counters.errors).sum()
    }

    pub fn socket_drops(&self, host: usize) -> u64 {
        self.processes[host].socket_drops
    }

    /// The bytes that the transport of `host` has added to the heap since it opened.
    pub fn heap(&self, host: usize) -> usize {
        self.processes[host].heap.bytes.max(0) as usize
    }

    pub fn peak_heap(&self, host: usize) -> usize {
        self.processes[host].peak_heap as usize
    }

    /// How often the transport of `host` has called the allocator for more.
    pub fn allocations(&self, host: usize) -> u64 {
        self.processes[host].heap.allocations
    }
}
