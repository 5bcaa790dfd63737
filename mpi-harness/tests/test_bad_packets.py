"""Packets that are not the job's own, or no longer as they were sent, never reach the application."""

import sys
from pathlib import Path

import pytest

from harness import mpi, stats, user
from harness.sweeps import repeats
from harness.traffic import Traffic

STRAYS = [sys.executable, Path(__file__).with_name("strays.py")]


@pytest.mark.links("auto", "udp")
def test_strays_are_counted_and_dropped(testbed, tmp_path):
    bed = testbed()
    transport = mpi.seqlane(port_range="5000-5000")
    recording = tmp_path / "earlier-job"
    with bed.start("h1", *user.keeping("net_raw"), *STRAYS, "record", recording, root=True) as recorder:
        recorder.wait_for("recording")
        mpi.run(bed, transport, "traffic", "star", 1000, 50)
        recorder.finish()

    with Traffic(bed, transport, "star", 1000) as traffic:
        bed.run("h2", *STRAYS, "replay", recording, bed.address("h1"), 5000)
        result = traffic.stop()

    target, bystander = stats.totals(result)[0], stats.totals(result)[1]
    for cause in "dropped_stray", "dropped_version", "dropped_malformed":
        assert target[cause] > 0
        assert bystander[cause] == 0
    assert result.figures()["growth_kib"] < 4096


@pytest.mark.parametrize("byte", [5, 700, *repeats(1, 17, 25)], ids=lambda byte: f"byte_{byte}")
@pytest.mark.links("udp")
def test_checksum_catches_flipped_bits(testbed, byte):
    bed = testbed()
    bed("corrupt", 2, byte)
    result = mpi.run(bed, mpi.seqlane(checksum="on"), "traffic", "star", 1 << 20, 4)
    assert result.figures()["rounds"] == 4
    assert 0 < stats.total(result, "dropped_checksum") <= bed.struck("corrupt")
    assert stats.total(result, "segments_resent") > 0


@pytest.mark.links("udp")
def test_without_checksum_the_flips_get_through(testbed):
    """Shows that the flips pass the UDP checksum, and that the programs notice a wrong byte.

    One short message a round keeps every header, ours and Open MPI's, clear of byte 700.
    """
    bed = testbed()
    bed("corrupt", 2, 700)
    result = mpi.run(bed, mpi.seqlane(checksum="off"), "traffic", "pair", 2000, 2000, check=False)
    assert result.status != 0
    assert "wrong payload" in result.stderr
