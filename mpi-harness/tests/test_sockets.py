"""The ports that a rank listens on, and how many sockets it holds."""

import re
import sys
import time
from pathlib import Path

import pytest

from harness import mpi, stats
from harness.traffic import Traffic

MIB = 1 << 20
MOST_STRANGERS = 16

pytestmark = pytest.mark.links("auto")


def sockets(bed, host, *flags):
    """The local addresses of the ranks' sockets, but for those that the launcher gave them."""
    lines = bed.run(host, "ss", "-Hnp", *flags, root=True).stdout.splitlines()
    ours = (re.findall(r"\S+:\d+", line)[0] for line in lines if re.search('"(traffic|midjob)"', line))
    return sorted(address for address in ours if not address.startswith("127."))


def test_tcp_listens_on_the_port_and_the_interfaces_of_udp(testbed):
    bed = testbed(rails=2)
    with Traffic(bed, mpi.seqlane(port_range="47000-47001", if_include="eth1"), "star", MIB, ["h1", "h2", "h2"]) as job:
        assert sockets(bed, "h2", "-lt") == sockets(bed, "h2", "-lu") == ["10.77.1.2:47000", "10.77.1.2:47001"]
        job.stop()


def test_a_job_of_udp_alone_does_not_listen(testbed):
    bed = testbed()
    with Traffic(bed, mpi.seqlane(links="udp"), "star", MIB) as job:
        assert (len(sockets(bed, "h2", "-lu")) > 0, sockets(bed, "h2", "-at")) == (True, [])
        job.stop()


def test_strangers_get_nothing_hold_little_and_are_closed(testbed):
    bed, count = testbed(hosts=3), 600
    transport = mpi.seqlane(port_range="47000-47000", if_include="eth0")
    with Traffic(bed, transport, "star", MIB, ["h1", "h2"]) as traffic:
        script, deadline = Path(__file__).with_name("callers.py"), time.monotonic() + 10
        # Amid the strangers, the job's own call could be turned away as one of them.
        while not sockets(bed, "h1", "-t"):
            assert time.monotonic() < deadline
        with bed.start("h3", sys.executable, script, bed.address("h1"), 47000, count) as callers:
            callers.wait_for("connected")
            held = []
            for _ in range(10):
                held.append(len(sockets(bed, "h1", "-t")))
                time.sleep(0.1)
            assert callers.finish().figures() == {"closed": count, "received": 0}
        result = traffic.stop()
    # Beside the job's own connection, and one that is being read.
    assert 1 < max(held) <= MOST_STRANGERS + 2
    assert stats.totals(result)[0]["tcp_strays"] == count
    assert result.figures()["growth_kib"] < 8192
    assert not stats.warnings(result)


def test_sockets_that_fall_idle_are_closed(testbed, tmp_path):
    """An outage makes both ranks try other source ports, and connect."""
    bed = testbed(rails=2)
    with mpi.start(bed, mpi.seqlane(), "midjob", "idle", tmp_path, timeout=60) as job:
        job.wait_for("ready")
        bed("cut", "all")
        (tmp_path / "go").touch()
        job.wait_until(lambda: len(sockets(bed, "h1", "-au")) > 10, "further ports were opened")
        bed("mend")
        job.wait_for("idle")
        job.wait_until(lambda: len(sockets(bed, "h1", "-aut")) == 4, "each rail had only its own two sockets")
        (tmp_path / "done").touch()
        assert job.finish().passed() == ["idle"]


@pytest.mark.parametrize("is_udp_blocked", [False, True], ids=["udp", "no_udp"])
def test_a_shortage_of_descriptors_costs_only_speed(testbed, is_udp_blocked):
    """Each rank has room for fewer connections than it has peers, and opens a file in each round."""
    bed = testbed(hosts=3, profile="offload")
    if is_udp_blocked:
        bed("firewall", "all")
    hosts = ["h1"] * 5 + ["h2"] * 4 + ["h3"] * 3
    result = mpi.run(bed, mpi.seqlane(if_include="eth0"), "shortage", 8, 5, hosts=hosts)
    assert result.figures()["rounds"] == 5
    assert (bed.struck("firewall") > 0) == is_udp_blocked
    if is_udp_blocked:
        # Each of the 47 pairs on different hosts counts a connection at both ends, and some had to make way.
        assert stats.total(result, "tcp_connections") > 2 * 47
