"""The MPI programs on the reliable libfabric endpoint, under Open MPI's mtl/ofi and under MPICH."""

import time

import pytest

from harness import mpi, ofi, stats, support
from harness.sweeps import repeats

KIB, MIB = 1 << 10, 1 << 20
TWO_BY_TWO = ["h1", "h1", "h2", "h2"]
SEMANTICS = ["strided", "ssend", "bsend", "persistent", "any_source", "unexpected", "probe", "cancel", "truncate"]
COLLECTIVES = ["bcast", "reductions", "gathers", "alltoall", "nonblocking"]
WINDOWS = [
    *("fence", "post_start", "lock", "lock_all", "allocated", "dynamic"),
    *("accumulate", "fetch_add", "compare_swap"),
]
# Every size up to two packets, and each side of the inject and eager limits.
SIZES = [*range(3000), *(limit + by for limit in (16 * KIB, 64 * KIB) for by in range(-40, 9)), MIB, 32 * MIB + 1]

under_each_mpi = pytest.mark.parametrize(
    "run", [pytest.param(mpi.run, id="mtl_ofi"), pytest.param(ofi.run_mpich, id="mpich", marks=pytest.mark.mpich)]
)
started_by_each_mpi = pytest.mark.parametrize(
    "start", [pytest.param(mpi.start, id="mtl_ofi"), pytest.param(ofi.start_mpich, id="mpich", marks=pytest.mark.mpich)]
)


def assert_carried_by_seqlane(result, ranks):
    totals = stats.totals(result)
    assert sorted(totals) == list(range(ranks))
    assert all(counters["bytes_sent"] > 0 for counters in totals.values())


@under_each_mpi
@pytest.mark.parametrize("loss", [pytest.param(1, marks=pytest.mark.short), *repeats(0)])
def test_every_byte_arrives(testbed, run, loss, links):
    bed = testbed()
    bed("loss", loss)

    sizes = run(bed, ofi.seqlane(), "sizes", *SIZES)
    assert sizes.figures()["sizes"] == len(SIZES)
    assert stats.total(sizes, "bytes_received") >= sum(SIZES)
    for program, cases in ("semantics", SEMANTICS), ("collectives", COLLECTIVES):
        result = run(bed, ofi.seqlane(), program, hosts=TWO_BY_TWO)
        assert result.passed() == cases
        assert_carried_by_seqlane(result, 4)

    if loss:
        assert bed.struck("loss") > 100
        assert stats.repairs(sizes, links) > 0


@under_each_mpi
def test_eight_threads_a_rank(testbed, run):
    result = run(testbed(), ofi.seqlane().with_mca(mpi_yield_when_idle=1), "threads")
    assert result.figures()["threads"] == 8
    assert_carried_by_seqlane(result, 2)


@pytest.mark.short
@under_each_mpi
def test_job_that_sends_and_finalizes_at_once(testbed, run):
    bed = testbed()
    bed("loss", 30)
    assert run(bed, ofi.seqlane(), "absent", "finalize").figures() == {"received": 20}
    assert bed.struck("loss") > 0


@under_each_mpi
def test_rank_held_with_nothing_in_flight_gets_one_warning(testbed, run):
    result = run(testbed(), ofi.seqlane(peer_timeout=1), "held", "rank", 2)
    assert result.passed() == ["held"]
    assert result.stderr.count("stopped answering") == 1
    assert_carried_by_seqlane(result, 2)


@pytest.mark.mpich
def test_parent_survives_a_disconnected_child_that_stops(testbed):
    result = ofi.run_mpich(testbed(), ofi.seqlane(peer_timeout=1), "held", "child", 2, timeout=30)
    assert result.passed() == ["held"]
    assert result.stderr.count("stopped answering") == 1
    assert_carried_by_seqlane(result, 2)


@under_each_mpi
@pytest.mark.parametrize(("call", "size"), [("send", 16 * KIB), ("isend", 64 * KIB)])
def test_rank_that_only_probes_holds_its_senders_back(testbed, run, call, size):
    """Each of the three sends 48 MiB."""
    result = run(
        testbed(hosts=4, profile="offload"), ofi.seqlane(), "unexpected", "probed", call, size, 48 * MIB // size
    )
    # The cap of 40 MiB, a grant and a window of 4 MiB for each sender, 8 MiB read ahead, and spare buffers.
    assert result.figures()["receiver_growth_kib"] < 88 * 1024
    assert result.figures()["sender_growth_kib"] < 32 * 1024
    assert_carried_by_seqlane(result, 4)


@under_each_mpi
@pytest.mark.parametrize(
    "size",
    [
        pytest.param(16000, marks=pytest.mark.short),
        *(pytest.param(size, marks=pytest.mark.long) for size in (8, 128, 1000, 64 * KIB, MIB)),
    ],
)
def test_flooded_rank_that_waits_for_a_third_stays_under_the_cap(testbed, run, size):
    result = run(testbed(hosts=3, profile="offload"), ofi.seqlane(), "unexpected", "waiting", "send", size, 2)
    figures = result.figures()
    assert 38 * MIB < figures["messages_held"] * (size + 256) < 46 * MIB
    assert figures["receiver_growth_kib"] < 64 * 1024
    assert figures["sender_growth_kib"] < 16 * 1024
    assert_carried_by_seqlane(result, 3)


@pytest.mark.mpich
@pytest.mark.parametrize(
    "words",
    ["last isend 65536 1000", "last isend 16384 1700", "crossed isend 16384 3000", "crossed send 1048576 4"],
)
def test_back_pressure_makes_no_deadlock(testbed, words):
    result = ofi.run_mpich(testbed(profile="offload"), ofi.seqlane(), "unexpected", *words.split(), timeout=60)
    assert result.figures()["receiver_growth_kib"] < 96 * 1024
    assert_carried_by_seqlane(result, 2)


@under_each_mpi
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        pytest.param(3, "ring isend 16000 4000", marks=pytest.mark.short),
        pytest.param(3, "ring isend 8 300000", marks=pytest.mark.long),
        pytest.param(3, "ring send 50000000 2", marks=pytest.mark.long),
        (2, "last send 1048576 63"),
    ],
)
def test_what_runs_over_tcp_runs_beyond_the_cap(testbed, run, ranks, words):
    result = run(testbed(hosts=ranks, profile="offload"), ofi.seqlane(), "unexpected", *words.split(), timeout=60)
    assert "seconds" in result.figures()
    assert_carried_by_seqlane(result, ranks)


@under_each_mpi
@pytest.mark.parametrize("seconds", [2, pytest.param(13, marks=pytest.mark.long)])
def test_sender_finalizes_long_before_its_receiver_comes(testbed, run, seconds):
    hosts = ["h1", *["h2"] * 7]
    result = run(testbed(profile="offload"), ofi.seqlane(), "finalize", "late", seconds, 16000, 1000, hosts=hosts)
    assert result.figures()["received"] == 1000
    assert stats.totals(result)[1]["bytes_received"] >= 16000 * 1000


@pytest.mark.mpich
@pytest.mark.parametrize(("size", "count"), [(16000, 4000), (MIB, 4)])
def test_closing_waits_for_sends_whose_requests_were_freed(testbed, size, count):
    result = ofi.run_mpich(testbed(profile="offload"), ofi.seqlane(peer_timeout=1), "finalize", "freed", 2, size, count)
    assert result.figures()["received"] == count
    assert_carried_by_seqlane(result, 2)


@pytest.mark.mpich
@pytest.mark.parametrize("words", ["unreceived 16000 4000", "unreceived 50000000 1", "gone 8 5", "gone 1048576 2"])
def test_peer_that_finalizes_without_receiving_neither_hangs_nor_fails_the_job(testbed, words):
    result = ofi.run_mpich(testbed(profile="offload"), ofi.seqlane(), "finalize", *words.split(), timeout=30)
    assert_carried_by_seqlane(result, 2)


@pytest.mark.mpich
def test_sender_that_never_freed_a_window_still_delivers(testbed):
    """MPICH fails such a job at its end, over tcp too."""
    with ofi.start_mpich(testbed(), ofi.seqlane(), "finalize", "leaked", 1, 16000, 60, timeout=20) as job:
        result = job.finish(check=False)
    assert result.figures()["received"] == 60
    assert "default nic=seqlane" in result.stderr


def finalize_in_outage(bed, start, transport, folder, *, polls_for, lasts):
    with start(bed, transport, "finalize", "outage", folder, polls_for, timeout=45) as job:
        job.wait_until((folder / "ready").exists, "it was ready")
        # For the barrier's last packets.
        time.sleep(0.2)
        bed("cut", "all")
        (folder / "go").touch()
        if lasts:
            time.sleep(lasts)
            assert bed.struck("cut") > 0
            bed("mend")
        return job.finish(check=False)


@started_by_each_mpi
@pytest.mark.parametrize("seconds", [1, pytest.param(14, marks=pytest.mark.long)])
def test_last_sends_outlast_an_outage(testbed, start, tmp_path, seconds):
    result = finalize_in_outage(testbed(), start, ofi.seqlane(), tmp_path, polls_for=0, lasts=seconds)
    assert (result.status, result.figures()) == (0, {"received": 5}), result
    assert_carried_by_seqlane(result, 2)


@started_by_each_mpi
@pytest.mark.parametrize("polls_for", [pytest.param(0, marks=pytest.mark.short), 50], ids=["closing", "mid_job"])
def test_lost_injects_fail_the_job(testbed, start, tmp_path, polls_for):
    result = finalize_in_outage(
        testbed(), start, ofi.seqlane(peer_timeout=1), tmp_path, polls_for=polls_for, lasts=None
    )
    assert result.status != 0
    assert "messages that it has sent were lost" in result.stderr


def test_more_addresses_than_a_name_holds(testbed):
    bed = testbed(rails=5)
    bed("family", "h1", 46)
    result = mpi.run(bed, ofi.seqlane(), "sizes", 8, MIB, MIB)
    assert result.figures()["sizes"] == 3
    assert sorted(stats.rails(result, 0)) == ["eth0", "eth1", "eth2", "eth3"]


@pytest.mark.mpich
@pytest.mark.parametrize("loss", [0, pytest.param(1, marks=pytest.mark.short)])
def test_windows_under_mpich(testbed, loss):
    bed = testbed()
    bed("loss", loss)
    result = ofi.run_mpich(bed, ofi.seqlane(), "windows")
    assert result.passed() == WINDOWS
    assert_carried_by_seqlane(result, 2)
    assert (bed.struck("loss") > 0) == bool(loss)


@pytest.mark.short
def test_windows_under_open_mpi_take_btl_ofi_only_where_it_works(testbed):
    """4.1 must keep them on osc/pt2pt, which sends messages, since its osc/rdma deadlocks on dynamic ones."""
    transport = ofi.seqlane().with_mca(btl="self,ofi", osc="^ucx", osc_rdma_acc_use_amo=0, mpi_yield_when_idle=1)
    result = mpi.run(testbed(), transport, "windows", timeout=60)
    assert result.passed() == WINDOWS
    assert result.stderr.count(": total: ") == (2 if mpi.series() == "4.1" else 4)
    assert support.summed(result, "bytes_received").total() > 6 * MIB
