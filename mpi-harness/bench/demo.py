"""Prints an MPI ping-pong table over loopback, seqlane beside btl/tcp. Needs no privileges and no Python package."""

import sys
from functools import partial

from harness import mpi
from harness.process import CommandError

from .report import Figures, Runner, number, size_label, table

SIZES = [8, 512, 4096, 65536, 1048576]
ROUNDS, SECONDS = 3, 0.07


def measure(transport: mpi.Transport, tests: list[str]) -> Figures:
    return mpi.run(None, transport, "yardstick", SECONDS, *tests).figures()


def main() -> None:
    tests = [f"{kind}_{size}" for kind in ("lat", "bw") for size in SIZES]
    print("Two ranks on this machine, over loopback. Latency is half a ping-pong; bandwidth has 64 messages in flight.")
    # By turns, since a machine's speed drifts from one job to the next.
    runner, transports = Runner(ROUNDS), {"seqlane": mpi.seqlane(if_include="lo"), "btl/tcp": mpi.tcp("lo")}
    jobs = {name: partial(measure, transport, tests) for name, transport in transports.items()}
    ours, theirs = runner.medians("demo", jobs).values()
    if runner.failures:
        sys.exit(1)
    rows = []
    for size in SIZES:
        figures = [got[figure] for figure in (f"lat_{size}_p50", f"bw_{size}") for got in (ours, theirs)]
        rows.append([size_label(size), *map(number, figures)])
    print("\n" + table(["message", "seqlane µs", "btl/tcp µs", "seqlane MB/s", "btl/tcp MB/s"], rows))


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(str(error))
