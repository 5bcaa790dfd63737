"""Buffers in a GPU's memory, on a pretended device."""

import pytest

from harness import mpi, stats

pytestmark = pytest.mark.openmpi5


@pytest.mark.short
@pytest.mark.parametrize("settings", [{}, {"min_rdma_pipeline_size": 0}], ids=["default", "put_enabled"])
def test_messages(testbed, counting_puts, settings):
    """Each has a device buffer at one end or both, so ob1 must copy it even where put is enabled."""
    result = mpi.run(testbed(), counting_puts(mpi.seqlane(**settings)), "device", "contiguous", "strided", timeout=60)
    assert result.figures()["bytes_put"] == 0
    assert result.passed() == ["contiguous", "strided"]
    assert stats.totals(result)[1]["bytes_received"] > 50 << 20


def test_origin_may_be_on_the_device_and_a_window_may_not(testbed):
    result = mpi.run(testbed(), mpi.seqlane().with_mca(osc="^ucx"), "device", "origin", "refused_window", timeout=60)
    assert result.passed() == ["origin", "refused_window"]
