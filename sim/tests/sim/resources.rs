//! Memory, as the allocator counts it.

use seqlane::protocol::{Access, Failure, MOST_UNREAD, WINDOW};
use seqlane::time::{Duration, micros, millis, seconds};
use seqlane::wire::{HeadWriter, Header, Kind, Refusal, pair_id};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, Operation, World};

use crate::{KIB, MIB, finish, star, transfer};

#[test]
fn a_slow_receiver_holds_a_bounded_amount() {
    for (len, count) in [(64 * KIB, 1000), (33 * KIB, 1000), (2000, 20_000)] {
        let mut world = star(2, 1, 10, 1);
        world.set_faults(Faults::loss(0.01));
        world.compute(1, seconds(1));
        (0..count).for_each(|_| world.send(0, 1, len, Mode::Queued).unwrap());
        world.run_for(millis(900));
        let taken = world.counters(1, 0);
        assert!(taken.bytes_received - 1500 * taken.duplicates <= WINDOW + len as u64, "{len}: {taken}");
        assert!(taken.bytes_received > WINDOW / 4 && world.deliveries().is_empty(), "{len}: {taken}");
        assert!(world.run_until_delivered(count, millis(200)));
        finish(&mut world);
        assert!(world.peak_heap(1) < 3 * WINDOW as usize, "{len}: {} bytes", world.peak_heap(1));
    }
}

#[test]
fn unread_data_is_bounded_over_all_peers() {
    for senders in [8, 100] {
        let mut world = star(senders + 2, 1, 100, 1);
        world.compute(0, seconds(1));
        let count = 2000 / usize::from(senders);
        for from in 2..usize::from(senders) + 2 {
            (0..count).for_each(|_| world.send(from, 0, 30 * KIB, Mode::Lent).unwrap());
        }
        world.run_for(millis(500));
        // A peer that has no part in it is still served.
        let key = world.register(1, 0, MIB, Access::ALL);
        world.operate(key, Operation::Put { offset: 0, len: MIB }).unwrap();
        world.run_for(millis(100));
        assert_eq!(world.results(), [Ok(0)]);
        assert!(world.peak_heap(0) < 2 * MOST_UNREAD as usize, "{senders}: {} bytes", world.peak_heap(0));
        assert!(world.run_until_delivered(2000, seconds(1)));
        finish(&mut world);
    }
}

#[test]
fn deregistering_copies_little_and_refuses_the_gets_that_would_need_more() {
    let gone = Err(Failure::Refused(Refusal::UnknownRegion));
    for (len, gets, answered) in [(7 * MIB, 1, 1), (64 * MIB + 5, 1, 0), (MIB, 64, 8), (5 * MIB / 2, 9, 3)] {
        let mut world = star(2, 1, 10, 1);
        world.set_faults(Faults::loss(0.01));
        transfer(&mut world, 100 * KIB);
        let (key, other) =
            (world.register(0, 1, len, Access::ALL), world.register(0, 1, 2 * MIB, Access::ALL));
        (0..gets).for_each(|_| world.operate(key, Operation::Get { offset: 0, len }).unwrap());
        world.operate(other, Operation::Get { offset: 0, len: 2 * MIB }).unwrap();
        world.run_for(micros(300));
        // These wait behind the answers, and move up in the stream.
        let back = world.register(1, 0, MIB, Access::ALL);
        world.send(1, 0, MIB, Mode::Lent).unwrap();
        world.send(1, 0, 8, Mode::Copied).unwrap();
        world.operate(back, Operation::Put { offset: 0, len: MIB }).unwrap();
        world.deregister(key);
        finish(&mut world);
        let refused = world.results().iter().filter(|result| **result == gone).count();
        assert_eq!((world.results().len(), refused), (gets + 2, gets - answered), "{len}");
        assert!(world.peak_heap(1) < 12 * MIB, "{len}: {} bytes", world.peak_heap(1));
    }
}

/// A third were never talked to, a third close, and a third are killed with a fragment on its way.
#[test]
fn removed_peers_leave_nothing_behind() {
    const PEERS: usize = 1800;
    let mut world =
        World::new(&Net::fat_tree(3 * PEERS + 1, Cable::gigabits(10)).unwrap(), HostSpec::default(), 1);
    let mut churn = |first: usize| {
        for peer in first..first + PEERS {
            if peer % 3 > 0 {
                world.send(0, peer, 8, Mode::Copied).unwrap();
                world.run_for(millis(1));
            }
            match peer % 3 {
                1 => world.close(peer),
                _ => world.kill(peer),
            }
            if peer % 3 == 2 {
                world.send(0, peer, 8, Mode::Copied).unwrap();
            }
            world.remove_peer(0, peer).unwrap();
            world.run_for(millis(100));
        }
        world.run_for(crate::PATIENCE);
        world.heap(0)
    };
    let [_, second, third] = [0, 1, 2].map(|round| churn(1 + round * PEERS));
    assert!(third < second + 4 * PEERS, "{second} bytes, then {third}");
    let reported = world.endings().iter().filter(|ending| ending.host == 0);
    assert!(reported.map(|ending| ending.peer % 3).eq([2; PEERS]));
}

#[test]
fn tiny_fragments_are_bounded_too_and_survive_a_close() {
    const COUNT: usize = 200_000;
    // Spaced out, each has a packet of its own.
    for (closes, gap) in [(false, micros(4)), (true, micros(4)), (true, Duration::ZERO)] {
        let mut world = star(2, 1, 10, 1);
        world.compute(1, seconds(1));
        for _ in 0..COUNT {
            world.send(0, 1, 1, Mode::Queued).unwrap();
            if gap > Duration::ZERO {
                world.run_for(gap);
            }
        }
        world.run_for(millis(100));
        assert!(world.heap(1) < 4 * WINDOW as usize, "{} bytes", world.heap(1));
        if closes {
            world.close(0);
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
        world.run_for(millis(1));
    }
    finish(&mut world);
    let each = world.heap(0) / 254;
    println!("an idle peer: {each} bytes");
    assert!(each < 2 * KIB, "{each} bytes");
}

#[test]
fn strays_are_counted_and_allocate_nothing() {
    // Without a timeout there are no keep-alives, so any packet would be an answer.
    let spec = HostSpec { peer_timeout: None, ..HostSpec::default() };
    let mut world = World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, 1);
    transfer(&mut world, MIB);
    finish(&mut world);
    let before = (world.allocations(1), world.port_counters(world.port(1, 0)).packets_sent);

    // An earlier job had the same ports and other ids.
    let earlier = star(2, 1, 10, 2);
    let (id, address) =
        (pair_id(earlier.address(0).id, earlier.address(1).id), earlier.address(0).to_bytes());
    let mut rng = fastrand::Rng::with_seed(1);
    let mut strays = Vec::new();
    for kind in [Kind::Segment, Kind::Ack, Kind::Padding, Kind::Hello, Kind::Close] {
        let header = Header {
            kind,
            rail: 0,
            ack_now: true,
            backlog: false,
            behind: 0,
            number: 1,
            id,
            offset: Default::default(),
        };
        let stray = [HeadWriter::default().finish(&header, &[&address]), &address].concat();
        strays.extend((0..=stray.len()).map(|len| stray[..len].to_vec()));
        strays.push([&[stray[0] ^ 0x30], &stray[1..]].concat());
    }
    strays.extend((0..5000).map(|len| (0..len % 200).map(|_| rng.u8(..)).collect()));
    // No link delivers an empty datagram.
    strays.retain(|stray| !stray.is_empty());
    for stray in &strays {
        world.inject(1, stray);
        world.run_for(millis(1));
    }
    finish(&mut world);
    let of = world.counters(1, 0);
    let dropped = [of.dropped_stray, of.dropped_version, of.dropped_malformed, of.dropped_checksum];
    assert!(!dropped.contains(&0) && dropped.iter().sum::<u64>() == strays.len() as u64, "{of}");
    assert_eq!((world.allocations(1), world.port_counters(world.port(1, 0)).packets_sent), before);
}
