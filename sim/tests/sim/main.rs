//! The protocol's tests, on the simulator's virtual clock. Every run is seeded and bounded.

mod bonds;
mod bulk;
mod congestion;
mod credit;
mod crowds;
mod delay;
mod delivery;
mod engine;
mod features;
mod life;
mod net_files;
mod one_sided;
mod paths;
mod pushes;
mod resources;
mod rivals;
mod schedules;
mod sealing;
mod tcp;
mod traffic;

use seqlane::time::{Duration, seconds};
use seqlane_sim::{Cable, HostSpec, Mode, Net, World};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PATIENCE: Duration = seconds(60);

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
    (8 * len) as f64 / (world.now() - start).as_nanos() as f64
}

/// Hosts 0 and 1 take turns. Returns the one-way times, sorted.
fn ping_pong(world: &mut World, len: usize, messages: usize) -> Vec<Duration> {
    let first = world.deliveries().len();
    for turn in 0..messages {
        world.send(turn % 2, 1 - turn % 2, len, Mode::Copied).unwrap();
        assert!(world.run_until_delivered(first + turn + 1, PATIENCE));
    }
    let mut times: Vec<_> =
        world.deliveries()[first..].iter().map(|message| message.at - message.sent_at).collect();
    times.sort_unstable();
    times
}
