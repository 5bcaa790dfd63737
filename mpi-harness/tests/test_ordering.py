"""Messages keep their order while the traffic moves from UDP to TCP."""

import pytest

from harness import mpi, stats

# Several times what ob1's 16-bit sequence numbers can put back in order.
MESSAGES = 200_000


@pytest.mark.links("auto")
def test_threads_keep_their_order_when_udp_is_blocked(testbed, tmp_path):
    bed = testbed()
    with mpi.start(bed, mpi.installed(), "ordering", tmp_path, MESSAGES, 4, timeout=60) as job:
        job.wait_for("ready")
        bed("firewall", "all")
        (tmp_path / "go").touch()
        result = job.finish()
    assert result.figures()["in_order"] == MESSAGES
    assert bed.struck("firewall") > 0
    assert stats.totals(result)[1]["tcp_bytes_received"] >= 8 * MESSAGES
