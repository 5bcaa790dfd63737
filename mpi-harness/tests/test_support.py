"""Each row of the README's table of MPIs: messages and windows arrive whole, and seqlane carries them."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from harness import mpi, support
from harness.process import run

pytestmark = pytest.mark.support

KIB, MIB = 1 << 10, 1 << 20
# Each side of a packet, and of the inject and eager limits.
SIZES = [0, 1, *(limit + by for limit in (1400, 16 * KIB, 64 * KIB) for by in range(-64, 65, 8)), MIB, 16 * MIB + 1]
CASES = {
    "semantics": ["strided", "ssend", "bsend", "persistent", "any_source", "unexpected", "probe", "cancel", "truncate"],
    "collectives": ["bcast", "reductions", "gathers", "alltoall", "nonblocking"],
    "windows": [
        *("fence", "post_start", "lock", "lock_all", "allocated", "dynamic"),
        *("accumulate", "fetch_add", "compare_swap"),
    ],
    "window_atomics": ["operators", "short_and_long", "narrow_swap"],
}
# What `windows` moves from each rank to each other: five times over, it puts 321,509 bytes and gets them back.
WINDOW_BYTES = 10 * 321_509
# What a launcher may send over TCP, for each rank.
LAUNCHER_BYTES = 64 * KIB
# With the headers of records and frames, and ACKs. The runs under loss have no TCP link, and so no such allowance.
TCP_OVERHEAD = 1.25
# Messages alone on the provider.
MTL_OFI = {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi"}

at_each_loss = pytest.mark.parametrize(
    "loss", [pytest.param(0, id="clean"), pytest.param(1, id="lossy", marks=pytest.mark.links("udp"))]
)
on_two_and_many = pytest.mark.parametrize(
    "hosts", [["h1", "h2"], ["h1", "h1", "h2", "h2", "h3", "h3"]], ids=["two", "many"]
)


def installed(row):
    if not row.mpiexec.exists():
        pytest.skip(f"NOT TESTED: {row.name} is not in {support.MPIS}; `make test-support` installs it")
    assert re.search(row.banner, run(row.mpiexec, "--version").output)
    return row


def on_the_btl(bed, program, *args, hosts):
    """btl/tcp is allowed too, as in a job that names no transport."""
    return mpi.run(bed, mpi.installed(), program, *args, hosts=hosts)


@pytest.fixture(params=[None, *support.ON_THE_PROVIDER], ids=lambda row: row.name if row else "btl")
def start(request, stage):
    """Runs a program under the row's MPI. That of the BTL is the Open MPI that it was built for."""
    return installed(request.param).run if request.param else on_the_btl


def run_on_seqlane(start, bed, program, *args, hosts):
    """Also checks that every rank used seqlane, and that TCP carried no more than its link and a launcher send."""
    meter = support.TcpMeter(bed)
    result = start(bed, program, *args, hosts=hosts)
    assert result.passed() == CASES.get(program, [])
    received = support.summed(result, "bytes_received")
    assert sorted(+received) == list(range(len(hosts))), result
    assert meter.read() < LAUNCHER_BYTES * len(hosts) + TCP_OVERHEAD * support.summed(result, "tcp_bytes_sent").total()
    return result


def assert_loss_was_repaired(bed, loss, result):
    if loss:
        assert bed.struck("loss") > 10
        assert support.summed(result, "segments_resent").total() > 0
    else:
        assert bed.struck("loss") == 0


def lossy(testbed, hosts, loss):
    bed = testbed(hosts=len(set(hosts)))
    bed("loss", loss)
    return bed


@at_each_loss
@on_two_and_many
def test_messages(testbed, start, hosts, loss):
    bed = lossy(testbed, hosts, loss)
    job = partial(run_on_seqlane, start, bed, hosts=hosts)
    if len(hosts) == 2:
        result, least = job("sizes", *SIZES), sum(SIZES)
        assert result.figures()["sizes"] == len(SIZES)
    else:
        result, least = job("collectives"), MIB
    assert support.summed(result, "bytes_received").total() >= least
    assert_loss_was_repaired(bed, loss, result)
    job("semantics")


@at_each_loss
@on_two_and_many
def test_windows(testbed, start, hosts, loss):
    bed = lossy(testbed, hosts, loss)
    result = run_on_seqlane(start, bed, "windows", hosts=hosts)
    received = support.summed(result, "bytes_received")
    for rank, host in enumerate(hosts):
        assert received[rank] >= WINDOW_BYTES * (len(hosts) - Counter(hosts)[host])
    assert_loss_was_repaired(bed, loss, result)
    run_on_seqlane(start, bed, "window_atomics", hosts=hosts)


def test_windows_that_fall_back_to_tcp_would_be_noticed(testbed, stage):
    row, bed = installed(support.OPEN_MPI), testbed()
    meter = support.TcpMeter(bed)
    over_tcp = {**MTL_OFI, "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "eth0"}
    result = replace(row, env={**row.env, **over_tcp}).run(bed, "windows", hosts=bed.hosts)
    assert meter.read() > 2 * WINDOW_BYTES
    assert support.summed(result, "bytes_received").total() < WINDOW_BYTES


@pytest.mark.parametrize("suite", ["IMB-MPI1", "IMB-RMA"])
@pytest.mark.links("udp")
def test_intel_mpi_runs_its_benchmarks(testbed, stage, suite):
    """Intel builds them without their checks of the data."""
    row, bed = installed(support.INTEL), lossy(testbed, ["h1", "h2"], 1)
    options = ["-iter", 3, "-msglog", "10:17"]
    result = run_on_seqlane(row.run, bed, row.prefix / "bin" / suite, *options, hosts=bed.hosts)
    assert "All processes entering MPI_Finalize" in result.stdout
    assert_loss_was_repaired(bed, 1, result)
