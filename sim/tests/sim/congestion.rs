//! Speed under contention and under loss. The clock is virtual, so these figures never vary.

use seqlane::time::{micros, millis, nanos};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, NodeKind, PortId, World};

use crate::{KIB, MIB, PATIENCE, finish, ping_pong, star, transfer};

#[derive(Debug)]
struct Incast {
    /// As a share of the cable's rate.
    goodput: f64,
    resent: f64,
    /// The first sender's time as a share of the last's.
    fairness: f64,
}

/// Every other host sends `len` bytes to host 0.
fn incast(world: &mut World, len: usize, cable: Cable) -> Incast {
    let (start, senders) = (world.now(), world.hosts() - 1);
    (1..=senders).for_each(|from| world.send(from, 0, len, Mode::Lent).unwrap());
    finish(world);
    let [first, last] =
        [0, senders - 1].map(|index| (world.deliveries()[index].at - start).as_nanos() as f64);
    let counters = world.total_counters();
    let incast = Incast {
        goodput: (8 * senders * len) as f64 * 1e9 / last / cable.bits_per_second as f64,
        resent: counters.segments_resent as f64 / counters.segments_sent as f64,
        fairness: first / last,
    };
    println!("{incast:.3?}");
    incast
}

const NARROW: Cable = Cable { queue_bytes: 128 << 10, ..Cable::gigabits(1) };

#[test]
fn seven_senders_share_a_port() {
    for (seed, socket_buffer) in (0..).zip([416 * KIB, 8 * MIB]) {
        let mut world =
            World::new(&Net::star(8, 1, NARROW), HostSpec { socket_buffer, ..HostSpec::default() }, seed);
        let incast = incast(&mut world, 16 * MIB, NARROW);
        assert!(incast.goodput > 0.85 && incast.resent < 0.03 && incast.fairness > 0.6, "{incast:?}");
    }
}

#[test]
fn shallow_queues_are_shared_too() {
    for (rate, queue_bytes) in [(10, 128 << 10), (100, 256 << 10), (1, 32 << 10)] {
        let cable = Cable { queue_bytes, ..Cable::gigabits(rate) };
        let spec = HostSpec {
            socket_buffer: 8 * MIB,
            receive_cost: nanos(50),
            send_cost: nanos(50),
            ..HostSpec::default()
        };
        let incast = incast(&mut World::new(&Net::star(8, 1, cable), spec, 1), 8 * MIB, cable);
        assert!(incast.goodput > 0.85 && incast.resent < 0.15, "{cable:?}: {incast:?}");
    }
}

#[test]
fn marks_keep_the_queue_from_overflowing() {
    let cable = Cable { ecn_bytes: Some(32 << 10), queue_bytes: 1 << 20, ..NARROW };
    let mut world =
        World::new(&Net::star(8, 1, cable), HostSpec { socket_buffer: 8 * MIB, ..HostSpec::default() }, 1);
    let incast = incast(&mut world, 8 * MIB, cable);
    let counters = world.total_counters();
    assert!(incast.goodput > 0.85 && world.drops() == 0, "{incast:?}");
    assert!(counters.window_cuts > 0, "{counters}");
    assert!((1..counters.segments_sent / 2).contains(&counters.ecn_marks), "{counters}");
}

#[test]
fn a_thousand_senders_do_not_collapse_a_port() {
    let cable = Cable::gigabits(10);
    let mut world = World::new(&Net::fat_tree(1001, cable).unwrap(), HostSpec::default(), 1);
    let incast = incast(&mut world, 128 * KIB, cable);
    assert!(incast.goodput > 0.85 && incast.resent < 0.1, "{incast:?}");
}

#[test]
fn credit_keeps_a_slow_host_s_socket_from_overflowing() {
    for senders in [1, 7, 31] {
        let (cable, spec) =
            (Cable::gigabits(100), HostSpec { receive_cost: micros(4), ..HostSpec::default() });
        let mut world = World::new(&Net::star(senders + 1, 1, cable), spec, 1);
        incast(&mut world, 2 * MIB, cable);
        assert_eq!(world.socket_drops(0), 0, "{senders} senders");
    }
}

#[test]
fn random_loss_does_not_shrink_the_window() {
    let run = |loss| {
        let mut world = star(2, 1, 25, 1);
        world.set_faults(Faults::loss(loss));
        let goodput = transfer(&mut world, 64 * MIB);
        assert!(loss == 0.0 || world.drops() > 300);
        (goodput, world.total_counters().window_cuts)
    };
    let (clean, _) = run(0.0);
    for loss in [0.01, 0.03, 0.1] {
        let (goodput, cuts) = run(loss);
        println!("{loss}: {goodput:.1} of {clean:.1} Gbit/s, {cuts} cuts");
        assert!(
            cuts <= 2 && goodput > 0.9 * (1.0 - loss) * clean,
            "{loss}: {goodput} of {clean}, {cuts} cuts"
        );
    }
}

#[test]
fn random_loss_leaves_a_slow_link_full() {
    for loss in [0.01, 0.1] {
        let mut world = star(2, 1, 1, 1);
        world.set_faults(Faults::loss(loss));
        let goodput = transfer(&mut world, 16 * MIB);
        assert!(goodput > 0.88 * (1.0 - loss), "{loss}: {goodput} Gbit/s");
    }
}

/// Two hosts with fast cables, and between their switches 1 Gbit/s with a queue of 256 KiB.
fn dumbbell() -> World {
    let mut net = Net::default();
    let [left, right] = ["left", "right"].map(|name| {
        let host = net.add_node(name, NodeKind::Host, 1);
        let switch = net.add_node(format!("{name} switch"), NodeKind::Switch, 2);
        net.connect(PortId { node: host, port: 1 }, PortId { node: switch, port: 1 }, Cable::gigabits(25));
        PortId { node: switch, port: 2 }
    });
    net.connect(left, right, Cable { queue_bytes: 256 << 10, ..Cable::gigabits(1) });
    World::new(&net, HostSpec { socket_buffer: 8 * MIB, ..HostSpec::default() }, 1)
}

/// Hosts 0 and 1 trade 4 MiB. Returns the payload's share of the cable's rate, which headers limit to 0.94.
fn exchange(world: &mut World, meanwhile: impl FnOnce(&mut World)) -> f64 {
    let (start, count) = (world.now(), world.deliveries().len());
    (0..2).for_each(|from| world.send(from, 1 - from, 4 * MIB, Mode::Lent).unwrap());
    meanwhile(world);
    assert!(world.run_until_delivered(count + 2, PATIENCE));
    (8 * 4 * MIB) as f64 / (world.now() - start).as_nanos() as f64
}

#[test]
fn a_cut_window_soon_fills_the_link_again_although_its_acks_queue() {
    let mut world = dumbbell();
    let calm = [(); 3].map(|()| exchange(&mut world, |_| {}));
    let cuts = world.total_counters().window_cuts;
    exchange(&mut world, |world| {
        for _ in 0..3 {
            world.run_for(millis(6));
            let trunk = PortId { node: 1, port: 2 };
            *world.faults(trunk) = Faults::loss(1.0);
            world.run_for(micros(600));
            *world.faults(trunk) = Faults::default();
        }
    });
    let after = [(); 3].map(|()| exchange(&mut world, |_| {}));
    println!("{calm:.3?} {after:.3?} {cuts} {}", world.total_counters().window_cuts);
    assert!(world.total_counters().window_cuts > cuts);
    // An exchange that starts with unequal windows loses a round trip to evening them out, which is 2% of it.
    assert!(calm.iter().chain(&after).all(|&share| share > 0.9), "{calm:?} {after:?}");
    assert!(calm[2] > 0.92 && after[2] > 0.92, "{calm:?} {after:?}");
}

#[test]
fn messages_with_pauses_between_them_do_not_ratchet_the_window_up() {
    let mut world = dumbbell();
    let mut drops_after = |messages| {
        for _ in 0..messages {
            transfer(&mut world, 512 * KIB);
            world.run_for(millis(4));
        }
        world.drops()
    };
    assert_eq!(drops_after(2), drops_after(100));
}

#[test]
fn a_blackout_is_followed_by_no_resend_storm() {
    let mut world = World::new(&Net::star(8, 1, NARROW), HostSpec::default(), 1);
    for (from, to) in (0..64).map(|pair| (pair / 8, pair % 8)).filter(|(from, to)| from != to) {
        world.send(from, to, 2 * MIB, Mode::Lent).unwrap();
    }
    world.run_for(millis(30));
    let (before, drops_before) = (world.total_counters(), world.drops());
    world.set_faults(Faults::loss(1.0));
    world.run_for(millis(200));
    world.set_faults(Faults::default());
    let (during, lost) = (world.total_counters(), world.drops() - drops_before);
    assert!(during.segments_resent - before.segments_resent < 56 * 5, "{during}");
    assert!(during.probes_sent - before.probes_sent < 56 * 25, "{during}");
    assert!(world.run_until_delivered(56, millis(150)));
    finish(&mut world);
    let after = world.total_counters();
    assert!(lost > 56, "{lost}");
    assert!(after.duplicates < 56 * 5 && after.segments_resent < after.segments_sent / 20, "{after}");
}

#[test]
fn ping_pong_costs_one_datagram_each_way_and_no_allocation() {
    for rails in [1, 2] {
        let mut world = star(2, rails, 10, 1);
        ping_pong(&mut world, 8, 100);
        let sent = |world: &World| {
            world.ports().filter(|(port, _)| port.node < 2).map(|(_, of)| of.packets_sent).sum::<u64>()
        };
        let before = (sent(&world), world.allocations(0));
        ping_pong(&mut world, 8, 2000);
        assert_eq!((sent(&world) - 2000, world.allocations(0)), before, "{rails} rails");
    }
}

#[test]
fn a_lost_ping_is_recovered_in_microseconds() {
    for len in [8, 1000, 8 * KIB] {
        let mut world = star(2, 1, 10, 1);
        world.set_faults(Faults::loss(0.01));
        let times = ping_pong(&mut world, len, 10_000);
        println!("{len}: {} {} {}", times[5000], times[9990], times[9999]);
        assert!(world.drops() > 50 && times[9990] < micros(200), "{len} bytes: {}", times[9990]);
    }
}
