"""Many more ranks than cores."""

import pytest

from harness import mpi, stats
from harness.sweeps import repeats


@pytest.mark.links("udp")
@pytest.mark.parametrize(
    ("pattern", "size", "buffer"), [("alltoall", 4096, "208KiB"), *repeats(("incast", 65536, "4MiB"))]
)
def test_sixty_four_ranks_do_not_bury_each_other(testbed, pattern, size, buffer):
    bed = testbed(hosts=8, profile="offload")
    result = mpi.run(bed, mpi.seqlane(socket_buffer=buffer), "traffic", pattern, size, 10, hosts=bed.hosts * 8)
    assert result.figures()["rounds"] == 10
    assert stats.warnings(result) == []
    assert stats.total(result, "probes_sent") < stats.total(result, "segments_sent") / 2


@pytest.mark.links("auto")
def test_sixty_four_ranks_connect_once_and_probe_less_than_they_send(testbed):
    bed, pairs, rounds = testbed(hosts=8, profile="tso"), 64 * 63, 10
    result = mpi.run(bed, mpi.seqlane(socket_buffer="208KiB"), "traffic", "alltoall", 4096, rounds, hosts=bed.hosts * 8)
    assert result.figures()["rounds"] == rounds
    assert stats.warnings(result) == []
    assert 0 < stats.total(result, "tcp_connections") < 1.1 * pairs
    assert stats.total(result, "probes_sent") < pairs * rounds
