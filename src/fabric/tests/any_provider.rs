//! What a rail does on every provider.

use super::strict::{Modes, Strict};
use super::*;

macro_rules! on_every_provider {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::*;

            #[test]
            fn seqlane() {
                $test(&open_provider("seqlane").unwrap());
            }

            #[test]
            fn udp() {
                $test(&open_provider("udp").unwrap());
            }

            #[test]
            fn strict() {
                for modes in [Modes::RECEIVE_PREFIX, Modes::BOTH_PREFIXES] {
                    $test(&Strict::new(modes).provider());
                }
            }
        }
    )*};
}

on_every_provider!(
    bursts_arrive_whole_and_in_order,
    a_batch_reaches_each_of_its_destinations,
    nothing_leaves_before_flush,
    an_oversized_datagram_is_dropped_alone,
    a_post_without_room_is_counted,
    foreign_names_are_refused,
);

fn bursts_arrive_whole_and_in_order(provider: &Provider) {
    let mut pair = Pair::on(provider, LOOPBACK);
    let largest = pair.from.max_datagram();
    let full = largest.min(1472);
    let mut state = 1u32;
    let mut random = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as usize
    };
    let mut bursts = vec![
        vec![1],
        vec![largest],
        vec![full; 44],
        vec![full; 45],
        vec![40; 65],
        vec![full, 1, full, full, 9, 9],
    ];
    // Enough to go round every queue several times.
    bursts.extend(
        (0..100)
            .map(|_| (0..40).map(|_| if random() % 4 == 0 { 1 + random() % full } else { full }).collect()),
    );
    for sizes in bursts {
        let sent = datagrams(sizes.clone());
        assert!(pair.carry(&sent) == sent, "sizes {sizes:?}");
    }
    assert_eq!(pair.from.send_errors(), (0, None));
}

fn a_batch_reaches_each_of_its_destinations(provider: &Provider) {
    let mut pair = Pair::on(provider, LOOPBACK);
    let mut other = open(provider, LOOPBACK, 0).unwrap();
    let routes = [pair.route, pair.from.resolve(&other.name()).unwrap()];
    let sent = datagrams([100; 5]);
    for (datagram, destination) in sent.iter().zip([0, 0, 1, 1, 0]) {
        pair.from.stage(routes[destination], datagram, &[]);
    }
    pair.from.flush();
    let (mut first, mut second) = (Vec::new(), Vec::new());
    until("all five arrive", || {
        // Receiving alone has to drive the retries.
        drain(&mut pair.from);
        first.extend(drain(&mut pair.to));
        second.extend(drain(&mut other));
        first.len() + second.len() == 5
    });
    assert_eq!(first, [&sent[..2], &sent[4..]].concat());
    assert_eq!(second, sent[2..4]);
}

fn nothing_leaves_before_flush(provider: &Provider) {
    let mut pair = Pair::on(provider, LOOPBACK);
    pair.from.stage(pair.route, b"first", &[]);
    pair.from.flush();
    pair.from.stage(pair.route, b"second", &[]);
    assert_eq!(pair.collect(1), [b"first"]);
    for _ in 0..10 {
        pair.from.room();
        assert!(drain(&mut pair.from).is_empty() && drain(&mut pair.to).is_empty());
    }
    pair.from.flush();
    assert_eq!(pair.collect(1), [b"second"]);
}

fn an_oversized_datagram_is_dropped_alone(provider: &Provider) {
    let mut pair = Pair::on(provider, LOOPBACK);
    pair.from.stage(pair.route, b"before", &[]);
    pair.from.stage(pair.route, b"x", &[&vec![0; pair.from.max_datagram()]]);
    pair.from.stage(pair.route, b"after", &[]);
    pair.from.flush();
    assert_eq!(pair.collect(2), [&b"before"[..], b"after"]);
    assert_eq!(pair.from.send_errors(), (1, Some(libc::EMSGSIZE)));
    assert_eq!(pair.from.send_errors(), (0, None));
}

fn a_post_without_room_is_counted(provider: &Provider) {
    let mut pair = Pair::on(provider, LOOPBACK);
    let (largest, room) = (vec![1; pair.from.max_datagram()], pair.from.room());
    assert!(room > 0);
    (0..room).for_each(|_| pair.from.stage(pair.route, &largest, &[]));
    assert_eq!((pair.from.room(), pair.from.send_errors()), (0, (0, None)));
    pair.from.stage(pair.route, &largest, &[]);
    assert_eq!(pair.from.send_errors(), (1, Some(libc::ENOBUFS)));
    pair.from.flush();
    until("the room is back", || pair.from.room() == room);
}

fn foreign_names_are_refused(provider: &Provider) {
    let mut rail = open(provider, LOOPBACK, 0).unwrap();
    let own = rail.name();
    let other_length = RailName::Opaque(own.to_string().into_bytes().into());
    for name in [RailName::Opaque([].into()), other_length, RailName::Socket("[::1]:9".parse().unwrap())] {
        assert!(rail.resolve(&name).is_none(), "{name:?}");
    }
    assert!(rail.resolve(&own).is_some());
}

fn socket_providers() -> [Provider; 2] {
    ["seqlane", "udp"].map(|name| open_provider(name).unwrap())
}

#[test]
fn a_port_that_is_taken_says_so() {
    for provider in socket_providers() {
        let holder = open(&provider, LOOPBACK, 0).unwrap();
        let address = holder.socket_address().unwrap();
        assert_eq!(address.ip(), LOOPBACK);
        let error = open(&provider, LOOPBACK, address.port()).err().unwrap();
        assert!(error.is_address_in_use() && error.to_string().starts_with("fi_endpoint"), "{error}");
    }
}

#[test]
fn the_wait_descriptor_is_readable_only_while_a_datagram_waits() {
    for provider in socket_providers() {
        let mut pair = Pair::on(&provider, LOOPBACK);
        for datagram in [&b"one"[..], b"", b"two"] {
            assert!(!is_readable(&pair.to, Duration::ZERO));
            pair.from.stage(pair.route, datagram, &[]);
            pair.from.flush();
            assert!(is_readable(&pair.to, PATIENCE));
            assert_eq!(drain(&mut pair.to).concat(), datagram);
        }
    }
}

#[test]
fn a_send_that_the_kernel_refuses_drops_only_its_datagrams() {
    for provider in socket_providers() {
        let mut pair = Pair::on(&provider, LOOPBACK);
        let offloads = pair.from.offloads();
        let broadcast = pair.from.resolve(&RailName::Socket("127.255.255.255:9".parse().unwrap())).unwrap();
        for route in [pair.route, broadcast, broadcast, pair.route, broadcast] {
            pair.from.stage(route, b"same", &[]);
        }
        pair.from.flush();
        assert_eq!(pair.collect(2), [b"same"; 2]);
        assert_eq!(pair.from.send_errors(), (3, Some(libc::EACCES)));
        assert!(pair.from.room() > 0);
        assert_eq!(pair.from.offloads(), offloads);
    }
}

#[test]
fn specs_follow_the_interfaces() {
    in_namespace(|| {
        configure("ip link add up0 mtu 9000 type veth peer name down0; ip link set up0 up");
        configure("ip addr add 192.0.2.1/24 dev up0 label up0:a; ip addr add 192.0.2.2/24 dev down0");
        configure("ip addr add fe80::1/64 dev up0 nodad; ip addr add 2001:db8::1/64 dev up0 nodad");
        let [own, udp] = socket_providers();
        let describe =
            |spec: &RailSpec| format!("{} {} {}", spec.interface, spec.ip.unwrap(), spec.max_datagram);
        let expected = ["up0 192.0.2.1 8972", "up0 2001:db8::1 8952", "lo 127.0.0.1 65507", "lo ::1 65488"];
        assert_eq!(own.specs().iter().map(describe).collect::<Vec<_>>(), expected);
        assert!(udp.specs().iter().any(|spec| describe(spec) == "lo 127.0.0.1 1472"));
        assert!(udp.specs().iter().all(|spec| own.specs().iter().any(|own| own.ip == spec.ip)));
    });
}

#[test]
fn ipv6_carries_bursts() {
    in_namespace(|| {
        for provider in socket_providers() {
            let mut pair = Pair::on(&provider, "::1".parse().unwrap());
            for sent in [datagrams([1452; 50]), datagrams([pair.from.max_datagram()])] {
                assert!(pair.carry(&sent) == sent);
            }
        }
    });
}

#[test]
fn a_full_socket_delays_datagrams_and_loses_none() {
    in_namespace(|| {
        configure("ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 4mbit burst 4k limit 1m");
        for provider in socket_providers() {
            let mut pair = Pair::on(&provider, LOOPBACK);
            let mut sent = Vec::new();
            // Goes on posting past the first refusal, so that datagrams wait at both levels.
            for batch in 0..5 {
                let mut bodies = datagrams((0..40).map(|index| 1000 + batch + index / 16));
                bodies.iter().for_each(|body| pair.from.stage(pair.route, &body[..8], &[&body[8..]]));
                if pair.from.is_tunable() {
                    socket_of(&pair.from).set_send_buffer_size(4096).unwrap();
                }
                pair.from.flush();
                sent.extend(bodies.clone());
                bodies.iter_mut().for_each(|body| body.fill(0));
            }
            assert!(pair.from.room() == 0);
            let mut arrived = pair.collect(sent.len());
            // A delayed packet comes back on whichever core its timer fires.
            arrived.sort();
            sent.sort();
            assert!(arrived == sent);
            assert!(pair.from.room() > 0);
            assert_eq!(pair.from.send_errors(), (0, None));
        }
    });
}

#[test]
fn a_link_declares_only_the_features_and_the_buffer_that_its_provider_has() {
    let [own, udp] = socket_providers().map(|provider| open(&provider, LOOPBACK, 0).unwrap());
    assert_eq!(own.capabilities().features, crate::link::Features { ecn: true, gso: true });
    assert_eq!(udp.capabilities().features, Default::default());
    let stock = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
    assert_eq!(udp.receive_buffer(), stock.recv_buffer_size().unwrap());
}
