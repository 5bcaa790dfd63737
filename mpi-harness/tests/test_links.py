"""Which link carries what, and that a job outlasts the failure of either."""

import re
import time

import pytest

from harness import mpi, ofi, stats
from harness.sweeps import repeats
from harness.traffic import Traffic

MIB = 1 << 20
WINDOWS = ["fence", "lock_all", "allocated", "dynamic", "fetch_add"]
NO_UDP, NO_TCP = "over UDP, and goes on over TCP", "and goes on over UDP"
STOPPED = "as it does for a process that is stopped"

pytestmark = pytest.mark.links("auto")


def warned(result, words):
    """The rank of each warning. All of them must have those words."""
    warnings = stats.warnings(result)
    assert all(words in warning for warning in warnings), result
    return sorted(int(re.findall(r"seqlane: rank (\d+)", warning)[0]) for warning in warnings)


def tcp_share(result):
    return stats.total(result, "tcp_bytes_sent") / stats.total(result, "bytes_sent")


def under_either_mpi(test):
    marks = [pytest.mark.mpich, pytest.mark.short]
    return pytest.mark.parametrize("start", ["open_mpi", pytest.param("mpich", marks=marks)], indirect=True)(test)


@pytest.fixture
def start(request):
    """Starts a program on seqlane alone, under one MPI."""

    def under_that_mpi(bed, program, *args, hosts=None, **settings):
        if request.param == "mpich":
            return ofi.start_mpich(bed, ofi.seqlane(**settings), program, *args, hosts=hosts, timeout=60)
        return mpi.start(bed, mpi.seqlane(**settings), program, *args, hosts=hosts, timeout=60)

    return under_that_mpi


@under_either_mpi
@pytest.mark.parametrize(
    ("setting", "size", "least", "most"),
    [
        ("auto", 1000, 0, 0.05),
        ("auto", 20_000, 0.8, 1),
        ("udp", MIB, 0, 0),
        ("tcp", 8, 1, 1),
        *repeats(("auto", MIB, 0.8, 1)),
    ],
)
def test_what_goes_by_tcp(testbed, start, setting, size, least, most):
    with start(testbed(profile="tso"), "traffic", "star", size, 200, links=setting) as job:
        result = job.finish()
    assert least <= tcp_share(result) <= most
    assert not stats.warnings(result)


@under_either_mpi
@pytest.mark.parametrize(("read_ahead", "is_pushed"), [("8MiB", True), ("0", False)])
def test_a_message_just_over_the_eager_limit_is_pushed(testbed, start, read_ahead, is_pushed):
    with start(testbed(profile="tso"), "traffic", "pair", 200_000, 300, read_ahead=read_ahead) as job:
        result = job.finish()
    assert result.figures()["rounds"] == 300
    assert (stats.total(result, "bytes_pushed") > 0) == is_pushed


def test_one_sided_operations_go_by_tcp(testbed):
    result = mpi.run(testbed(profile="tso"), mpi.seqlane(one_sided="on", links="tcp"), "windows", *WINDOWS)
    assert result.passed() == WINDOWS
    assert tcp_share(result) == 1


def test_datagrams_take_over_on_a_lossy_network(testbed):
    bed = testbed()
    bed("loss", 2)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "star", 100_000, 500)
    assert bed.struck("loss") > 100
    assert 0 < tcp_share(result) < 0.5


@under_either_mpi
def test_udp_blocked_from_the_start(testbed, start):
    bed = testbed()
    bed("firewall", "all")
    with start(bed, "traffic", "star", MIB, 50) as job:
        result = job.finish()
    assert bed.struck("firewall") > 0
    assert tcp_share(result) == 1
    assert warned(result, NO_UDP) in ([0], [1], [0, 1])


@pytest.mark.parametrize("one_sided", ["auto", "on"])
def test_windows_with_udp_blocked(testbed, one_sided):
    bed = testbed()
    bed("firewall", "all")
    result = mpi.run(bed, mpi.seqlane(one_sided=one_sided), "windows", *WINDOWS, hosts=["h1", "h1", "h2"], timeout=60)
    assert result.passed() == WINDOWS
    assert bed.struck("firewall") > 0
    assert stats.totals(result)[2]["tcp_bytes_received"] > MIB


def test_every_kind_of_message_with_udp_blocked_one_way(testbed):
    bed = testbed()
    bed("firewall", "h1")
    cases = ["strided", "ssend", "bsend", "persistent", "any_source", "unexpected", "probe", "cancel"]
    result = mpi.run(bed, mpi.installed(), "semantics", *cases, hosts=["h1", "h2", "h2", "h1"], timeout=40)
    assert result.passed() == cases
    assert bed.struck("firewall") > 0
    assert tcp_share(result) == 1


@pytest.mark.short
def test_only_the_blocked_host_is_left_to_tcp(testbed):
    """h3 hears the others, but cannot answer."""
    bed = testbed(hosts=3)
    bed("firewall", "h3")
    result = mpi.run(bed, mpi.installed(), "traffic", "alltoall", 1000, 100, timeout=40)
    assert bed.struck("firewall") > 0
    by_udp = [it["bytes_received"] - it["tcp_bytes_received"] for _, it in sorted(stats.totals(result).items())]
    assert [count > 90_000 for count in by_udp] == [True, True, False]
    assert by_udp[2] == 0


def test_many_blocked_hosts_bring_each_rank_one_warning(testbed):
    bed = testbed(hosts=10)
    bed("firewall", "all")
    result = mpi.run(bed, mpi.installed(), "traffic", "alltoall", 1000, 100, timeout=60)
    assert warned(result, NO_UDP) == list(range(10))
    assert tcp_share(result) == 1


def test_crowded_hosts_are_not_taken_for_blocked(testbed):
    bed = testbed(hosts=4, profile="offload")
    result = mpi.run(bed, mpi.installed(), "traffic", "alltoall", 1000, 1, hosts=bed.hosts * 6)
    assert not stats.warnings(result)
    assert len(stats.totals(result)) == 24
    assert all(counters["bytes_received"] >= 18 * 1000 for counters in stats.totals(result).values())


@pytest.mark.parametrize("fault", ["tcp-reset", pytest.param("tcp-firewall", marks=pytest.mark.long)])
def test_tcp_blocked_from_the_start(testbed, fault):
    bed = testbed()
    bed(fault, "all")
    with Traffic(bed, mpi.seqlane(), "pair", MIB) as traffic:
        traffic.job.wait_for(NO_TCP)
        result = traffic.stop()
    assert bed.struck(fault) > 0
    assert (tcp_share(result), warned(result, NO_TCP)) == (0, [0])


@pytest.mark.parametrize(
    ("hosts", "size", "fault", "blocked"),
    [
        (["h1", "h2"], 8, "firewall", "all"),
        (["h1", "h2"], 4 * MIB, "firewall", "h2"),
        (["h1", "h2", "h3"], 100_000, "tcp-firewall", "h3"),
        (["h1", "h2"], 4 * MIB, "tcp-reset", "all"),
        *repeats(
            (["h1", "h1", "h2", "h2", "h3"], 100_000, "firewall", "all"),
            (["h1", "h2"], 4 * MIB, "tcp-firewall", "all"),
        ),
    ],
)
def test_a_link_fails_in_mid_job(testbed, hosts, size, fault, blocked):
    """The job ends behind the firewall, so its last ACKs must get round that too."""
    bed = testbed(hosts=len(set(hosts)), profile="offload")
    with Traffic(bed, mpi.seqlane(), "alltoall", size, hosts) as traffic:
        traffic.await_bytes(20 * size, "h1")
        bed(fault, blocked)
        traffic.await_strike(fault)
        traffic.await_bytes(max(20 * size, 200_000), "h1")
        result = traffic.stop()
    assert 0 < tcp_share(result) < 1
    assert result.figures()["longest_round_ms"] < 3000
    ranks = warned(result, NO_UDP if fault == "firewall" else NO_TCP)
    assert len(ranks) == len(set(ranks))


def test_links_that_fail_by_turns_come_back(testbed):
    bed = testbed(profile="offload")
    with Traffic(bed, mpi.seqlane(), "alltoall", 300_000) as traffic:
        for fault in ["firewall", "tcp-firewall", "firewall", "tcp-reset"]:
            bed(fault, "all")
            traffic.await_strike(fault)
            traffic.await_bytes(10 * MIB, "h1")
            bed("mend")
        traffic.stop()


def test_a_policer_of_udp_leaves_the_data_to_tcp(testbed):
    bed = testbed(profile="offload")
    bed("police", "20mbit", "udp")
    result = mpi.run(bed, mpi.seqlane(), "traffic", "star", 1_000_000, 50)
    assert tcp_share(result) > 0.9


def test_a_policer_of_both_links_is_not_blamed_on_the_nic(testbed):
    bed = testbed(profile="offload")
    bed("police", "100mbit", "all")
    result = mpi.run(bed, mpi.seqlane(), "traffic", "star", 1_000_000, 15)
    assert bed.struck("police") > 0
    assert not re.search("NIC|driver|offload|firewall", "".join(stats.warnings(result)))


def run_with_a_change(job, folder, change, awaited="ready"):
    with job:
        job.wait_for(awaited)
        change()
        (folder / "go").touch()
        return job.finish()


@pytest.mark.parametrize("mode", ["threads", "window", "stranger", "sender", "receiver"])
def test_firewall_meets_a_job_that_is(testbed, tmp_path, mode):
    bed = testbed()

    def block():
        bed("firewall", "all")
        time.sleep(0.5 if mode in ("threads", "window") else 0)

    hosts = {"stranger": ["h1", "h2", "h2"], "window": ["h1", "h1", "h2", "h2"]}.get(mode)
    # A rank that stays outside MPI does so for longer than the timeout.
    job = mpi.start(bed, mpi.installed(peer_timeout=2), "midjob", mode, tmp_path, 3, hosts=hosts, timeout=40)
    result = run_with_a_change(job, tmp_path, block)
    assert result.passed() == [mode]
    assert bed.struck("firewall") > 0
    assert stats.total(result, "tcp_bytes_sent") > 300_000


def stop_a_rank(bed, job, folder, seconds):
    """Rank 1 stays stopped for that long after rank 0 has sent to it."""
    with job:
        job.wait_for_line("stopping")
        [pid] = re.findall(r"stopping (\d+)", job.so_far().stdout)
        time.sleep(0.1)
        (folder / "go").touch()
        time.sleep(seconds)
        bed.run("h2", "sh", "-c", f"kill -CONT {pid}")
        result = job.finish()
    assert result.passed() == ["stopped"]
    assert stats.totals(result)[0]["bytes_received"] >= 2 * 300_000
    return result


@under_either_mpi
def test_rank_stopped_for_thrice_the_timeout_is_waited_for(testbed, start, tmp_path):
    bed = testbed()
    result = stop_a_rank(bed, start(bed, "midjob", "stopped", tmp_path, peer_timeout=1), tmp_path, 3)
    assert warned(result, STOPPED) == [0]


def test_pause_does_no_harm_where_only_udp_passes(testbed, tmp_path):
    bed = testbed()
    bed("tcp-reset", "all")
    result = stop_a_rank(bed, mpi.start(bed, mpi.installed(), "midjob", "stopped", tmp_path), tmp_path, 2)
    assert bed.struck("tcp-reset") > 0
    assert tcp_share(result) == 0
