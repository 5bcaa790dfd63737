"""A bond: parallel cables, of which a hash of addresses and ports picks one."""

import pytest

from harness import mpi, ofi, stats
from harness.sweeps import repeats
from harness.traffic import Traffic

MIB = 1 << 20

under_each_mpi = pytest.mark.parametrize(
    ("run", "seqlane"),
    [
        pytest.param(mpi.run, mpi.seqlane, id="btl"),
        pytest.param(ofi.run_mpich, ofi.seqlane, id="mpich", marks=[pytest.mark.mpich, pytest.mark.short]),
    ],
)


@pytest.fixture
def bond(testbed):
    def make(hosts=2):
        bed = testbed(hosts=hosts)
        bed("legs", 4, "200mbit")
        return bed

    return make


def legs_in_use(bed, least=MIB):
    return sum(count > least for count in bed.leg_bytes("h2"))


@under_each_mpi
@pytest.mark.links("auto", "udp")
def test_large_messages_take_every_leg(bond, run, seqlane):
    bed = bond()
    result = run(bed, seqlane(), "sizes", *[8 * MIB] * 4)
    # One job in 2,500 has no port for some leg.
    assert legs_in_use(bed) >= 3
    assert stats.total(result, "ports_added") >= 2


@pytest.mark.parametrize(
    ("settings", "most_sockets"),
    [({"path_policy": "first"}, 8), ({"source_ports": 1}, 1), ({"port_range": "7000-7099"}, 1)],
    ids=["first", "source_ports", "port_range"],
)
@pytest.mark.links("udp")
def test_settings_keep_to_one_leg(bond, settings, most_sockets):
    bed = bond()
    result = mpi.run(bed, mpi.seqlane(if_include="10.77.0.0/24", **settings), "traffic", "pair", 4 * MIB, 2)
    assert legs_in_use(bed) == 1
    # One more is connected to the peer, on the same port.
    assert result.figures()["udp_sockets"] <= most_sockets + 1


@pytest.mark.links("udp")
def test_further_ports_stay_within_the_range(bond):
    bed = bond()
    transport = mpi.seqlane(if_include="10.77.0.0/24", port_range="7000-7099", source_ports=24)
    with Traffic(bed, transport, "pair", 4 * MIB) as traffic:
        traffic.await_bytes(16 * MIB, "h2")
        sockets = bed.run("h1", "ss", "--udp", "--all", "--numeric", "--no-header").stdout.splitlines()
        traffic.stop()
    ports = {int(line.split()[3].rpartition(":")[2]) for line in sockets}
    assert 1 < len(ports) <= 24
    assert ports <= set(range(7000, 7100))
    assert legs_in_use(bed) > 1


@pytest.mark.links("udp")
def test_a_range_with_no_port_to_spare_costs_only_the_other_legs(bond):
    bed = bond()
    transport = mpi.seqlane(if_include="10.77.0.0/24", port_range="7000-7000", source_ports=8)
    result = mpi.run(bed, transport, "traffic", "pair", 4 * MIB, 2)
    assert result.figures()["rounds"] == 2
    assert legs_in_use(bed) == 1


@pytest.mark.links("auto", "udp")
def test_a_peer_that_is_silent_for_a_while_opens_few_sockets(testbed):
    bed = testbed()
    # After a second it rightly tries every port, so an outage that a busy machine has drawn out shows nothing.
    for _ in range(5):
        with Traffic(bed, mpi.seqlane(if_include="10.77.0.0/24"), "pair", 8) as traffic:
            bed("cut", "all")
            traffic.await_strike("cut")
            bed("mend", "cut")
            figures = traffic.stop().figures()
        if figures["longest_round_ms"] < 1000:
            break
    assert 2 < figures["udp_sockets"] <= 9, figures


def test_small_messages_keep_to_one_leg(bond):
    bed = bond()
    mpi.run(bed, mpi.seqlane(), "traffic", "pair", 1000, 3000)
    assert legs_in_use(bed, least=100_000) == 1


@pytest.mark.parametrize("leg", [3, *repeats(1)])
def test_a_dead_leg_stops_no_job(bond, leg):
    """Of the 30 routes among six ranks, some all but surely start on the dead leg."""
    bed = bond(hosts=6)
    bed("cut-leg", leg)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "alltoall", MIB, 3)
    assert result.figures()["rounds"] == 3
    assert bed.struck("leg") > 0


@pytest.mark.links("auto", "udp")
def test_each_leg_may_die_in_mid_transfer(bond):
    bed = bond()
    with Traffic(bed, mpi.seqlane(), "pair", 4 * MIB) as traffic:
        for leg in range(1, 5):
            bed("cut-leg", leg)
            traffic.await_bytes(8 * MIB, "h2")
            bed("mend")
        result = traffic.stop()
    assert bed.struck("leg") > 0
    assert stats.totals(result)[0]["ports_dropped"] > 0


@pytest.mark.links("auto", "udp")
def test_a_lossy_leg_is_avoided(bond):
    bed = bond()
    bed("cut-leg", 2, 5)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "pair", 16 * MIB, 4)
    counts = bed.leg_bytes("h2")
    assert bed.struck("leg") > 0
    assert counts[1] < 0.12 * sum(counts)
    assert stats.totals(result)[0]["ports_dropped"] > 0


@pytest.mark.parametrize(("family", "ecn"), [(4, "on"), (6, "off"), *repeats((4, "off"), (6, "on"))])
def test_every_packet_bears_the_dscp(bond, family, ecn):
    """Data, ACKs and probes, from every socket. Only a reset is the kernel's own."""
    bed = bond()
    for host in bed.hosts:
        bed("family", host, family)
    field = "ip dscp" if family == 4 else "ip6 dscp"
    rules = f"""add table inet classes
        add chain inet classes input {{ type filter hook input priority 0; }}
        add rule inet classes input tcp flags rst accept
        add rule inet classes input iifname eth0 meta l4proto {{ tcp, udp }} {field} af41 counter
        add rule inet classes input iifname eth0 meta l4proto {{ tcp, udp }} {field} != af41 counter"""
    bed.run("h2", "nft", rules)
    mpi.run(bed, mpi.seqlane(dscp="AF41", ecn=ecn, busy_poll="on"), "traffic", "star", 2 * MIB, 2)
    words = bed.run("h2", "nft", "list table inet classes").stdout.split()
    marked, unmarked = (int(words[index + 1]) for index, word in enumerate(words) if word == "packets")
    assert marked > 100
    assert unmarked == 0
