"""A receiver that is busy with other things grows no more than it would over TCP."""

import pytest

from harness import mpi, stats
from harness.sweeps import repeats

KIB = 1 << 10
SENDERS = ["h1", "h2", "h2", "h2"]
# The transport's own buffers. Each flood holds several times this, even counting only 32 KiB of each message.
ALLOWANCE_KIB = 16 * KIB


@pytest.mark.parametrize(("way", "size"), [("send", 128 * KIB), ("isend", 140 * KIB), *repeats(("isend", 64 * KIB))])
def test_three_senders_to_a_rank_that_probes_for_another_tag(testbed, way, size):
    bed, count = testbed(profile="offload"), 500
    ours = mpi.run(bed, mpi.seqlane(), "flood", way, size, count, hosts=SENDERS)
    over_tcp = mpi.run(bed, mpi.tcp(), "flood", way, size, count, hosts=SENDERS)
    assert ours.figures()["received"] == 3 * count
    assert stats.totals(ours)[0]["bytes_received"] >= 3 * count * size
    assert ours.figures()["growth_kib"] <= over_tcp.figures()["growth_kib"] + ALLOWANCE_KIB
