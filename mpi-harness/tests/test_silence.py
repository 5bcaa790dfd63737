"""Silences that are not the job's end."""

import re
import signal
import time
from dataclasses import replace

import pytest

from harness import mpi, stats

PATIENCE = 0.5
IMPATIENT = mpi.seqlane(peer_timeout=PATIENCE, close_timeout=PATIENCE)


def messages(result):
    """What seqlane printed, other than its counters."""
    return stats.warnings(result)


def await_stop(job):
    job.wait_for_line("stopping")
    return re.findall(r"stopping (\d+)", job.so_far().stdout)[0]


def await_message(job):
    job.wait_until(lambda: messages(job.so_far()), "seqlane noticed the silence")
    time.sleep(3 * PATIENCE)


def test_rank_at_a_breakpoint_gets_one_warning(testbed):
    bed = testbed()
    with mpi.start(bed, IMPATIENT, "paused", "rank", timeout=40) as job:
        pid = await_stop(job)
        await_message(job)
        bed.run("h2", "sh", "-c", f"kill -CONT {pid}")
        result = job.finish()
    assert result.passed() == ["rank"]
    [warning] = messages(result)
    assert "rank 1 on h2" in warning


@pytest.mark.parametrize(
    ("blow", "last_ack_is_lost"),
    [
        (signal.SIGSTOP, False),
        (signal.SIGKILL, False),
        pytest.param(signal.SIGSTOP, True, marks=pytest.mark.links("auto", "udp")),
    ],
    ids=["stopped", "killed", "stopped_before_its_last_ack"],
)
def test_parent_outlives_a_disconnected_child(testbed, tmp_path, blow, last_ack_is_lost):
    bed = testbed()
    # Otherwise the launcher ends the parent of a killed child.
    recovery = ("--enable-recovery",) if mpi.series() == "4.1" else ("--runtime-options", "recoverable")
    transport = replace(IMPATIENT, flags=recovery if blow == signal.SIGKILL else ())
    with mpi.start(bed, transport, "paused", "child", "h2", int(blow), tmp_path, timeout=40) as job:
        job.wait_for("traded")
        if last_ack_is_lost:
            bed("firewall", "h2")
        (tmp_path / "go").touch()
        pid = await_stop(job)
        await_message(job)
        (tmp_path / "done").touch()
        job.wait_for("passed parent")
        if blow == signal.SIGSTOP:
            bed.run("h2", "sh", "-c", f"kill -CONT {pid}")
            # After a spawn 5.0's launcher often crashes as it exits, over btl/tcp too.
            job.finish(check=mpi.series() == "4.1")
    assert bool(bed.struck("firewall")) == last_ack_is_lost


def with_ulfm(transport):
    """The launcher's fence at finalize would wait for ever for a host whose only rank has died, over btl/tcp too."""
    return replace(transport.with_mca(async_mpi_finalize=1), flags=("--with-ft", "ulfm"))


@pytest.mark.openmpi5
@pytest.mark.parametrize(
    ("peer_timeout", "seconds"),
    [(1, 2.5), (60, 6), (60, 0)],
    ids=["outliving_the_timeout", "outliving_the_warning", "ending_at_once"],
)
def test_survivors_of_a_killed_rank_go_on(testbed, peer_timeout, seconds):
    transport = with_ulfm(mpi.seqlane(peer_timeout=peer_timeout))
    result = mpi.run(testbed(hosts=3), transport, "survivors", "killed", seconds, timeout=40, check=False)
    assert result.figures().get("survivors") == 2, result
    assert result.figures()["finalize_s"] < 6
    assert set(stats.totals(result)) == {0, 1}
    assert not messages(result)


@pytest.mark.openmpi5
def test_rank_that_only_seqlane_finds_dead_is_reported_to_ulfm(testbed):
    """Without the TCP link a stopped process looks like a dead host."""
    transport = with_ulfm(mpi.seqlane(peer_timeout=1, links="udp"))
    with mpi.start(testbed(hosts=3), transport, "survivors", "stopped", 0, timeout=40) as job:
        job.wait_for("survivors 2")
        assert any("rank 2 on h3" in line for line in messages(job.so_far()))
