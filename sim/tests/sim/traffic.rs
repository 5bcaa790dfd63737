//! Traffic patterns and their reports.

use std::path::Path;

use seqlane::time::micros;
use seqlane_sim::{Cable, HostSpec, Net, NetFile, Pattern, Report, Script, Traffic, TrafficError, simulate};

use crate::{KIB, MIB};

fn traffic(pattern: Pattern, size: usize, rounds: usize) -> Traffic {
    Traffic { pattern, hosts: None, size, rounds }
}

fn run(net: &Net, script: &str, traffic: Traffic) -> Result<Report, TrafficError> {
    let mut faults = Script::default();
    faults.append(script, Path::new("script"), net).unwrap();
    simulate(net, &faults, &traffic, HostSpec::default(), 1, |_, _| {})
}

fn example(name: &str) -> Net {
    NetFile::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("nets").join(name)).unwrap().net
}

#[test]
fn each_pattern_sends_its_messages() {
    let cases = [
        (Pattern::Pair, 5, 1),
        (Pattern::Incast, 5, 4),
        (Pattern::AllToAll, 9, 72),
        (Pattern::Halo, 60, 360),
        (Pattern::Halo, 7, 14),
    ];
    for (pattern, hosts, flows) in cases {
        let net = Net::fat_tree(hosts, Cable::gigabits(10)).unwrap();
        let report = run(&net, "Error \"leaf0\" 1", traffic(pattern, 20 * KIB, 3)).unwrap();
        assert!(report.is_success());
        assert_eq!(
            (report.delivered, report.delivered_bytes),
            (3 * flows, (60 * KIB * flows) as u64),
            "{pattern:?}"
        );
    }
}

#[test]
fn a_run_ends_with_its_traffic() {
    let net = Net::fat_tree(8, Cable::gigabits(10)).unwrap();
    for (script, is_success) in
        [("", true), ("Wait 600\nUnlink \"host1\"", true), ("Unlink \"host1\"", false)]
    {
        let report = run(&net, script, traffic(Pattern::Incast, 4 * KIB, 2)).unwrap();
        assert!(report.is_success() == is_success && report.counters["probes_sent"] < 500, "{report}");
    }
}

#[test]
fn a_lone_message_takes_as_long_as_its_links() {
    let net = Net::star(2, 1, Cable { delay: micros(50), ..Cable::gigabits(1) });
    let latency = run(&net, "", traffic(Pattern::Pair, 400, 100)).unwrap().latency_ns.unwrap();
    // Two hops, each of 50 us and of 494 bytes on the wire, and up to 3 us in the hosts.
    assert!((107_904..111_000).contains(&latency.p50), "{latency:?}");
}

#[test]
fn the_example_script_is_survived_and_counted() {
    let script = include_str!("../../nets/two-rails.script");
    let report = run(&example("two-rails.net"), script, traffic(Pattern::Pair, 4 * MIB, 30)).unwrap();
    assert!(report.is_success(), "{report}");
    assert_eq!(report.counters["path_failures"], 1);
    for port in &report.ports {
        let is_cut = [("red", 2), ("right", 1)].contains(&(&port.node, port.port));
        assert_eq!((port.counters.link_downs, port.counters.errors > 0), (is_cut.into(), port.node == "red"));
    }
}

#[test]
fn the_example_nets_show_what_they_say() {
    let incast = run(&example("incast.net"), "", traffic(Pattern::Incast, 2 * MIB, 1)).unwrap();
    assert!(incast.is_success() && (0.85..1.0).contains(&incast.goodput_gbit), "{incast}");
    let racks = run(&example("two-racks.net"), "", traffic(Pattern::AllToAll, 4 * MIB, 1)).unwrap();
    assert!(racks.is_success() && racks.counters["ecn_marks"] > 0, "{racks}");
    assert_eq!(
        racks.warnings.iter().filter(|warning| warning.contains("only 1472 bytes")).count(),
        4,
        "{racks}"
    );
}

#[test]
fn routes_go_round_a_dead_spine() {
    let net = Net::fat_tree(8, Cable::gigabits(10)).unwrap();
    let report = run(&net, "Wait 1ms\nUnlink \"spine0\"", traffic(Pattern::AllToAll, 256 * KIB, 2)).unwrap();
    assert!(report.is_success() && report.counters["segments_resent"] > 0, "{report}");
}

#[test]
fn a_cut_off_host_is_a_reported_failure() {
    let report = run(&example("incast.net"), "Unlink \"node3\"", traffic(Pattern::Incast, KIB, 2)).unwrap();
    assert_eq!((report.is_success(), report.delivered, report.messages), (false, 12, 14));
    assert!(
        report.to_string().contains("failure    rank 3 on node3 cannot reach rank 0 on node0"),
        "{report}"
    );
}

#[test]
fn impossible_runs_are_refused() {
    let net = Net::fat_tree(2048, Cable::gigabits(10)).unwrap();
    assert_eq!((net.hosts(), net.switches()), (2048, 96));
    let refusal = |traffic| run(&net, "", traffic).unwrap_err();
    for (pattern, size, rounds) in
        [(Pattern::AllToAll, 1, 1), (Pattern::Pair, usize::MAX, 1), (Pattern::Pair, 0, usize::MAX)]
    {
        assert!(matches!(refusal(traffic(pattern, size, rounds)), TrafficError::TooLarge(_)));
    }
    assert_eq!(refusal(traffic(Pattern::Pair, 1, 0)), TrafficError::NoRounds);
    let too_many = Traffic { hosts: Some(2049), ..traffic(Pattern::Pair, 1, 1) };
    assert_eq!(refusal(too_many), TrafficError::Hosts { wanted: 2049, available: 2048 });
}

fn on_the_large_fat_tree(traffic: Traffic) -> Report {
    let report = run(&Net::fat_tree(2048, Cable::gigabits(10)).unwrap(), "", traffic).unwrap();
    println!("{report}");
    assert!(report.is_success());
    report
}

#[test]
#[ignore = "takes about ten seconds"]
fn large_fat_tree_incast() {
    let report =
        on_the_large_fat_tree(Traffic { hosts: Some(1001), ..traffic(Pattern::Incast, 64 * KIB, 16) });
    assert!(report.goodput_gbit > 8.5);
}

#[test]
#[ignore = "takes about a minute"]
fn large_fat_tree_halo() {
    let report = on_the_large_fat_tree(traffic(Pattern::Halo, 64 * KIB, 5));
    assert!(report.goodput_gbit > 2048.0 * 4.0);
}
