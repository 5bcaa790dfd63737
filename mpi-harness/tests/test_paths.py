"""On an awkward network a job works, or stops with a message that says why."""

import re
import time

import pytest

from harness import mpi, stats
from harness.sweeps import repeats
from harness.traffic import Traffic

MIB = 1 << 20
SMALLER_PATH = re.compile(r"carries packets of only (\d+) bytes.*MTU")


def assert_star_works(bed):
    result = mpi.run(bed, mpi.seqlane(), "traffic", "star", MIB, 3)
    assert result.figures()["rounds"] == 3
    assert all(bed.received_bytes(host) >= 3 * MIB for host in bed.hosts)


def assert_names_both_ends(result):
    assert result.status != 0
    assert "rank 0 on h1" in result.stderr, result
    assert "rank 1 on h2" in result.stderr, result
    assert re.search(r"10\.77\.0\.[12]:5000", result.stderr), result


@pytest.mark.parametrize("network", ["decoy", "routed"])
def test_addresses_that_mislead(testbed, network):
    bed = testbed(hosts=3)
    bed(network)
    assert_star_works(bed)


@pytest.mark.parametrize("versions", [[6, 6], [46, 4, 6], *repeats([4, 4], [46, 46])], ids=str)
def test_ip_versions(testbed, versions):
    bed = testbed(hosts=len(versions))
    for host, version in zip(bed.hosts, versions, strict=True):
        bed("family", host, version)
    assert_star_works(bed)


def test_rail_that_never_worked_is_left_out(testbed):
    bed = testbed(rails=2)
    bed("cut", 0)
    assert mpi.run(bed, mpi.seqlane(), "traffic", "star", MIB, 3).figures()["rounds"] == 3
    assert bed.struck("cut") > 0


def assert_settled_and_warned_once(result, bed):
    assert bed.struck("narrow") > 0
    [size] = SMALLER_PATH.findall("\n".join(line for line in result.stderr.splitlines() if "rank 0 on h1" in line))
    assert 1200 <= int(size) <= 1472


@pytest.mark.links("auto", "udp")
def test_switch_with_a_smaller_mtu(testbed):
    bed = testbed(mtu=9000)
    bed("narrow", 1500)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "pair", 4 * MIB, 10)
    assert_settled_and_warned_once(result, bed)


@pytest.mark.links("auto", "tcp")
def test_tcp_alone_gets_through_a_switch_with_a_smaller_mtu(testbed):
    bed = testbed(mtu=9000)
    bed("narrow", 1500)
    bed("firewall", "all")
    result = mpi.run(bed, mpi.seqlane(), "traffic", "pair", 4 * MIB, 10, timeout=60)
    assert result.figures()["rounds"] == 10
    assert bed.struck("narrow") > 0
    assert "Check the MTU" in result.stderr


@pytest.mark.links("auto", "udp")
def test_path_that_shrinks_in_mid_transfer(testbed):
    bed = testbed(mtu=9000)
    with Traffic(bed, mpi.seqlane(), "pair", 4 * MIB) as traffic:
        bed("narrow", 1500)
        traffic.await_bytes(20 * MIB, "h2")
        assert_settled_and_warned_once(traffic.stop(), bed)


@pytest.mark.parametrize("blocked", ["h1", "all", *repeats("h2")])
def test_firewall_is_named(testbed, blocked):
    bed = testbed()
    bed("firewall", blocked)
    bed("tcp-firewall", blocked)
    transport = mpi.seqlane(peer_timeout="500ms", port_range="5000-5000")
    result = mpi.run(bed, transport, "traffic", "pair", 8, 1, timeout=20, check=False)
    assert_names_both_ends(result)
    assert "firewall" in result.stderr
    assert bed.struck("firewall") + bed.struck("tcp-firewall") > 0


def test_port_range_confines_the_ports(testbed):
    bed = testbed()
    with Traffic(bed, mpi.seqlane(port_range="5000-5010"), "alltoall", 1000, hosts=bed.hosts * 2) as traffic:
        ports = [int(port) for port in re.findall(r":(\d+)\s", bed.run("h1", "ss", "-Hlun").stdout)]
        traffic.stop()
    assert len(ports) >= 2
    assert all(5000 <= port <= 5010 for port in ports)


def test_used_up_port_range_fails_at_start(testbed):
    transport = mpi.seqlane(port_range="5000-5001")
    result = mpi.run(testbed(), transport, "traffic", "star", 8, 1, hosts=["h1"] * 3 + ["h2"], check=False)
    assert result.status != 0
    assert "port_range" in result.stderr


def test_computing_peer_is_alive_and_memory_stays_bounded(testbed):
    result = mpi.run(testbed(), mpi.seqlane(peer_timeout=1), "absent", "receiver", 2.5)
    assert stats.totals(result)[1]["bytes_received"] >= 120 * MIB
    assert result.figures()["sender_growth_kib"] < 24 * 1024
    assert result.figures()["receiver_growth_kib"] < 24 * 1024


def test_link_down_for_three_seconds_loses_nothing(testbed):
    bed = testbed()
    with Traffic(bed, mpi.seqlane(), "star", MIB) as traffic:
        bed.run("h2", "ip", "link", "set", "eth0", "down")
        time.sleep(3)
        bed.run("h2", "ip", "link", "set", "eth0", "up")
        traffic.await_bytes(4 * MIB, "h2")
        assert traffic.stop().figures()["longest_round_ms"] >= 3000


def test_peer_timeout_of_zero_never_gives_up(testbed):
    bed = testbed()
    with Traffic(bed, mpi.seqlane(peer_timeout=0), "star", MIB) as traffic:
        bed("cut", "all")
        time.sleep(1.5)
        bed("mend")
        assert traffic.stop().figures()["longest_round_ms"] >= 1500
    assert bed.struck("cut") > 0


def test_cut_off_peer_is_reported(testbed):
    bed = testbed()
    with Traffic(bed, mpi.seqlane(peer_timeout=1, port_range="5000-5000"), "star", 8 * MIB) as traffic:
        bed("cut", "h2")
        result = traffic.job.finish(check=False)
    assert_names_both_ends(result)
    assert "stopped answering" in result.stderr


@pytest.mark.parametrize("mode", ["killed", "vanished"])
@pytest.mark.links("udp")
def test_dead_peer_fails_the_pending_sends(testbed, mode):
    """Without TCP a stopped rank looks dead, and the launcher does not end the job first."""
    transport = mpi.seqlane(peer_timeout=1, port_range="5000-5000")
    result = mpi.run(testbed(), transport, "absent", mode, timeout=30, check=False)
    assert_names_both_ends(result)
    assert "stopped answering" in result.stderr
