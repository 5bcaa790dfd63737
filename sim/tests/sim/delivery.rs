//! Once, whole and in order, whatever the network does to packets.

use seqlane::time::{micros, millis};
use seqlane::wire::PacketNumber;
use seqlane_sim::{Cable, Faults, HostSpec, Mode, Net, World};

use crate::{KIB, MIB, finish, star};

const MODES: [Mode; 3] = [Mode::Copied, Mode::Lent, Mode::Queued];

fn rough(loss: f64) -> Faults {
    Faults { loss, duplication: 0.05, reordering: 0.05, longest_hold: micros(200), ..Faults::default() }
}

#[test]
fn every_size_up_to_three_packets_arrives() {
    for (seed, mode) in (0..).zip(MODES) {
        let mut world = star(2, 1, 10, seed);
        world.set_faults(rough(0.05));
        for len in 0..4500 {
            world.send(0, 1, len, mode).unwrap();
            world.run_for((len as u64 % 7) * micros(5));
        }
        finish(&mut world);
        assert_eq!(world.deliveries().len(), 4500);
        assert!(world.drops() > 100);
        assert!(world.total_counters().duplicates > 100);
    }
}

#[test]
fn sizes_around_every_power_of_two_arrive_both_ways() {
    for (seed, loss) in (0..).zip([0.0, 0.01, 0.1]) {
        for (rails, mode) in [1, 2, 1].into_iter().zip(MODES) {
            let mut world = star(2, rails, 10, seed);
            world.set_faults(rough(loss));
            for len in (0..=22).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]) {
                world.send(0, 1, len, mode).unwrap();
                world.send(1, 0, len, mode).unwrap();
                world.run_for(micros(300));
            }
            finish(&mut world);
            assert_eq!(world.deliveries().len(), 2 * 3 * 23);
            assert!(loss == 0.0 || world.drops() > 100);
        }
    }
}

#[test]
fn a_message_of_many_windows_arrives() {
    let mut world = star(2, 1, 25, 1);
    world.set_faults(rough(0.01));
    world.send(0, 1, 64 * MIB + 1, Mode::Lent).unwrap();
    finish(&mut world);
    assert_eq!(world.deliveries().len(), 1);
    assert!(world.drops() > 100);
    assert!(world.peak_heap(0) < MIB, "a lent send held {} bytes", world.peak_heap(0));
}

#[test]
fn segment_numbers_cross_their_wrap_amid_loss() {
    for seed in 0..200 {
        let mut world = star(2, 1, 10, seed);
        world.set_faults(rough(0.1));
        for _ in 0..40 {
            world.send(0, 1, 5 * KIB, Mode::Copied).unwrap();
        }
        finish(&mut world);
        assert_eq!(world.deliveries().len(), 40);
        assert!(PacketNumber::FIRST.0 <= u32::MAX.into());
        assert!(PacketNumber::FIRST.0 + world.counters(0, 0).segments_sent > u64::from(u32::MAX) + 64);
        assert!(world.drops() > 0);
    }
}

#[test]
fn the_checksum_catches_flipped_bits() {
    let spec = HostSpec { checksum: true, ..HostSpec::default() };
    let mut world = World::new(&Net::star(2, 1, Cable::gigabits(10)), spec, 1);
    world.set_faults(Faults { corruption: 0.05, ..Faults::default() });
    world.send(0, 1, 4 * MIB, Mode::Lent).unwrap();
    finish(&mut world);
    assert_eq!(world.deliveries().len(), 1);
    assert!(world.total_counters().dropped_checksum > 100);
}

#[test]
fn the_ledger_notices_damage_that_no_checksum_caught() {
    let mut world = star(2, 1, 10, 1);
    world.send(0, 1, 100 * KIB, Mode::Lent).unwrap();
    world.run_for(millis(1));
    world.faults(world.port(1, 0)).corruption = 0.2;
    world.send(0, 1, 20 * KIB, Mode::Lent).unwrap();
    let violation = world.settle(crate::PATIENCE).unwrap_err();
    assert!(violation.0.contains("did not send"), "{violation}");
}

#[test]
fn a_peer_talks_to_itself() {
    for rails in [1, 2] {
        let mut world = star(2, rails, 10, 1);
        world.set_faults(rough(0.05));
        for len in [0, 1, 5000, MIB] {
            world.send(0, 0, len, Mode::Lent).unwrap();
        }
        finish(&mut world);
        assert_eq!(world.deliveries().len(), 4);
        assert!(world.drops() > 0);
        world.send(0, 0, 100, Mode::Copied).unwrap();
        world.close(0);
        world.settle(2 * crate::PATIENCE).unwrap();
        assert_eq!((world.deliveries().len(), world.exit_status(0)), (5, Some(true)));
    }
}
