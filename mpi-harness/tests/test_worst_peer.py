import re

import pytest

from harness import mpi, stats
from harness.one_way import lose_towards


@pytest.mark.timeout(90)
@pytest.mark.links("auto", "udp")
def test_the_others_name_the_host_that_their_packets_do_not_reach(testbed):
    bed = testbed(hosts=4)
    lose_towards(bed, "h3", 3)
    result = mpi.run(bed, mpi.seqlane(), "traffic", "alltoall", 100_000, 20)
    found = re.findall(r"rank (\d) on \S+: worst peer: (.*), with (\d+) of \d+ segments resent", result.stderr)
    worst = {int(rank): (peer, int(resent)) for rank, peer, resent in found}
    for rank in 0, 1, 3:
        assert worst[rank][0] == "rank 2 on h3"
        assert 0 < worst[rank][1] <= stats.totals(result)[rank]["segments_resent"]
