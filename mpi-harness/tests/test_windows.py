"""One-sided operations, and which of Open MPI's components serves them."""

import re

import pytest

from harness import mpi, stats

TWO_BY_TWO = ["h1", "h1", "h2", "h2"]
STANDARD = [
    *("fence", "post_start", "lock", "lock_all", "allocated", "dynamic"),
    *("accumulate", "fetch_add", "compare_swap"),
]
CASES = [*STANDARD, "computing_target", "own_lock"]
CORNERS = ["many_attachments", "one_process", "one_host", "unaligned"]
# osc/rdma gets these wrong, or takes long over them.
DEFECTS = ["derived_fetch", "strided_accumulate", "adjacent_regions"]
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
def test_windows(testbed, btls):
    bed = testbed()
    bed("loss", 1)
    result = mpi.run(bed, own_operations(btls), "windows", *CASES, hosts=TWO_BY_TWO)
    assert result.passed() == CASES
    assert bed.struck("loss") > 0
    assert stats.total(result, "segments_resent") > 0


def test_corners_on_our_own_operations(testbed):
    """Without btl/vader, which would take the one-host windows, and crashes at a compare-and-swap on its own rank."""
    result = mpi.run(
        testbed(), own_operations("self,seqlane"), "window_corners", *CORNERS, hosts=TWO_BY_TWO, timeout=30
    )
    assert result.passed() == CORNERS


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
    assert result.passed() == [*DEFECTS, *CORNERS, "name"]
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
    assert stats.total(result, "segments_sent") == 0
