"""Buffers in a GPU's memory, on a pretended device."""

import pytest

from harness import mpi, stats

pytestmark = pytest.mark.openmpi5


@pytest.mark.parametrize("settings", [{}, {"min_rdma_pipeline_size": 0}], ids=["default", "by_put"])
def test_messages(testbed, settings):
    result = mpi.run(testbed(), mpi.seqlane(**settings), "device", "contiguous", "strided", timeout=60)
    assert result.passed() == ["contiguous", "strided"]
    assert stats.totals(result)[1]["bytes_received"] > 50 << 20


def test_origin_may_be_on_the_device_and_a_window_may_not(testbed):
    result = mpi.run(testbed(), mpi.seqlane().with_mca(osc="^ucx"), "device", "origin", "refused_window", timeout=60)
    assert result.passed() == ["origin", "refused_window"]
