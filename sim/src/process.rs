//! One host's process: a transport, the sockets that feed it, and a processor that takes time.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use seqlane::protocol::time::{MICROSECOND, NEVER, Nanos, SECOND};
use seqlane::protocol::{Arrival, Config, Event, Features, Handling, Outlet, PathPolicy, Peer, Transport};
use seqlane::wire::{Address, RailAddress, RailName};

use crate::agenda::Due;
use crate::fabric::{Fabric, IP_HEADERS, Packet};
use crate::ledger::{Ending, Ledger};
use crate::memory::SimHost;
use crate::meter::{self, Usage};

const MERGING_TIME: Nanos = 10 * MICROSECOND;
const READS_IN_A_POLL: usize = 64;
const TRANSMITS_IN_A_POLL: usize = 4;
/// So many polls in a row that want to run at once and do nothing are a spin.
const MOST_IDLE_POLLS: u32 = 10_000;
const UDP_PORT: u16 = 7000;

/// How every host is set up.
#[derive(Clone, Copy, Debug)]
pub struct HostSpec {
    pub peer_timeout: Option<Nanos>,
    /// With this a run never comes to rest.
    pub keep_alive: Option<Nanos>,
    pub keeps_silent_peers: bool,
    pub path_policy: PathPolicy,
    pub checksum: bool,
    /// As the kernel reports it, which is twice what was asked for.
    pub socket_buffer: usize,
    /// The processor time that one packet takes.
    pub receive_cost: Nanos,
    pub send_cost: Nanos,
    /// A waiting process notices a packet after one to two of these.
    pub wake_time: Nanos,
    /// What the engine would tell the protocol of its waits for a core.
    pub scheduling_delay: Nanos,
}

impl Default for HostSpec {
    fn default() -> Self {
        HostSpec {
            peer_timeout: Some(10 * SECOND),
            keep_alive: None,
            keeps_silent_peers: false,
            path_policy: PathPolicy::Adaptive,
            checksum: false,
            socket_buffer: 416 << 10,
            receive_cost: 300,
            send_cost: 250,
            wake_time: MICROSECOND,
            scheduling_delay: 0,
        }
    }
}

/// A UDP socket's receive queue, with Linux's accounting.
#[derive(Default)]
struct Socket {
    queue: VecDeque<(Nanos, Box<Packet>)>,
    charged: usize,
    /// Read, but not yet given back.
    spent: usize,
}

/// The `truesize` of a datagram's socket buffer.
fn true_size(packet: &Packet) -> usize {
    let linear = packet.bytes.len() + 384;
    256 + if linear <= 2048 { linear.next_power_of_two() } else { linear }
}

impl Socket {
    fn read(&mut self, capacity: usize) -> Option<(Nanos, Box<Packet>)> {
        let (at, packet) = self.queue.pop_front()?;
        self.spent += true_size(&packet);
        if self.spent >= capacity / 4 || self.queue.is_empty() {
            self.charged -= std::mem::take(&mut self.spent);
        }
        Some((at, packet))
    }

    /// Appends to `first`, which came `at`, what the kernel's receive offload would. Returns the number of
    /// packets in it, at most `most`.
    fn merge(
        &mut self,
        (at, first): (Nanos, &mut Packet),
        most: usize,
        capacity: usize,
        fabric: &mut Fabric,
    ) -> usize {
        let (size, flow, mut merged) = (first.bytes.len(), (first.from, first.is_marked), 1);
        let follows = |(next_at, next): &(Nanos, Box<Packet>)| {
            (next.from, next.is_marked) == flow && next.bytes.len() <= size && *next_at < at + MERGING_TIME
        };
        while merged < most
            && first.bytes.len() == merged * size
            && self.queue.front().is_some_and(follows)
            && let Some((_, next)) = self.read(capacity)
        {
            meter::exempt(|| first.bytes.extend_from_slice(&next.bytes));
            fabric.recycle(next);
            merged += 1;
        }
        merged
    }
}

pub struct Process {
    pub host: usize,
    pub spec: HostSpec,
    /// The fabric's port for each rail.
    pub ports: Vec<usize>,
    pub heap: Usage,
    pub peak_heap: isize,
    pub socket_drops: u64,
    pub warnings: Vec<String>,
    pub paused_until: Nanos,
    /// The handlers take no fragment before this.
    pub stalled_until: Nanos,
    /// When a close that has begun gives up.
    pub close_by: Nanos,
    pub has_exited: bool,
    /// The time of its live entry in the agenda.
    pub poll_at: Nanos,
    transport: Transport<SimHost>,
    sockets: Vec<Socket>,
    unhandled: VecDeque<(Peer, Vec<u8>)>,
    /// The processor's own clock, which runs ahead of the world's while it works.
    clock: Nanos,
    idle_polls: u32,
}

/// The outlet through which a process sends.
pub struct Nic<'a> {
    fabric: &'a mut Fabric,
    ports: &'a [usize],
    pub clock: Nanos,
    send_cost: Nanos,
    posted: usize,
    run_bytes: Option<Rc<Cell<usize>>>,
}

impl Outlet for Nic<'_> {
    fn resolve(&mut self, _: usize, remote: &RailName) -> Option<u64> {
        let RailName::Socket(SocketAddr::V4(socket)) = remote else { return None };
        let [_, rail, high, low] = socket.ip().octets();
        let node = usize::from(u16::from_be_bytes([high, low]));
        Some(*self.fabric.node_ports.get(node)?.get(usize::from(rail))? as u64)
    }

    fn room(&mut self, rail: usize) -> usize {
        self.fabric.ports[self.ports[rail]].room(self.clock)
    }

    fn post(&mut self, rail: usize, route: u64, handling: Handling, head: &[u8], body: &[&[u8]]) {
        (self.clock, self.posted) = (self.clock + self.send_cost, self.posted + 1);
        meter::exempt(|| {
            let parts = std::iter::once(head).chain(body.iter().copied());
            let mut packet = self.fabric.packet(self.ports[rail], route as usize, parts);
            let run = self.run_bytes.take().filter(|_| handling.joins_run).unwrap_or_default();
            run.set(run.get() + packet.bytes.len());
            (packet.is_ect, packet.run_bytes, self.run_bytes) = (handling.is_ect, run.clone(), Some(run));
            self.fabric.inject(packet, self.clock);
        });
    }
}

impl Process {
    pub fn new(host: usize, node: usize, name: &str, spec: HostSpec, fabric: &mut Fabric) -> Self {
        let ports = fabric.node_ports[node].clone();
        let [high, low] = (node as u16).to_be_bytes();
        let rail = |(link, &port): (u8, &usize)| RailAddress {
            link,
            max_datagram: fabric.ports[port].link.mtu - IP_HEADERS,
            name: RailName::Socket((Ipv4Addr::new(10, link, high, low), UDP_PORT).into()),
        };
        let address = Address {
            rails: (0..).zip(&ports).map(rail).collect(),
            key: fabric.rng.u64(1..),
            host: host as u64,
            rank: host as u32,
            checksum: spec.checksum,
            label: format!("rank {host} on {name:.20}"),
        };
        let config = Config {
            peer_timeout: spec.peer_timeout,
            keep_alive: spec.keep_alive,
            features: Features { ecn: true, gso: true },
            keeps_silent_peers: spec.keeps_silent_peers,
            path_policy: spec.path_policy,
        };
        let mut transport = Transport::new(config, address, &vec![spec.socket_buffer; ports.len()]);
        transport.set_scheduling_delay(spec.scheduling_delay, 0);
        Process {
            transport,
            sockets: ports.iter().map(|_| Socket::default()).collect(),
            host,
            spec,
            ports,
            heap: Usage::default(),
            peak_heap: 0,
            socket_drops: 0,
            warnings: Vec::new(),
            paused_until: 0,
            stalled_until: 0,
            close_by: NEVER,
            has_exited: false,
            poll_at: NEVER,
            unhandled: VecDeque::new(),
            clock: 0,
            idle_polls: 0,
        }
    }

    pub fn address(&self) -> &Address {
        self.transport.address()
    }

    /// The way into the transport, which keeps account of its memory.
    pub fn call<T>(&mut self, work: impl FnOnce(&mut Transport<SimHost>) -> T) -> T {
        let result = meter::measure(&mut self.heap, || work(&mut self.transport));
        self.peak_heap = self.peak_heap.max(self.heap.bytes);
        result
    }

    /// Like `call`, for work that sends. Returns the number of packets.
    pub fn transmit(
        &mut self,
        fabric: &mut Fabric,
        work: impl FnOnce(&mut Transport<SimHost>, &mut Nic),
    ) -> usize {
        let clock = self.clock.max(fabric.agenda.now);
        let mut nic = Nic {
            fabric,
            ports: &self.ports,
            clock,
            send_cost: self.spec.send_cost,
            posted: 0,
            run_bytes: None,
        };
        meter::measure(&mut self.heap, || work(&mut self.transport, &mut nic));
        meter::exempt(|| nic.run_bytes = None);
        self.clock = nic.clock;
        nic.posted
    }

    /// Makes sure of a poll at `at`, or as soon after as the process can run.
    pub fn wake(&mut self, at: Nanos, fabric: &mut Fabric) {
        let at = at.max(self.clock).max(self.paused_until).max(fabric.agenda.now);
        if at < self.poll_at && !self.has_exited {
            self.poll_at = at;
            fabric.agenda.add(at, Due::Poll(self.host));
        }
    }

    pub fn deliver(&mut self, rail: usize, packet: Box<Packet>, fabric: &mut Fabric) {
        let (socket, now) = (&mut self.sockets[rail], fabric.agenda.now);
        if self.has_exited {
            fabric.recycle(packet);
        } else if socket.charged > self.spec.socket_buffer {
            self.socket_drops += 1;
            fabric.discard(self.ports[rail], packet);
        } else {
            socket.charged += true_size(&packet);
            socket.queue.push_back((now, packet));
            let delay = fabric.rng.u64(self.spec.wake_time..=2 * self.spec.wake_time);
            self.wake(now + delay, fabric);
        }
    }

    /// One turn of the loop that the engine runs. `hosts` finds a peer's host.
    pub fn poll(&mut self, fabric: &mut Fabric, ledger: &mut Ledger, hosts: &FxHashMap<Peer, usize>) {
        self.poll_at = NEVER;
        let now = fabric.agenda.now;
        if self.has_exited || now < self.clock.max(self.paused_until) {
            return self.wake(now, fabric);
        }
        self.clock = now;
        let read = self.read(fabric);
        let now = self.clock;
        self.call(|transport| transport.on_timers(now));
        self.handle_events(ledger, hosts);
        let posted = self.transmit(fabric, |transport, nic| {
            (0..TRANSMITS_IN_A_POLL).for_each(|_| transport.transmit(nic.clock, nic));
        });
        if self.close_by != NEVER && (self.transport.is_closed() || now >= self.close_by) {
            if !self.call(Transport::finish_close) {
                ledger.excused.insert(self.host);
            }
            self.has_exited = true;
        }
        self.handle_events(ledger, hosts);

        let next = self.next_poll(posted > 0, fabric);
        self.idle_polls = if read + posted == 0 && next <= now { self.idle_polls + 1 } else { 0 };
        if self.idle_polls > MOST_IDLE_POLLS {
            return ledger.violate(format!("host {} spins at {now} ns", self.host));
        }
        self.wake(next, fabric);
    }

    fn read(&mut self, fabric: &mut Fabric) -> usize {
        let mut count = 0;
        for rail in 0..self.sockets.len() {
            let most = count + READS_IN_A_POLL;
            while count < most
                && let Some((at, mut first)) = self.sockets[rail].read(self.spec.socket_buffer)
            {
                let merged =
                    self.sockets[rail].merge((at, &mut first), most - count, self.spec.socket_buffer, fabric);
                (self.clock, count) = (self.clock + merged as Nanos * self.spec.receive_cost, count + merged);
                let (arrival, now) = (Arrival { rail, at, congested: first.is_marked }, self.clock);
                self.call(|transport| transport.receive(&first.bytes, arrival, now));
                fabric.recycle(first);
            }
        }
        count
    }

    fn handle_events(&mut self, ledger: &mut Ledger, hosts: &FxHashMap<Peer, usize>) {
        let (host, at) = (self.host, self.clock);
        while let Some(event) = self.transport.events().pop_front() {
            match event {
                Event::Fragment { peer, tag, data } => {
                    ledger.delivered(hosts[&peer], host, tag, &data, at);
                    self.unhandled.push_back((peer, data));
                }
                Event::Bundle { peer, mut bundle } => {
                    while let Some((tag, data)) = bundle.next_fragment() {
                        ledger.delivered(hosts[&peer], host, tag, data, at);
                    }
                    self.unhandled.push_back((peer, bundle.into_buffer()));
                }
                Event::Completed { token, result } => ledger.completed(token, result),
                Event::Silent { .. } => {}
                Event::PeerEnded { peer, failure, report } => {
                    ledger.ended(Ending {
                        host,
                        peer: hosts[&peer],
                        at,
                        failure,
                        report: report.to_string(),
                    });
                    self.call(|_| drop(report));
                }
            }
        }
        while at >= self.stalled_until
            && let Some((peer, data)) = self.unhandled.pop_front()
        {
            self.call(|transport| transport.release(peer, data));
        }
        self.warnings.extend_from_slice(self.transport.warnings());
        self.call(|transport| transport.warnings().clear());
    }

    fn next_poll(&self, has_posted: bool, fabric: &Fabric) -> Nanos {
        if self.sockets.iter().any(|socket| !socket.queue.is_empty()) {
            return self.clock;
        }
        let mut next = self.transport.next_deadline().min(self.close_by);
        if !self.unhandled.is_empty() {
            next = next.min(self.stalled_until);
        }
        if self.transport.wants_to_transmit() {
            let ports = self.ports.iter().map(|&port| &fabric.ports[port]);
            let full = ports.filter(|port| !has_posted && port.room(self.clock) == 0);
            next = next.min(full.map(|port| port.roomy_at()).min().unwrap_or(self.clock));
        }
        next
    }
}
