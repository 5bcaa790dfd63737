//! Cables among which switches choose by a hash of the ports, as in a bond or a leaf-and-spine fabric.

use seqlane::protocol::PathPolicy;
use seqlane::time::{Duration, micros, millis, nanos, seconds};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, PortId, World};

use crate::{KIB, MIB, PATIENCE, finish, ping_pong, star, transfer};

const LEG: Cable = Cable { bits_per_second: 500_000_000, ..Cable::gigabits(1) };
/// The payload's share of one leg, in Gbit/s.
const ONE_LEG: f64 = 0.47;

fn bond(legs: &[Cable], spec: HostSpec, seed: u64) -> World {
    World::new(&Net::bond(1, Cable::gigabits(25), legs), spec, seed)
}

fn four_legs(seed: u64) -> World {
    bond(&[LEG; 4], HostSpec::default(), seed)
}

/// A leg's port on the switch of host `side`.
fn leg_end(side: usize, leg: usize) -> PortId {
    PortId { node: 2 + side, port: leg as u8 + 1 }
}

fn afflict(world: &mut World, leg: usize, faults: Faults) {
    (0..2).for_each(|side| *world.faults(leg_end(side, leg)) = faults);
}

/// What each of four legs has taken from host 0.
fn bytes_by_leg(world: &World) -> [u64; 4] {
    [0, 1, 2, 3].map(|leg| world.port_counters(leg_end(0, leg)).bytes_sent)
}

#[test]
fn one_transfer_fills_every_leg() {
    for (legs, seed) in [2, 4, 8].into_iter().flat_map(|legs| (0..4).map(move |seed| (legs, seed))) {
        let mut world = bond(&vec![LEG; legs], HostSpec::default(), seed);
        let [first, second] = [(); 2].map(|()| transfer(&mut world, 8 * MIB) / ONE_LEG / legs as f64);
        let counters = world.total_counters();
        println!("{legs} legs: {first:.2} then {second:.2}, {} ports added", counters.ports_added);
        assert!(first > 0.7 && second > 0.85 && counters.segments_resent == 0, "{legs} legs, seed {seed}");
        finish(&mut world);
    }
}

#[test]
fn a_static_policy_or_a_single_port_keeps_to_one_leg() {
    let policies = [PathPolicy::Source, PathPolicy::Destination, PathPolicy::First];
    let by_policy = policies.map(|path_policy| HostSpec { path_policy, ..HostSpec::default() });
    for spec in by_policy.into_iter().chain([HostSpec { source_ports: 1, ..HostSpec::default() }]) {
        let mut world = bond(&[LEG; 4], spec, 1);
        transfer(&mut world, 4 * MIB);
        assert_eq!(bytes_by_leg(&world).iter().filter(|&&bytes| bytes > 0).count(), 1, "{spec:?}");
    }
}

#[test]
fn small_messages_keep_to_one_leg() {
    let mut world = four_legs(1);
    ping_pong(&mut world, 1000, 2000);
    assert_eq!(bytes_by_leg(&world).iter().filter(|&&bytes| bytes > 0).count(), 1);
}

#[test]
fn a_leg_that_is_dead_from_the_start_stops_nobody() {
    let mut rescues = 0;
    for seed in 0..200 {
        let mut world = four_legs(seed);
        afflict(&mut world, 0, Faults::loss(1.0));
        let times = ping_pong(&mut world, 8, 10);
        assert!(times[9] < millis(500) && times[5] < millis(1), "seed {seed}: {times:?}");
        rescues += u32::from(world.drops() > 0);
        if seed < 8 {
            assert!(transfer(&mut world, 8 * MIB) > 0.8 * 3.0 * ONE_LEG, "seed {seed}");
        }
        (0..2).for_each(|host| world.close(host));
        world.settle(PATIENCE).unwrap();
        assert_eq!([world.exit_status(0), world.exit_status(1)], [Some(true); 2], "seed {seed}");
    }
    assert!(rescues > 50, "{rescues}");
}

/// One of the four also carries the ACKs.
#[test]
fn traffic_leaves_a_leg_that_dies() {
    let policies = [PathPolicy::Adaptive, PathPolicy::First];
    for (leg, seed) in (0..4).flat_map(|leg| (0..4).map(move |seed| (leg, seed))) {
        let spec = HostSpec { path_policy: policies[seed as usize % 2], ..HostSpec::default() };
        let mut world = bond(&[LEG; 4], spec, seed);
        (0..200).for_each(|_| world.send(0, 1, 64 * KIB, Mode::Queued).unwrap());
        world.run_for(millis(30));
        afflict(&mut world, leg, Faults::loss(1.0));
        finish(&mut world);
        let gap = world.deliveries().windows(2).map(|pair| pair[1].at - pair[0].at).max().unwrap();
        println!("leg {leg}, seed {seed}: stalled for {gap}");
        assert!(gap < millis(50) && (world.drops() > 0 || seed % 2 == 1), "leg {leg}, seed {seed}");
    }
}

#[test]
fn a_leg_that_loses_packets_or_only_large_ones_is_avoided() {
    let small_mtu = Faults { black_hole_above: Some(600), ..Faults::default() };
    for (faults, leg) in
        [Faults::loss(0.05), small_mtu].into_iter().flat_map(|of| (0..4).map(move |leg| (of, leg)))
    {
        let mut world = four_legs(1);
        afflict(&mut world, leg, faults);
        transfer(&mut world, 32 * MIB);
        let before = bytes_by_leg(&world)[leg];
        let goodput = transfer(&mut world, 16 * MIB);
        let share = (bytes_by_leg(&world)[leg] - before) as f64 / (16 * MIB) as f64;
        println!("leg {leg}: {goodput:.2} Gbit/s, {share:.3} of it on the bad leg");
        assert!(world.drops() > 0 && goodput > 0.85 * 3.0 * ONE_LEG, "leg {leg}, {faults:?}");
        assert!(share < 0.05 || faults.loss == 0.0, "leg {leg}");
    }
}

#[test]
fn small_messages_leave_a_lossy_leg_too() {
    let mut world = four_legs(1);
    ping_pong(&mut world, 8, 2);
    let leg = bytes_by_leg(&world).iter().position(|&bytes| bytes > 0).unwrap();
    *world.faults(leg_end(1, leg)) = Faults::loss(0.05);
    ping_pong(&mut world, 8, 4000);
    let drops = world.drops();
    ping_pong(&mut world, 8, 1000);
    assert!(drops > 0 && world.drops() == drops, "{drops}, then {}", world.drops());
}

#[test]
fn a_firewall_that_passes_one_port_costs_little_even_under_loss() {
    let mut world = star(2, 1, 10, 1);
    world.set_faults(Faults { drops_further_ports: true, ..Faults::loss(0.05) });
    let times = ping_pong(&mut world, 1000, 5000);
    assert!(world.total_counters().ports_dropped > 0 && times[4999] < millis(50), "{:?}", &times[4990..]);
    assert!(transfer(&mut world, 64 * MIB) > 7.0);
    finish(&mut world);
}

/// Its application polls only now and then, or leaves all to the background thread.
#[test]
fn a_sender_that_computes_still_fills_the_legs() {
    for step in [micros(300), seconds(1)] {
        let mut world = four_legs(1);
        transfer(&mut world, 4 * MIB);
        let start = world.now();
        world.send(0, 1, 8 * MIB, Mode::Lent).unwrap();
        while world.deliveries().len() < 2 && world.now() < start + seconds(1) {
            world.compute(0, step);
            world.run_until_delivered(2, step + micros(20));
        }
        let goodput = (8 * 8 * MIB) as f64 / (world.now() - start).as_nanos() as f64;
        assert!(goodput > 3.4 * ONE_LEG, "steps of {step}: {goodput} Gbit/s");
    }
}

/// Times messages of several sizes, each after bulk data has found all that there is to find.
pub fn times_by_size(world: &mut World) -> [Duration; 5] {
    [8, 4 * KIB, 32 * KIB, 256 * KIB, 4 * MIB].map(|len| {
        transfer(world, 8 * MIB);
        let time = |_| {
            world.run_for(millis(3));
            nanos((8.0 * len as f64 / transfer(world, len)) as u64)
        };
        (0..10).map(time).sum::<Duration>() / 10
    })
}

#[track_caller]
pub fn assert_no_slower(times: [Duration; 5], alone: [Duration; 5]) {
    println!("{times:?} against {alone:?}");
    assert!(times.iter().zip(alone).all(|(&time, alone)| time <= alone + alone / 20 + micros(1)));
}

#[test]
fn a_slow_leg_delays_nothing() {
    let fast = Cable::gigabits(1);
    let alone = times_by_size(&mut bond(&[fast], HostSpec::default(), 1));
    for slow in [Cable { bits_per_second: 50_000_000, ..fast }, Cable { delay: micros(150), ..fast }] {
        for seed in 0..4 {
            assert_no_slower(times_by_size(&mut bond(&[fast, slow], HostSpec::default(), seed)), alone);
        }
    }
}

#[test]
fn one_shared_cable_gets_one_flow() {
    for (senders, loss) in [(1, 0.0), (1, 0.01), (3, 0.0), (3, 0.01)] {
        let mut world = star(senders + 1, 1, 1, 1);
        world.set_faults(Faults::loss(loss));
        (1..=senders).for_each(|from| world.send(from.into(), 0, 16 * MIB, Mode::Lent).unwrap());
        finish(&mut world);
        let counters = world.total_counters();
        assert_eq!((counters.ports_added, counters.ports_dropped), (0, 0), "{senders} senders, loss {loss}");
    }
}

const FAIR: Cable = Cable { is_fair: true, ..Cable::gigabits(1) };

/// Host 2 stands for a TCP connection, by keeping to one port.
#[test]
fn more_ports_take_no_larger_share_of_a_fair_queue() {
    for ports in [2, 4, 32] {
        let spec_of =
            |host| HostSpec { source_ports: if host == 2 { 1 } else { ports }, ..HostSpec::default() };
        let mut world = World::with_hosts(&Net::bond(2, Cable::gigabits(25), &[FAIR]), spec_of, 1);
        for from in [0, 2] {
            (0..64).for_each(|_| world.send(from, from + 1, MIB, Mode::Lent).unwrap());
        }
        assert!(world.run_until_delivered(64, PATIENCE));
        let kept = world.deliveries().iter().filter(|delivery| delivery.from == 2).count();
        assert!(kept >= 29 && world.total_counters().ports_added > 0, "{ports} ports: {kept} of 64 messages");
    }
}

#[test]
fn a_bond_of_fair_queues_is_filled() {
    for (legs, seed) in [1, 2, 4].into_iter().flat_map(|legs| (0..3).map(move |seed| (legs, seed))) {
        let mut world = bond(&vec![FAIR; legs], HostSpec::default(), seed);
        transfer(&mut world, legs * 16 * MIB);
        let goodput = transfer(&mut world, 16 * MIB);
        println!("{legs} legs: {goodput:.2} Gbit/s, {} ports added", world.total_counters().ports_added);
        assert!(goodput > 0.85 * legs as f64, "{legs} legs, seed {seed}");
    }
}

/// Each host sends to another, and receives from one. Returns the mean share of a host's cable that carried payload.
fn permutation(hosts: usize, source_ports: u8, rounds: usize) -> f64 {
    let (cable, spec) = (Cable::gigabits(10), HostSpec { source_ports, ..HostSpec::default() });
    let mut world = World::new(&Net::fat_tree(hosts, cable).unwrap(), spec, 1);
    let mut order: Vec<_> = (0..hosts).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let start = world.now();
    for place in 0..hosts {
        (0..rounds)
            .for_each(|_| world.send(order[place], order[(place + 1) % hosts], MIB, Mode::Lent).unwrap());
    }
    assert!(world.run_until_delivered(hosts * rounds, seconds(1)));
    let mut times = vec![0; hosts];
    world.deliveries().iter().for_each(|delivery| times[delivery.from] = (delivery.at - start).as_nanos());
    let shares = times.iter().map(|&time| (8 * rounds * MIB) as f64 / time as f64 / 10.0);
    let (mean, least) = (shares.clone().sum::<f64>() / hosts as f64, shares.fold(1.0, f64::min));
    println!(
        "{hosts} hosts, {source_ports} ports: mean {mean:.3}, least {least:.3}; {}",
        world.total_counters()
    );
    mean
}

#[test]
fn a_permutation_fills_a_small_fat_tree() {
    assert!(permutation(72, 1, 4) < 0.7 && permutation(72, 32, 32) > 0.85);
}

#[test]
#[ignore = "takes five minutes, and 3 GiB"]
fn a_permutation_fills_a_fat_tree_of_1024_hosts() {
    assert!(permutation(1024, 32, 32) > 0.85 && permutation(1024, 1, 8) < 0.7);
}
