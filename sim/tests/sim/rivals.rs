//! Our congestion controller beside CUBIC, and on a path whose marks mean nothing.

use seqlane::time::{Duration, micros, millis, seconds};
use seqlane_sim::{Cable, Cubic, Faults, HostSpec, Mode, Net, World};

use crate::{MIB, transfer};

const SPEC: fn() -> HostSpec = || HostSpec { socket_buffer: 8 * MIB, ..HostSpec::default() };

/// Host 0 is ours and host 2 obeys CUBIC. They send through one cable, and `first` has it alone for a tenth of `time`.
/// Returns our share of what passed in the last half of `time`.
fn share_beside_cubic(cable: Cable, first: usize, time: Duration) -> f64 {
    let spec_of = |host| {
        if host == 2 {
            HostSpec { controller: Some(Cubic::boxed), source_ports: 1, ..SPEC() }
        } else {
            SPEC()
        }
    };
    let mut world = World::with_hosts(&Net::bond(2, Cable::gigabits(25), &[cable]), spec_of, 1);
    let mebibytes = (cable.bits_per_second as f64 * time.as_secs_f64()) as usize / 8 / MIB;
    let received = [(first, time / 10), (2 - first, time * 4 / 10), (first, time / 2)].map(|(from, time)| {
        (0..mebibytes).for_each(|_| world.send(from, from + 1, MIB, Mode::Lent).unwrap());
        world.run_for(time);
        [1, 3].map(|host| world.counters(host, 0).bytes_received as f64)
    });
    let [ours, cubics] = [0, 1].map(|sender| received[2][sender] - received[1][sender]);
    let used = 8.0 * (ours + cubics) / (time / 2).as_secs_f64() / cable.bits_per_second as f64;
    let share = ours / (ours + cubics);
    println!(
        "{} bit/s, {} bytes, host {first} first: {share:.2} of {used:.2}",
        cable.bits_per_second, cable.queue_bytes
    );
    assert!(world.drops() > 0 && used > 0.85);
    share
}

/// Neither gets less than a quarter. In these short runs, two that obey CUBIC may get only a third.
#[test]
fn a_bottleneck_is_shared_fairly_with_cubic() {
    let cases = [
        (1, 64, seconds(1)),
        (1, 256, seconds(2)),
        (1, 1024, seconds(8)),
        (10, 128, millis(200)),
        (10, 1024, millis(400)),
    ];
    let shares = cases.map(|(rate, kibibytes, time)| {
        let cable = Cable { queue_bytes: kibibytes << 10, delay: micros(10), ..Cable::gigabits(rate) };
        [0, 2].map(|first| share_beside_cubic(cable, first, time))
    });
    assert!(shares.as_flattened().iter().all(|share| (0.25..0.75).contains(share)), "{shares:.2?}");
}

#[test]
fn a_path_that_marks_every_packet_keeps_its_speed() {
    for (rate, delay) in [(1, 1), (25, 1), (10, 50)] {
        let [plain, marking] = [false, true].map(|marks_ect| {
            let cable = Cable { delay: micros(delay), ..Cable::gigabits(rate) };
            let mut world = World::new(&Net::star(2, 1, cable), SPEC(), 1);
            world.set_faults(Faults { marks_ect, ..Faults::default() });
            let goodput = transfer(&mut world, 64 * MIB);
            let counters = world.total_counters();
            assert_eq!(counters.ecn_marks > counters.segments_sent / 10 * 9, marks_ect, "{counters}");
            goodput
        });
        println!("{rate} Gbit/s: {marking:.2} of {plain:.2}");
        assert!(marking > 0.9 * plain);
    }
}
