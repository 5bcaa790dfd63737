"""Buffers in a GPU's memory, on a pretended device."""

import pytest

from harness import mpi, stats

pytestmark = pytest.mark.openmpi5


@pytest.mark.short
def test_messages(testbed):
    """Each has a device buffer at one end or both."""
    result = mpi.run(testbed(), mpi.seqlane(), "device", "contiguous", "strided", timeout=60)
    assert result.passed() == ["contiguous", "strided"]
    assert stats.totals(result)[1]["bytes_received"] > 50 << 20


def test_origin_may_be_on_the_device_and_a_window_may_not(testbed):
    if mpi.series() == "6.0":
        pytest.skip("NOT TESTED: under Open MPI 6.0 windows do not run on seqlane's own operations")
    result = mpi.run(testbed(), mpi.seqlane().with_mca(osc="^ucx"), "device", "origin", "refused_window", timeout=60)
    assert result.passed() == ["origin", "refused_window"]
