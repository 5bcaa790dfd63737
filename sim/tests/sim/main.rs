//! The protocol's tests, on the simulator's virtual clock. Every run is seeded and bounded.

mod bulk;
mod congestion;
mod crowds;
mod delivery;
mod engine;
mod features;
mod life;
mod net_files;
mod one_sided;
mod paths;
mod resources;
mod schedules;
mod traffic;

use seqlane::protocol::time::{Nanos, SECOND};
use seqlane_sim::{Cable, HostSpec, Mode, Net, World};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PATIENCE: Nanos = 60 * SECOND;

fn star(hosts: u8, rails: u8, gigabits: u64, seed: u64) -> World {
    World::new(&Net::star(hosts, rails, Cable::gigabits(gigabits)), HostSpec::default(), seed)
}

/// Runs to the end, which must keep the promise and report no failure.
#[track_caller]
fn finish(world: &mut World) {
    world.settle(PATIENCE).unwrap();
    assert_eq!(world.endings(), []);
}

/// Sends `len` bytes from host 0 to host 1, and returns the goodput in Gbit/s.
#[track_caller]
fn transfer(world: &mut World, len: usize) -> f64 {
    let (start, count) = (world.now(), world.deliveries().len());
    world.send(0, 1, len, Mode::Lent).unwrap();
    assert!(world.run_until_delivered(count + 1, PATIENCE));
    (8 * len) as f64 / (world.now() - start) as f64
}
