//! Many hosts, some of them slow. Those who wait must not bury them.

use seqlane::time::{Duration, micros, millis, seconds};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, World};

use crate::{KIB, finish, star};

const PAUSE: Duration = millis(100);

/// Returns how long the messages took.
#[track_caller]
fn exchange(world: &mut World, flows: &[(usize, usize)], len: usize) -> Duration {
    let (start, count) = (world.now(), world.deliveries().len() + flows.len());
    flows.iter().for_each(|&(from, to)| world.send(from, to, len, Mode::Lent).unwrap());
    assert!(world.run_until_delivered(count, seconds(10)));
    world.now() - start
}

fn all_to_all(hosts: usize) -> Vec<(usize, usize)> {
    (0..hosts * hosts).map(|pair| (pair / hosts, pair % hosts)).filter(|(from, to)| from != to).collect()
}

#[track_caller]
fn finish_quietly(world: &mut World) {
    finish(world);
    (0..world.hosts()).for_each(|host| assert_eq!(world.warnings(host), [""; 0]));
}

/// Each host sends to eight others, and to host 0 as in a reduction. In each round another hundred
/// hosts pause, host 0 among them.
#[test]
fn two_thousand_hosts_stay_stable_while_some_pause() {
    const HOSTS: usize = 2048;
    let mut world = World::new(&Net::fat_tree(HOSTS, Cable::gigabits(25)).unwrap(), HostSpec::default(), 1);
    let neighbours = |from: usize| (0..8).map(move |step| (from + (1 << step)) % HOSTS).chain([0]);
    let flows: Vec<_> = (1..HOSTS).flat_map(|from| neighbours(from).map(move |to| (from, to))).collect();
    exchange(&mut world, &flows, 4 * KIB);
    let calm = exchange(&mut world, &flows, 4 * KIB);
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..3 {
        let before = world.total_counters();
        (0..100).for_each(|nth| world.pause(if nth == 0 { 0 } else { rng.usize(..HOSTS) }, PAUSE));
        let time = exchange(&mut world, &flows, 4 * KIB);
        let after = world.total_counters();
        let probes = after.probes_sent - before.probes_sent;
        let resent = after.segments_resent - before.segments_resent;
        let segments = after.segments_sent - before.segments_sent;
        println!("round {round}: {time}, calm {calm}; {segments} segments, {resent} resent, {probes} probes");
        // What host 0's socket dropped waits for a probe, which in such a crowd can take 250 ms.
        assert!(time < 4 * PAUSE && probes < segments / 2 && resent < segments / 10);
    }
    let again = exchange(&mut world, &flows, 4 * KIB);
    assert!(again < 2 * calm, "{again}, after {calm}");
    finish_quietly(&mut world);
}

/// Like 64 ranks on a machine with two cores, where a system call takes microseconds.
#[test]
fn all_to_alls_on_crowded_cores_raise_no_storm_of_probes() {
    let (receive_cost, send_cost) = (micros(4), micros(8));
    let spec = HostSpec { hosts_per_core: 32, receive_cost, send_cost, ..HostSpec::default() };
    let mut world = World::new(&Net::star(64, 1, Cable::gigabits(100)), spec, 1);
    let time: Duration = (0..10).map(|_| exchange(&mut world, &all_to_all(64), 4 * KIB)).sum();
    let counters = world.total_counters();
    println!("{time}, {counters}");
    assert!(time < seconds(2) && counters.probes_sent < counters.segments_sent / 8, "{time}, {counters}");
    finish_quietly(&mut world);
}

#[test]
fn a_slow_host_is_not_buried_by_its_senders() {
    let spec = HostSpec { receive_cost: micros(50), send_cost: micros(50), ..HostSpec::default() };
    let mut world = World::new(&Net::star(64, 1, Cable::gigabits(10)), spec, 1);
    let flows: Vec<_> = (1..64).map(|from| (from, 0)).collect();
    exchange(&mut world, &flows, 4 * KIB);
    let round = |_| {
        world.pause(0, PAUSE);
        exchange(&mut world, &flows, 4 * KIB)
    };
    let longest = (0..10).map(round).max().unwrap();
    let probes = world.total_counters().probes_sent;
    println!("the longest round took {longest}; {probes} probes");
    assert!(longest < 2 * PAUSE && probes < 63 * 10 * 10);
    finish_quietly(&mut world);
}

#[test]
fn all_the_probes_of_a_host_share_one_budget() {
    let mut world = star(200, 1, 10, 1);
    let flows: Vec<_> = (1..200).map(|to| (0, to)).collect();
    exchange(&mut world, &flows, 8);
    world.run_for(seconds(1));
    let before = world.counters(0, 0).probes_sent;
    (1..200).for_each(|host| world.pause(host, 2 * PAUSE));
    exchange(&mut world, &flows, 8);
    let probes = world.counters(0, 0).probes_sent - before;
    println!("{probes} probes");
    assert!((1..500).contains(&probes));
    finish_quietly(&mut world);
}

#[test]
fn a_spent_budget_delays_no_recovery_much_longer_than_tcp_would() {
    let mut world = star(200, 1, 10, 1);
    let flows: Vec<_> = (1..200).map(|to| (0, to)).collect();
    exchange(&mut world, &flows, 8);
    (2..200).for_each(|host| world.pause(host, seconds(3)));
    flows[1..].iter().for_each(|&(from, to)| world.send(from, to, 8, Mode::Copied).unwrap());
    world.run_for(seconds(1));
    world.set_faults(Faults::loss(1.0));
    world.send(0, 1, 8, Mode::Copied).unwrap();
    world.run_for(micros(10));
    world.set_faults(Faults::default());
    assert!(world.drops() > 0 && world.run_until_delivered(flows.len() + 1, millis(251)));
    finish_quietly(&mut world);
}

/// Small sockets, and hosts that notice a packet only after milliseconds.
#[test]
fn starved_hosts_take_turns_and_overflow_no_socket() {
    for loss in [0.0, 0.01] {
        let spec = HostSpec { wake_time: millis(1), hosts_per_core: 16, ..HostSpec::default() };
        let mut world = World::new(&Net::star(32, 1, Cable::gigabits(100)), spec, 1);
        world.set_faults(Faults::loss(loss));
        let flows = all_to_all(32);
        exchange(&mut world, &flows, 4 * KIB);
        let time = exchange(&mut world, &flows, 64 * KIB);
        finish_quietly(&mut world);
        let (drops, counters) =
            ((0..32).map(|host| world.socket_drops(host)).sum::<u64>(), world.total_counters());
        assert!(
            time < seconds(1) && drops < counters.segments_sent / 100,
            "{time}, {drops} drops, {counters}"
        );
        assert_eq!(counters.segments_resent > drops, loss > 0.0, "{drops} drops, {counters}");
    }
}
