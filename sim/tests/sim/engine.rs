//! The engine's timing: when sends leave, what the background thread does, and keep-alives.

use seqlane::time::{Duration, micros, millis, seconds};
use seqlane_sim::{Faults, Mode, World};

use crate::{KIB, MIB, PATIENCE, finish, star, transfer};

/// Two hosts that have talked, and are quiet again.
fn acquainted() -> World {
    let mut world = star(2, 1, 10, 1);
    transfer(&mut world, MIB);
    finish(&mut world);
    world
}

/// Sends `count` messages at one instant.
fn burst(world: &mut World, count: usize, mode: Mode) {
    (0..count).for_each(|_| world.send(0, 1, 8, mode).unwrap());
}

/// Runs for `duration`, and returns how long each message that arrived meanwhile took.
fn delays(world: &mut World, duration: Duration) -> Vec<Duration> {
    let before = world.deliveries().len();
    world.run_for(duration);
    world.deliveries()[before..].iter().map(|message| message.at - message.sent_at).collect()
}

#[test]
fn a_burst_shares_packets() {
    let mut world = acquainted();
    let before = world.counters(0, 0).segments_sent;
    burst(&mut world, 1000, Mode::Lent);
    assert_eq!(delays(&mut world, micros(100)).len(), 1000);
    let segments = world.counters(0, 0).segments_sent - before;
    assert!(segments <= 11, "{segments}");
}

#[test]
fn before_a_computation_the_first_send_leaves_at_once_and_the_thread_sends_the_rest() {
    let mut world = acquainted();
    burst(&mut world, 3, Mode::Lent);
    world.compute(0, seconds(1));
    let [first, held, last] = delays(&mut world, millis(2))[..] else { panic!("some are still held") };
    assert!(first < micros(100) && held > micros(100) && last == held, "{first} {held} {last}");
    finish(&mut world);
}

#[test]
fn copies_before_a_computation_are_never_held() {
    let mut world = acquainted();
    for _ in 0..500 {
        burst(&mut world, 8, Mode::Copied);
        world.compute(0, micros(300));
        assert_eq!(delays(&mut world, micros(100)).len(), 8);
        world.run_for(micros(250));
    }
}

#[test]
fn the_thread_repairs_losses_while_both_applications_compute() {
    let mut world = acquainted();
    world.set_faults(Faults::loss(0.05));
    world.compute(1, seconds(1));
    world.send(0, 1, 512 * KIB, Mode::Lent).unwrap();
    world.compute(0, seconds(1));
    let before = world.counters(1, 0).bytes_received;
    assert_eq!(delays(&mut world, millis(20)), [], "the thread makes no upcalls");
    assert!(world.drops() > 0 && world.counters(1, 0).bytes_received - before >= 500 * KIB as u64);
    let sent = world.total_counters().segments_sent;
    assert!(world.run_until_delivered(2, PATIENCE));
    assert_eq!(world.total_counters().segments_sent, sent);
}

#[test]
fn keep_alives_are_few_and_find_a_death_while_the_application_computes() {
    let mut world = acquainted();
    let before = world.total_counters().probes_sent;
    world.run_for(seconds(100));
    // One for the pair, four times in a timeout of 10 s, and a little early.
    let probes = world.total_counters().probes_sent - before;
    assert!((40..=60).contains(&probes), "{probes}");

    world.compute(0, seconds(14));
    let woke_at = world.now() + seconds(14);
    world.kill(1);
    world.run_for(seconds(15));
    let [ending] = world.endings() else { panic!("{:?}", world.endings()) };
    assert!((woke_at..woke_at + millis(1)).contains(&ending.at), "{ending:?}");
}

#[test]
fn distant_timers_do_not_pile_up_behind_near_ones() {
    let mut world = acquainted();
    let mut heap_after = |messages| {
        for _ in 0..messages {
            burst(&mut world, 1, Mode::Lent);
            world.run_for(micros(300));
        }
        (world.heap(0), world.heap(1))
    };
    assert_eq!(heap_after(100), heap_after(2000));
}
