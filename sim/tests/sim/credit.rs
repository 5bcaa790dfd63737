//! Hosts as they are installed, with a socket buffer of 208 KiB.

use seqlane::time::{Duration, micros, millis, nanos, seconds};
use seqlane_sim::{Cable, HostSpec, Mode, Net, World};

use crate::{KIB, MIB, PATIENCE, finish, transfer};

const ROUND_TRIP: Duration = micros(200);
/// A round trip through one switch crosses four of these.
const FAR: Cable = Cable { delay: micros(50), ..Cable::gigabits(25) };

#[test]
fn a_small_buffer_does_not_limit_a_long_path() {
    for mtu in [1500, 9000] {
        let mut world = World::new(&Net::star(2, 1, Cable { mtu, ..FAR }), HostSpec::default(), 1);
        let share = transfer(&mut world, 128 * MIB) / 25.0;
        println!("MTU {mtu}: {share:.3} of the link");
        assert!(share > 0.85 && world.drops() == 0, "MTU {mtu}: {}", world.total_counters());
    }
}

#[test]
fn a_slow_receiver_on_a_long_path_is_not_flooded() {
    for (senders, receive_cost) in [(1, 1000), (1, 4000), (7, 1000)] {
        let spec = HostSpec { receive_cost: nanos(receive_cost), ..HostSpec::default() };
        let mut world = World::new(&Net::star(senders + 1, 1, FAR), spec, 1);
        (1..=senders).for_each(|from| world.send(from.into(), 0, 16 * MIB, Mode::Lent).unwrap());
        finish(&mut world);
        let counters = world.total_counters();
        println!("{senders} senders, {receive_cost} ns: {} drops", world.socket_drops(0));
        assert!(world.socket_drops(0) < counters.segments_sent / 100, "{senders} senders: {counters}");
    }
}

/// Host 0 has traded messages of 16 KiB with each of 500 others, and all have been idle for a second.
fn idle_crowd(mtu: u16) -> World {
    // Most round trips cross eight cables.
    let cable = Cable { mtu, delay: ROUND_TRIP / 8, ..FAR };
    let mut world = World::new(&Net::fat_tree(501, cable).unwrap(), HostSpec::default(), 1);
    for (from, to) in (1..=500).flat_map(|peer| [(0, peer), (peer, 0)]) {
        world.send(from, to, 16 * KIB, Mode::Copied).unwrap();
    }
    finish(&mut world);
    world
}

fn time_of(world: &mut World, from: usize, to: usize) -> Duration {
    let (start, count) = (world.now(), world.deliveries().len());
    world.send(from, to, 16 * KIB, Mode::Copied).unwrap();
    assert!(world.run_until_delivered(count + 1, PATIENCE));
    world.now() - start
}

#[test]
fn an_eager_message_among_500_idle_peers_takes_one_trip() {
    for mtu in [1500, 9000] {
        let mut world = idle_crowd(mtu);
        for (from, to) in (1..=500).flat_map(|peer| [(0, peer), (peer, 0)]) {
            let time = time_of(&mut world, from, to);
            assert!(time < ROUND_TRIP * 3 / 4, "MTU {mtu}, {from} to {to}: {time}");
        }
        // So does each of a series, once the others have been quiet for a while.
        world.run_for(seconds(1));
        for _ in 0..100 {
            assert!(time_of(&mut world, 500, 0) < ROUND_TRIP * 3 / 4, "MTU {mtu}");
            world.run_for(millis(1));
        }
    }
}

#[test]
fn a_crowd_that_wakes_together_soon_keeps_to_its_credit() {
    let mut world = idle_crowd(1500);
    let mut gather = || {
        let (start, drops, count) = (world.now(), world.drops(), world.deliveries().len());
        (1..=500).for_each(|from| world.send(from, 0, 16 * KIB, Mode::Copied).unwrap());
        assert!(world.run_until_delivered(count + 500, PATIENCE));
        let time = world.now() - start;
        world.run_for(seconds(1));
        (time, world.drops() - drops)
    };
    let rounds = [(); 4].map(|()| gather());
    println!("{rounds:?}");
    assert!(rounds.iter().all(|round| round.0 < millis(8)) && rounds[1].1 < 500, "{rounds:?}");
}
