//! Delay that is no queue, and queues that are too long.

use seqlane::protocol::Access;
use seqlane::time::{Duration, micros, millis, seconds};
use seqlane_sim::{Cable, Coalescing, Faults, HostSpec, Mode, Net, Operation, World};

use crate::{KIB, MIB, PATIENCE, finish, ping_pong, star, transfer};

const LARGE_BUFFER: usize = 8 * MIB;

/// Host 0 gets large messages from host 1, as MPI does. Returns the goodput in Gbit/s, once under way.
fn fetch(world: &mut World, mebibytes: usize) -> f64 {
    let key = world.register(0, 1, 4 * MIB, Access::GET);
    let mut run = |gets: usize| {
        let (start, count) = (world.now(), world.results().len() + gets);
        (0..gets).for_each(|_| world.operate(key, Operation::Get { offset: 0, len: 4 * MIB }).unwrap());
        while world.results().len() < count {
            assert!(world.step(start + PATIENCE));
        }
        (8 * gets * 4 * MIB) as f64 / (world.now() - start).as_nanos() as f64
    };
    run(2);
    run(mebibytes / 4)
}

#[test]
fn late_interrupts_do_not_turn_random_loss_into_congestion() {
    let nics = [Coalescing::Off, Coalescing::Timer(micros(256)), Coalescing::Throttle(micros(256))];
    let mut worst: f64 = 1.0;
    for (rate, round_trip) in
        [1, 10].into_iter().flat_map(|rate| [20, 200, 2000].map(|micros| (rate, micros)))
    {
        for coalescing in nics {
            let [clean, lossy] = [0.0, 0.01].map(|loss| {
                let cable = Cable { delay: micros(round_trip) / 4, ..Cable::gigabits(rate) };
                let spec = HostSpec { socket_buffer: LARGE_BUFFER, ..HostSpec::default() };
                let mut world = World::new(&Net::star(2, 1, cable), spec, 1);
                let jitter = micros(round_trip) / 20;
                world.set_faults(Faults { coalescing, jitter, ..Faults::loss(loss) });
                let goodput = fetch(&mut world, if rate == 1 { 16 } else { 96 });
                assert_eq!(world.drops() > 100, loss > 0.0);
                goodput
            });
            println!("{rate} Gbit/s, {round_trip} us, {coalescing:?}: {lossy:.2} of {clean:.2}");
            assert!(clean > 0.7 * rate as f64);
            worst = worst.min(lossy / clean);
        }
    }
    assert!(worst > 0.8, "{worst}");
}

/// A message that one interrupt brings whole is late in all its packets, as if behind a standing queue.
#[test]
fn late_interrupts_do_not_shrink_the_window_of_separate_messages() {
    let [prompt, late] = [Coalescing::Off, Coalescing::Timer(micros(256))].map(|coalescing| {
        let mut world = star(2, 1, 10, 1);
        transfer(&mut world, 4 * MIB);
        world.set_faults(Faults { coalescing, ..Faults::loss(0.01) });
        let times = ping_pong(&mut world, 32 * KIB, 2000);
        println!("{coalescing:?}: {}, {} cuts", times[1000], world.total_counters().window_cuts);
        times[1000]
    });
    assert!(late < prompt + micros(300));
}

const DEEP: Cable = Cable { queue_bytes: 2_000_000, ..Cable::gigabits(1) };

/// Host 0 streams to host 1 through a slow port, and host 2 sends small messages through it.
fn behind_a_deep_queue(seed: u64) -> World {
    let spec = HostSpec { socket_buffer: LARGE_BUFFER, ..HostSpec::default() };
    World::new(&Net::bond(2, Cable::gigabits(25), &[DEEP]), spec, seed)
}

/// Returns the stream's share of the link, and the median time of the small messages.
fn stream_and_ping(world: &mut World, mebibytes: usize) -> (f64, Duration) {
    let (start, first) = (world.now(), world.deliveries().len());
    (0..mebibytes).for_each(|_| world.send(0, 1, MIB, Mode::Lent).unwrap());
    let of = |world: &World, from| -> Vec<_> {
        world.deliveries()[first..]
            .iter()
            .filter(|it| it.from == from)
            .map(|it| (it.sent_at, it.at))
            .collect()
    };
    while of(world, 0).len() < mebibytes && world.now() < start + PATIENCE {
        world.send(2, 3, 8, Mode::Copied).unwrap();
        world.run_for(mebibytes as u64 * micros(37));
    }
    let mut pings: Vec<_> = of(world, 2).iter().map(|&(sent_at, at)| at - sent_at).collect();
    pings.sort_unstable();
    let share = (8 * mebibytes * MIB) as f64 / (of(world, 0)[mebibytes - 1].1 - start).as_nanos() as f64;
    println!("{share:.3} of the link, pings {}", pings[pings.len() / 2]);
    (share, pings[pings.len() / 2])
}

#[test]
fn a_stream_keeps_a_deep_queue_short() {
    let (share, ping) = stream_and_ping(&mut behind_a_deep_queue(1), 32);
    assert!(share > 0.92 && ping < micros(700));
}

/// The least round trip is forgotten after 20 s, and the stream's own queue must not take its place.
#[test]
fn a_long_stream_does_not_creep_up_the_queue() {
    let spec = HostSpec { socket_buffer: LARGE_BUFFER, ..HostSpec::default() };
    let jumbo = |rate| Cable { mtu: 9000, queue_bytes: 8_000_000, ..Cable::gigabits(rate) };
    let mut world = World::new(&Net::bond(2, jumbo(25), &[jumbo(1)]), spec, 1);
    let start = world.now();
    (0..5000).for_each(|_| world.send(0, 1, MIB, Mode::Lent).unwrap());
    world.run_for(seconds(41));
    world.send(2, 3, 8, Mode::Copied).unwrap();
    world.run_for(millis(10));
    world.send(2, 3, 8, Mode::Copied).unwrap();
    world.run_for(millis(10));
    let ping = world.deliveries().iter().rfind(|it| it.from == 2).map(|it| it.at - it.sent_at).unwrap();
    let share = (8 * world.deliveries().len() * MIB) as f64 / (world.now() - start).as_nanos() as f64;
    assert!(ping < micros(900) && share > 0.95, "{ping}, {share} of the link");
}

#[test]
fn a_cut_for_packets_that_were_only_late_costs_little() {
    let cable = Cable { delay: micros(50), ..Cable::gigabits(10) };
    let run = |is_disturbed: bool| {
        let spec = HostSpec { socket_buffer: LARGE_BUFFER, ..HostSpec::default() };
        let mut world = World::new(&Net::star(2, 1, cable), spec, 1);
        transfer(&mut world, 4 * MIB);
        let start = world.now();
        (0..64).for_each(|_| world.send(0, 1, 64 * KIB, Mode::Lent).unwrap());
        world.run_for(millis(1));
        let late = Faults { reordering: 1.0, longest_hold: micros(400), ..Faults::default() };
        *world.faults(world.port(1, 0)) = if is_disturbed { late } else { Faults::default() };
        world.run_for(micros(20));
        world.set_faults(Faults::default());
        finish(&mut world);
        assert_eq!(world.drops(), 0);
        (world.deliveries()[64].at - start, world.total_counters().window_cuts)
    };
    let [(calm, 0), (disturbed, 1..)] = [false, true].map(run) else {
        panic!("only the late packets must cut")
    };
    println!("{disturbed}, against {calm}");
    assert!(disturbed < calm + calm / 50);
}
