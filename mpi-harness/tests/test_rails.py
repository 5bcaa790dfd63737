"""Several rails, and full ones."""

import time

import pytest

from harness import mpi, stats
from harness.sweeps import repeats
from harness.traffic import Traffic

MIB = 1 << 20


def shares(result, rank, counter):
    """The share of each of eth0 and eth1 in one rank's count."""
    rails = stats.rails(result, rank)
    counts = [rails.get(name, {}).get(counter, 0) for name in ("eth0", "eth1")]
    return [count / sum(counts) for count in counts]


@pytest.mark.links("auto", "udp")
def test_one_large_message_stripes(testbed):
    bed = testbed(rails=2)
    for rail in 0, 1:
        bed("shape", "h2", "500mbit", "256kb", rail)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "pair", 32 * MIB, 1)
    assert min(shares(result, 0, "bytes_sent")) > 0.25
    assert min(bed.received_bytes("h2", rail) for rail in (0, 1)) > 8 * MIB


@pytest.mark.parametrize("slow", [0, *repeats(1)])
@pytest.mark.links("auto", "udp")
def test_adaptive_policy_prefers_the_faster_rail(testbed, slow):
    bed = testbed(rails=2)
    bed("shape", "h2", "50mbit", "256kb", slow)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "pair", 16 * MIB, 3)
    assert shares(result, 0, "bytes_sent")[slow] < 0.3


@pytest.mark.parametrize(("policy", "counter"), [("source", "bytes_sent"), ("destination", "bytes_received")])
@pytest.mark.links("auto", "udp")
def test_static_policy_keeps_a_rank_on_one_rail(testbed, policy, counter):
    result = mpi.run(testbed(hosts=3, rails=2), mpi.seqlane(path_policy=policy), "traffic", "alltoall", MIB, 10)
    for rank in range(3):
        assert max(shares(result, rank, counter)) > 0.9
    # Unlike `first`, it spreads the ranks over the rails.
    assert {shares(result, rank, counter)[0] > 0.9 for rank in range(3)} == {True, False}


def test_first_policy_uses_the_first_rail(testbed):
    result = mpi.run(testbed(rails=2), mpi.seqlane(path_policy="first"), "traffic", "star", MIB, 10)
    for rank in 0, 1:
        assert shares(result, rank, "bytes_sent")[0] > 0.9


@pytest.mark.links("auto", "udp")
def test_any_rail_may_die_and_return(testbed):
    bed = testbed(rails=2)
    for rail in 0, 1:
        bed("shape", "h2", "500mbit", "256kb", rail)
    with Traffic(bed, mpi.seqlane(), "pair", 4 * MIB) as traffic:
        for rail in 0, 1:
            bed("cut", rail)
            traffic.await_bytes(16 * MIB, "h2", 1 - rail)
            bed("mend")
            traffic.await_bytes(8 * MIB, "h2", rail)
        result = traffic.stop()
    assert bed.struck("cut") > 0
    assert stats.totals(result)[0]["path_failures"] >= 2


@pytest.mark.links("tcp")
def test_a_connection_moves_off_each_rail_that_dies(testbed):
    bed = testbed(rails=2)
    with Traffic(bed, mpi.seqlane(), "pair", MIB) as traffic:
        for rail in 0, 1:
            bed("cut", rail)
            traffic.await_bytes(8 * MIB, "h2", 1 - rail)
            bed("mend")
        result = traffic.stop()
    assert bed.struck("cut") > 0
    assert stats.totals(result)[0]["tcp_connections"] >= 2


def test_incast_into_a_small_queue(testbed):
    bed = testbed(hosts=8)
    bed("shape", "h1", "1gbit", "128kb")
    result = mpi.run(bed, mpi.seqlane(), "incast", 16 * MIB)
    assert result.figures()["senders"] == 7
    assert stats.totals(result)[0]["bytes_received"] >= 7 * 16 * MIB
    assert bed.struck("queue") > 0


@pytest.mark.links("udp")
def test_ecn_marks_are_echoed_and_obeyed(testbed):
    bed = testbed()
    bed("congest", 20)
    totals = stats.totals(mpi.run(bed, mpi.seqlane(), "traffic", "pair", 4 * MIB, 3))
    assert bed.struck("congest") > 0
    assert totals[1]["ecn_marks"] > 0
    # Nothing is dropped here, so only the echo of the marks can have caused these.
    assert totals[0]["window_cuts"] > 10


@pytest.mark.links("auto", "udp")
def test_ecn_marks_on_light_traffic_are_seen(testbed):
    """Most reads of such traffic skip the control messages that carry the marks."""
    bed = testbed()
    bed("congest", 20)
    totals = stats.totals(mpi.run(bed, mpi.seqlane(), "traffic", "pair", 8, 2000))
    assert 0 < totals[1]["ecn_marks"] <= bed.struck("congest")


def test_all_to_all_survives_a_blackout(testbed):
    bed = testbed(hosts=4)
    with Traffic(bed, mpi.seqlane(), "alltoall", MIB) as traffic:
        bed("cut", "all")
        time.sleep(0.2)
        bed("mend")
        traffic.await_bytes(8 * MIB, "h4")
        result = traffic.stop()
    assert bed.struck("cut") > 0
    assert result.figures()["longest_round_ms"] >= 200
