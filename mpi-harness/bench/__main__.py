"""Measures seqlane beside its peers on a virtual network, and writes results.md and its charts."""

import argparse
import os
import platform
import re
import sys
from pathlib import Path

from harness import user
from harness.paths import BUILD, open_mpi_tool
from harness.process import run
from harness.testbed import NamespacesUnavailableError

from . import application_chart, applications, chart, comparison, encryption, message_times
from .contenders import SEQLANE, peers, under_mpich
from .measurements import MEASUREMENTS
from .report import Runner

SWEEP_SIZES = [8, 64, 512, 4096, 32768, 262144, 1048576]
GROUPS = {
    "applications": [f"apps_{network}" for network in applications.NETWORKS],
    "sweep": ["sizes", "losses"],
    "times": [f"times_{profile}" for profile in message_times.PROFILES],
    "targets": list(comparison.TARGETS),
    "properties": [name for name in MEASUREMENTS if not name.startswith("mpich")],
    "encryption": ["encryption"],
    "mpich": [
        *comparison.MPICH_TARGETS,
        "mpich_bundle",
        *(f"mpich_times_{profile}" for profile in message_times.PROFILES),
        *(f"mpich_apps_{network}" for network in applications.NETWORKS),
    ],
}
GROUPS["all"] = [name for names in GROUPS.values() for name in names]


def parse_arguments() -> argparse.Namespace:
    groups = "\n".join(f"  {group:14}{' '.join(names)}" for group, names in GROUPS.items() if group != "all")
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        description=__doc__,
        epilog=f"A NAME is `all`, a group, or a member of one:\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    default = ["applications", "times", "sweep", "bundle", "loaded_latency", "encryption"]
    parser.add_argument("names", nargs="*", metavar="NAME", default=default, help=f"(default: {' '.join(default)})")
    programs = list(applications.APPLICATIONS)
    parser.add_argument("--only", nargs="+", default=programs, choices=programs, help="which applications to run")
    parser.add_argument("--rounds", type=int, default=1, help="times to start each job (default: 1)")
    parser.add_argument("--peers", default="", metavar="TEXT", help="only the peers whose name contains TEXT")
    parser.add_argument("--sizes", type=int, nargs="+", default=[], metavar="BYTES", help="for the sweep and the times")
    parser.add_argument(
        "--losses", type=float, nargs="+", default=[0, 0.1, 1, 5], metavar="PERCENT", help="for the sweep"
    )
    parser.add_argument("--out", type=Path, default=BUILD / "bench", metavar="FOLDER", help="(default: build/bench)")
    args = parser.parse_args()
    args.names = list(dict.fromkeys(name for given in args.names for name in GROUPS.get(given, [given])))
    if unknown := [name for name in args.names if name not in GROUPS["all"]]:
        parser.error(f"there is no measurement {unknown[0]!r}; --help lists them")
    if not any(args.peers in peer.name for peer in peers()):
        parser.error(f"no peer's name contains {args.peers!r}: {', '.join(peer.name for peer in peers())}")
    if args.rounds < 1:
        parser.error("--rounds is at least 1")
    if not all(0 < size <= 16 << 20 for size in args.sizes):
        parser.error("--sizes are from 1 byte to 16 MiB")
    if not all(0 <= loss <= 50 for loss in args.losses):
        parser.error("--losses are from 0 to 50 percent")
    return args


def describe_machine(rounds: int) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    open_mpi = run(open_mpi_tool("ompi_info"), "--version").stdout.splitlines()[0]
    return (
        f"Virtual network on one machine: {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()}, Linux {platform.release().split('-')[0]}, {open_mpi}. "
        + ("One round." if rounds == 1 else f"{rounds} rounds.")
    )


def main() -> int:
    args = parse_arguments()
    contenders = [*(peer for peer in peers() if args.peers in peer.name), SEQLANE]
    runner = Runner(args.rounds)
    machine = describe_machine(args.rounds)
    sections = [f"# seqlane benchmarks\n\n{machine} `advantage` is seqlane over the best peer: above 1 is better.\n"]
    sweeps, outcomes = [], []
    args.out.mkdir(parents=True, exist_ok=True)
    results = args.out / "results.md"

    for done, name in enumerate(args.names):
        print(f"== {name} ({done + 1} of {len(args.names)})", file=sys.stderr)
        with user.ordinary():
            if name in MEASUREMENTS:
                sections.append(MEASUREMENTS[name].report(runner))
            elif name == "encryption":
                sections.append(encryption.report(runner, args.only))
            elif "apps_" in name:
                mpi, _, network = name.partition("apps_")
                outcome = applications.measure(runner, applications.NETWORKS[network], bool(mpi), args.only)
                sections.append(outcome.report())
                outcomes += [] if mpi else [outcome]
            elif "times_" in name:
                mpi, _, profile = name.partition("times_")
                sizes = args.sizes or message_times.SIZES
                sections.append(message_times.report(runner, message_times.PROFILES[profile], bool(mpi), sizes))
            elif name in comparison.TARGETS:
                sections.append(comparison.against_targets(runner, contenders, name))
            elif name in comparison.MPICH_TARGETS:
                sections.append(comparison.against_targets(runner, under_mpich(), name))
            else:
                sweeps.append(
                    comparison.sweep_sizes(runner, contenders, args.sizes or SWEEP_SIZES)
                    if name == "sizes"
                    else comparison.sweep_losses(runner, contenders, args.losses)
                )
                sections += map(comparison.panel_section, sweeps[-1])
        # After each measurement, so that an interrupted run keeps what it has.
        failures = [f"Failed runs: {'; '.join(runner.failures)}.\n"] if runner.failures else []
        results.write_text("\n".join(sections + failures))

    print(f"\n{results.read_text()}\nWrote {results}")
    if outcomes:
        application_chart.write(args.out / "applications.svg", outcomes, machine)
        print(f"Wrote {args.out / 'applications.svg'}")
    if sweeps:
        chart.write(args.out / "comparison.svg", sweeps, contenders, machine)
        print(f"Wrote {args.out / 'comparison.svg'}")
    return any(failure.startswith(SEQLANE.name) for failure in runner.failures)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except NamespacesUnavailableError as why:
        sys.exit(str(why))
