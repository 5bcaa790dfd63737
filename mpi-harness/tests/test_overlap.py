"""Large messages travel while the ranks are outside MPI, and small ones pass them."""

import pytest

from harness import mpi, ofi, stats
from harness.sweeps import repeats

MIB = 1 << 20
OB1 = pytest.param(mpi.start, mpi.seqlane, id="ob1", marks=pytest.mark.short)
TAGGED = [
    pytest.param(mpi.start, ofi.seqlane, id="mtl_ofi"),
    pytest.param(ofi.start_mpich, ofi.seqlane, id="mpich", marks=[pytest.mark.mpich, pytest.mark.short]),
]


def run_away(bed, start, transport, folder, cases):
    """Keeps the ranks outside MPI in each case until h1 has received that many bytes."""
    with start(bed, transport, "overlap", folder, *cases, timeout=60) as job:
        total = 0
        for name, (awaited, whole) in cases.items():
            job.wait_for(f"away {name}")
            job.wait_until(lambda goal=total + awaited: bed.received_bytes("h1") >= goal, f"the data of {name}")
            total += whole
            (folder / name).touch()
        result = job.finish()
    assert result.passed() == list(cases)
    return result


@pytest.mark.parametrize(("start", "transport"), [OB1, *TAGGED])
@pytest.mark.parametrize("loss", [2, *repeats(0)])
def test_messages_travel_while_both_ranks_are_away(testbed, tmp_path, start, transport, loss):
    bed = testbed()
    bed("loss", loss)
    cases = {"posted": (6 * MIB, 6 * MIB), "unexpected": (6 * MIB, 6 * MIB), "misfit": (4 * MIB, 4 * MIB)}
    result = run_away(bed, start, transport(), tmp_path, cases)
    assert stats.totals(result)[0]["bytes_read_ahead"] >= 9 * MIB
    assert bool(bed.struck("loss")) == bool(loss)


@pytest.mark.parametrize(("read_ahead", "awaited"), [("8MiB", 8 * MIB), ("64MiB", 40 * MIB), ("0", 0)])
def test_ob1_reads_ahead_as_far_as_the_setting_allows(testbed, tmp_path, read_ahead, awaited):
    bed = testbed(profile="offload")
    result = run_away(bed, mpi.start, mpi.seqlane(read_ahead=read_ahead), tmp_path, {"huge": (awaited, 0)})
    assert stats.totals(result)[0]["bytes_read_ahead"] <= awaited


@pytest.mark.parametrize(("start", "transport"), TAGGED)
def test_the_tagged_endpoint_places_a_posted_message_of_any_size(testbed, tmp_path, start, transport):
    result = run_away(testbed(profile="offload"), start, transport(read_ahead=0), tmp_path, {"huge": (40 * MIB, 0)})
    assert stats.total(result, "bytes_read_ahead") == 0


@pytest.mark.parametrize(("start", "transport"), [OB1, *TAGGED])
def test_reductions_pass_a_large_message(testbed, tmp_path, start, transport):
    """Behind the message, there would be two or three."""
    bed = testbed(profile="offload")
    bed("shape", "h2", "1gbit", "256kb")
    with start(bed, transport(), "overlap", tmp_path, "passing", timeout=60) as job:
        assert job.finish().figures()["reductions"] > 30


def test_a_message_that_ob1_may_split_goes_in_fragments(testbed, tmp_path):
    transport = mpi.seqlane().with_mca(pml_ob1_use_all_rdma=1)
    result = run_away(testbed(), mpi.start, transport, tmp_path, {"posted": (0, 0), "misfit": (0, 0)})
    assert stats.total(result, "bytes_read_ahead") == 0


def test_a_send_that_was_abandoned_fails_its_receive(testbed, tmp_path):
    transport = mpi.seqlane().with_mca(async_mpi_finalize=1)
    with mpi.start(testbed(), transport, "overlap", tmp_path, "abandoned", timeout=40) as job:
        job.wait_until(lambda: stats.totals(job.so_far()), "the sender has closed")
        (tmp_path / "abandoned").touch()
        result = job.finish(check=False)
    assert result.status
    assert "its sender called MPI_Finalize" in result.stderr
