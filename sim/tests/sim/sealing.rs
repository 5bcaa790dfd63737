//! Hosts with a key. Under tampering they are in the fault schedules.

use seqlane::link::LinkKinds;
use seqlane::protocol::Failure;
use seqlane::seal::USES_OF_A_KEY;
use seqlane::time::{micros, millis, seconds};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, Sealing, World};

use crate::{MIB, PATIENCE, finish, ping_pong, transfer};

fn pair(links: LinkKinds, uses_of_a_key: u32) -> World {
    let spec = HostSpec { links, sealing: Some(Sealing { secret: 1, uses_of_a_key }), ..HostSpec::default() };
    World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, 1)
}

#[test]
fn keys_change_with_no_pause_on_either_link() {
    for links in [LinkKinds::UDP, LinkKinds::TCP] {
        let [(usual, usual_keys), (tiny, tiny_keys)] = [USES_OF_A_KEY, 3].map(|uses| {
            let mut world = pair(links, uses);
            let figures = (transfer(&mut world, 4 * MIB), ping_pong(&mut world, 8, 100));
            finish(&mut world);
            let counters = world.total_counters();
            assert_eq!(
                [counters.segments_resent, counters.dropped_unauthentic, counters.dropped_replayed],
                [0; 3]
            );
            (figures, world.keys_used(0))
        });
        assert_eq!(usual, tiny);
        assert!(usual_keys == 1 && tiny_keys > 90, "{usual_keys} and {tiny_keys} keys");
    }
}

#[test]
fn an_overtaken_packet_of_the_last_key_still_counts() {
    let mut world = pair(LinkKinds::UDP, 100);
    world.set_faults(Faults { reordering: 0.3, longest_hold: micros(20), ..Faults::default() });
    transfer(&mut world, 4 * MIB);
    finish(&mut world);
    assert!(world.keys_used(0) > 20);
    assert_eq!(world.total_counters().dropped_replayed, 0);
}

#[test]
fn every_copy_is_counted_as_a_replay_and_never_reaches_the_protocol() {
    let mut world = pair(LinkKinds::UDP, USES_OF_A_KEY);
    world.set_faults(Faults { duplication: 1.0, longest_hold: millis(100), ..Faults::default() });
    ping_pong(&mut world, 100, 200);
    world.run_for(millis(200));
    let (counters, sent) =
        (world.total_counters(), [0, 1].map(|host| world.port_counters(world.port(host, 0)).packets_sent));
    assert_eq!(counters.dropped_replayed, sent[0] + sent[1]);
    finish(&mut world);
}

#[test]
fn a_damaged_record_ends_its_connection_and_nothing_else() {
    let mut world = pair(LinkKinds::TCP, USES_OF_A_KEY);
    world.set_faults(Faults { tampering: 0.002, ..Faults::default() });
    transfer(&mut world, 4 * MIB);
    finish(&mut world);
    let counters = world.total_counters();
    assert!(
        counters.dropped_unauthentic > 2 && counters.tcp_connections > 2 * counters.dropped_unauthentic,
        "{counters}"
    );
}

#[test]
fn a_damaged_close_is_sent_again_with_the_last_receipt() {
    for (tampering, most) in [(0.0, millis(1)), (1.0, millis(500))] {
        let mut world = pair(LinkKinds::TCP, USES_OF_A_KEY);
        ping_pong(&mut world, 8, 3);
        world.faults(world.port(0, 0)).tampering = tampering;
        world.close(1);
        world.run_for(most / 10);
        world.set_faults(Faults::default());
        world.run_for(most);
        assert_eq!(world.exit_status(1), Some(true));
        world.settle(PATIENCE).unwrap();
        assert_eq!(
            world.endings().iter().map(|ending| ending.failure).collect::<Vec<_>>(),
            [Failure::PeerClosed]
        );
        assert_eq!(
            (world.counters(0, 0).dropped_unauthentic > 0, world.warnings(0)),
            (tampering > 0.0, vec![])
        );
    }
}

#[test]
fn a_caller_that_never_answers_is_not_waited_for() {
    let mut world = pair(LinkKinds::TCP, USES_OF_A_KEY);
    world.send(0, 1, 8, Mode::Copied).unwrap();
    while world.counters(1, 0).tcp_connections == 0 {
        assert!(world.step(world.now() + seconds(1)));
    }
    // To host 1 that is the same as a stranger who has kept the Hello.
    world.pause(0, seconds(3));
    world.send(1, 0, 8, Mode::Copied).unwrap();
    world.run_for(seconds(5));
    assert_eq!(world.counters(1, 0).tcp_connections, 2);
    finish(&mut world);
}

#[test]
fn refused_connections_are_no_sign_of_an_exit() {
    let mut world = pair(LinkKinds::BOTH, USES_OF_A_KEY);
    transfer(&mut world, 4 * MIB);
    world.set_faults(Faults { drops_udp: true, tcp: seqlane_sim::Firewall::Refuses, ..Faults::default() });
    world.send(0, 1, 100, Mode::Copied).unwrap();
    world.run_for(seconds(5));
    world.set_faults(Faults::default());
    finish(&mut world);
    assert_eq!(world.deliveries().len(), 2);
}

#[test]
fn a_peer_without_the_same_key_is_refused_by_name() {
    let secrets = [Some(1), Some(2), None];
    let spec = |host: usize| HostSpec {
        sealing: secrets[host].map(|secret| Sealing { secret, uses_of_a_key: USES_OF_A_KEY }),
        ..HostSpec::default()
    };
    let world = World::with_hosts(&Net::star(3, 1, Cable::gigabits(10)), spec, 1);
    for (from, to, cause) in [
        (0, 1, "rank 1 on host1 has another key than rank 0 on host0"),
        (0, 2, "rank 2 on host2 has no key, and rank 0 on host0 sends nothing unencrypted"),
        (2, 0, "rank 2 on host2 has no key, and rank 0 on host0 accepts nothing unencrypted"),
    ] {
        let (_, engine, _) = world.open_engine(from, |platform| platform);
        let error = engine.add_peer(&world.address(to).to_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(cause), "{error}");
    }
}
