//! Bulk data: it holds nothing up, needs no buffer to be put in order, and is read ahead during a computation.

use seqlane::protocol::Access;
use seqlane::time::{Duration, micros, millis, seconds};
use seqlane::wire::Refusal;
use seqlane_sim::{Faults, Mode, Operation, World};

use crate::{KIB, MIB, PATIENCE, finish, star, transfer};

/// Host 0 gets `len` bytes from host 1.
fn start_get(world: &mut World, len: usize) -> u64 {
    let key = world.register(0, 1, len, Access::GET);
    world.operate(key, Operation::Get { offset: 0, len }).unwrap();
    key
}

/// Returns how long it took until `count` operations in all had completed.
fn await_results(world: &mut World, count: usize) -> Duration {
    let start = world.now();
    while world.results().len() < count {
        assert!(world.step(start + PATIENCE));
    }
    world.now() - start
}

fn read_ahead(world: &World) -> usize {
    world.counters(0, 0).bytes_read_ahead as usize
}

#[test]
fn fragments_pass_a_long_get_in_both_directions() {
    let mut world = star(2, 1, 1, 1);
    start_get(&mut world, 32 * MIB);
    for round in 0..40 {
        world.run_for(millis(5));
        world.send(round % 2, 1 - round % 2, 8, Mode::Lent).unwrap();
    }
    assert_eq!(world.results(), []);
    finish(&mut world);
    let slowest = world.deliveries().iter().map(|message| message.at - message.sent_at).max().unwrap();
    assert!(slowest < millis(5), "{slowest}");
}

#[test]
fn a_busy_stream_and_a_get_share_the_link() {
    let mut world = star(2, 1, 10, 1);
    (0..64).for_each(|_| world.send(1, 0, 512 * KIB, Mode::Lent).unwrap());
    start_get(&mut world, 8 * MIB);
    await_results(&mut world, 1);
    assert!((8..=32).contains(&world.deliveries().len()), "{}", world.deliveries().len());
    finish(&mut world);
}

#[test]
fn chunks_that_come_early_are_placed_and_not_stored() {
    let mut world = star(2, 2, 10, 1);
    world.set_faults(Faults { reordering: 0.2, longest_hold: millis(1), ..Faults::loss(0.05) });
    start_get(&mut world, 16 * MIB);
    let mut most = 0;
    while world.results().is_empty() {
        world.run_for(micros(50));
        most = most.max(world.heap(0));
    }
    finish(&mut world);
    assert!(world.drops() > 100 && most < 32 << 10, "{most}");
}

#[test]
fn a_get_goes_on_while_the_window_is_shut_even_behind_a_refusal() {
    let mut world = star(2, 1, 10, 1);
    (0..8).for_each(|_| world.send(1, 0, MIB, Mode::Lent).unwrap());
    world.compute(0, seconds(30));
    world.run_for(millis(100));
    let (before, forbidden) = (world.counters(0, 0).bytes_received, world.register(0, 1, KIB, Access::PUT));
    world.operate(forbidden, Operation::Get { offset: 0, len: KIB }).unwrap();
    start_get(&mut world, 2 * MIB);
    world.run_for(millis(100));
    assert_eq!(world.counters(0, 0).bytes_received - before, 2 * MIB as u64);
    finish(&mut world);
    assert_eq!(world.results(), [Err(Refusal::Forbidden.into()), Ok(0)]);
}

#[test]
fn deregistration_refuses_the_gets_that_it_cannot_afford_to_copy() {
    let mut world = star(2, 1, 10, 1);
    world.set_faults(Faults::loss(0.02));
    let key = start_get(&mut world, 6 * MIB);
    (0..2).for_each(|_| world.operate(key, Operation::Get { offset: 0, len: 6 * MIB }).unwrap());
    start_get(&mut world, MIB);
    let long = start_get(&mut world, 12 * MIB);
    world.run_for(millis(2));
    world.deregister(key);
    assert!(world.heap(1) < 9 << 20);
    await_results(&mut world, 4);
    world.run_for(millis(1));
    world.deregister(long);
    finish(&mut world);
    let refused = Err(Refusal::UnknownRegion.into());
    assert_eq!(world.results(), [Ok(0), refused, refused, Ok(0), refused]);
}

#[test]
fn an_offer_travels_while_both_compute() {
    for (computation, most) in [(millis(12), micros(100)), (millis(6), millis(5))] {
        let mut world = star(2, 1, 1, 1);
        // With a send of its own under way, host 0 reads ahead at once.
        world.offer(1, 0, KIB).unwrap();
        let key = world.offer(0, 1, MIB).unwrap();
        (0..2).for_each(|host| world.compute(host, computation));
        world.run_for(computation);
        world.operate(key, Operation::Get { offset: 0, len: MIB }).unwrap();
        let wait = await_results(&mut world, 1);
        finish(&mut world);
        assert!(wait < most && world.results() == [Ok(0)], "{wait}");
        assert!(world.counters(0, 0).bytes_received < (MIB + KIB) as u64);
    }
}

#[test]
fn a_rank_that_is_only_late_for_an_exchange_does_not_read_ahead() {
    let mut world = star(2, 1, 1, 1);
    transfer(&mut world, KIB);
    world.compute(0, millis(20));
    world.run_for(millis(10));
    world.offer(0, 1, MIB).unwrap();
    world.run_for(micros(900));
    assert_eq!(read_ahead(&world), 0);
    world.run_for(micros(300));
    assert_eq!(read_ahead(&world), MIB);
}

#[test]
fn reading_ahead_is_bounded_and_only_for_an_application_that_computes() {
    let mut world = star(4, 1, 10, 1);
    let offer = |index: usize| world.offer(0, 1 + index % 3, 3 * MIB).unwrap();
    let keys: Vec<_> = (0..9).map(offer).collect();
    world.run_for(millis(50));
    assert_eq!(read_ahead(&world), 0);
    let compute = |world: &mut World| {
        world.compute(0, millis(50));
        world.run_for(millis(50));
        assert!(world.heap(0) < 9 << 20);
    };
    compute(&mut world);
    assert_eq!(read_ahead(&world), 8 * MIB);

    // The memory comes back with a get, a retraction, and the sender's end.
    world.operate(keys[0], Operation::Get { offset: 0, len: 10 }).unwrap();
    world.deregister(keys[1]);
    world.close(3);
    world.run_for(millis(10));
    compute(&mut world);
    assert_eq!(read_ahead(&world), 16 * MIB);
    world.settle(PATIENCE).unwrap();
}

#[test]
fn a_retraction_that_comes_too_late_alarms_nobody() {
    let mut world = star(2, 1, 10, 1);
    let key = world.offer(0, 1, MIB).unwrap();
    world.run_for(millis(10));
    world.close(0);
    world.deregister(key);
    world.settle(PATIENCE).unwrap();
    assert!(
        world.endings().iter().all(|ending| ending.report.contains("said goodbye")),
        "{:?}",
        world.endings()
    );
}
