//! The network at work: store-and-forward switches with a finite queue on each port, and faults.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::rc::Rc;

use fastrand::Rng;
use seqlane::time::{Duration, Instant, LONG_AGO, micros, millis, nanos};
use serde::Serialize;

use crate::agenda::{Agenda, Due};
use crate::net::{Cable, Net, PortId};
use crate::routes::Routes;
use crate::tcp::Segment;

/// IPv4 and UDP.
pub const IP_HEADERS: u16 = 28;
/// Ethernet's preamble, header, CRC and gap.
const FRAMING: u64 = 38;
/// What a host's own queue holds before it refuses more, as a socket's send buffer does.
const HOST_QUEUE: u64 = 256 << 10;
/// What the kernel takes for each of the packets that one interrupt brings.
const DRIVER_COST: Duration = nanos(100);
/// How long a firewall's reset takes to reach the sender.
const REFUSAL_TIME: Duration = micros(5);
/// What a paused process will send when it wakes must not hold up its kernel's segments until then.
const LONGEST_LEAD: Duration = millis(1);
const PICOS: u64 = 1000;

/// What a port does to the packets that it receives. Each `f64` is a probability.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    /// The packet is held for up to `longest_hold`, while others pass.
    pub reordering: f64,
    pub longest_hold: Duration,
    /// One bit is flipped.
    pub corruption: f64,
    /// It is altered or cut where no checksum shows it, or a copy is replayed, reflected or sent to another port.
    pub tampering: f64,
    /// Larger packets vanish.
    pub black_hole_above: Option<usize>,
    /// ECN-capable packets vanish.
    pub drops_ect: bool,
    /// They are marked as congested, whether or not they are.
    pub marks_ect: bool,
    /// Only datagrams from a rail's first port pass, as through a firewall that has seen no other.
    pub drops_further_ports: bool,
    /// Runs of more bytes vanish, as with broken segmentation offload.
    pub longest_run: Option<usize>,
    /// Each packet is up to this much late, and those behind it wait.
    pub jitter: Duration,
    pub coalescing: Coalescing,
    pub drops_udp: bool,
    pub tcp: Firewall,
}

/// What a port does to TCP's segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Firewall {
    #[default]
    Passes,
    Drops,
    /// It answers them with resets.
    Refuses,
}

/// How a NIC spares its host interrupts. What has come meanwhile is handed on at the next one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coalescing {
    #[default]
    Off,
    /// It interrupts this long after the first packet that waits.
    Timer(Duration),
    /// It interrupts at once, but no sooner than this after the last time.
    Throttle(Duration),
}

impl Faults {
    pub fn loss(loss: f64) -> Self {
        Faults { loss, ..Faults::default() }
    }

    fn stops(&self, packet: &Packet) -> bool {
        let stops_datagram = || {
            self.drops_udp
                || (self.drops_further_ports && packet.source_port > 0)
                || (self.drops_ect && packet.is_ect)
                || self.longest_run.is_some_and(|most| packet.run_bytes.get() > most.max(packet.bytes.len()))
        };
        self.black_hole_above.is_some_and(|most| packet.bytes.len() > most)
            || if packet.segment.is_some() { self.tcp != Firewall::Passes } else { stops_datagram() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct PortCounters {
    pub packets_sent: u64,
    pub bytes_sent: u64,
    pub packets_received: u64,
    pub bytes_received: u64,
    /// Packets dropped for a full queue or socket buffer, a cable that is down, their size, or no route.
    pub discards: u64,
    /// Packets that a fault lost or damaged.
    pub errors: u64,
    pub ecn_marks: u64,
    pub link_downs: u64,
}

#[derive(Clone, Default)]
pub struct Packet {
    pub bytes: Vec<u8>,
    /// The hosts' ports.
    pub from: usize,
    pub to: usize,
    pub source_port: u8,
    /// `None` in a datagram.
    pub segment: Option<Segment>,
    pub is_ect: bool,
    pub is_marked: bool,
    /// The bytes that the kernel took in one piece with it, its own included.
    pub run_bytes: Rc<Cell<usize>>,
    /// A copy that tampering has made.
    pub is_forged: bool,
    /// The last port held or copied it, and now lets it in.
    pub is_released: bool,
}

/// What switches tell packets apart by.
type Flow = (usize, usize, u8);

impl Packet {
    fn flow(&self) -> Flow {
        (self.from, self.to, self.source_port)
    }
}

pub struct Port {
    pub id: PortId,
    /// The port at the cable's other end.
    pub far: usize,
    pub cable: Cable,
    /// A host and its rail, or `None` on a switch.
    pub rail: Option<(usize, usize)>,
    pub is_up: bool,
    /// Its host's kernel sends too, whatever the process does.
    pub has_tcp: bool,
    pub faults: Faults,
    pub counters: PortCounters,
    /// When the queue will be empty, in picoseconds.
    drained_at: u64,
    /// The same for each flow that waits in a fair queue.
    flows: Vec<(Flow, u64)>,
    /// When the last packet was let in, and the interrupt that it came with.
    admitted_at: Instant,
    interrupt_at: Instant,
}

impl Port {
    fn queued_bytes(&self, now: Instant) -> u64 {
        let picos = u128::from(self.drained_at.saturating_sub(now.as_nanos() * PICOS));
        (picos * u128::from(self.cable.bits_per_second) / 8_000_000_000_000) as u64
    }

    fn picos_to_send(&self, bytes: u64) -> u64 {
        bytes * 8_000_000_000_000 / self.cable.bits_per_second
    }

    /// How many full packets a host may still hand to this port.
    pub fn room(&self, now: Instant) -> usize {
        (HOST_QUEUE.saturating_sub(self.queued_bytes(now)) / (u64::from(self.cable.mtu) + FRAMING)) as usize
    }

    /// Queues `bytes`, and returns when they will have left. A fair queue is approximate: a packet's share of
    /// the cable is settled as it joins.
    fn queue(&mut self, flow: Flow, bytes: u64, now: Instant) -> Instant {
        let (now, time) = (now.as_nanos() * PICOS, self.picos_to_send(bytes));
        self.drained_at = self.drained_at.max(now) + time;
        if !self.cable.is_fair {
            return Instant::at(nanos(self.drained_at.div_ceil(PICOS)));
        }
        self.flows.retain(|&(_, drained_at)| drained_at > now);
        let own = self
            .flows
            .iter()
            .position(|&(other, _)| other == flow)
            .map(|index| self.flows.swap_remove(index).1);
        let left_at = own.unwrap_or(now) + time * (self.flows.len() as u64 + 1);
        // The cable's rate is kept over any longer time.
        let left_at = left_at.min(self.drained_at).max(own.map_or(0, |own| own + time));
        let is_last = self.flows.iter().all(|&(_, other)| other <= left_at);
        let left_at = if is_last { self.drained_at.max(left_at) } else { left_at };
        self.flows.push((flow, left_at));
        Instant::at(nanos(left_at.div_ceil(PICOS)))
    }

    /// When a packet that comes `now` is let in, given its share of the jitter.
    fn admit(&mut self, now: Instant, lateness: Duration) -> Instant {
        let comes_at = now + lateness;
        if comes_at > self.interrupt_at {
            self.interrupt_at = match self.faults.coalescing {
                Coalescing::Off => comes_at,
                Coalescing::Timer(delay) => comes_at + delay,
                Coalescing::Throttle(interval) => comes_at.max(self.interrupt_at + interval),
            };
        }
        self.admitted_at = self.interrupt_at.max(self.admitted_at + DRIVER_COST);
        self.admitted_at
    }

    /// Sends nothing more before `until`.
    pub fn jam(&mut self, until: Instant) {
        self.drained_at = self.drained_at.max(until.as_nanos() * PICOS);
    }

    /// When a full host's queue will be half empty.
    pub fn roomy_at(&self) -> Instant {
        Instant::at(nanos(self.drained_at.saturating_sub(self.picos_to_send(HOST_QUEUE / 2)) / PICOS))
    }
}

pub struct Network {
    pub agenda: Agenda,
    pub rng: Rng,
    /// Only those with a cable.
    pub ports: Vec<Port>,
    pub node_ports: Vec<Vec<usize>>,
    routes: Routes,
    /// Varies the choice among equal routes from seed to seed.
    salt: u64,
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    spares: Vec<Box<Packet>>,
}

impl Network {
    pub fn new(net: &Net, seed: u64) -> Self {
        let (mut ports, mut far_ends) = (Vec::new(), Vec::new());
        let mut node_ports = vec![Vec::new(); net.nodes.len()];
        for (node, plan) in net.nodes.iter().enumerate() {
            for (port, cable) in (1..=u8::MAX).zip(&plan.ports) {
                let Some((far_end, cable)) = *cable else { continue };
                node_ports[node].push(ports.len());
                far_ends.push(far_end);
                let (id, (faults, counters)) = (PortId { node, port }, Default::default());
                ports.push(Port {
                    id,
                    far: 0,
                    cable,
                    rail: None,
                    is_up: true,
                    has_tcp: false,
                    faults,
                    counters,
                    drained_at: 0,
                    flows: Vec::new(),
                    admitted_at: LONG_AGO,
                    interrupt_at: LONG_AGO,
                });
            }
        }
        for (host, node) in net.host_nodes().enumerate() {
            for (rail, &port) in node_ports[node].iter().enumerate() {
                ports[port].rail = Some((host, rail));
            }
        }
        let mut rng = Rng::with_seed(seed);
        let (salt, (agenda, routes, spares)) = (rng.u64(..), Default::default());
        let mut network = Network { agenda, rng, ports, node_ports, routes, salt, spares };
        for (port, far_end) in far_ends.into_iter().enumerate() {
            network.ports[port].far = network.find(far_end).expect("a net's cables have two ends");
        }
        network
    }

    pub fn find(&self, id: PortId) -> Option<usize> {
        self.node_ports.get(id.node)?.iter().copied().find(|&port| self.ports[port].id == id)
    }

    /// Routes converge at once.
    pub fn set_cable(&mut self, port: usize, is_up: bool) {
        let ends = [port, self.ports[port].far];
        for end in ends {
            let was_up = std::mem::replace(&mut self.ports[end].is_up, is_up);
            self.ports[end].counters.link_downs += u64::from(was_up && !is_up);
        }
        if ends.iter().all(|&end| self.ports[end].rail.is_none()) {
            self.routes.forget();
        }
    }

    pub fn recycle(&mut self, packet: Box<Packet>) {
        self.spares.push(packet);
    }

    pub fn packet<'a>(
        &mut self,
        from: usize,
        to: usize,
        parts: impl Iterator<Item = &'a [u8]>,
    ) -> Box<Packet> {
        let mut packet = self.spares.pop().unwrap_or_default();
        (packet.from, packet.to, packet.segment) = (from, to, None);
        (packet.is_ect, packet.is_marked, packet.is_forged) = (false, false, false);
        packet.bytes.clear();
        parts.for_each(|part| packet.bytes.extend_from_slice(part));
        packet
    }

    /// Takes a packet from a host. One for the host itself never reaches the cable.
    pub fn inject(&mut self, packet: Box<Packet>, now: Instant) {
        if self.ports[packet.from].has_tcp && now > self.agenda.now + LONGEST_LEAD {
            self.agenda.add(now, Due::Departure(packet));
        } else if self.ports[packet.from].id.node == self.ports[packet.to].id.node {
            self.agenda.add(now, Due::Arrival(packet.to, packet));
        } else {
            self.enqueue(packet.from, packet, now);
        }
    }

    fn enqueue(&mut self, index: usize, mut packet: Box<Packet>, now: Instant) {
        let port = &mut self.ports[index];
        let size = packet.bytes.len() as u64 + u64::from(IP_HEADERS);
        let queued = port.rail.is_none().then(|| port.queued_bytes(now));
        let overflows = queued.is_some_and(|queued| queued > 0 && queued + size > port.cable.queue_bytes);
        if overflows || !port.is_up || size > port.cable.mtu.into() {
            return self.discard(index, packet);
        }
        if packet.is_ect
            && queued.zip(port.cable.ecn_bytes).is_some_and(|(queued, threshold)| queued > threshold)
        {
            packet.is_marked = true;
            port.counters.ecn_marks += 1;
        }
        port.counters.packets_sent += 1;
        port.counters.bytes_sent += size;
        let left_at = port.queue(packet.flow(), size + FRAMING, now);
        self.agenda.add(left_at + port.cable.delay, Due::Arrival(port.far, packet));
    }

    pub fn discard(&mut self, port: usize, packet: Box<Packet>) {
        self.ports[port].counters.discards += 1;
        self.recycle(packet);
    }

    /// Handles a packet that has reached a port. Returns it if that was its destination.
    pub fn arrive(&mut self, index: usize, packet: Box<Packet>) -> Option<Box<Packet>> {
        let mut packet = self.suffer_faults(index, packet)?;
        let tampering = self.ports[index].faults.tampering;
        if tampering > 0.0 && !packet.is_forged && self.rng.f64() < tampering {
            self.tamper(index, &mut packet);
        }
        let port = &mut self.ports[index];
        port.counters.packets_received += 1;
        port.counters.bytes_received += packet.bytes.len() as u64 + u64::from(IP_HEADERS);
        if index == packet.to {
            return Some(packet);
        }
        match self.next_hop(index, &packet) {
            Some(exit) => self.enqueue(exit, packet, self.agenda.now),
            None => self.discard(index, packet),
        }
        None
    }

    fn suffer_faults(&mut self, index: usize, mut packet: Box<Packet>) -> Option<Box<Packet>> {
        let Port { faults, counters, is_up, .. } = &mut self.ports[index];
        if std::mem::take(&mut packet.is_released) {
            return Some(packet);
        }
        if let Some(reset) = packet.segment.and_then(Segment::refusal)
            && faults.tcp == Firewall::Refuses
            && *is_up
        {
            counters.discards += 1;
            (packet.from, packet.to, packet.segment) = (packet.to, packet.from, Some(reset));
            packet.is_released = true;
            self.agenda.add(self.agenda.now + REFUSAL_TIME, Due::Arrival(packet.to, packet));
            return None;
        }
        if !*is_up || faults.stops(&packet) {
            self.discard(index, packet);
            return None;
        }
        packet.is_marked |= faults.marks_ect && packet.is_ect;
        let rng = &mut self.rng;
        let strikes = |rng: &mut Rng, chance: f64| chance > 0.0 && rng.f64() < chance;
        // TCP's own checksum finds the damage.
        if strikes(rng, faults.loss) || (packet.segment.is_some() && strikes(rng, faults.corruption)) {
            counters.errors += 1;
            self.recycle(packet);
            return None;
        }
        if packet.segment.is_none() && strikes(rng, faults.corruption) {
            let at = rng.usize(..packet.bytes.len());
            packet.bytes[at] ^= 1 << rng.u8(..8);
            counters.errors += 1;
        }
        let mut hold = |rng: &mut Rng, mut packet: Box<Packet>| {
            packet.is_released = true;
            self.agenda.add(
                self.agenda.now + nanos(rng.u64(..=faults.longest_hold.as_nanos())),
                Due::Arrival(index, packet),
            );
        };
        if strikes(rng, faults.duplication) {
            hold(rng, packet.clone());
        }
        if strikes(rng, faults.reordering) {
            hold(rng, packet);
            return None;
        }
        if faults.jitter > Duration::ZERO || faults.coalescing != Coalescing::Off {
            let lateness = nanos(rng.u64(..=faults.jitter.as_nanos()));
            packet.is_released = true;
            self.agenda.add(self.ports[index].admit(self.agenda.now, lateness), Due::Arrival(index, packet));
            return None;
        }
        Some(packet)
    }

    /// A hash of addresses and ports picks one of the shortest paths, as with ECMP. Hosts do not forward.
    fn next_hop(&mut self, entry: usize, packet: &Packet) -> Option<usize> {
        let last = self.ports[packet.to].far;
        let (here, edge) = (self.ports[entry].id.node, self.ports[last].id.node);
        if self.ports[entry].rail.is_some() || self.ports[last].rail.is_some() {
            return None;
        }
        if here == edge {
            return Some(last);
        }
        let exits = self.routes.toward(here, edge, &self.ports, &self.node_ports);
        let flow = rustc_hash::FxBuildHasher.hash_one((self.salt, here, packet.flow()));
        exits.get(Rng::with_seed(flow).usize(..exits.len().max(1))).copied()
    }
}
