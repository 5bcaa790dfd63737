//! The TCP link beside the datagrams: either may fail at any time, and may come back.

use std::path::Path;

use seqlane::link::LinkKinds;
use seqlane::protocol::{Access, Failure};
use seqlane::time::{Duration, micros, millis, seconds};
use seqlane_sim::{
    Cable, Faults, Firewall, HostSpec, Mode, Net, Operation, Pattern, Script, Traffic, World, simulate,
};

use crate::{KIB, MIB, PATIENCE, finish, ping_pong, transfer};

const AUTO: LinkKinds = LinkKinds::BOTH;
const TCP: LinkKinds = LinkKinds::TCP;
const TIMEOUT: Duration = seconds(10);

fn spec(links: LinkKinds) -> HostSpec {
    HostSpec { links, peer_timeout: Some(TIMEOUT), cuts_reads: true, ..HostSpec::default() }
}

fn star(hosts: u8, links: LinkKinds, seed: u64) -> World {
    World::new(&Net::star(hosts, 1, Cable::gigabits(10)), spec(links), seed)
}

/// Two hosts with an open connection, and nothing on its way.
fn connected(links: LinkKinds, seed: u64) -> World {
    let mut world = star(2, links, seed);
    assert!(tcp_share(&mut world) > 0.5);
    world.run_for(millis(1));
    world
}

/// The bytes that have come in datagrams, and by TCP.
fn carried(world: &World) -> (u64, u64) {
    let counters = world.total_counters();
    (counters.bytes_received - counters.tcp_bytes_received, counters.tcp_bytes_received)
}

/// TCP's share of what comes during `work`.
fn tcp_share_of(world: &mut World, work: impl FnOnce(&mut World)) -> f64 {
    let before = carried(world);
    work(world);
    let (udp, tcp) = (carried(world).0 - before.0, carried(world).1 - before.1);
    tcp as f64 / (udp + tcp) as f64
}

fn tcp_share(world: &mut World) -> f64 {
    tcp_share_of(world, |world| _ = transfer(world, 4 * MIB))
}

fn small_messages_tcp_share(world: &mut World) -> f64 {
    tcp_share_of(world, |world| _ = ping_pong(world, 100, 20))
}

/// Lets `fault` strike amid a transfer. Returns how long the rest took, and TCP's share of it.
fn interrupt(world: &mut World, fault: impl FnOnce(&mut World)) -> (Duration, f64) {
    let count = world.deliveries().len();
    world.send(0, 1, 8 * MIB, Mode::Lent).unwrap();
    world.run_for(millis(1));
    let start = world.now();
    fault(world);
    let share = tcp_share_of(world, |world| assert!(world.run_until_delivered(count + 1, PATIENCE)));
    (world.now() - start, share)
}

fn block_udp(world: &mut World) {
    world.set_faults(Faults { drops_udp: true, ..Faults::default() });
}

fn filter_tcp(world: &mut World, tcp: Firewall) {
    world.set_faults(Faults { tcp, ..Faults::default() });
}

#[track_caller]
fn assert_one_warning(world: &World, words: &str) {
    let warnings = world.warnings(0);
    assert!(warnings.len() == 1 && warnings[0].contains(words), "{warnings:?}");
}

#[test]
fn large_messages_go_by_tcp_and_small_ones_in_datagrams() {
    let mut world = connected(AUTO, 1);
    assert!(tcp_share(&mut world) > 0.99);
    assert_eq!(small_messages_tcp_share(&mut world), 0.0);
    let key = world.register(0, 1, MIB, Access::ALL);
    for operation in [Operation::Put { offset: 0, len: MIB }, Operation::Get { offset: 0, len: MIB }] {
        let share = tcp_share_of(&mut world, |world| {
            world.operate(key, operation).unwrap();
            finish(world);
        });
        assert!(share > 0.99, "{operation:?}: {share}");
    }
    assert_eq!((world.results(), world.warnings(0).len()), (&[Ok(0); 2][..], 0));
}

#[test]
fn udp_that_is_blocked_from_the_start_costs_one_warning() {
    let mut world = star(3, AUTO, 1);
    block_udp(&mut world);
    let start = world.now();
    assert_eq!(tcp_share(&mut world), 1.0);
    assert!(world.now() - start < millis(60));
    for _ in 0..30 {
        world.send(0, 2, 100, Mode::Copied).unwrap();
        assert_eq!(small_messages_tcp_share(&mut world), 1.0);
        world.run_for(millis(100));
    }
    finish(&mut world);
    assert!(world.drops() > 0);
    assert_one_warning(&world, "goes on over TCP");
}

#[test]
fn udp_that_is_blocked_in_mid_transfer_is_replaced() {
    for has_connection in [false, true] {
        let mut world = if has_connection { connected(AUTO, 1) } else { star(2, AUTO, 1) };
        ping_pong(&mut world, 100, 20);
        let count = world.deliveries().len();
        let share = tcp_share_of(&mut world, |world| {
            world.send(0, 1, 100, Mode::Copied).unwrap();
            block_udp(world);
            world.send(0, 1, MIB, Mode::Lent).unwrap();
            assert!(world.run_until_delivered(count + 2, millis(100)));
        });
        assert_eq!((share, small_messages_tcp_share(&mut world)), (1.0, 1.0));
        finish(&mut world);
    }
}

#[test]
fn udp_that_is_blocked_during_a_pause_is_replaced() {
    for pause in (1..30).map(|step| step * step * millis(10)) {
        let mut world = connected(AUTO, pause.as_nanos());
        ping_pong(&mut world, 100, 2);
        block_udp(&mut world);
        world.pause(1, pause);
        let share = tcp_share_of(&mut world, |world| {
            world.send(0, 1, 100, Mode::Copied).unwrap();
            assert!(world.run_until_delivered(4, pause + millis(400)), "{pause}");
        });
        assert_eq!(share, 1.0);
    }
}

#[test]
fn udp_that_comes_back_is_used_again() {
    for was_ever_open in [false, true] {
        let mut world = if was_ever_open { connected(AUTO, 1) } else { star(2, AUTO, 1) };
        block_udp(&mut world);
        assert_eq!(small_messages_tcp_share(&mut world), 1.0);
        world.run_for(seconds(20));
        world.set_faults(Faults::default());
        for _ in 0..10 {
            ping_pong(&mut world, 100, 2);
            world.run_for(millis(100));
        }
        assert_eq!(small_messages_tcp_share(&mut world), 0.0);
        finish(&mut world);
    }
}

#[test]
fn tcp_that_is_blocked_from_the_start_costs_one_warning_and_may_come_back() {
    for firewall in [Firewall::Drops, Firewall::Refuses] {
        let mut world = star(2, AUTO, 1);
        filter_tcp(&mut world, firewall);
        for _ in 0..10 {
            let start = world.now();
            assert_eq!(tcp_share(&mut world), 0.0);
            assert!(world.now() - start < millis(5));
            world.run_for(seconds(1));
        }
        assert_one_warning(&world, "goes on over UDP");
        filter_tcp(&mut world, Firewall::Passes);
        world.run_for(seconds(35));
        transfer(&mut world, MIB);
        assert!(tcp_share(&mut world) > 0.99, "{firewall:?}");
        finish(&mut world);
    }
}

type Fault = fn(&mut World);

/// Each way in which a connection can fail. They all end with `mend_tcp`.
const TCP_FAULTS: [(&str, Fault); 5] = [
    ("dropped", |world| filter_tcp(world, Firewall::Drops)),
    ("refused", |world| filter_tcp(world, Firewall::Refuses)),
    ("reset at the sender", |world| world.reset_connections(0)),
    ("reset at the receiver", |world| world.reset_connections(1)),
    ("stalled", |world| world.stall_connections(0, Duration::MAX)),
];

fn mend_tcp(world: &mut World) {
    filter_tcp(world, Firewall::Passes);
    world.stall_connections(0, Duration::ZERO);
}

#[test]
fn tcp_that_fails_in_mid_transfer_is_replaced_and_may_come_back() {
    for (name, fault) in TCP_FAULTS {
        let mut world = connected(AUTO, 1);
        let (time, share) = interrupt(&mut world, fault);
        assert!(time < millis(15) && share < 0.1, "{name}: {time}, {share}");
        world.run_for(seconds(3));
        mend_tcp(&mut world);
        world.run_for(seconds(3));
        transfer(&mut world, MIB);
        assert!(tcp_share(&mut world) > 0.99, "{name}");
        finish(&mut world);
    }
}

#[test]
fn tcp_may_fail_at_any_moment_of_first_contact() {
    for (links, (name, fault)) in [AUTO, TCP].into_iter().flat_map(|it| TCP_FAULTS.map(|fault| (it, fault))) {
        for moment in (0..60).step_by(3) {
            let mut world = star(2, links, moment);
            world.send(0, 1, 300 * KIB, Mode::Lent).unwrap();
            world.run_for(micros(moment));
            fault(&mut world);
            assert!(world.run_until_delivered(1, millis(300)) || links == TCP, "{name}, {moment} us");
            mend_tcp(&mut world);
            assert!(world.run_until_delivered(1, seconds(1)), "{name}, {moment} us");
            assert_eq!(carried(&world).0 > 0, links == AUTO);
            finish(&mut world);
        }
    }
}

#[test]
fn without_udp_a_connection_that_fails_is_made_again() {
    for (name, fault) in &TCP_FAULTS[2..] {
        let mut world = connected(TCP, 1);
        let (time, share) = interrupt(&mut world, fault);
        assert!(time < if *name == "stalled" { seconds(2) } else { millis(30) }, "{name}: {time}");
        assert_eq!((share, world.counters(0, 0).tcp_connections), (1.0, 2));
        finish(&mut world);
    }
}

#[test]
fn without_udp_an_outage_loses_nothing() {
    let mut world = connected(TCP, 1);
    let (time, share) = interrupt(&mut world, |world| {
        filter_tcp(world, Firewall::Drops);
        world.run_for(TIMEOUT * 3 / 4);
        mend_tcp(world);
    });
    assert!(time < TIMEOUT && share == 1.0, "{time}, {share}");
    finish(&mut world);
}

#[test]
fn a_lost_tail_is_repaired_by_datagrams() {
    let time_with = |links| {
        let mut world = connected(links, 1);
        world.stall_connections(0, micros(100));
        let start = world.now();
        let share = tcp_share_of(&mut world, |world| _ = transfer(world, 70 * KIB));
        let time = world.now() - start;
        finish(&mut world);
        (time, share, world.total_counters().tcp_stalls)
    };
    let (time, share, stalls) = time_with(AUTO);
    assert!(time < millis(3) && share < 1.0 && stalls == 1, "{time}, {share}, {stalls}");
    assert!(time_with(TCP).0 > millis(200));
}

#[test]
fn an_inquiry_that_overtakes_the_data_is_no_stall() {
    for pause in (1..10).map(|steps| steps * micros(300)) {
        let mut world = connected(AUTO, 1);
        world.pause(1, pause);
        assert_eq!(tcp_share_of(&mut world, |world| _ = transfer(world, 70 * KIB)), 1.0);
        finish(&mut world);
        assert_eq!(world.total_counters().tcp_stalls, 0, "{pause}");
    }
}

#[test]
fn hosts_that_connect_at_once_keep_one_connection() {
    for lag in 0..40 {
        let mut world = star(2, TCP, lag);
        world.send(0, 1, 100 * KIB, Mode::Lent).unwrap();
        world.run_for(micros(lag) / 2);
        world.send(1, 0, 100 * KIB, Mode::Lent).unwrap();
        assert!(world.run_until_delivered(2, millis(1)), "{lag}");
        finish(&mut world);
        assert_eq!((world.connections(0), world.connections(1)), (1, 1));
        assert_eq!(carried(&world).0, 0);
    }
}

#[test]
fn a_process_can_be_its_own_peer() {
    for tcp_buffer in [3 * KIB, MIB] {
        let mut world =
            World::new(&Net::star(1, 1, Cable::gigabits(10)), HostSpec { tcp_buffer, ..spec(TCP) }, 1);
        let key = world.register(0, 0, MIB, Access::ALL);
        for round in 1..=3 {
            world.send(0, 0, 4 * MIB, Mode::Lent).unwrap();
            world.operate(key, Operation::Get { offset: 0, len: MIB }).unwrap();
            world.run_for(micros(100));
            world.reset_connections(0);
            assert!(world.run_until_delivered(round, millis(100)));
            finish(&mut world);
        }
        // This resets only the end that connected.
        filter_tcp(&mut world, Firewall::Refuses);
        world.send(0, 0, 100, Mode::Copied).unwrap();
        world.run_for(micros(100));
        mend_tcp(&mut world);
        assert!(world.run_until_delivered(4, millis(300)));
        world.close(0);
        world.run_for(millis(10));
        assert_eq!(
            (world.exit_status(0), world.results(), carried(&world).0),
            (Some(true), &[Ok(0); 3][..], 0)
        );
    }
}

#[test]
fn a_paused_peer_is_kept() {
    for (links, has_met, len) in [AUTO, TCP].into_iter().flat_map(|links| {
        [(links, false, 100), (links, false, 8 * MIB), (links, true, 100), (links, true, 8 * MIB)]
    }) {
        let mut world = if has_met { connected(links, 1) } else { star(2, links, 1) };
        world.pause(1, 100 * TIMEOUT);
        world.send(0, 1, len, Mode::Lent).unwrap();
        world.run_for(100 * TIMEOUT - millis(1));
        assert_one_warning(&world, "at a breakpoint");
        assert!(world.run_until_delivered(1 + usize::from(has_met), millis(50)));
        finish(&mut world);
        assert_eq!((world.warnings(0).len(), world.warnings(1).len()), (1, 0));
        assert_eq!(small_messages_tcp_share(&mut world) == 1.0, links == TCP);
    }
}

#[test]
fn more_paused_peers_than_descriptors_are_kept() {
    let mut world = star(16, TCP, 1);
    world.limit_descriptors(0, 20);
    for peer in 1..16 {
        world.pause(peer, 5 * TIMEOUT);
        world.send(0, peer, 100 * KIB, Mode::Lent).unwrap();
    }
    world.crash(15);
    assert!(world.run_until_delivered(14, 6 * TIMEOUT));
    world.run_for(5 * TIMEOUT);
    world.audit().unwrap();
    assert_eq!((Vec::from_iter(world.endings().iter().map(|it| it.peer)), carried(&world).0), (vec![15], 0));
}

/// Host 0 must give host 1 up. Returns how long that took, and the report.
#[track_caller]
fn await_failure(world: &mut World) -> (Duration, String) {
    let start = world.now();
    world.send(0, 1, MIB, Mode::Lent).unwrap();
    world.settle(5 * PATIENCE).unwrap();
    let [ending] = world.endings() else { panic!("{:?}", world.endings()) };
    assert_eq!((ending.failure, world.connections(0)), (Failure::Unreachable, 0));
    (ending.at - start, ending.report.clone())
}

#[test]
fn a_killed_peer_is_given_up_at_once() {
    for (links, was_paused) in [(AUTO, false), (AUTO, true), (TCP, false), (TCP, true)] {
        let mut world = connected(links, 1);
        if was_paused {
            world.pause(1, 6 * TIMEOUT);
            world.send(0, 1, 8 * MIB, Mode::Lent).unwrap();
            world.run_for(5 * TIMEOUT);
        }
        world.kill(1);
        let (time, report) = await_failure(&mut world);
        assert!(time < millis(1500) && report.contains("has exited"), "{time}: {report}");
    }
}

#[test]
fn resets_that_meet_a_paused_peer_are_no_exit() {
    let mut world = star(2, TCP, 1);
    world.pause(1, seconds(3));
    world.send(0, 1, MIB, Mode::Lent).unwrap();
    for _ in 0..3 {
        world.run_for(millis(700));
        world.reset_connections(1);
    }
    finish(&mut world);
    assert_eq!((world.deliveries().len(), carried(&world).0), (1, 0));
}

#[test]
fn a_dead_host_is_given_up_at_the_timeout() {
    for (links, was_paused) in [(AUTO, false), (AUTO, true), (TCP, false), (TCP, true)] {
        let mut world = connected(links, 1);
        if was_paused {
            world.pause(1, 6 * TIMEOUT);
            world.send(0, 1, 100 * KIB, Mode::Lent).unwrap();
            world.run_for(5 * TIMEOUT);
        }
        world.crash(1);
        let (time, report) = await_failure(&mut world);
        assert!(time.abs_diff(TIMEOUT) < seconds(1) && report.contains("gets no answer"), "{time}: {report}");
    }
}

#[test]
fn a_peer_that_has_given_us_up_is_given_up() {
    for detect_exits in [false, true] {
        let spec = HostSpec { detect_exits, ..spec(AUTO) };
        let spec_of = |host| HostSpec { peer_timeout: Some(TIMEOUT / (1 + 9 * host as u64)), ..spec };
        let mut world = World::with_hosts(&Net::star(2, 1, Cable::gigabits(10)), spec_of, 1);
        assert!(tcp_share(&mut world) > 0.5);
        world.set_faults(Faults::loss(1.0));
        world.run_for(seconds(2));
        world.set_faults(Faults::default());
        world.send(0, 1, 100, Mode::Copied).unwrap();
        world.settle(2 * TIMEOUT).unwrap();
        assert_eq!(Vec::from_iter(world.endings().iter().map(|ending| ending.host)), [1, 0]);
    }
}

#[test]
fn idle_connections_close_and_are_made_again() {
    let mut world = connected(AUTO, 1);
    assert_eq!((world.connections(0), world.connections(1)), (1, 1));
    // A host that has only accepted one makes one of its own afterwards, to learn that it can.
    for _ in 0..12 {
        assert_eq!(small_messages_tcp_share(&mut world), 0.0);
        world.run_for(seconds(1));
    }
    assert_eq!((world.connections(0), world.connections(1)), (0, 0));
    let made = world.total_counters().tcp_connections;
    world.run_for(PATIENCE);
    assert_eq!(world.total_counters().tcp_connections, made);
    assert!(tcp_share(&mut world) > 0.5);
    finish(&mut world);
}

#[test]
fn an_all_to_all_finishes_with_few_descriptors_and_no_udp() {
    const HOSTS: usize = 16;
    // With 24 there is room for five connections, and with 18 for one.
    for (limit, seed) in [(24, 1), (24, 2), (18, 1), (18, 2)] {
        let mut world = star(HOSTS as u8, AUTO, seed);
        block_udp(&mut world);
        (0..HOSTS).for_each(|host| world.limit_descriptors(host, limit));
        let start = world.now();
        for round in 1..=2 {
            for (from, step) in (0..HOSTS).flat_map(|from| (1..HOSTS).map(move |step| (from, step))) {
                world.send(from, (from + step) % HOSTS, 20 * KIB, Mode::Lent).unwrap();
            }
            assert!(world.run_until_delivered(round * HOSTS * (HOSTS - 1), TIMEOUT), "{limit}");
        }
        println!("{limit} descriptors: two all-to-alls take {} ms", (world.now() - start) / millis(1));
        world.run_for(3 * TIMEOUT);
        world.audit().unwrap();
        assert_eq!((world.endings(), carried(&world).0), (&[][..], 0));
    }
}

#[test]
fn hosts_with_few_descriptors_and_no_udp_close_cleanly() {
    const HOSTS: usize = 8;
    for (limit, seed) in
        [18, 20].into_iter().flat_map(|limit| (0..40).step_by(4).map(move |seed| (limit, seed)))
    {
        let mut world = star(HOSTS as u8, AUTO, seed);
        block_udp(&mut world);
        (0..HOSTS).for_each(|host| world.limit_descriptors(host, limit));
        for (from, step) in (0..HOSTS).flat_map(|from| (1..HOSTS).map(move |step| (from, step))) {
            world.send(from, (from + step) % HOSTS, 100, Mode::Copied).unwrap();
        }
        assert!(world.run_until_delivered(HOSTS * (HOSTS - 1), TIMEOUT));
        // A last message and the close meet connections that are about to make way.
        world.run_for(millis(seed));
        (0..HOSTS).for_each(|from| world.send(from, (from + 1) % HOSTS, 100, Mode::Copied).unwrap());
        assert!(world.run_until_delivered(HOSTS * HOSTS, TIMEOUT));
        (0..HOSTS).for_each(|host| world.close(host));
        world.run_for(seconds(3));
        let failures =
            Vec::from_iter(world.endings().iter().filter(|it| !it.report.contains("said goodbye")));
        assert!(failures.is_empty(), "{limit}, {seed}: {failures:?}");
        assert!((0..HOSTS).all(|host| world.exit_status(host) == Some(true)), "{limit}, {seed}");
        assert_eq!(carried(&world).0, 0);
    }
}

#[test]
fn a_connection_that_makes_way_acknowledges_what_it_brought() {
    let mut world = star(3, TCP, 1);
    world.limit_descriptors(1, 18);
    transfer(&mut world, 100);
    world.run_for(millis(100));
    world.send(0, 1, 100, Mode::Copied).unwrap();
    assert!(world.run_until_delivered(2, millis(1)));
    world.send(1, 2, 100, Mode::Copied).unwrap();
    assert!(world.run_until_delivered(3, millis(1)));
    world.run_for(millis(100));
    assert_eq!((world.connections(0), world.counters(0, 0).tcp_connections, carried(&world).0), (0, 1, 0));
}

#[test]
fn a_shortage_of_descriptors_leaves_the_traffic_to_datagrams() {
    for (host, limit) in [(0, 16), (0, 30), (1, 16), (1, 30)] {
        let mut world = star(2, AUTO, 1);
        world.limit_descriptors(host, limit);
        assert_eq!(tcp_share(&mut world), 0.0);
        finish(&mut world);
        world.limit_descriptors(host, 1024);
        world.run_for(seconds(35));
        transfer(&mut world, MIB);
        assert!(tcp_share(&mut world) > 0.99, "{host}, {limit}");
    }
}

#[test]
fn hosts_close_cleanly_when_only_one_link_works() {
    let faults = [
        Faults { drops_udp: true, ..Faults::default() },
        Faults { tcp: Firewall::Drops, ..Faults::default() },
        Faults { tcp: Firewall::Refuses, ..Faults::default() },
    ];
    for (fault, has_met, both_close) in faults.into_iter().flat_map(|fault| {
        [(fault, false, false), (fault, false, true), (fault, true, false), (fault, true, true)]
    }) {
        let mut world = if has_met { connected(AUTO, 1) } else { star(2, AUTO, 1) };
        world.set_faults(fault);
        let (count, case) = (world.deliveries().len(), format!("{fault:?}, {has_met}, {both_close}"));
        let share = tcp_share_of(&mut world, |world| {
            world.send(0, 1, 100 * KIB, Mode::Lent).unwrap();
            world.close(0);
            assert!(world.run_until_delivered(count + 1, millis(100)), "{case}");
        });
        assert_eq!(share, f64::from(u8::from(fault.drops_udp)), "{case}");
        if both_close {
            world.close(1);
        }
        world.run_for(millis(200));
        assert_eq!(
            (world.exit_status(0), world.exit_status(1)),
            (Some(true), both_close.then_some(true)),
            "{case}"
        );
        world.settle(PATIENCE).unwrap();
        assert!(world.endings().iter().all(|it| it.report.contains("said goodbye")), "{:?}", world.endings());
        assert!(both_close || world.endings().len() == 1, "{case}");
    }
}

#[test]
fn a_script_can_fail_each_link() {
    let net = Net::star(2, 1, Cable::gigabits(10));
    let counters = |text: &str| {
        let (mut script, traffic) =
            (Script::default(), Traffic { pattern: Pattern::Pair, hosts: None, size: MIB, rounds: 4 });
        script.append(text, Path::new("script"), &net).unwrap();
        assert!(script.tells_links_apart());
        let report = simulate(&net, &script, &traffic, spec(AUTO), 1, |_, _| {}).unwrap();
        assert!(report.is_success());
        let [all, tcp, stalls] =
            ["bytes_received", "tcp_bytes_received", "tcp_stalls"].map(|it| report.counters[it]);
        (all > tcp, tcp > 0, stalls > 0, report.counters["segments_resent"] > 0)
    };
    assert_eq!(counters("UDP \"switch0\" drop"), (false, true, false, false));
    for text in ["TCP \"host1\"[1] drop", "tcp \"host1\" REFUSE", "Descriptors \"host0\" 16"] {
        assert_eq!(counters(text), (true, false, false, false), "{text}");
    }
    assert_eq!(
        counters("TCP \"host1\" drop\nTCP \"host1\" pass\nUDP \"host1\" pass"),
        (true, true, false, false)
    );
    assert_eq!(counters("Wait 2ms\nStall \"host1\" 1"), (true, true, true, true));
    assert_eq!(counters("Wait 2ms\nReset \"host1\""), (true, true, false, true));
}
