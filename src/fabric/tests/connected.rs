//! Our provider's connected sockets must change nothing that a peer or the network can see.

use std::net::{SocketAddr, UdpSocket};

use super::*;

/// More than any destination needs to get a socket.
const MANY: usize = 400;

fn own_rail(ip: IpAddr) -> FabricLink {
    open(&open_provider("seqlane").unwrap(), ip, 0).unwrap()
}

/// The number of connected UDP sockets in this network namespace.
fn connected_sockets() -> usize {
    let tables = ["udp", "udp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap());
    tables.concat().lines().filter(|line| line.split_whitespace().nth(3) == Some("01")).count()
}

fn send_alone(rail: &mut FabricLink, to: Route, datagram: &[u8]) {
    rail.stage(to, datagram, &[]);
    rail.flush();
}

/// Checks that each of many datagrams comes from the rail's own address, and that each reply arrives.
fn converse(rail: &mut FabricLink, peer: &UdpSocket) -> Route {
    let route = rail.resolve(&RailName::Socket(peer.local_addr().unwrap())).unwrap();
    peer.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..MANY {
        send_alone(rail, route, b"ping");
        let (len, source) = peer.recv_from(&mut [0; 8]).unwrap();
        assert_eq!((len, Some(source)), (4, rail.socket_address()));
        peer.send_to(b"pong", source).unwrap();
        until("the reply arrives", || drain(rail) == [b"pong"]);
    }
    route
}

#[test]
fn a_frequent_peer_sees_the_same_source_and_its_absence_fails_no_send() {
    in_namespace(|| {
        for (ip, sockets) in [(LOOPBACK, 1), ("::1".parse().unwrap(), 0)] {
            let (mut rail, peer) = (own_rail(ip), UdpSocket::bind((ip, 0)).unwrap());
            let route = converse(&mut rail, &peer);
            assert_eq!(connected_sockets(), sockets);
            drop(peer);
            (0..10).for_each(|_| send_alone(&mut rail, route, b"to a closed port"));
            assert_eq!(rail.send_errors(), (0, None));
            drop(rail);
            assert_eq!(connected_sockets(), 0);
        }
    });
}

#[test]
fn datagrams_keep_their_bounds_whatever_size_was_usual_before() {
    let mut pair = Pair::on(&open_provider("seqlane").unwrap(), LOOPBACK);
    let shapes: [&[usize]; 6] =
        [&[1400], &[20], &[500, 500, 80], &[1000, 1000], &[30, 900, 900, 1200], &[500]];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..MANY {
        let sent = datagrams(shapes[rng.usize(..shapes.len())].iter().copied());
        (0..rng.usize(1..8)).for_each(|_| assert!(pair.carry(&sent) == sent));
    }
    assert_eq!(pair.from.send_errors(), (0, None));
}

#[test]
fn a_route_with_another_source_gets_no_socket() {
    in_namespace(|| {
        configure("ip address add 192.0.2.1/32 dev lo");
        let mut rail = own_rail("192.0.2.1".parse().unwrap());
        converse(&mut rail, &UdpSocket::bind(SocketAddr::new(LOOPBACK, 0)).unwrap());
        assert_eq!(connected_sockets(), 0);
    });
}

#[test]
fn sockets_keep_order_and_the_traffic_class_and_go_with_the_ninth_peer() {
    in_namespace(|| {
        let mut rail = own_rail(LOOPBACK);
        // The mark of congestion is the only class that a rail reports.
        socket_of(&rail).set_tos_v4(0b11).unwrap();
        let mut peers: Vec<_> = (0..9).map(|_| own_rail(LOOPBACK)).collect();
        let routes: Vec<_> = peers.iter().map(|peer| rail.resolve(&peer.name()).unwrap()).collect();
        for (peer, &route) in peers.iter_mut().zip(&routes).step_by(2).take(4) {
            for _ in 0..MANY {
                send_alone(&mut rail, route, b"x");
                until("it arrives", || peer.read(|_, arrival| assert!(arrival.congested)) == 1);
            }
        }
        let sent = datagrams([700, 700, 20, 900]);
        for (count, sockets) in [(8, 4), (9, 0), (8, 0)] {
            for batch in sent.chunks(2) {
                for &route in &routes[..count] {
                    batch.iter().for_each(|datagram| rail.stage(route, datagram, &[]));
                }
            }
            rail.flush();
            for peer in &mut peers[..count] {
                let mut arrived = Vec::new();
                until("the batch arrives", || {
                    arrived.extend(drain(peer));
                    arrived.len() >= sent.len()
                });
                assert!(arrived == sent);
            }
            assert_eq!(connected_sockets(), sockets);
        }
    });
}
