//! A host's UDP socket on one port of the network, as the engine's link.

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::RawFd;
use std::rc::Rc;

use seqlane::link::{
    BufferCost, Capabilities, Features, Handling, Link, Metadata, RailName, Route, SendErrors,
    linux_socket_capacity,
};
use seqlane::time::{Duration, Instant, micros};

use crate::machine::Machine;
use crate::meter;
use crate::network::{IP_HEADERS, Network, Packet};

const MERGING_TIME: Duration = micros(10);
const PACKETS_IN_A_RECEIVE: usize = 64;
const UDP_PORT: u16 = 7000;

/// A socket's receive queue, with Linux's accounting.
pub struct ReceiveQueue {
    capacity: usize,
    packets: VecDeque<(Instant, Box<Packet>)>,
    charged: usize,
    /// Read, but not yet given back.
    spent: usize,
}

/// The `truesize` of a datagram's socket buffer.
fn true_size(packet: &Packet) -> usize {
    let linear = packet.bytes.len() + 384;
    256 + if linear <= 2048 { linear.next_power_of_two() } else { linear }
}

impl ReceiveQueue {
    pub fn new(capacity: usize) -> Self {
        ReceiveQueue { capacity, packets: VecDeque::new(), charged: 0, spent: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Gives the packet back if there is no room for it.
    pub fn push(&mut self, packet: Box<Packet>, now: Instant) -> Result<(), Box<Packet>> {
        if self.charged > self.capacity {
            return Err(packet);
        }
        self.charged += true_size(&packet);
        self.packets.push_back((now, packet));
        Ok(())
    }

    fn pop(&mut self) -> Option<(Instant, Box<Packet>)> {
        let (at, packet) = self.packets.pop_front()?;
        self.spent += true_size(&packet);
        if self.spent >= self.capacity / 4 || self.packets.is_empty() {
            self.charged -= std::mem::take(&mut self.spent);
        }
        Some((at, packet))
    }

    /// The next packet with those that the kernel's receive offload would append, at most `most` in all.
    /// Also gives when it came, and their number.
    fn read(&mut self, most: usize, network: &mut Network) -> Option<(Box<Packet>, Instant, usize)> {
        let (at, mut first) = self.pop()?;
        let flow_of = |packet: &Packet| (packet.from, packet.source_port, packet.is_marked);
        let (size, flow, mut merged) = (first.bytes.len(), flow_of(&first), 1);
        let follows = |(next_at, next): &(Instant, Box<Packet>)| {
            flow_of(next) == flow && next.bytes.len() <= size && *next_at < at + MERGING_TIME
        };
        while merged < most
            && first.bytes.len() == merged * size
            && self.packets.front().is_some_and(follows)
            && let Some((_, next)) = self.pop()
        {
            first.bytes.extend_from_slice(&next.bytes);
            network.recycle(next);
            merged += 1;
        }
        Some((first, at, merged))
    }
}

/// The network's port that has the address.
pub fn port_at(address: SocketAddr, network: &Network) -> Option<usize> {
    let SocketAddr::V4(address) = address else { return None };
    let [_, rail, high, low] = address.ip().octets();
    network.node_ports.get(usize::from(u16::from_be_bytes([high, low])))?.get(usize::from(rail)).copied()
}

pub struct Socket {
    machine: Rc<Machine>,
    rail: usize,
    /// The size of the run that the next datagram may join.
    run_bytes: Option<Rc<Cell<usize>>>,
}

impl Socket {
    pub fn new(machine: Rc<Machine>, rail: usize) -> Self {
        Socket { machine, rail, run_bytes: None }
    }

    fn port(&self) -> usize {
        self.machine.ports[self.rail]
    }
}

impl Link for Socket {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_datagram: (self.machine.network.borrow().ports[self.port()].cable.mtu - IP_HEADERS).into(),
            features: Features { ecn: true, gso: true },
            source_ports: self.machine.spec.source_ports,
            receive_capacity: linux_socket_capacity(self.machine.spec.socket_buffer),
            cost: BufferCost::LINUX_SOCKET,
        }
    }

    fn name(&self) -> RailName {
        let [high, low] = (self.machine.network.borrow().ports[self.port()].id.node as u16).to_be_bytes();
        RailName::Socket((Ipv4Addr::new(10, self.rail as u8, high, low), UDP_PORT).into())
    }

    fn resolve(&mut self, remote: &RailName) -> Option<Route> {
        let RailName::Socket(address) = remote else { return None };
        Some(Route(port_at(*address, &self.machine.network.borrow())? as u64))
    }

    fn forget(&mut self, _: Route) {}

    fn room(&mut self) -> usize {
        self.machine.network.borrow().ports[self.port()].room(self.machine.clock.get())
    }

    fn post_with(&mut self, to: Route, handling: Handling, len: usize, fill: impl FnOnce(&mut [u8])) {
        if self.machine.has_exited.get() {
            return;
        }
        let now = self.machine.work_on(1, self.machine.spec.send_cost);
        let mut packet = meter::exempt(|| {
            let mut packet =
                self.machine.network.borrow_mut().packet(self.port(), to.0 as usize, std::iter::empty());
            packet.bytes.resize(len, 0);
            packet
        });
        fill(&mut packet.bytes);
        meter::exempt(|| {
            let mut network = self.machine.network.borrow_mut();
            if let Some(sealing) = self.machine.spec.sealing {
                self.machine.nonces.borrow_mut().note_packet(&packet.bytes, packet.to, sealing.uses_of_a_key);
            }
            let run = self.run_bytes.take().filter(|_| handling.joins_run).unwrap_or_default();
            run.set(run.get() + packet.bytes.len());
            (packet.is_ect, packet.run_bytes, self.run_bytes) = (handling.is_ect, run.clone(), Some(run));
            packet.source_port = handling.source_port;
            network.inject(packet, now);
        });
    }

    fn flush(&mut self) {
        meter::exempt(|| self.run_bytes = None);
    }

    fn take_send_errors(&mut self) -> SendErrors {
        SendErrors::default()
    }

    fn receive(&mut self, needs_metadata: bool, mut on_read: impl FnMut(&[u8], Metadata)) -> usize {
        let (machine, mut reads, mut left) = (&self.machine, Vec::new(), PACKETS_IN_A_RECEIVE);
        meter::exempt(|| {
            let (mut queue, mut network) =
                (machine.queues[self.rail].borrow_mut(), machine.network.borrow_mut());
            while left > 0
                && !machine.has_exited.get()
                && let Some((packet, at, count)) = queue.read(left, &mut network)
            {
                reads.push((packet, at));
                left -= count;
            }
        });
        let now = machine.work_on(PACKETS_IN_A_RECEIVE - left, machine.spec.receive_cost);
        for (packet, at) in &reads {
            let metadata = Metadata { congested: packet.is_marked, waited: now - *at };
            on_read(&packet.bytes, if needs_metadata { metadata } else { Metadata::default() });
        }
        let count = reads.len();
        meter::exempt(|| {
            reads.into_iter().for_each(|(packet, _)| machine.network.borrow_mut().recycle(packet))
        });
        count
    }

    fn wait_fd(&self) -> Option<RawFd> {
        None
    }
}
