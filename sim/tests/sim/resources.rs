//! Memory, as the allocator counts it.

use seqlane::protocol::WINDOW;
use seqlane::protocol::time::{MICROSECOND, MILLISECOND, SECOND};
use seqlane::wire::{Head, Header, Kind, pair_key};
use seqlane_sim::{Faults, Mode};

use crate::{KIB, MIB, finish, star, transfer};

#[test]
fn a_slow_receiver_holds_a_bounded_amount() {
    for (len, count) in [(64 * KIB, 1000), (33 * KIB, 1000), (2000, 20_000)] {
        let mut world = star(2, 1, 10, 1);
        world.set_faults(Faults::loss(0.01));
        world.stall(1, SECOND);
        (0..count).for_each(|_| world.send(0, 1, len, Mode::Queued).unwrap());
        world.run_for(900 * MILLISECOND);
        assert!(world.deliveries().len() * len <= WINDOW as usize + len, "{len}");
        assert!(world.run_until_delivered(count, 200 * MILLISECOND));
        finish(&mut world);
        assert!(world.peak_heap(1) < 3 * WINDOW as usize, "{len}: {} bytes", world.peak_heap(1));
    }
}

#[test]
fn tiny_fragments_are_bounded_too_and_survive_a_close() {
    const COUNT: usize = 200_000;
    // Spaced out, each has a packet and so a buffer of its own. Together they share bundles.
    for (closes, gap) in [(false, 4 * MICROSECOND), (true, 4 * MICROSECOND), (true, 0)] {
        let mut world = star(2, 1, 10, 1);
        world.stall(1, SECOND);
        for _ in 0..COUNT {
            world.send(0, 1, 1, Mode::Queued).unwrap();
            if gap > 0 {
                world.run_for(gap);
            }
        }
        world.run_for(100 * MILLISECOND);
        assert!(world.heap(1) < 4 * WINDOW as usize, "{} bytes", world.heap(1));
        if closes {
            world.close(0, SECOND);
        }
        world.settle(crate::PATIENCE).unwrap();
        assert_eq!(world.deliveries().len(), COUNT);
    }
}

#[test]
fn a_steady_stream_allocates_nothing() {
    let mut world = star(2, 1, 10, 1);
    let mut allocations = || {
        (0..100).for_each(|_| _ = transfer(&mut world, 200 * KIB));
        world.allocations(0) + world.allocations(1)
    };
    let [.., warm, warmer] = [(); 4].map(|()| allocations());
    // A queue may still reach a new high now and then.
    assert!(warmer - warm <= 3, "{} allocations for 100 messages", warmer - warm);
}

#[test]
fn an_idle_peer_costs_little() {
    let mut world = star(255, 1, 10, 1);
    for peer in 1..255 {
        world.send(0, peer, 20 * KIB, Mode::Copied).unwrap();
        world.send(peer, 0, 20 * KIB, Mode::Copied).unwrap();
        world.run_for(MILLISECOND);
    }
    finish(&mut world);
    let each = world.heap(0) / 254;
    println!("an idle peer: {each} bytes");
    assert!(each < 2 * KIB, "{each} bytes");
}

#[test]
fn strays_are_counted_and_allocate_nothing() {
    let mut world = star(2, 1, 10, 1);
    transfer(&mut world, MIB);
    finish(&mut world);
    let before = (world.allocations(1), world.port_counters(world.port(1, 0)).packets_sent);

    // An earlier job had the same ports and other keys.
    let earlier = star(2, 1, 10, 2);
    let (key, address) =
        (pair_key(earlier.address(0).key, earlier.address(1).key), earlier.address(0).to_bytes());
    let mut rng = fastrand::Rng::with_seed(1);
    let mut strays = Vec::new();
    for kind in [Kind::Segment, Kind::Ack, Kind::Padding, Kind::Hello, Kind::Close] {
        let header =
            Header { kind, rail: 0, ack_now: true, backlog: false, behind: 0, number: 1, key, offset: 0 };
        let stray = [Head::default().finish(&header, &[&address]), &address].concat();
        strays.extend((0..=stray.len()).map(|len| stray[..len].to_vec()));
        strays.push([&[stray[0] ^ 0x30], &stray[1..]].concat());
    }
    strays.extend((0..5000).map(|len| (0..len % 200).map(|_| rng.u8(..)).collect()));
    for stray in &strays {
        world.inject(1, stray);
        world.run_for(MILLISECOND);
    }
    finish(&mut world);
    let of = world.counters(1, 0);
    let dropped = [of.dropped_stray, of.dropped_version, of.dropped_malformed, of.dropped_checksum];
    assert!(!dropped.contains(&0) && dropped.iter().sum::<u64>() == strays.len() as u64, "{of}");
    assert_eq!((world.allocations(1), world.port_counters(world.port(1, 0)).packets_sent), before);
}
