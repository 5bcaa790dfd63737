//! Several rails, and paths that carry less than their ends allow.

use seqlane::protocol::PathPolicy;
use seqlane::time::{Duration, micros, millis};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, World};

use crate::bonds::{assert_no_slower, times_by_size};
use crate::{KIB, MIB, PATIENCE, finish, ping_pong, star, transfer};

const POLICIES: [PathPolicy; 4] =
    [PathPolicy::Adaptive, PathPolicy::Source, PathPolicy::Destination, PathPolicy::First];

fn with_policy(hosts: u8, rails: u8, path_policy: PathPolicy) -> World {
    World::new(
        &Net::star(hosts, rails, Cable::gigabits(1)),
        HostSpec { path_policy, ..HostSpec::default() },
        1,
    )
}

#[test]
fn two_rails_nearly_double_one() {
    let [one, two] = [1, 2].map(|rails| transfer(&mut star(2, rails, 1, 1), 16 * MIB));
    println!("one rail {one:.2} Gbit/s, two {two:.2}");
    assert!(one > 0.9 && two > 1.7 * one);
}

/// Two hosts, joined by these cables and no switch.
fn back_to_back(cables: &[Cable]) -> World {
    let mut net = Net::default();
    let hosts = ["a", "b"].map(|name| net.add_node(name, seqlane_sim::NodeKind::Host, cables.len() as u8));
    for (port, &cable) in (1..).zip(cables) {
        let [a, b] = hosts.map(|node| seqlane_sim::PortId { node, port });
        net.connect(a, b, cable);
    }
    World::new(&net, HostSpec::default(), 1)
}

#[test]
fn a_slow_rail_adds_to_a_fast_one() {
    let goodput = transfer(&mut back_to_back(&[1, 10].map(Cable::gigabits)), 64 * MIB);
    assert!(goodput > 9.8, "{goodput} Gbit/s");
}

#[test]
fn a_slow_rail_delays_nothing() {
    let fast = Cable::gigabits(10);
    let alone = times_by_size(&mut back_to_back(&[fast]));
    let narrow = Cable { bits_per_second: 100_000_000, ..fast };
    for slow in [Cable::gigabits(1), narrow, Cable { delay: micros(100), ..fast }] {
        for cables in [[slow, fast], [fast, slow]] {
            assert_no_slower(times_by_size(&mut back_to_back(&cables)), alone);
        }
    }
}

#[test]
fn small_messages_find_the_nearer_rail_by_themselves() {
    let [near, far] = [5, 100].map(|delay| Cable { delay: micros(delay), ..Cable::gigabits(10) });
    for cables in [[near, far], [far, near]] {
        let times = ping_pong(&mut back_to_back(&cables), 8, 1000);
        assert!(times[995] < micros(20), "{:?}", &times[990..]);
    }
}

/// Small messages have settled on rail 0, which is nearer than rail 1.
fn near_and_far() -> World {
    let mut world =
        back_to_back(&[5, 100].map(|delay| Cable { delay: micros(delay), ..Cable::gigabits(10) }));
    ping_pong(&mut world, 8, 1000);
    world
}

fn trickle(world: &mut World, messages: usize, interval: Duration) {
    for _ in 0..messages {
        world.send(0, 1, 8, Mode::Copied).unwrap();
        world.run_for(interval);
    }
}

#[test]
fn a_rail_that_carries_nothing_is_timed_a_few_times_at_once_and_then_now_and_then() {
    let mut world = near_and_far();
    let first = world.counters(0, 1).probes_sent;
    trickle(&mut world, 50, millis(100));
    let later = world.counters(0, 1).probes_sent - first;
    assert!((4..10).contains(&first) && (5..=20).contains(&later), "{first}, {later}");
}

#[test]
fn new_messages_do_not_wait_for_a_silent_rail_to_be_given_up() {
    let mut world = near_and_far();
    let before = world.counters(0, 1).bytes_sent;
    world.set_cable(world.port(1, 0), false);
    trickle(&mut world, 10, millis(1));
    assert_eq!(world.total_counters().path_failures, 0);
    assert!(world.counters(0, 1).bytes_sent > before);
    finish(&mut world);
}

#[test]
fn a_rail_that_was_down_starts_again_with_a_few_packets() {
    let mut world = with_policy(2, 2, PathPolicy::First);
    world.send(0, 1, 32 * MIB, Mode::Lent).unwrap();
    for (is_up, time) in [(true, 10), (false, 50), (true, 0)] {
        world.set_cable(world.port(1, 0), is_up);
        world.run_for(millis(time));
    }
    let (before, limit) = (world.counters(0, 0), world.now() + millis(50));
    while world.counters(0, 0).segments_sent == before.segments_sent && world.step(limit) {}
    let first = world.counters(0, 0).segments_sent - before.segments_sent;
    assert!(before.path_failures == 1 && (1..=8).contains(&first), "{first}");
    finish(&mut world);
}

#[test]
fn each_policy_picks_its_rails() {
    let expected = [[true, true, true], [false, true, false], [false, false, true], [true, false, false]];
    for (policy, expected) in POLICIES.into_iter().zip(expected) {
        let mut world = with_policy(3, 3, policy);
        world.send(1, 2, 4 * MIB, Mode::Lent).unwrap();
        finish(&mut world);
        let shares = [0, 1, 2].map(|rail| world.counters(1, rail).bytes_sent as usize);
        assert_eq!(shares.map(|bytes| bytes > MIB), expected, "{policy:?}: {shares:?}");
        assert!(shares.iter().all(|bytes| !(64 * KIB..=MIB).contains(bytes)), "{policy:?}: {shares:?}");
    }
}

#[test]
fn traffic_leaves_a_dead_rail_and_comes_back() {
    for policy in POLICIES {
        for (end, rail) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
            let mut world = with_policy(2, 2, policy);
            (0..1400).for_each(|_| world.send(0, 1, 64 * KIB, Mode::Queued).unwrap());
            world.run_for(millis(20));
            let (port, was_used) = (world.port(end, rail), world.counters(0, rail).bytes_sent > MIB as u64);
            world.set_cable(port, false);
            world.run_for(millis(100));
            let before = world.counters(0, rail).bytes_sent;
            world.set_cable(port, true);
            world.run_for(millis(100));
            let is_used = world.counters(0, rail).bytes_sent - before > 4 * MIB as u64;
            assert_eq!(is_used, was_used, "{policy:?}, rail {rail}");
            finish(&mut world);
            let longest_gap =
                world.deliveries().windows(2).map(|pair| pair[1].at - pair[0].at).max().unwrap();
            println!("{policy:?}: the longest gap was {longest_gap}");
            assert!(longest_gap < millis(100), "{policy:?}, rail {rail}: stalled for {longest_gap}");
            assert_eq!(world.counters(0, rail).path_failures, u64::from(was_used));
        }
    }
}

#[test]
fn a_rail_that_fails_one_way_or_for_large_packets_is_left() {
    for faults in [Faults::loss(1.0), Faults { black_hole_above: Some(200), ..Faults::default() }] {
        for (policy, end) in POLICIES.into_iter().flat_map(|policy| [(policy, 0), (policy, 1)]) {
            let mut world = with_policy(2, 2, policy);
            transfer(&mut world, MIB);
            *world.faults(world.port(end, 0)) = faults;
            let goodput = transfer(&mut world, 16 * MIB);
            assert!(goodput > 0.5, "{policy:?}, {faults:?}: {goodput} Gbit/s");
            finish(&mut world);
        }
    }
}

#[test]
fn a_jammed_rail_is_left() {
    for (policy, head_start) in
        POLICIES.into_iter().flat_map(|policy| [(policy, Duration::ZERO), (policy, millis(1))])
    {
        let mut world = with_policy(2, 2, policy);
        transfer(&mut world, MIB);
        world.run_for(millis(1));
        world.send(0, 1, 4 * MIB, Mode::Queued).unwrap();
        if head_start > Duration::ZERO {
            world.run_for(head_start);
        }
        world.jam(world.port(0, 0), PATIENCE / 2);
        assert!(world.run_until_delivered(2, millis(100)), "{policy:?}, after {head_start}");
        finish(&mut world);
    }
}

#[test]
fn crossed_cables_are_found() {
    let mut net = Net::default();
    let [a, b] = ["a", "b"].map(|name| net.add_node(name, seqlane_sim::NodeKind::Host, 2));
    for port in [1, 2] {
        let ends = [(a, port), (b, 3 - port)].map(|(node, port)| seqlane_sim::PortId { node, port });
        net.connect(ends[0], ends[1], Cable::gigabits(1));
    }
    let mut world = World::new(&net, HostSpec::default(), 1);
    assert!(transfer(&mut world, 64 * MIB) > 1.6);
    finish(&mut world);
}

fn jumbo_pair(seed: u64) -> World {
    World::new(&Net::star(2, 1, Cable { mtu: 9000, ..Cable::gigabits(10) }), HostSpec::default(), seed)
}

#[test]
fn a_path_of_smaller_mtu_settles_and_warns_once() {
    for (most, is_sudden) in [(1472, false), (1472, true), (1252, false), (4000, true), (512, false)] {
        let mut world = jumbo_pair(1);
        if is_sudden {
            world.send(0, 1, 8 * MIB, Mode::Lent).unwrap();
            world.run_for(millis(2));
            assert_eq!(world.packet_size(0, 0), 8972);
        }
        world.faults(world.port(1, 0)).black_hole_above = Some(most);
        for _ in 0..2 {
            world.send(0, 1, 32 * MIB, Mode::Lent).unwrap();
            finish(&mut world);
            assert_eq!(usize::from(world.packet_size(0, 0)), most);
            world.run_for(PATIENCE);
        }
        let [warning] = &world.warnings(0)[..] else { panic!("{:?}", world.warnings(0)) };
        assert!(warning.contains(&format!("only {most} bytes")) && warning.contains("MTU"), "{warning}");
    }
}

#[test]
fn loss_is_not_taken_for_a_small_mtu() {
    for seed in 0..30 {
        let mut world = jumbo_pair(seed);
        world.set_faults(Faults::loss(0.1));
        transfer(&mut world, 8 * MIB);
        finish(&mut world);
        assert_eq!((world.packet_size(0, 0), world.warnings(0)), (8972, Vec::new()), "seed {seed}");
    }
}
