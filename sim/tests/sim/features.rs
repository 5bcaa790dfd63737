//! Networks that drop what TCP does not depend on: ECN-capable packets, and runs that the kernel should cut up.

use seqlane::time::{Duration, millis, seconds};
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, World};

use crate::{KIB, MIB, finish, star, transfer};

fn broken_networks() -> [(Faults, &'static [&'static str]); 5] {
    let clean = Faults::default();
    [
        (Faults { drops_ect: true, ..clean }, &["`ecn`"]),
        (Faults { longest_run: Some(1600), ..clean }, &["without GSO"]),
        (Faults { longest_run: Some(9000), ..clean }, &["without GSO"]),
        (Faults { longest_run: Some(1600), loss: 0.02, ..clean }, &["without GSO"]),
        (Faults { drops_ect: true, longest_run: Some(1600), ..clean }, &["`ecn`", "without GSO"]),
    ]
}

#[track_caller]
fn assert_warns_of(world: &World, host: usize, settings: &[&str]) {
    let warnings = world.warnings(host);
    let is_named = |setting: &&str| warnings.iter().any(|warning| warning.contains(setting));
    assert!(warnings.len() == settings.len() && settings.iter().all(is_named), "{settings:?}: {warnings:?}");
}

#[test]
fn a_failing_feature_is_dropped_with_one_warning_at_the_start_or_later() {
    for (seed, (faults, settings)) in (0..).zip(broken_networks()) {
        for worked_before in [false, true] {
            let mut world = star(2, 1, 10, seed);
            if worked_before {
                transfer(&mut world, 4 * MIB);
            }
            world.set_faults(faults);
            let goodput = transfer(&mut world, 64 * MIB);
            finish(&mut world);
            assert!(world.drops() > 10 && goodput > 7.0, "{faults:?}: {goodput} Gbit/s");
            assert_warns_of(&world, 0, settings);
            assert_warns_of(&world, 1, &[]);
        }
    }
}

#[test]
fn many_paths_bring_one_warning() {
    for (faults, settings) in broken_networks() {
        let mut world = star(8, 1, 10, 1);
        world.set_faults(faults);
        for (from, to) in (0..64).map(|pair| (pair / 8, pair % 8)).filter(|(from, to)| from != to) {
            world.send(from, to, 2 * MIB, Mode::Lent).unwrap();
        }
        assert!(world.run_until_delivered(56, seconds(1)), "{faults:?}");
        finish(&mut world);
        (0..8).for_each(|host| assert_warns_of(&world, host, settings));
    }
}

#[test]
fn small_messages_get_through_where_one_direction_drops_ecn() {
    let mut world = star(2, 1, 10, 1);
    world.faults(world.port(1, 0)).drops_ect = true;
    for turn in 0..200 {
        world.send(turn % 2, 1 - turn % 2, 8, Mode::Copied).unwrap();
        assert!(world.run_until_delivered(turn + 1, millis(10)));
    }
    assert_warns_of(&world, 0, &["`ecn`"]);
    assert_warns_of(&world, 1, &[]);
}

#[test]
fn loss_congestion_and_a_small_mtu_are_not_blamed_on_a_feature() {
    let cable = Cable { queue_bytes: 16 << 10, ..Cable::gigabits(1) };
    for seed in 0..8 {
        let mut world = World::new(&Net::star(8, 1, cable), HostSpec::default(), seed);
        world.set_faults(Faults::loss(0.03 * seed as f64));
        for round in 0..40 {
            (1..8).for_each(|from| world.send(from, 0, 3 * KIB * round, Mode::Lent).unwrap());
            world.run_for(millis(3));
            world.faults(world.port(0, 0)).black_hole_above = (round > 20).then_some(1000);
        }
        finish(&mut world);
        let mut warnings = (0..8).flat_map(|host| world.warnings(host));
        assert!(world.drops() > 100 && warnings.all(|warning| warning.contains("MTU")), "seed {seed}");
    }
}

#[test]
fn a_dropped_feature_comes_back_when_the_network_is_mended() {
    let cable = Cable { ecn_bytes: Some(0), ..Cable::gigabits(10) };
    let mut world = World::new(&Net::star(3, 1, cable), HostSpec::default(), 1);
    world.set_faults(Faults { drops_ect: true, ..Faults::default() });
    (0..2).for_each(|_| world.send(0, 1, MIB, Mode::Lent).unwrap());
    world.send(2, 1, MIB, Mode::Lent).unwrap();
    finish(&mut world);
    world.set_faults(Faults::default());
    let marks = [Duration::ZERO, seconds(61)].map(|pause| {
        world.run_for(pause);
        [0, 2].into_iter().for_each(|from| world.send(from, 1, MIB, Mode::Lent).unwrap());
        finish(&mut world);
        world.counters(1, 0).ecn_marks
    });
    assert!(marks[0] == 0 && marks[1] > 0, "{marks:?}");
}
