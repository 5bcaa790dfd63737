"""One-sided operations, and which of Open MPI's components serves them."""

import re
import struct
from dataclasses import replace
from pathlib import Path

import pytest

from harness import mpi, stats
from harness.paths import STAGE, open_mpi_tool
from harness.process import run

TWO_BY_TWO = ["h1", "h1", "h2", "h2"]
STANDARD = [
    *("fence", "post_start", "lock", "lock_all", "allocated", "dynamic"),
    *("accumulate", "fetch_add", "compare_swap"),
]
CASES = [*STANDARD, "computing_target", "own_lock"]
CORNERS = ["many_attachments", "one_process", "one_host", "unaligned"]
# Left to itself, osc/rdma gets these wrong in silence.
MENDED = ["derived_fetch", "strided_fetch", "every_target", "mixed_units", "twin_windows", "swaps_and_compares"]
# It takes long over the first of these, and refuses the second.
DEFECTS = ["strided_accumulate", "adjacent_regions"]
UNEVEN = ["h1", "h1", "h2", "h3"]
UPSTREAM, DEBIAN = "^ucx", "^ucx,pt2pt"


@pytest.fixture
def _series_4():
    if mpi.series() != "4.1":
        pytest.skip("NOT TESTED: only Open MPI 4.1 has osc/pt2pt")


def own_operations(btls):
    return mpi.seqlane().with_mca(btl=btls, osc=DEBIAN)


def component(bed, transport, *args, hosts=None):
    result = mpi.run(bed, transport, "window_corners", *args, "name", hosts=hosts, timeout=30)
    return re.findall(r"named: (\w*)", result.stdout)[0]


@pytest.mark.parametrize(
    "btls",
    [pytest.param("self,seqlane", marks=pytest.mark.short), "self,vader,seqlane"],
    ids=["alone", "with_shared_memory"],
)
def test_windows(testbed, btls, links):
    bed = testbed()
    bed("loss", 1)
    result = mpi.run(bed, own_operations(btls), "windows", *CASES, hosts=TWO_BY_TWO)
    assert result.passed() == CASES
    assert bed.struck("loss") > 0
    assert stats.repairs(result, links) > 0


def test_corners_on_our_own_operations(testbed):
    """Without btl/vader, which would take the one-host windows, and crashes at a compare-and-swap on its own rank."""
    result = mpi.run(
        testbed(), own_operations("self,seqlane"), "window_corners", *CORNERS, hosts=TWO_BY_TWO, timeout=30
    )
    assert result.passed() == CORNERS


def run_unasked(bed, *args, hosts, **settings):
    """Debian's choice of components, spelled out so that the test means the same on another system."""
    result = mpi.run(bed, mpi.installed(**settings).with_mca(osc=DEBIAN), *args, hosts=hosts, timeout=60)
    if len(set(hosts)) > 1:
        assert [counters["bytes_received"] > 0 for counters in stats.totals(result).values()] == [True] * len(hosts)
    return result.passed()


@pytest.mark.usefixtures("_series_4")
@pytest.mark.parametrize(
    ("hosts", "level"),
    [
        (UNEVEN, []),
        pytest.param(["h1", "h2", "h2", "h3"], ["threads"], marks=pytest.mark.long),
        pytest.param(["h1", "h1", "h1", "h2", "h3", "h4"], [], marks=pytest.mark.long),
        pytest.param(["h1", "h2", "h2", "h2", "h3", "h3", "h3"], ["threads"], marks=pytest.mark.long),
    ],
    ids=["2_1_1", "1_2_1_threads", "3_1_1_1", "1_3_3_threads"],
)
def test_defects_of_osc_rdma_are_mended_by_default(testbed, hosts, level):
    assert run_unasked(testbed(hosts=len(set(hosts))), "window_corners", *level, *MENDED, hosts=hosts) == MENDED


@pytest.mark.short
def test_defects_of_osc_rdma_are_mended_where_our_operations_are_asked_for(testbed):
    transport = mpi.installed(one_sided="on").with_mca(osc=UPSTREAM)
    result = mpi.run(testbed(hosts=3), transport, "window_corners", "threads", *MENDED, hosts=UNEVEN, timeout=60)
    assert result.passed() == MENDED
    assert stats.total(result, "bytes_received") > 0


@pytest.mark.usefixtures("_series_4")
def test_windows_of_disjoint_communicators_share_no_memory(testbed, tmp_path):
    """Each half has two ranks on h1, and so a file there."""
    transport = mpi.installed().with_mca(osc=DEBIAN, osc_rdma_backing_directory=tmp_path)
    result = mpi.run(testbed(), transport, "window_corners", "twin_windows", hosts=["h1"] * 4 + ["h2"] * 2, timeout=60)
    assert result.passed() == ["twin_windows"]
    assert not list(tmp_path.iterdir())


@pytest.mark.short
@pytest.mark.openmpi5
@pytest.mark.parametrize("hosts", [["h1", "h2"], ["h1", "h1"]], ids=["two_hosts", "one_host"])
def test_every_operator_is_right_by_default(testbed, hosts):
    assert run_unasked(testbed(), "window_atomics", "operators", hosts=hosts) == ["operators"]


@pytest.mark.usefixtures("_series_4")
def test_osc_rdma_of_4_1_0_serves_no_window_across_hosts(testbed, tmp_path):
    """A copy of the installed osc/rdma is given that version, and is found first."""
    listing = run(open_mpi_tool("ompi_info"), "--parsable", "--path", "pkglibdir").stdout
    installed = Path(listing.strip().removeprefix("path:pkglibdir:")) / "mca_osc_rdma.so"
    named = b"rdma".ljust(64, b"\0") + struct.pack("ii", 4, 1)
    before, _, after = installed.read_bytes().partition(named)
    (tmp_path / installed.name).write_bytes(before + named + struct.pack("i", 0) + after[4:])
    env = {"OMPI_MCA_mca_base_component_path": f"{tmp_path}:{STAGE}/lib/openmpi:SYSTEM_DEFAULT"}
    bed, transport = testbed(), replace(mpi.seqlane(one_sided="on"), env=env)
    assert component(bed, transport.with_mca(osc=UPSTREAM)) == "pt2pt"
    result = mpi.run(bed, transport.with_mca(osc=DEBIAN), "window_corners", "name", check=False, timeout=30)
    assert result.status != 0
    assert "osc/rdma in Open MPI 4.1.0 gets accumulates wrong" in result.stderr


@pytest.mark.openmpi5
def test_get_from_a_failed_rank_never_succeeds(testbed):
    transport = replace(mpi.seqlane(peer_timeout=1).with_mca(osc=UPSTREAM), flags=["--with-ft", "ulfm"])
    result = mpi.run(testbed(), transport, "window_failure", timeout=30, check=False)
    assert "got" not in result.stdout
    assert "rank 0 on h1: a one-sided operation failed" in result.stderr


def test_windows_over_our_sends(testbed):
    bed = testbed()
    bed("loss", 1)
    result = mpi.run(bed, mpi.installed().with_mca(osc=UPSTREAM), "windows", *STANDARD, hosts=TWO_BY_TWO, timeout=60)
    assert result.passed() == STANDARD
    assert bed.struck("loss") > 0
    assert stats.total(result, "bytes_received") > 10 << 20


@pytest.mark.usefixtures("_series_4")
def test_pt2pt_spares_the_defects_of_osc_rdma(testbed):
    result = mpi.run(testbed(), mpi.seqlane().with_mca(osc=UPSTREAM), "window_corners", timeout=30)
    assert result.passed() == [*MENDED, "ordered_fetches", *DEFECTS, *CORNERS, "name"]
    assert "named: pt2pt" in result.stdout


@pytest.mark.usefixtures("_series_4")
def test_osc_rdma_serves_threads_which_pt2pt_refuses(testbed):
    assert component(testbed(), mpi.seqlane().with_mca(osc=UPSTREAM), "threads") == "rdma"


def test_setting_restores_progress_at_a_computing_target(testbed):
    transport = mpi.installed(one_sided="on").with_mca(osc=UPSTREAM)
    assert mpi.run(testbed(), transport, "windows", "computing_target").passed() == ["computing_target"]


@pytest.mark.usefixtures("_series_4")
def test_setting_turns_our_operations_off(testbed):
    transport = mpi.seqlane(one_sided="off").with_mca(osc=DEBIAN)
    result = mpi.run(testbed(), transport, "window_corners", "name", check=False, timeout=30)
    assert result.status != 0
    assert "MPI_ERR_WIN" in result.output


@pytest.mark.parametrize("pml", ["ucx", "ob1"])
def test_osc_ucx_keeps_its_windows(testbed, pml):
    """UCX's TCP stands in for InfiniBand."""
    transport = mpi.installed().with_mca(pml=pml, osc="^monitoring", osc_ucx_priority=60)
    transport = transport.with_mca(pml_ucx_tls="any", pml_ucx_devices="any")
    ucx = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0"}
    bed = testbed()
    without = component(bed, mpi.Transport(transport.with_mca(btl="self,tcp").mca, ucx))
    assert without == "ucx" or (pml, mpi.series()) == ("ob1", "5.0")
    assert component(bed, mpi.Transport(transport.mca, {**transport.env, **ucx})) == without


def test_allocated_window_on_one_host_stays_with_osc_sm(testbed):
    assert component(testbed(), own_operations("self,seqlane"), hosts=["h1", "h1"]) == ""


@pytest.mark.parametrize("osc", [UPSTREAM, DEBIAN])
def test_one_host_windows_stay_off_the_network(testbed, osc):
    cases = ["fence", "lock_all", "allocated", "dynamic"]
    result = mpi.run(testbed(), mpi.installed().with_mca(osc=osc), "windows", *cases, hosts=["h1", "h1"], timeout=30)
    assert result.passed() == cases
    assert stats.total(result, "bytes_sent") == 0
