"""Measurements of one property each, beside stock btl/tcp. A docstring is the method, as the report gives it."""

import inspect
import itertools
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import mpi, ofi, stats
from harness.process import Result
from harness.testbed import Profile, Testbed
from harness.traffic import Traffic

from .cluster import Cluster
from .contenders import congestion_algorithms
from .report import Figures, Runner, number, section, table

MIB = 1 << 20
GIGABIT_MB_PER_S = 125
TCP_ON_EVERY_RAIL = mpi.tcp().with_mca(btl_tcp_if_include=None, btl_tcp_if_exclude="lo,mgmt")
TRANSPORTS = {"seqlane": mpi.seqlane(), "btl/tcp": TCP_ON_EVERY_RAIL}


@dataclass(frozen=True)
class Measurement:
    measure: Callable[[mpi.Transport], Figures]
    goal: str
    beside_tcp: bool

    def report(self, runner: Runner) -> str:
        transports = TRANSPORTS if self.beside_tcp else {"seqlane": TRANSPORTS["seqlane"]}
        name = self.measure.__name__
        medians = runner.medians(name, {who: partial(self.measure, each) for who, each in transports.items()})
        figures = dict.fromkeys(figure for got in medians.values() for figure in got)
        rows = [[figure, *(number(got.get(figure)) for got in medians.values())] for figure in figures]
        return section(name, inspect.getdoc(self.measure) or "", table(["", *medians], rows), f"Goal: {self.goal}.")


MEASUREMENTS: dict[str, Measurement] = {}


def measurement(goal: str, beside_tcp: bool = True) -> Callable[[Callable[[mpi.Transport], Figures]], None]:
    def register(measure: Callable[[mpi.Transport], Figures]) -> None:
        MEASUREMENTS[measure.__name__] = Measurement(measure, goal, beside_tcp)

    return register


def _sent_and_resent(bed: Testbed, result: Result) -> tuple[float, float]:
    """Segments, by seqlane's summary where there is one, and else by the hosts' TCP counters."""
    if stats.totals(result):
        return stats.total(result, "segments_sent"), stats.total(result, "segments_resent")
    sent = resent = 0.0
    for host in bed.hosts:
        lines = bed.run(host, "nstat", "-asz", "TcpExtTCPOrigDataSent", "TcpRetransSegs").stdout.splitlines()
        counts = {words[0]: float(words[1]) for words in map(str.split, lines[1:])}
        sent += sum(counts.values())
        resent += counts["TcpRetransSegs"]
    return sent, resent


def _resent_percent(bed: Testbed, result: Result) -> float:
    sent, resent = _sent_and_resent(bed, result)
    return 100 * resent / sent


def _bandwidth(bed: Testbed, transport: mpi.Transport) -> float:
    return mpi.run(bed, transport, "yardstick", 1, "bw_1m").figures()["bw_1m"]


@measurement("at least 70% of the default's bandwidth, and under 0.1% resent", beside_tcp=False)
def small_buffer(transport: mpi.Transport) -> Figures:
    """1 MiB messages on a clean path, with `socket_buffer` at 208 KiB as most distributions cap it."""
    figures: Figures = {}
    profile: Profile
    for profile in "offload", "wire":
        with Cluster(2, profile) as bed:
            default = _bandwidth(bed, transport)
            capped = mpi.run(bed, transport.with_mca(btl_seqlane_socket_buffer="208KiB"), "yardstick", 1, "bw_1m")
            figures |= {
                f"{profile}: default buffer, MB/s": default,
                f"{profile}: 208 KiB, % of that": 100 * capped.figures()["bw_1m"] / default,
                f"{profile}: 208 KiB, % resent": _resent_percent(bed, capped),
            }
    return figures


@measurement("more at 9000 than at 1500")
def jumbo(transport: mpi.Transport) -> Figures:
    """1 MiB messages on the `wire` profile, at each MTU."""
    figures = {}
    for mtu in 1500, 9000:
        with Cluster(2, "wire", mtu) as bed:
            figures[f"MTU {mtu}, MB/s"] = _bandwidth(bed, transport)
    return figures


@measurement("at least 90%")
def both_ways(transport: mpi.Transport) -> Figures:
    """1 MiB messages on the `offload` profile, one way and then both ways at once."""
    with Cluster(2, "offload") as bed:
        got = mpi.run(bed, transport, "yardstick", 1, "bw_1m", "bibw_1m").figures()
    return {"one way, MB/s": got["bw_1m"], "both ways summed, % of that": 100 * got["bibw_1m"] / got["bw_1m"]}


@measurement("under 1%")
def idle(transport: mpi.Transport) -> Figures:
    """The CPU time of all threads of a rank that has talked to its peer and now sleeps outside MPI."""
    with Cluster() as bed:
        return {"% of a core": mpi.run(bed, transport, "overhead", 3).figures()["idle_cpu_percent"]}


@measurement("under 20 ms and 16 MiB more than btl/tcp")
def startup(transport: mpi.Transport) -> Figures:
    """A rank of a two-rank job that trades one message. Medians of nine jobs."""
    with Cluster() as bed:
        jobs = [mpi.run(bed, transport, "overhead", 0).figures() for _ in range(9)]
    return {
        "MPI_Init + MPI_Finalize, ms": statistics.median(job["init_finalize_ms"] for job in jobs),
        "peak resident memory, MiB": statistics.median(job["resident_kib"] for job in jobs) / 1024,
    }


@measurement("no growth with the number of peers")
def poll(transport: mpi.Transport) -> Figures:
    """One MPI_Iprobe on a rank that has talked to each of its peers, while they sleep."""
    spinning = transport.with_mca(mpi_yield_when_idle=0)
    with Cluster() as bed:
        return {
            f"{peers} idle, ns": mpi.run(bed, spinning, "overhead", 2, hosts=["h1"] + ["h2"] * peers).figures()[
                "poll_ns"
            ]
            for peers in (1, 31)
        }


@measurement("within 10% of shared memory alone")
def neighbours(transport: mpi.Transport) -> Figures:
    """Latency over shared memory: in a job with a rank on another host, and in one without. Medians of 11 jobs."""
    mixed = transport.with_mca(btl=f"vader,{transport.mca['btl']}", mpi_yield_when_idle=0)
    jobs = [(mixed, ["h1", "h1", "h2"]), (mixed.with_mca(btl="self,vader"), ["h1", "h1"])]
    with Cluster() as bed:
        times = [
            mpi.run(bed, each, "neighbours", 0.1, hosts=hosts).figures()["latency_ns"] for each, hosts in jobs * 11
        ]
    return {"with a remote rank, ns": statistics.median(times[::2]), "without, ns": statistics.median(times[1::2])}


@measurement("under 15 ms")
def passing(transport: mpi.Transport) -> Figures:
    """Allreduces of 8 bytes while a message of 64 MiB crosses a port of 1 Gbit/s, with a queue of 256 KiB."""
    with Cluster(2, "offload") as bed:
        bed("shape", "h2", "1gbit", "256kb")
        return {"the longest, ms": mpi.run(bed, transport, "overlap", "/", "passing").figures()["longest_ms"]}


@measurement("under 100 ms", beside_tcp=False)
def sleeping_sender(transport: mpi.Transport) -> Figures:
    """At 10% loss a rank sends and then stays outside MPI, 100 times. From the send's return to the arrival."""
    with Cluster() as bed, tempfile.TemporaryDirectory() as folder:
        bed("loss", 10)
        return {"longest delay, ms": mpi.run(bed, transport, "absent", "sender", folder).figures()["longest_delay_ms"]}


@measurement("at least 1.7")
def two_rails(transport: mpi.Transport) -> Figures:
    """1 MiB messages over one rail and over two, each shaped to 1 Gbit/s."""
    rates = []
    for rails in 1, 2:
        with Cluster(2, "offload", rails=rails) as bed:
            for rail in range(rails):
                bed("shape", "h2", "1gbit", "1mb", rail)
            rates.append(_bandwidth(bed, transport))
    return {"one rail, MB/s": rates[0], "two rails, MB/s": rates[1], "two over one": rates[1] / rates[0]}


@measurement("under 100 ms", beside_tcp=False)
def failover(transport: mpi.Transport) -> Figures:
    """One of two rails dies under a transfer of 1 MiB messages. The longest time that a message took."""
    figures = {}
    for rail in 0, 1:
        with Cluster(2, rails=2) as bed, Traffic(bed, transport, "pair", MIB) as traffic:
            time.sleep(0.3)
            bed("cut", rail)
            time.sleep(0.7)
            figures[f"rail {rail} dies, ms"] = traffic.stop().figures()["longest_round_ms"]
            figures[f"rail {rail} dies, frames lost"] = bed.struck("cut")
    return figures


def _bond() -> Testbed:
    bed = Cluster(2, "offload")
    bed("legs", 4, "500mbit")
    return bed


@measurement("at least 3 times btl/tcp")
def bundle(transport: mpi.Transport) -> Figures:
    """1 MiB messages over a bond of four cables of 500 Mbit/s, of which a hash of the ports picks one."""
    with _bond() as bed:
        return {"MB/s": _bandwidth(bed, transport)}


@measurement("at least 3 times TCP", beside_tcp=False)
def mpich_bundle(_: mpi.Transport) -> Figures:
    """The same under MPICH, beside libfabric's TCP provider."""
    figures = {}
    for name, transport in ("seqlane", ofi.seqlane()), ("tcp", ofi.provider("tcp", FI_TCP_IFACE="eth0")):
        with _bond() as bed:
            figures[f"{name}, MB/s"] = ofi.run_mpich(bed, transport, "yardstick", 1, "bw_1m").figures()["bw_1m"]
    return figures


@measurement("a message takes under 100 ms, and the lossy cable carries little", beside_tcp=False)
def bad_leg(transport: mpi.Transport) -> Figures:
    """Each cable of that bond dies in turn under a transfer of 1 MiB messages. Then one loses 5% of its frames."""
    with _bond() as bed, Traffic(bed, transport, "pair", MIB) as traffic:
        for leg in range(1, 5):
            time.sleep(0.3)
            bed("cut-leg", leg)
            time.sleep(0.2)
            bed("mend")
        figures = {"longest message, ms": traffic.stop().figures()["longest_round_ms"]}
    with _bond() as bed:
        bed("cut-leg", 1, 5)
        figures["with a lossy link, MB/s"] = _bandwidth(bed, transport)
        carried = bed.leg_bytes("h2")
    return figures | {"% of the bytes on that link": 100 * carried[0] / sum(carried)}


@measurement("under 1 ms, with the transfer at 90% of the cable")
def loaded_latency(transport: mpi.Transport) -> Figures:
    """A third host pings through a port of 1 Gbit/s with a queue of 2 MB, which a transfer of 1 MiB messages fills."""
    with Cluster(3, "offload") as bed:
        bed("shape", "h2", "1gbit", "2mb")
        with mpi.start(bed, transport, "yardstick", 3, "bw_1m", hosts=["h1", "h2"]) as job:
            job.wait_until(lambda: bed.received_bytes("h2") > 16 * MIB, "the transfer began")
            pings = bed.run("h3", "ping", "-n", "-c", 200, "-i", 0.01, bed.address("h2")).stdout
            rate = job.finish().figures()["bw_1m"]
    return {
        "median ping, ms": statistics.median(map(float, re.findall(r"time=([\d.]+)", pings))),
        "stream, % of the link": 100 * rate / GIGABIT_MB_PER_S,
    }


@measurement("goodput above 85%, under 3% resent, and no sender starved")
def incast(transport: mpi.Transport) -> Figures:
    """Seven ranks send 16 MiB each into one port shaped to 1 Gbit/s, with a queue of 128 KiB."""
    with Cluster(8) as bed:
        bed("shape", "h1", "1gbit", "128kb")
        result = mpi.run(bed, transport, "incast", 16 * MIB)
        return {
            "goodput, % of the link": 100 * result.figures()["mb_per_s"] / GIGABIT_MB_PER_S,
            "% resent": _resent_percent(bed, result),
            "first sender's finishing time, % of the last one's": 100 * result.figures()["fairness"],
        }


@measurement("at most 1.25 times btl/tcp's time")
def crowd(transport: mpi.Transport) -> Figures:
    """Ten calls of MPI_Alltoall among 64 ranks on eight `offload` hosts. `socket_buffer` does not affect btl/tcp."""
    figures = {}
    with Cluster(8, "offload") as bed:
        for kib, buffer in itertools.product([4, 64], ["4MiB", "208KiB"]):
            capped = transport.with_mca(btl_seqlane_socket_buffer=buffer)
            result = mpi.run(bed, capped, "alltoall", kib << 10, 10, hosts=bed.hosts * 8)
            figures[f"{kib} KiB each, socket_buffer {buffer}, s"] = result.figures()["seconds"]
    return figures


@measurement("the TCP flow keeps at least 25%")
def tcp_share(transport: mpi.Transport) -> Figures:
    """A bulk TCP flow joins a transfer of 16 MiB messages at a port shaped to 1 Gbit/s, with a queue of 128 KiB."""
    flow = [sys.executable, Path(__file__).with_name("tcp_flow.py")]
    figures = {}
    for algorithm in congestion_algorithms():
        with Cluster(3) as bed:
            bed("shape", "h1", "1gbit", "128kb")
            bed("congctl", algorithm, "h3")
            with (
                Traffic(bed, transport.with_mca(mpi_yield_when_idle=1), "incast", 16 * MIB, ["h1", "h2"]) as traffic,
                bed.start("h1", *flow, "sink", bed.address("h1"), 2) as sink,
            ):
                sink.wait_for("listening")
                bed.run("h3", *flow, "source", bed.address("h1"), 2)
                kept = sink.finish().figures()["mb_per_s"]
                traffic.stop()
        figures[f"{algorithm} flow, % of the link"] = 100 * kept / GIGABIT_MB_PER_S
    return figures


@measurement("about one resend for each lost frame")
def blackout(transport: mpi.Transport) -> Figures:
    """The switch drops everything for a little over 200 ms, in an all-to-all of 1 MiB messages among four hosts."""
    with Cluster(4) as bed, Traffic(bed, transport, "alltoall", MIB) as traffic:
        bed("cut", "all")
        time.sleep(0.2)
        bed("mend")
        time.sleep(0.3)
        result = traffic.stop()
        return {
            "frames lost": bed.struck("cut"),
            "segments resent": _sent_and_resent(bed, result)[1],
            "longest round, ms": result.figures()["longest_round_ms"],
        }
