"""Where UDP is blocked, from the start or in mid-job, and btl/tcp is allowed, the job runs over TCP."""

import re
import time

import pytest

from harness import mpi, stats

MIB = 1 << 20
WINDOWS = ["fence", "lock_all", "allocated", "dynamic", "fetch_add"]


def warned(result):
    """The rank of each warning."""
    return sorted(int(rank) for rank in re.findall(r"rank (\d+) on \w+: h\d+ does not answer over UDP", result.stderr))


@pytest.mark.short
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
    # Only the requests for its large messages, which travel as its ACKs do.
    assert stats.totals(result)[1]["bytes_received"] < 100


def test_crowded_hosts_are_not_taken_for_blocked(testbed):
    bed = testbed(hosts=4, profile="offload")
    result = mpi.run(bed, mpi.installed(), "traffic", "alltoall", 1000, 1, hosts=bed.hosts * 6)
    assert not warned(result)
    assert len(stats.totals(result)) == 24
    assert all(counters["bytes_received"] >= 18 * 1000 for counters in stats.totals(result).values())


def test_setting_turns_the_fallback_off(testbed):
    bed = testbed()
    bed("firewall", "all")
    transport = mpi.installed(tcp_fallback="off", peer_timeout="500ms")
    result = mpi.run(bed, transport, "traffic", "pair", 8, 1, timeout=20, check=False)
    assert result.status != 0
    assert "cannot reach" in result.stderr
    assert not warned(result)


def said(result):
    """How many lines seqlane printed, other than its counters."""
    return len(re.findall(r"seqlane: (?!.*segments_sent=)", result.stderr))


@pytest.mark.parametrize(
    ("hosts", "size", "blocked"),
    [
        (["h1", "h2"], 8, "all"),
        (["h1", "h2"], 16 * MIB, "all"),
        (["h1", "h2"], 8, "h1"),
        (["h1", "h2"], 16 * MIB, "h2"),
        (["h1", "h1", "h2", "h2", "h3"], 100_000, "all"),
        (["h1", "h2", "h3"], 5000, "h3"),
    ],
    ids=["small", "large", "small_one_way", "large_one_way", "five_ranks", "one_host_of_three"],
)
def test_firewall_in_mid_job(testbed, tmp_path, hosts, size, blocked):
    bed = testbed(hosts=len(set(hosts)))
    everyone = list(range(len(hosts)))
    with mpi.start(
        bed, mpi.installed(), "traffic", "alltoall", size, tmp_path / "stop", hosts=hosts, timeout=40
    ) as job:
        job.wait_for("running")
        bed("firewall", blocked)
        job.wait_until(lambda: warned(job.so_far()) == everyone, "every rank has moved to TCP")
        time.sleep(0.5)
        (tmp_path / "stop").touch()
        result = job.finish()
    assert bed.struck("firewall") > 0
    assert 1000 < result.figures()["longest_round_ms"] < 8000
    assert warned(result) == everyone
    assert said(result) == len(hosts), result


def test_firewall_under_threads(testbed, tmp_path):
    bed = testbed()
    with mpi.start(bed, mpi.installed(), "midjob", "threads", tmp_path, timeout=40) as job:
        job.wait_for("ready")
        bed("firewall", "all")
        job.wait_until(lambda: warned(job.so_far()) == [0, 1], "both ranks have moved to TCP")
        time.sleep(0.5)
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.passed() == ["threads"]
    assert bed.struck("firewall") > 0
    assert said(result) == 2, result


def run_behind_a_new_firewall(bed, transport, folder, mode, seconds=0, hosts=None):
    with mpi.start(bed, transport, "midjob", mode, folder, seconds, hosts=hosts, timeout=seconds + 30) as job:
        job.wait_for("ready")
        bed("firewall", "all")
        (folder / "go").touch()
        result = job.finish(check=False)
    assert bed.struck("firewall") > 0
    return result


def test_flood_is_handed_to_a_rank_that_never_met_its_sender(testbed, tmp_path):
    result = run_behind_a_new_firewall(testbed(), mpi.installed(), tmp_path, "stranger", hosts=["h1", "h2", "h2"])
    assert (result.status, result.passed()) == (0, ["stranger"]), result
    assert warned(result) == [0, 2]
    assert stats.totals(result)[2]["bytes_received"] == 0


def test_sender_that_computes_past_the_timeout_is_still_handed_over(testbed, tmp_path):
    result = run_behind_a_new_firewall(testbed(), mpi.installed(peer_timeout=8), tmp_path, "sender", 9)
    assert (result.status, result.passed()) == (0, ["sender"]), result
    assert warned(result) == [0, 1]


@pytest.mark.long
def test_receiver_that_computes_past_the_timeout_is_handed_over_unasked(testbed, tmp_path):
    result = run_behind_a_new_firewall(testbed(), mpi.installed(), tmp_path, "receiver", 62)
    assert (result.status, result.passed()) == (0, ["receiver"]), result
    assert warned(result) == [0, 1]


def test_setting_turns_the_handover_off(testbed, tmp_path):
    transport = mpi.installed(tcp_fallback="off", peer_timeout=4)
    result = run_behind_a_new_firewall(testbed(), transport, tmp_path, "sender")
    assert result.status != 0
    assert "stopped answering" in result.stderr
    assert not warned(result)


def test_window_outlasts_an_outage(testbed, tmp_path):
    bed, hosts = testbed(), ["h1", "h1", "h2", "h2"]
    with mpi.start(bed, mpi.installed(one_sided="on"), "midjob", "window", tmp_path, hosts=hosts, timeout=40) as job:
        job.wait_for("ready")
        bed("firewall", "all")
        time.sleep(3.5)
        bed("mend")
        (tmp_path / "go").touch()
        result = job.finish()
    assert bed.struck("firewall") > 0
    assert (result.passed(), warned(result)) == (["window"], [])


def run_with_a_pause(bed, folder):
    with mpi.start(bed, mpi.installed(), "midjob", "stopped", folder, timeout=30) as job:
        job.wait_for("stopping")
        [pid] = re.findall(r"stopping (\d+)", job.so_far().stdout)
        time.sleep(0.1)
        (folder / "go").touch()
        time.sleep(3)
        bed.run("h2", "sh", "-c", f"kill -CONT {pid}")
        result = job.finish()
    assert result.passed() == ["stopped"]
    assert stats.totals(result)[0]["bytes_received"] >= 2 * 300_000
    return result


def test_paused_rank_is_not_moved(testbed, tmp_path):
    result = run_with_a_pause(testbed(), tmp_path)
    assert said(result) == 0, result


def test_pause_does_no_harm_where_only_udp_passes(testbed, tmp_path):
    bed = testbed()
    chain = "add table inet t; add chain inet t c { type filter hook input priority 0; }"
    bed.run("h2", "nft", f"{chain}; add rule inet t c iifname eth0 meta l4proto tcp reject with tcp reset")
    result = run_with_a_pause(bed, tmp_path)
    # Open MPI 4.1 now and then fails to print its own message, and says that instead.
    assert "failed to TCP connect" in result.stderr or "show_help.c" in result.stderr
    assert not warned(result)
