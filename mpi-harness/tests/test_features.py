"""What TCP does not depend on is dropped, with one warning, where it fails."""

import errno
import socket

import pytest

from harness import mpi, stats
from harness.paths import PROGRAMS
from harness.stats import warnings
from harness.sweeps import repeats
from harness.traffic import Traffic

pytestmark = pytest.mark.links("udp")

MIB = 1 << 20
FAULTS = {"gso": ("gso", 1600), "ecn": ("ect",)}


@pytest.mark.parametrize("broken", [["gso"], ["ecn", "gso"], *repeats(["ecn"])], ids="+".join)
def test_feature_that_never_works(testbed, broken):
    bed = testbed(hosts=3, profile="offload")
    for feature in broken:
        bed(*FAULTS[feature])
    result = mpi.run(bed, mpi.seqlane(), "traffic", "alltoall", 4 * MIB, 5)
    assert result.figures()["rounds"] == 5
    assert len(warnings(result)) == 3 * len(broken), result
    for feature in broken:
        assert bed.struck(FAULTS[feature][0]) > 0
        assert sum(f"without {feature.upper()}" in warning for warning in warnings(result)) == 3, result


@pytest.mark.parametrize("feature", FAULTS)
def test_feature_that_breaks_in_mid_job(testbed, feature):
    bed = testbed(profile="offload")
    with Traffic(bed, mpi.seqlane(), "pair", 4 * MIB) as traffic:
        bed(*FAULTS[feature])
        traffic.await_bytes(200 * MIB, "h2")
        result = traffic.stop()
    assert bed.struck(FAULTS[feature][0]) > 0
    [warning] = [warning for warning in warnings(result) if "from rank 0 on h1" in warning]
    assert f"without {feature.upper()}" in warning


@pytest.mark.parametrize(("feature", "version"), [("gso", 4), ("ecn", 6), *repeats(("gso", 6), ("ecn", 4))])
def test_setting_turns_a_feature_off(testbed, feature, version):
    bed = testbed(profile="offload")
    for host in bed.hosts:
        bed("family", host, version)
    bed(*FAULTS[feature])
    result = mpi.run(bed, mpi.seqlane(**{feature: "off"}), "traffic", "alltoall", MIB, 5)
    assert stats.total(result, "bytes_received") > 10 * MIB
    assert (bed.struck(FAULTS[feature][0]), warnings(result)) == (0, [])


def test_loss_is_not_blamed_on_a_feature(testbed):
    bed = testbed(profile="offload")
    bed("loss", 10)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "alltoall", 4 * MIB, 20)
    assert bed.struck("loss") > 200
    assert warnings(result) == []


OPTIONS = {
    "IP_MTU_DISCOVER": (socket.SOL_IP, 10),
    "IP_TOS": (socket.SOL_IP, socket.IP_TOS),
    "IP_RECVTOS": (socket.SOL_IP, socket.IP_RECVTOS),
    "SO_RCVBUF": (socket.SOL_SOCKET, socket.SO_RCVBUF),
    "SO_TIMESTAMPNS": (socket.SOL_SOCKET, 35),
    "every": (-1, -1),
}


@pytest.mark.parametrize(
    "option", ["every", "SO_RCVBUF", *repeats("IP_MTU_DISCOVER", "IP_TOS", "IP_RECVTOS", "SO_TIMESTAMPNS")]
)
def test_refused_socket_option_costs_no_rail(testbed, option):
    bed = testbed()
    job = (*OPTIONS[option], errno.ENOPROTOOPT, PROGRAMS / "traffic", "alltoall", MIB, 3)
    result = mpi.run(bed, mpi.seqlane(), "refusing", *job)
    assert result.figures()["rounds"] == 3
    assert stats.total(result, "bytes_received") > 6 * MIB
    assert ["this system refuses" in warning for warning in warnings(result)] == [True, True], result
