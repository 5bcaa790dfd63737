//! A whole simulation: the network, a process on each host, and the ledger that judges them.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use seqlane::engine::{Engine, Error, Platform, Settings, Urgency};
use seqlane::protocol::{Access, Counters, Failure, Memory, Peer, Sent, Target};
use seqlane::time::{Duration, Instant, LONG_AGO, millis, seconds};
use seqlane::wire::Address;

use crate::agenda::Due;
use crate::ledger::{Delivery, Ending, Ledger, Unfinished, Violation};
use crate::machine::{HostSpec, Machine, Simulated};
use crate::memory::Buffer;
use crate::net::{Net, PortId};
use crate::network::{Faults, Network, PortCounters};
use crate::one_sided::{Operation, Region};
use crate::process::{Process, Program, open_engine};
use crate::socket::Socket;
use crate::tcp::TcpConnector;

/// The protocol must not count on its clock's origin, so the world's is not 0.
const START: Instant = Instant::at(seconds(1000));
/// By then an idle host has given back its spare memory.
const SHRINKING_TIME: Duration = millis(1100);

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
    network: Rc<RefCell<Network>>,
    processes: Vec<Process>,
    hosts: FxHashMap<Peer, usize>,
    ledger: Ledger,
}

impl World {
    pub fn new(net: &Net, spec: HostSpec, seed: u64) -> Self {
        World::with_hosts(net, |_| spec, seed)
    }

    /// For hosts that differ.
    pub fn with_hosts(net: &Net, spec_of: impl Fn(usize) -> HostSpec, seed: u64) -> Self {
        let network = Rc::new(RefCell::new(Network::new(net, seed)));
        network.borrow_mut().agenda.now = START;
        let cores: Vec<Rc<Cell<Instant>>> = (0..net.hosts()).map(|_| Rc::default()).collect();
        let start = |(host, node): (usize, usize)| {
            let spec = spec_of(host);
            let (machine, core) =
                (Machine::new(host, node, spec, network.clone()), &cores[host / spec.hosts_per_core]);
            Process::new(host, &net.nodes[node].name, machine, core.clone())
        };
        let processes: Vec<_> = net.host_nodes().enumerate().map(start).collect();
        let hosts = processes.iter().map(|process| (Peer(process.address.id), process.host)).collect();
        World { network, processes, hosts, ledger: Ledger::default() }
    }

    pub fn now(&self) -> Instant {
        self.network.borrow().agenda.now
    }

    /// Lets the next thing happen. Returns false if nothing is due by `limit`, or the promise is broken.
    pub fn step(&mut self, limit: Instant) -> bool {
        let Some(due) = self.network.borrow_mut().agenda.next(limit) else { return false };
        match due {
            Due::Departure(packet) => {
                let now = self.now();
                self.network.borrow_mut().inject(packet, now);
            }
            Due::Arrival(port, packet) => {
                let arrived = self.network.borrow_mut().arrive(port, packet);
                let rail = self.network.borrow().ports[port].rail;
                if let Some((packet, (host, rail))) = arrived.zip(rail) {
                    self.processes[host].deliver(rail, packet);
                }
            }
            Due::Run(host) if self.processes[host].run_at == self.now() => {
                self.processes[host].run(&mut self.ledger, &self.hosts);
            }
            Due::Run(_) => {}
            Due::Timeout(host, end) => {
                self.processes[host].interrupt(|kernel, network| kernel.on_timeout(end, network))
            }
        }
        self.ledger.violation.is_none()
    }

    pub fn run_for(&mut self, duration: Duration) {
        let limit = self.now() + duration;
        while self.step(limit) {}
        if self.ledger.violation.is_none() {
            self.network.borrow_mut().agenda.now = limit;
        }
    }

    /// Runs until `count` messages in all have been delivered, for at most `patience`. Returns whether they have.
    pub fn run_until_delivered(&mut self, count: usize, patience: Duration) -> bool {
        let limit = self.now() + patience;
        while self.deliveries().len() < count && self.step(limit) {}
        self.deliveries().len() >= count
    }

    /// Runs until only keep-alives are left, which must be within `patience`, and checks the promise.
    pub fn settle(&mut self, patience: Duration) -> Result<(), Violation> {
        if !self.come_to_rest(patience) {
            self.ledger.violate(format!("the hosts are still busy after {} s", patience / seconds(1)));
        }
        self.audit()
    }

    /// Returns whether only keep-alives were left within `patience`.
    pub fn come_to_rest(&mut self, patience: Duration) -> bool {
        let limit = self.now() + patience;
        self.run_until_idle(limit);
        self.run_for(SHRINKING_TIME);
        self.run_until_idle(limit)
    }

    /// Checks the promise as at the end: all that was sent has arrived, or has been reported.
    pub fn audit(&mut self) -> Result<(), Violation> {
        self.ledger.audit()
    }

    /// Only keep-alives are still to come.
    pub fn is_idle(&self) -> bool {
        self.processes.iter().all(Process::is_idle) && !self.network.borrow().agenda.has_packets()
    }

    fn run_until_idle(&mut self, limit: Instant) -> bool {
        let began = self.now();
        while !self.is_idle() {
            if self.now() >= limit || self.ledger.violation.is_some() {
                return false;
            }
            self.run_for(((self.now() - began) / 16).clamp(millis(1), millis(50)));
        }
        true
    }

    /// The part of the promise that can be judged before the end.
    pub fn verdict_so_far(&self) -> Result<(), Violation> {
        self.ledger.violation.clone().map_or(Ok(()), Err)
    }
}

/// The engine refuses what the simulator asks of it only because of a peer.
fn failure(error: Error) -> Failure {
    match error {
        Error::Failure(failure) => failure,
        other => panic!("the engine refused a call: {other}"),
    }
}

/// What applications do.
impl World {
    /// Readies `from` for a call, and adds `to` as its peer if it is not one.
    fn peer(&mut self, from: usize, to: usize) -> Result<Peer, Failure> {
        let peer = Peer(self.address(to).id);
        self.processes[from].stop_waiting(&mut self.ledger, &self.hosts);
        if self.exit_status(from).is_some() || self.processes[from].program.is_some() {
            return Err(Failure::Cancelled);
        }
        if self.processes[from].inspect(|transport| transport.unacknowledged(peer)).err()
            != Some(Failure::UnknownPeer)
        {
            return Ok(peer);
        }
        let address = self.address(to).to_bytes();
        self.processes[from].call(|engine| engine.add_peer(&address)).map_err(failure)
    }

    /// Sends that a host makes at one instant are a burst.
    pub fn send(&mut self, from: usize, to: usize, len: usize, mode: Mode) -> Result<(), Failure> {
        let (peer, serial, now) = (self.peer(from, to)?, self.ledger.next_serial(), self.now());
        let (memory, tag) = (Buffer::payload(serial, len), serial as u8);
        // A header and a body, as MPI sends them.
        let parts = [0..len.min(14), len.min(14)..len].map(|range| memory.view(range));
        let urgency = if mode == Mode::Queued { Urgency::More } else { Urgency::Normal };
        let sent = self.processes[from].call(|engine| {
            match (mode == Mode::Copied).then(|| engine.send_copy(peer, tag, &parts, urgency)) {
                None | Some(Err(Error::Again)) => engine.send(peer, tag, &parts, urgency, serial),
                Some(copied) => copied.map(|()| Sent::Complete),
            }
        });
        let sent = sent.map_err(failure)?;
        drop(parts);
        self.ledger.sent(from, to, serial, len, now);
        self.ledger.unfinished.insert(serial, Unfinished { from, to, memory, operation: None });
        if sent == Sent::Complete {
            self.ledger.completed(serial, Ok(0));
        }
        Ok(())
    }

    /// Registers `len` bytes at `target`, for `origin` alone to use. Returns the region's key.
    pub fn register(&mut self, origin: usize, target: usize, len: usize, access: Access) -> u64 {
        let memory = Buffer::writable(self.ledger.next_serial(), len);
        let key = self.processes[target].call(|engine| engine.register(memory.clone(), access));
        let key = key.expect("nothing refuses a region");
        self.ledger.regions.insert(key, Region::new(origin, target, memory, access));
        key
    }

    /// As `register`, but `origin` is told to read it ahead.
    pub fn offer(&mut self, origin: usize, target: usize, len: usize) -> Result<u64, Failure> {
        let (peer, memory) = (self.peer(target, origin)?, Buffer::writable(self.ledger.next_serial(), len));
        let key =
            self.processes[target].call(|engine| engine.offer(peer, memory.clone())).map_err(failure)?;
        self.ledger
            .regions
            .entry(key)
            .or_insert(Region::new(origin, target, memory, Access::GET))
            .is_offered = true;
        Ok(key)
    }

    /// Waits for no get, as when they have stalled.
    pub fn deregister(&mut self, key: u64) {
        let target = self.ledger.regions[&key].target;
        self.processes[target].stop_waiting(&mut self.ledger, &self.hosts);
        let region = self.ledger.regions.get_mut(&key).expect("the key came from `register`");
        let was_registered = self.processes[region.target].call(|engine| {
            engine.begin_deregistration(key).and_then(|begun| engine.end_deregistration(begun)).is_ok()
        });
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
            Operation::Update { .. } => Buffer::payload(serial, 0),
        };
        let target = |offset| Target { peer, key, offset };
        self.processes[from]
            .call(|engine| match operation {
                Operation::Put { offset, .. } => engine.put(target(offset), memory.clone(), serial),
                Operation::Get { offset, .. } => engine.get(target(offset), memory.clone(), serial),
                Operation::Update { offset, update } => engine.update(target(offset), update, serial),
            })
            .map_err(failure)?;
        self.ledger
            .unfinished
            .insert(serial, Unfinished { from, to, memory, operation: Some((key, operation)) });
        Ok(())
    }

    /// Makes `host` ask now whether `peer` is still there.
    pub fn check_on(&mut self, host: usize, peer: usize) -> Result<(), Failure> {
        let peer = self.peer(host, peer)?;
        self.processes[host].call(|engine| engine.check_on(peer)).map_err(failure)
    }

    pub fn remove_peer(&mut self, host: usize, peer: usize) -> Result<(), Failure> {
        let peer = self.peer(host, peer)?;
        self.processes[host].call(|engine| engine.remove_peer(peer)).map_err(failure)
    }

    /// Drains for at most `close_timeout`, and exits.
    pub fn close(&mut self, host: usize) {
        self.processes[host].begin_close();
    }

    /// The application of `host` makes no progress call for this long. The background thread goes on.
    pub fn compute(&mut self, host: usize, duration: Duration) {
        self.processes[host].stop_waiting(&mut self.ledger, &self.hosts);
        if let Some(program) = &mut self.processes[host].program {
            program.compute(duration);
        } else if !self.processes[host].is_closing() {
            self.processes[host].computes_until = self.now() + duration;
        }
    }
}

/// Hosts that run a [`Program`]. The ledger knows nothing of their traffic.
impl World {
    /// An engine with the address of `host`, on a platform that wraps the simulator's.
    pub fn open_engine<P: Platform<Link = Socket, Connector = TcpConnector>>(
        &self,
        host: usize,
        platform: impl FnOnce(Simulated) -> P,
    ) -> (Rc<Machine>, Engine<P>, Settings) {
        let Process { machine, address, .. } = &self.processes[host];
        let (engine, settings) = open_engine(machine, address, platform);
        (machine.clone(), engine, settings)
    }

    pub fn start(&mut self, host: usize, program: impl Program + 'static) {
        self.processes[host].program = Some(Box::new(program));
        self.wake(host);
    }

    /// Its program has been given something to do.
    pub fn wake(&mut self, host: usize) {
        let now = self.now();
        self.processes[host].wake(now);
    }
}

/// What goes wrong.
impl World {
    /// Stops the whole process, as a debugger or a busy scheduler does.
    pub fn pause(&mut self, host: usize, duration: Duration) {
        self.processes[host].paused_until = self.now() + duration;
    }

    pub fn kill(&mut self, host: usize) {
        self.processes[host].kill(&mut self.ledger, &self.hosts);
        self.ledger.killed(host);
    }

    /// As `kill`, but its kernel says nothing more either.
    pub fn crash(&mut self, host: usize) {
        self.processes[host].machine.kernel.borrow_mut().is_dead = true;
        self.kill(host);
    }

    /// The segments of its present connections vanish for this long. New connections work.
    pub fn stall_connections(&mut self, host: usize, duration: Duration) {
        let until = self.now() + duration;
        self.processes[host]
            .interrupt(|kernel, network| kernel.for_each(network, |stream, _| stream.stalled_until = until));
    }

    pub fn reset_connections(&mut self, host: usize) {
        let now = self.now();
        self.processes[host].interrupt(|kernel, network| {
            kernel.for_each(network, |stream, network| stream.reset(network, now))
        });
    }

    /// As `ulimit -n`. It starts at 1,024, and the process holds 16 for other things than connections.
    pub fn limit_descriptors(&mut self, host: usize, limit: usize) {
        self.processes[host].machine.kernel.borrow_mut().descriptor_limit = limit;
    }

    pub fn port(&self, host: usize, rail: usize) -> PortId {
        self.network.borrow().ports[self.processes[host].machine.ports[rail]].id
    }

    /// Panics if `port` has no cable, as do the other methods that take one.
    pub fn faults(&self, port: PortId) -> RefMut<'_, Faults> {
        let port = self.index(port);
        RefMut::map(self.network.borrow_mut(), |network| &mut network.ports[port].faults)
    }

    /// Sets the faults of every host's ports, so that each packet meets them once.
    pub fn set_faults(&mut self, faults: Faults) {
        self.network
            .borrow_mut()
            .ports
            .iter_mut()
            .filter(|port| port.rail.is_some())
            .for_each(|port| port.faults = faults);
    }

    pub fn set_cable(&mut self, port: PortId, is_up: bool) {
        let port = self.index(port);
        self.network.borrow_mut().set_cable(port, is_up);
    }

    /// Stops a port from sending, as a storm of pause frames does. A host's link has no room meanwhile.
    pub fn jam(&mut self, port: PortId, duration: Duration) {
        let (port, until) = (self.index(port), self.now() + duration);
        self.network.borrow_mut().ports[port].jam(until);
    }

    /// Puts any datagram in the socket of the first rail of `host`.
    pub fn inject(&mut self, host: usize, datagram: &[u8]) {
        let port = self.processes[host].machine.ports[0];
        let packet = self.network.borrow_mut().packet(port, port, std::iter::once(datagram));
        self.processes[host].deliver(0, packet);
    }

    fn index(&self, port: PortId) -> usize {
        self.network.borrow().find(port).expect("the port has a cable")
    }
}

/// What can be seen.
impl World {
    pub fn hosts(&self) -> usize {
        self.processes.len()
    }

    pub fn address(&self, host: usize) -> &Address {
        &self.processes[host].address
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

    pub fn warnings(&self, host: usize) -> Vec<String> {
        self.processes[host].machine.warnings.borrow().clone()
    }

    /// `Some` once the process is gone, with whether it left nothing undelivered.
    pub fn exit_status(&self, host: usize) -> Option<bool> {
        self.processes[host].machine.has_exited.get().then(|| !self.ledger.excused.contains(&host))
    }

    pub fn counters(&self, host: usize, rail: usize) -> Counters {
        self.processes[host].inspect(|transport| transport.rails()[rail].counters)
    }

    pub fn total_counters(&self) -> Counters {
        let of = |process: &Process| -> Counters {
            process.inspect(|transport| transport.rails().iter().map(|rail| rail.counters).sum())
        };
        self.processes.iter().map(of).sum()
    }

    pub fn packet_size(&self, host: usize, rail: usize) -> u16 {
        self.processes[host].inspect(|transport| transport.rails()[rail].packet_size)
    }

    pub fn ports(&self) -> impl Iterator<Item = (PortId, PortCounters)> {
        self.network
            .borrow()
            .ports
            .iter()
            .map(|port| (port.id, port.counters))
            .collect::<Vec<_>>()
            .into_iter()
    }

    pub fn port_counters(&self, port: PortId) -> PortCounters {
        self.network.borrow().ports[self.index(port)].counters
    }

    /// Packets that faults, queues and sockets have dropped or damaged.
    pub fn drops(&self) -> u64 {
        self.ports().map(|(_, counters)| counters.discards + counters.errors).sum()
    }

    /// How many descriptors its process holds for connections.
    pub fn connections(&self, host: usize) -> usize {
        self.processes[host].machine.kernel.borrow().held
    }

    /// When the kernel of `peer` last took bytes that `host` wrote to a connection, or 0.
    pub fn tcp_answered_at(&self, host: usize, peer: usize) -> Instant {
        self.processes[host].machine.kernel.borrow().answered_at.get(&peer).copied().unwrap_or(LONG_AGO)
    }

    /// How many keys `host` has sealed with.
    pub fn keys_used(&self, host: usize) -> usize {
        self.processes[host].machine.nonces.borrow().keys()
    }

    pub fn socket_drops(&self, host: usize) -> u64 {
        self.processes[host].socket_drops
    }

    /// The bytes that the engine of `host` has added to the heap since it opened.
    pub fn heap(&self, host: usize) -> usize {
        self.processes[host].heap.bytes.max(0) as usize
    }

    pub fn peak_heap(&self, host: usize) -> usize {
        self.processes[host].peak_heap as usize
    }

    /// How often the engine of `host` has called the allocator for more.
    pub fn allocations(&self, host: usize) -> u64 {
        self.processes[host].heap.allocations
    }
}
