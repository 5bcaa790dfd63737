"""Where UDP is blocked from the start and btl/tcp is allowed, the job runs over TCP."""

import re
import time

import pytest

from harness import mpi, stats

MIB = 1 << 20
WINDOWS = ["fence", "lock_all", "allocated", "dynamic", "fetch_add"]


def warned(result):
    """The rank of each warning."""
    return sorted(int(rank) for rank in re.findall(r"rank (\d+) on \w+: h\d+ does not answer over UDP", result.stderr))


def test_only_the_blocked_host_is_left_to_tcp(testbed):
    """h3 hears the others, but cannot answer."""
    bed = testbed(hosts=3)
    bed("firewall", "h3")
    result = mpi.run(bed, mpi.installed(), "traffic", "alltoall", MIB, 4, timeout=40)
    assert result.figures()["rounds"] == 4
    assert bed.struck("firewall") > 0
    assert warned(result) == [0, 1, 2]
    assert len(re.findall(r"seqlane: (?!.*segments_sent=)", result.stderr)) == 3, result
    received = [stats.totals(result)[rank]["bytes_received"] // MIB for rank in range(3)]
    assert received == [4, 4, 0]


@pytest.mark.parametrize("cutoff", [0, 100], ids=["one_by_one", "all_at_once"])
def test_many_blocked_hosts_cost_one_wait(testbed, cutoff):
    bed = testbed(hosts=10)
    bed("firewall", "all")
    transport = mpi.installed().with_mca(mpi_add_procs_cutoff=cutoff)
    began = time.monotonic()
    result = mpi.run(bed, transport, "traffic", "alltoall", 1000, 2, timeout=60)
    # Nine waits would take over 22 s.
    assert time.monotonic() - began < 20
    assert warned(result) == list(range(10))
    assert stats.total(result, "segments_sent") == 0


def test_window_that_mixes_tcp_and_seqlane(testbed):
    """Only h2 and h3 cannot reach each other, so h1 sees nothing amiss."""
    bed = testbed(hosts=3)
    rule = f"type filter hook input priority 0; ip saddr {bed.address('h2')} meta l4proto udp drop;"
    bed.run("h3", "nft", f"table ip wall {{ chain input {{ {rule} }}; }}")
    result = mpi.run(bed, mpi.installed().with_mca(osc="^ucx"), "windows", *WINDOWS, timeout=60)
    assert result.passed() == WINDOWS
    assert warned(result) == [1, 2]
    assert stats.totals(result)[0]["bytes_received"] > MIB


def test_window_that_needs_udp_says_so(testbed):
    bed = testbed()
    bed("firewall", "all")
    transport = mpi.installed(one_sided="on").with_mca(osc="^ucx")
    result = mpi.run(bed, transport, "windows", "fence", timeout=30, check=False)
    assert result.status != 0
    assert "btl_seqlane_one_sided off" in result.stderr


@pytest.mark.parametrize(
    "settings", [{}, {"min_rdma_pipeline_size": 0, "max_send_size": MIB}], ids=["default", "tuned"]
)
def test_every_kind_of_message_takes_the_detour(testbed, settings):
    bed = testbed()
    bed("firewall", "h1")
    cases = ["strided", "ssend", "bsend", "persistent", "any_source", "unexpected", "probe", "cancel"]
    result = mpi.run(bed, mpi.installed(**settings), "semantics", *cases, hosts=["h1", "h2", "h2", "h1"], timeout=40)
    assert result.passed() == cases
    assert warned(result)
    assert stats.total(result, "segments_sent") == 0


def test_ends_that_decide_differently(testbed, tmp_path):
    bed = testbed()
    bed("firewall", "all")
    with mpi.start(bed, mpi.installed(), "latecomer", tmp_path / "mended", timeout=40) as job:
        job.wait_for("heard")
        bed("mend")
        (tmp_path / "mended").touch()
        result = job.finish()
    assert result.figures()["sizes"] == 4
    assert warned(result) == [0]
    assert stats.totals(result)[0]["bytes_received"] >= 4 * MIB
    assert stats.totals(result)[1]["bytes_received"] == 0


def test_crowded_hosts_are_not_taken_for_blocked(testbed):
    bed = testbed(hosts=4, profile="offload")
    result = mpi.run(bed, mpi.installed(), "traffic", "alltoall", 1000, 1, hosts=bed.hosts * 6)
    assert not warned(result)
    assert all(counters["bytes_received"] >= 18 * 1000 for counters in stats.totals(result).values())


def test_setting_turns_the_fallback_off(testbed):
    bed = testbed()
    bed("firewall", "all")
    transport = mpi.installed(tcp_fallback="off", peer_timeout="500ms")
    result = mpi.run(bed, transport, "traffic", "pair", 8, 1, timeout=20, check=False)
    assert result.status != 0
    assert "cannot reach" in result.stderr
    assert not warned(result)
