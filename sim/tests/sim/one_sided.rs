//! Put, get and atomics. The ledger checks every result, and every region's bytes, against a model.

use seqlane::protocol::{Access, Failure};
use seqlane::time::{NEVER, micros};
use seqlane::wire::{Refusal, Update};
use seqlane_sim::{Faults, Operation, World};

use crate::{KIB, MIB, finish, star};

fn lossy_pair(seed: u64) -> World {
    let mut world = star(2, 2, 10, seed);
    world.set_faults(Faults { duplication: 0.2, longest_hold: micros(100), ..Faults::loss(0.1) });
    world
}

fn add_one(offset: u64) -> Operation {
    Operation::Update { offset, update: Update::fetch_add(1) }
}

#[test]
fn each_atomic_is_applied_once() {
    let mut world = lossy_pair(1);
    let key = world.register(0, 1, 8, Access::ATOMIC);
    for _ in 0..2000 {
        world.operate(key, add_one(0)).unwrap();
        world.run_for(micros(5));
    }
    finish(&mut world);
    let first = world.results()[0].unwrap();
    assert!(world.results().iter().copied().eq((0..2000).map(|count| Ok(first + count))));
    assert!(world.drops() > 100 && world.total_counters().duplicates > 100);
}

#[test]
fn a_get_reads_what_a_put_wrote() {
    let mut world = lossy_pair(1);
    let key = world.register(0, 1, 6 * MIB, Access::ALL);
    for len in [0, 1, 1023, 1024, 100 * KIB, 5 * MIB] {
        world.operate(key, Operation::Put { offset: 3, len }).unwrap();
        world.operate(key, Operation::Get { offset: 0, len: len + 9 }).unwrap();
    }
    finish(&mut world);
    assert_eq!(world.results(), [Ok(0); 12]);
    assert!(world.drops() > 100);
}

#[test]
fn refused_operations_touch_nothing() {
    let mut world = lossy_pair(1);
    let [open, read_only, gone] =
        [Access::ALL, Access::GET, Access::ALL].map(|access| world.register(0, 1, 8 * KIB, access));
    world.deregister(gone);
    let cases = [
        (open, Operation::Put { offset: 1, len: 8 * KIB }, Refusal::OutOfBounds),
        (open, Operation::Get { offset: u64::MAX, len: 2 }, Refusal::OutOfBounds),
        (open, add_one(8 * KIB as u64), Refusal::OutOfBounds),
        (open, add_one(4), Refusal::Misaligned),
        (read_only, Operation::Put { offset: 0, len: 4 * KIB }, Refusal::Forbidden),
        (read_only, add_one(0), Refusal::Forbidden),
        (gone, Operation::Get { offset: 0, len: 1 }, Refusal::UnknownRegion),
    ];
    cases.iter().for_each(|&(key, operation, _)| world.operate(key, operation).unwrap());
    finish(&mut world);
    assert_eq!(world.results(), cases.map(|(.., refusal)| Err(Failure::Refused(refusal))));
}

#[test]
fn deregistration_stops_a_put_and_lets_a_get_finish() {
    let (put, get) = (Operation::Put { offset: 0, len: 8 * MIB }, Operation::Get { offset: 0, len: 8 * MIB });
    for (operation, result) in [(put, Err(Refusal::UnknownRegion.into())), (get, Ok(0))] {
        let mut world = lossy_pair(1);
        let key = world.register(0, 1, 8 * MIB, Access::ALL);
        world.operate(key, operation).unwrap();
        while world.total_counters().bytes_received < 2 * MIB as u64 {
            assert!(world.step(NEVER));
        }
        world.deregister(key);
        finish(&mut world);
        assert_eq!(world.results(), [result]);
    }
}
