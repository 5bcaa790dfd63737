"""One-sided operations between two ranks on each of two hosts, at 1% loss."""

import pytest

from harness import mpi, stats

CASES = [
    *("fence", "post_start", "lock", "lock_all", "allocated", "dynamic"),
    *("accumulate", "fetch_add", "compare_swap", "computing_target", "own_lock"),
]


@pytest.mark.parametrize("btls", ["self,seqlane", "self,vader,seqlane"], ids=["alone", "with_shared_memory"])
def test_windows(testbed, btls):
    bed = testbed()
    bed("loss", 1)
    result = mpi.run(bed, mpi.seqlane().with_mca(btl=btls), "windows", *CASES, hosts=["h1", "h1", "h2", "h2"])
    assert result.passed() == CASES
    assert bed.struck("loss") > 0
    assert stats.total(result, "segments_resent") > 0
