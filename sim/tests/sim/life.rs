//! Outages, firewalls, deaths and closes.

use seqlane::protocol::Failure;
use seqlane::time::{Duration, NEVER, micros, millis, seconds};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, Operation, World};

use crate::{KIB, MIB, PATIENCE, finish, star, transfer};

/// Runs until host 0 gives up on host 1, which must be at its `peer_timeout`. Returns the report.
#[track_caller]
fn report_of_failure(world: &mut World) -> String {
    let deadline = world.now() + HostSpec::default().peer_timeout.unwrap();
    world.settle(PATIENCE).unwrap();
    let ending = world.endings().iter().find(|ending| ending.host == 0).expect("the failure is reported");
    assert_eq!(ending.failure, Failure::Unreachable);
    assert!(
        (ending.at - deadline).max(deadline - ending.at) < millis(10),
        "{} from the deadline",
        (ending.at - deadline).max(deadline - ending.at)
    );
    for name in ["rank 0 on host0", "rank 1 on host1", "10.0.0.0:7000 -> 10.0.0.1:7000"] {
        assert!(ending.report.contains(name), "{}", ending.report);
    }
    ending.report.clone()
}

#[test]
fn blocked_udp_fails_in_time_and_names_the_firewall() {
    for blocked in [&[0][..], &[1], &[0, 1]] {
        let mut world = star(2, 1, 10, 1);
        blocked.iter().for_each(|&host| world.faults(world.port(host, 0)).loss = 1.0);
        world.send(0, 1, 100, Mode::Copied).unwrap();
        world.send(1, 0, 100, Mode::Copied).unwrap();
        let report = report_of_failure(&mut world);
        assert!(report.contains("firewall"), "{report}");
        assert_eq!(report.contains("Its packets arrive here"), blocked == [1], "{report}");
        assert_eq!(world.warnings(0).len(), 1);
        assert_eq!(world.send(0, 1, 1, Mode::Copied), Err(Failure::Unreachable));
    }
}

#[test]
fn a_path_that_passes_only_probes_fails_and_says_so() {
    let mut world = star(2, 1, 10, 1);
    world.faults(world.port(1, 0)).black_hole_above = Some(300);
    world.send(0, 1, MIB, Mode::Lent).unwrap();
    let report = report_of_failure(&mut world);
    assert!(report.contains("larger UDP packets"), "{report}");
    assert!(world.drops() < 20_000, "{} packets were thrown at the path", world.drops());
}

#[test]
fn a_killed_peer_fails_the_pending_sends() {
    let mut world = star(2, 1, 10, 1);
    world.send(0, 1, 16 * MIB, Mode::Lent).unwrap();
    world.run_for(millis(1));
    world.kill(1);
    assert!(report_of_failure(&mut world).contains("stopped answering"));
}

#[test]
fn a_check_misses_a_dead_peer_with_nothing_in_flight() {
    let mut world = star(2, 1, 10, 1);
    world.check_on(0, 1).unwrap();
    world.run_for(PATIENCE);
    assert_eq!(world.endings(), []);
    world.kill(1);
    world.check_on(0, 1).unwrap();
    world.settle(seconds(11)).unwrap();
    assert_eq!(world.endings().len(), 1);
}

#[test]
fn an_outage_of_three_seconds_loses_nothing() {
    let mut world = star(2, 1, 10, 1);
    world.send(0, 1, 16 * MIB, Mode::Lent).unwrap();
    world.send(1, 0, 16 * MIB, Mode::Lent).unwrap();
    world.run_for(millis(3));
    world.set_cable(world.port(1, 0), false);
    world.run_for(seconds(3));
    world.set_cable(world.port(1, 0), true);
    assert!(world.run_until_delivered(2, millis(300)));
    finish(&mut world);
    assert!(world.drops() > 0);
}

#[test]
fn without_a_timeout_an_outage_may_last() {
    let spec = HostSpec { peer_timeout: None, ..HostSpec::default() };
    let mut world = World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, 1);
    world.set_cable(world.port(1, 0), false);
    world.send(0, 1, MIB, Mode::Lent).unwrap();
    world.run_for(seconds(3600));
    world.set_cable(world.port(1, 0), true);
    finish(&mut world);
    assert_eq!((world.deliveries().len(), world.warnings(0).len()), (1, 1));
}

#[test]
fn neither_a_computing_peer_nor_our_own_pause_is_a_death() {
    let mut world = star(2, 1, 10, 1);
    world.compute(1, seconds(30));
    (0..100).for_each(|_| world.send(0, 1, 256 * KIB, Mode::Lent).unwrap());
    finish(&mut world);
    assert_eq!(world.warnings(0), [""; 0]);

    world.send(0, 1, 16 * MIB, Mode::Lent).unwrap();
    world.run_for(millis(1));
    world.pause(0, seconds(30));
    world.pause(1, seconds(31));
    finish(&mut world);
    assert_eq!(world.deliveries().len(), 101);
}

#[test]
fn a_short_timeout_takes_neither_an_idle_peer_nor_our_own_pause_for_a_death() {
    for timeout in [20, 100, 200, 500].map(millis) {
        let spec = HostSpec { peer_timeout: Some(timeout), ..HostSpec::default() };
        let mut world = World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, 1);
        transfer(&mut world, MIB);
        world.run_for(seconds(2));
        world.send(0, 1, 16 * MIB, Mode::Lent).unwrap();
        world.run_for(millis(1));
        world.pause(0, seconds(2));
        world.pause(1, seconds(2) + timeout / 4);
        finish(&mut world);
        assert_eq!((world.endings(), world.deliveries().len()), (&[][..], 2), "{timeout}");
    }
}

#[test]
fn a_paused_peer_is_sent_nothing_twice() {
    for rails in [1, 2] {
        let mut world = star(2, rails, 10, 1);
        transfer(&mut world, MIB);
        world.send(0, 1, 16 * MIB, Mode::Lent).unwrap();
        world.run_for(millis(1));
        world.pause(1, millis(500));
        finish(&mut world);
        let counters = world.total_counters();
        assert_eq!((counters.segments_resent, counters.path_failures), (0, 0), "{counters}");
    }
}

#[test]
fn hosts_that_send_and_close_at_once_lose_nothing() {
    let mut slowest = Duration::ZERO;
    for seed in 0..300 {
        let mut world = star(2, 1 + seed as u8 % 2, 10, seed);
        world.set_faults(Faults::loss(0.1));
        let start = world.now();
        world.send(0, 1, 20 * KIB, Mode::Copied).unwrap();
        world.close(0);
        assert!(world.run_until_delivered(1, seconds(1)));
        world.close(1);
        while world.exit_status(0).and(world.exit_status(1)).is_none() {
            assert!(world.step(NEVER));
        }
        slowest = slowest.max(world.now() - start);
        world.settle(PATIENCE).unwrap();
        assert_eq!((world.exit_status(0), world.exit_status(1)), (Some(true), Some(true)), "seed {seed}");
        assert!(
            world.endings().iter().all(|ending| ending.report.contains("has closed")),
            "{:?}",
            world.endings()
        );
    }
    assert!(slowest < millis(100), "{slowest}");
}

#[test]
fn a_send_to_a_peer_that_closed_first_is_reported() {
    let mut world = star(2, 1, 10, 1);
    world.send(0, 1, 16 * MIB, Mode::Lent).unwrap();
    world.run_for(micros(500));
    world.close(1);
    world.settle(PATIENCE).unwrap();
    assert_eq!(
        world.endings()[0].report,
        "rank 1 on host1 closed before it had taken all that rank 0 on host0 sent to it"
    );
    assert_eq!(world.deliveries(), []);
}

#[test]
fn a_removed_peer_gets_what_was_queued_and_can_come_back() {
    let mut world = star(2, 1, 10, 1);
    world.set_faults(Faults::loss(0.1));
    world.send(0, 1, MIB, Mode::Lent).unwrap();
    world.remove_peer(0, 1).unwrap();
    finish(&mut world);
    world.send(1, 0, MIB, Mode::Lent).unwrap();
    world.send(0, 1, MIB, Mode::Lent).unwrap();
    finish(&mut world);
    assert_eq!(world.deliveries().len(), 3);
}

#[test]
fn a_stopped_peer_does_not_owe_what_is_only_read_ahead() {
    let spec = HostSpec { keeps_silent_peers: true, ..HostSpec::default() };
    let mut world = World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, 1);
    let key = world.offer(0, 1, MIB).unwrap();
    world.run_for(millis(10));
    world.pause(1, seconds(200));
    world.compute(0, seconds(199));
    world.run_for(seconds(199));
    world.operate(key, Operation::Get { offset: 0, len: MIB }).unwrap();
    finish(&mut world);
    assert_eq!((world.endings(), world.results()), (&[][..], &[Ok(0)][..]));
    assert!(world.counters(0, 0).bytes_read_ahead > 0);
}

#[test]
fn a_silent_peer_that_is_owed_nothing_can_be_kept() {
    let spec = HostSpec { keeps_silent_peers: true, ..HostSpec::default() };
    let mut world = World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, 1);
    transfer(&mut world, MIB);
    world.run_for(millis(1));
    world.pause(1, seconds(600));
    world.run_for(seconds(598));
    let probes = world.counters(0, 0).probes_sent;
    assert!(probes < 250, "{probes}");
    // The count starts over for a message, which is then in time.
    transfer(&mut world, MIB);
    assert_eq!((world.endings(), world.warnings(0).len()), (&[][..], 1));
    assert!(world.warnings(0)[0].contains("no error yet"), "{}", world.warnings(0)[0]);

    world.run_for(millis(1));
    world.kill(1);
    world.run_for(PATIENCE);
    assert_eq!(world.endings(), []);
    world.send(0, 1, 1, Mode::Copied).unwrap();
    assert!(report_of_failure(&mut world).contains("stopped answering"));
}
