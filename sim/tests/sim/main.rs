//! The protocol's tests, on the simulator's virtual clock. Every run is seeded and bounded.

mod delivery;

use seqlane::protocol::time::{Nanos, SECOND};
use seqlane_sim::{HostSpec, Link, Net, World};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PATIENCE: Nanos = 60 * SECOND;

fn star(hosts: u8, rails: u8, gigabits: u64, seed: u64) -> World {
    World::new(&Net::star(hosts, rails, Link::gigabits(gigabits)), HostSpec::default(), seed)
}

/// Runs to the end, which must keep the promise and report no failure.
#[track_caller]
fn finish(world: &mut World) {
    world.settle(PATIENCE).unwrap();
    assert_eq!(world.endings(), []);
}
