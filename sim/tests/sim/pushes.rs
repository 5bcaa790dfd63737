//! An offer's bytes follow it unasked on a connection that is free.

use seqlane::link::LinkKinds;
use seqlane::time::{Duration, micros, millis};
use seqlane::wire::Refusal;
use seqlane_sim::{Cable, Faults, Firewall, HostSpec, Net, Operation, World};

use crate::{KIB, MIB, PATIENCE, finish};

const LEN: usize = 200 * KIB;

/// Host 1 has sent host 0 enough to settle on TCP.
fn connected(links: LinkKinds, seed: u64) -> World {
    let spec = HostSpec { links, cuts_reads: true, ..HostSpec::default() };
    let mut world = World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, seed);
    for count in 1..=4 {
        world.send(1, 0, MIB, seqlane_sim::Mode::Lent).unwrap();
        assert!(world.run_until_delivered(count, PATIENCE));
    }
    world.run_for(millis(1));
    world
}

fn pushed(world: &World) -> usize {
    world.total_counters().bytes_pushed as usize
}

/// Offers `LEN` bytes, and makes `get` after `delay`. Returns how many bytes came in all.
fn offer_and_get(world: &mut World, delay: Duration, get: Operation) -> usize {
    let (before, key) = (world.counters(0, 0).bytes_received, world.offer(0, 1, LEN).unwrap());
    world.run_for(delay);
    world.operate(key, get).unwrap();
    finish(world);
    (world.counters(0, 0).bytes_received - before) as usize
}

#[test]
fn a_get_takes_the_push_over_at_any_point_of_it() {
    for (seed, len) in (1..=12).zip([LEN, LEN / 3, 0].into_iter().cycle()) {
        let mut world = connected(LinkKinds::BOTH, seed);
        let came = offer_and_get(&mut world, (30 + 20 * seed) * micros(1), Operation::Get { offset: 0, len });
        assert_eq!((world.results(), pushed(&world)), (&[Ok(0)][..], LEN));
        assert!(came < LEN + KIB, "seed {seed}: {came}");
    }
}

#[test]
fn a_get_that_the_push_cannot_answer_asks_the_peer() {
    let too_long = Err(Refusal::OutOfBounds.into());
    for (offset, len, result) in [(1, LEN - 1, Ok(0)), (0, LEN + 1, too_long)] {
        let mut world = connected(LinkKinds::BOTH, 1);
        offer_and_get(&mut world, micros(80), Operation::Get { offset, len });
        assert_eq!((world.results(), pushed(&world)), (&[result][..], LEN));
    }
}

#[test]
fn a_push_outlives_its_connection_and_its_region() {
    let mut world = connected(LinkKinds::BOTH, 1);
    let key = world.offer(0, 1, LEN).unwrap();
    world.run_for(micros(80));
    world.operate(key, Operation::Get { offset: 0, len: LEN }).unwrap();
    world.set_faults(Faults { tcp: Firewall::Drops, ..Faults::default() });
    world.deregister(key);
    finish(&mut world);
    assert_eq!((world.results(), pushed(&world)), (&[Ok(0)][..], LEN));
    assert!(world.total_counters().tcp_stalls > 0);
}

#[test]
fn pushes_that_nobody_gets_fill_no_more_than_read_ahead() {
    let mut world = connected(LinkKinds::TCP, 1);
    let before = world.heap(0);
    let offer = |_| {
        let key = world.offer(0, 1, 256 * KIB).unwrap();
        world.run_for(millis(1));
        key
    };
    let keys: Vec<_> = (0..64).map(offer).collect();
    assert!(pushed(&world) > 10 * MIB && world.heap(0) < before + (9 << 20));
    world.operate(keys[63], Operation::Get { offset: 0, len: 256 * KIB }).unwrap();
    keys[..63].iter().for_each(|&key| world.deregister(key));
    finish(&mut world);
    assert_eq!(world.results(), [Ok(0)]);
    assert!(world.heap(0) < before + (3 << 20));
}
