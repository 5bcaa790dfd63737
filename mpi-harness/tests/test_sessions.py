"""MPI sessions: one after another, and one that cannot deliver its last messages."""

import pytest

from harness import mpi, ofi, support

pytestmark = pytest.mark.openmpi5

# What `session` sends to each rank in a session.
MESSAGES, BYTES = 30, 300_000 + 29 * 1200


@pytest.mark.short
@pytest.mark.parametrize(
    "transport",
    [mpi.seqlane(), ofi.seqlane(), ofi.seqlane().with_mca(btl="self,ofi")],
    ids=["btl", "provider", "provider_with_windows"],
)
def test_sessions_one_after_another(testbed, transport):
    result = mpi.run_two_sessions(testbed(hosts=3), transport)
    assert result.figures()["received"] == 2 * MESSAGES
    received = support.summed(result, "bytes_received")
    assert min(received[1], received[2]) >= 2 * BYTES


@pytest.mark.short
def test_session_that_loses_its_last_messages_fails_the_job(testbed, tmp_path):
    bed, go = testbed(), tmp_path / "go"
    with mpi.start(bed, mpi.seqlane(close_timeout=0.5), "session", 1, go, timeout=30) as job:
        job.wait_for("waiting")
        bed("cut", "all")
        go.touch()
        result = job.finish(check=False)
    assert bed.struck("cut") > 0
    assert result.status != 0
    assert "rank 0 on h1: messages may have been lost" in result.stderr
