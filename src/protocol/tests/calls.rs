//! What one call does, between two transports that are joined by hand.

use std::ops::Range;

use crate::link::{
    BufferCost, Capabilities, Features, Handling, LinkKinds, NoConnector, Route, linux_socket_capacity,
};
use crate::protocol::{Application, Arrival, Config, Event, Links, Memory, Peer, Transport, footprint};
use crate::time::{Instant, micros, millis};
use crate::wire::{Address, Kind, Packet, RailAddress, RailName};

struct Zeros(usize);

impl Application for Zeros {
    type Memory = Zeros;
    type Token = ();
    type Connector = NoConnector;
}

impl Memory for Zeros {
    fn len(&self) -> usize {
        self.0
    }
    fn read(&self, range: Range<usize>) -> &[u8] {
        &[0; 1 << 19][range]
    }
    fn write(&mut self, _: usize, _: &[u8]) {}
    fn view(&self, range: Range<usize>) -> Zeros {
        Zeros(range.len())
    }
}

impl Links for Vec<Vec<u8>> {
    fn resolve(&mut self, _: usize, _: &RailName) -> Option<Route> {
        Some(Route(0))
    }
    fn room(&mut self, _: usize) -> usize {
        usize::MAX
    }
    fn post_with(&mut self, _: usize, _: Route, _: Handling, len: usize, fill: impl FnOnce(&mut [u8])) {
        let mut datagram = vec![0; len];
        fill(&mut datagram);
        self.push(datagram);
    }
}

struct Side {
    transport: Transport<Zeros>,
    peer: Peer,
    sent: Vec<Vec<u8>>,
}

impl Side {
    fn read(&mut self, datagrams: &[Vec<u8>], now: Instant) {
        self.transport.receive(
            datagrams.iter().map(Vec::as_slice),
            Arrival { rail: 0, at: now, congested: false },
            now,
        );
        while let Some(event) = self.transport.events().pop_front() {
            if let Event::Fragment { peer, data, .. } = event {
                self.transport.reopen(peer, footprint(&data));
            }
        }
    }

    fn read_from(&mut self, other: &mut Side, now: Instant) {
        other.sent.drain(..).for_each(|datagram| self.read(&[datagram], now));
    }

    /// Sends as the engine does a lone message.
    fn send(&mut self, len: usize, now: Instant) {
        self.transport
            .send(self.peer, 0, &[Zeros(len)], None, |mut queue| while queue.transmit(now, &mut self.sent) {})
            .unwrap();
    }
}

/// Long after `warm_pair` has come to rest, and before any timer of an idle peer.
const LATER: Instant = Instant::at(millis(500));

/// A client, and a server with this socket buffer, that have found their packet size.
fn warm_pair(max_datagram: u16, server_buffer: usize, checksum: bool) -> [Side; 2] {
    let address = |id: u64| {
        let name = RailName::Socket(([192, 0, 2, id as u8], 9).into());
        let rails = vec![RailAddress { interface: 0, max_datagram, name }];
        Address {
            id,
            host: id,
            rank: 0,
            checksum,
            label: String::new(),
            release: None,
            fingerprint: None,
            links: LinkKinds::UDP,
            rails,
        }
    };
    let [mut client, mut server] = [(1, 4 << 20), (2, server_buffer)].map(|(id, buffer)| {
        let link = Capabilities {
            max_datagram: max_datagram.into(),
            features: Features::default(),
            source_ports: 1,
            receive_capacity: linux_socket_capacity(buffer),
            cost: BufferCost::LINUX_SOCKET,
        };
        let mut transport = Transport::new(Config::default(), address(id), &[link], None, None);
        let peer = transport.add_peer(address(3 - id)).unwrap();
        transport.send(peer, 0, &[Zeros(300_000)], None, |_| {}).unwrap();
        Side { transport, peer, sent: Vec::new() }
    });
    for now in (1..3000).map(|step| Instant::at(step * micros(5))) {
        client.read_from(&mut server, now);
        server.read_from(&mut client, now);
        for side in [&mut client, &mut server] {
            side.transport.on_timers(now);
            side.transport.transmit(now, &mut side.sent);
        }
    }
    assert_eq!(client.transport.unacknowledged(client.peer).unwrap(), 0);
    assert_eq!(client.transport.rails()[0].packet_size, max_datagram);
    [client, server]
}

#[test]
fn every_segment_but_the_last_tells_of_a_backlog() {
    let [mut client, _] = warm_pair(1472, 4 << 20, false);
    client.send(4000, LATER);
    let flags = client.sent.iter().map(|datagram| Packet::parse(datagram).unwrap().header.backlog);
    assert_eq!(flags.collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn only_a_heavy_sender_makes_a_rail_need_marks() {
    for (max_datagram, len, is_heavy) in [(1472, 4000, false), (1472, 20_000, true), (8972, 30_000, true)] {
        let [mut client, mut server] = warm_pair(max_datagram, 4 << 20, false);
        client.send(len, LATER);
        server.read(&client.sent, LATER);
        assert_eq!(server.transport.needs_marks(0, LATER), is_heavy);
    }
}

#[test]
fn a_damaged_datagram_among_others_is_counted_and_costs_only_itself() {
    for (which, byte) in [(0, 700), (1, 25), (2, 9)] {
        let [mut client, mut server] = warm_pair(1472, 4 << 20, true);
        let before = server.transport.rails()[0].counters.segments_received;
        client.send(4000, LATER);
        client.sent[which][byte] ^= 1;
        server.read(&client.sent, LATER);
        let counters = &server.transport.rails()[0].counters;
        assert_eq!((counters.segments_received - before, counters.dropped_checksum), (2, 1));
    }
}

#[test]
fn a_datagram_with_another_id_or_rail_does_not_continue_a_run() {
    for (byte, dropped) in [(9, (1, 0)), (1, (0, 1))] {
        let [mut client, mut server] = warm_pair(1472, 4 << 20, false);
        let before = server.transport.rails()[0].counters.segments_received;
        client.send(4000, LATER);
        client.sent[1][byte] ^= 1;
        server.read(&client.sent, LATER);
        let counters = &server.transport.rails()[0].counters;
        assert_eq!(counters.segments_received - before, 2);
        assert_eq!((counters.dropped_stray, counters.dropped_malformed), dropped);
    }
}

#[test]
fn an_ack_does_not_cut_a_resent_chunk_in_two() {
    let [mut client, mut server] = warm_pair(1472, 4 << 20, false);
    client.send(10_000, LATER);
    let lost = client.sent.remove(1);
    server.read_from(&mut client, LATER);
    server.send(8, LATER);
    client.read_from(&mut server, LATER);
    client.send(10_000, LATER);
    let packets: Vec<_> = client.sent.iter().map(|datagram| Packet::parse(datagram).unwrap()).collect();
    assert_eq!(packets[0].body, Packet::parse(&lost).unwrap().body);
    assert!(packets[1].ack.is_some());
    assert!(client.sent[..client.sent.len() - 1].iter().all(|datagram| datagram.len() == 1472));
}

impl Side {
    fn serve(&mut self, now: Instant) {
        self.transport.on_timers(now);
        while self.transport.wants_to_transmit() {
            self.transport.transmit(now, &mut self.sent);
        }
    }

    fn segments_with_data(&self) -> usize {
        let packets = self.sent.iter().map(|datagram| Packet::parse(datagram).unwrap());
        packets.filter(|packet| packet.header.kind == Kind::Segment && !packet.body.is_empty()).count()
    }
}

/// Rules A1 and A2.
#[test]
fn only_a_hole_is_acknowledged_at_once() {
    for is_lost in [false, true] {
        let [mut client, mut server] = warm_pair(1472, 4 << 20, false);
        (0..2).for_each(|_| client.send(8, LATER));
        server.read(&client.sent[is_lost.into()..], LATER);
        server.serve(LATER);
        assert_eq!(server.sent.len(), is_lost.into());
    }
}

/// Rule L2.
#[test]
fn after_reordering_a_hole_is_a_loss_only_once_its_time_is_up() {
    let [mut client, mut server] = warm_pair(1472, 4 << 20, false);
    let mut lose_first = |now, turns_up: bool| {
        client.send(4000, now);
        let first = client.sent.remove(0);
        for datagrams in [std::mem::take(&mut client.sent), turns_up.then_some(first).into_iter().collect()] {
            server.read(&datagrams, now);
            server.serve(now + micros(if turns_up { 60 } else { 0 }));
            client.read_from(&mut server, now);
        }
        client.serve(now);
    };
    lose_first(LATER, true);
    lose_first(LATER + micros(100), false);
    assert_eq!(client.segments_with_data(), 0);
    client.serve(LATER + millis(2));
    assert_eq!(client.segments_with_data(), 1);
}

/// Rule C6.
#[test]
fn a_path_comes_back_from_an_outage_with_a_few_packets() {
    let [mut client, mut server] = warm_pair(1472, 4 << 20, false);
    client.send(500_000, LATER);
    assert!(client.segments_with_data() > 40);
    (0..50).for_each(|step| client.serve(LATER + millis(step)));
    let (probe, now) = (client.sent.split_off(client.sent.len() - 1), LATER + millis(50));
    client.sent.clear();
    server.read(&probe, now);
    server.serve(now);
    client.read_from(&mut server, now);
    client.serve(now);
    assert!((1..=8).contains(&client.segments_with_data()), "{}", client.segments_with_data());
}
