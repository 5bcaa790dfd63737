"""Every byte arrives, for every kind of MPI message, through loss and on each provider."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from harness import mpi, stats, user
from harness.sweeps import repeats
from harness.traffic import Traffic

KIB, MIB = 1 << 10, 1 << 20
# At an MTU of 1500, less the headers of IPv4, UDP and seqlane.
PACKET_PAYLOAD = 1500 - 20 - 8 - 26
TWO_BY_TWO = ["h1", "h1", "h2", "h2"]
SEMANTICS = ["strided", "ssend", "bsend", "persistent", "any_source", "unexpected", "probe", "cancel", "truncate"]
COLLECTIVES = ["bcast", "reductions", "gathers", "alltoall", "nonblocking"]

# At 10% the kernel's TCP takes minutes over these transfers.
HEAVY_LOSS = pytest.mark.links("auto", "udp")
SETTINGS = {"default": {}, "udp": {"provider": "udp"}, "small_buffer": {"socket_buffer": "208KiB"}}


@pytest.fixture(scope="module")
def boundary_sizes():
    """Every size up to three packets, then each side of every limit. Headers move a limit down by under 100 bytes."""
    parameters = mpi.parameters()
    limits = {16 * KIB, 64 * KIB, 128 * KIB}
    limits |= {int(parameters[name]["value"]) for name in ("eager_limit", "max_send_size")}
    # One system call carries up to 44 packets.
    limits |= {packets * PACKET_PAYLOAD for packets in (4, 5, 43, 44, 45)}
    sizes = set(range(3 * PACKET_PAYLOAD + 9))
    sizes |= {limit + offset for limit in limits for offset in range(-100, 9) if limit <= 256 * KIB}
    sizes |= {limit + offset for limit in limits for offset in (-81, -80, -79, -57, -56, -55, -33, -32, -31)}
    sizes |= {(1 << power) + offset for power in range(23) for offset in (-1, 0, 1)}
    return sorted(sizes | {8 * MIB + 1, 16 * MIB - 1, 32 * MIB + 1, 64 * MIB})


@pytest.mark.links("udp")
def test_a_full_packet_carries_the_payload_that_the_boundaries_assume(testbed, tmp_path):
    bed, recording = testbed(), tmp_path / "packets"
    with Traffic(bed, mpi.seqlane(), "pair", 4 * MIB) as traffic:
        recorder = [*user.keeping("net_raw"), sys.executable, Path(__file__).with_name("strays.py")]
        bed.run("h2", *recorder, "record", recording, root=True)
        traffic.stop()
    # Bytes 16 to 23 of a packet are its offset in the stream.
    offsets = [int.from_bytes(bytes.fromhex(line)[16:24], "little") for line in recording.read_text().split()]
    step = statistics.mode(after - before for before, after in pairwise(offsets))
    # The kernel may have merged a batch before the recorder saw it.
    assert step in range(PACKET_PAYLOAD, 64 * KIB, PACKET_PAYLOAD)


def marks_of(settings, loss):
    """`make test` has the defaults under light and heavy loss, and the other provider under heavy loss."""
    if loss == 10:
        return [HEAVY_LOSS, pytest.mark.repeat] if settings == "small_buffer" else [HEAVY_LOSS]
    if settings == "default":
        return [pytest.mark.short if loss == 1 else pytest.mark.repeat]
    return [pytest.mark.long]


@pytest.mark.parametrize(
    ("settings", "loss"),
    [pytest.param(settings, loss, marks=marks_of(settings, loss)) for settings in SETTINGS for loss in (0, 1, 10)],
)
def test_every_byte_arrives(testbed, boundary_sizes, settings, loss, links):
    bed = testbed()
    bed("loss", loss)
    transport = mpi.seqlane(**SETTINGS[settings])

    sizes = mpi.run(bed, transport.with_mca(btl_base_verbose=1), "sizes", *boundary_sizes)
    assert f"provider {SETTINGS[settings].get('provider', 'seqlane')}, rails" in sizes.stderr
    assert sizes.figures()["sizes"] == len(boundary_sizes)
    assert stats.total(sizes, "bytes_received") >= sum(boundary_sizes)
    assert mpi.run(bed, transport, "semantics", hosts=TWO_BY_TWO).passed() == SEMANTICS
    assert mpi.run(bed, transport, "collectives", hosts=TWO_BY_TWO).passed() == COLLECTIVES

    if loss:
        assert bed.struck("loss") > 100
        assert stats.repairs(sizes, links) > 0


@pytest.mark.parametrize(("profile", "mtu"), [("offload", 1500), ("wire", 9000)])
def test_other_networks(testbed, boundary_sizes, profile, mtu):
    result = mpi.run(testbed(profile=profile, mtu=mtu), mpi.seqlane(), "sizes", *boundary_sizes)
    assert result.figures()["sizes"] == len(boundary_sizes)
    assert stats.rails(result, 0)["eth0"]["packet_size"] == mtu - 28


def test_two_ranks_over_loopback(boundary_sizes):
    transport = mpi.seqlane(if_include="lo")
    assert mpi.run(None, transport, "sizes", *boundary_sizes).figures()["sizes"] == len(boundary_sizes)
    assert mpi.run(None, transport, "semantics").passed() == SEMANTICS


def test_eight_threads_a_rank(testbed):
    bed = testbed()
    bed("loss", 1)
    assert mpi.run(bed, mpi.seqlane().with_mca(mpi_yield_when_idle=1), "threads").figures()["threads"] == 8
    assert bed.struck("loss") > 0


def test_32_ranks_share_their_sockets(testbed):
    bed = testbed(hosts=4, rails=2)
    transport = mpi.seqlane(if_include="eth0,eth1", source_ports=4)
    result = mpi.run(bed, transport, "traffic", "alltoall", 20000, 3, hosts=bed.hosts * 8)
    assert result.figures()["rounds"] == 3
    assert 2 <= result.figures()["udp_sockets"] <= 2 * 4
    assert len(stats.totals(result)) == 32


@pytest.mark.long
@pytest.mark.timeout(700)
def test_message_beyond_4_gib(testbed):
    """Needs 9 GiB of memory."""
    size = (4 << 30) + 1
    result = mpi.run(testbed(profile="offload"), mpi.seqlane(), "sizes", size, timeout=600)
    assert result.figures()["sizes"] == 1
    assert stats.total(result, "bytes_received") >= size


def test_message_arrives_while_its_sender_sleeps(testbed, tmp_path):
    bed = testbed()
    bed("loss", 10)
    assert mpi.run(bed, mpi.seqlane(), "absent", "sender", tmp_path).figures()["rounds"] == 100
    assert bed.struck("loss") > 100


@pytest.mark.parametrize("jobs", [12, *repeats(40), pytest.param(200, marks=pytest.mark.long)])
def test_jobs_that_send_and_finalize_at_once(testbed, jobs):
    # A cluster for each job in flight: launchers that start together race to create their session folders.
    beds = [testbed() for _ in range(4)]

    def run_jobs(bed):
        bed("loss", 10)
        return [mpi.run(bed, mpi.seqlane(), "absent", "finalize").figures() for _ in range(jobs // len(beds))]

    with ThreadPoolExecutor(len(beds)) as pool:
        assert [job for some in pool.map(run_jobs, beds) for job in some] == [{"received": 20}] * jobs
    assert sum(bed.struck("loss") for bed in beds) > jobs


@pytest.mark.parametrize("children", [1, 3])
def test_spawn_and_disconnect(testbed, children):
    if children > 1 and mpi.series() == "5.0":
        pytest.skip("NOT TESTED: Open MPI 5.0's launcher fails at a second spawn, over btl/tcp too")
    bed = testbed()
    bed("loss", 10)
    assert mpi.run(bed, mpi.seqlane(), "spawn", "h2", children).figures()["children"] == children
    assert bed.struck("loss") > 0


@pytest.mark.short
@pytest.mark.openmpi5
def test_session_that_ends_with_messages_in_flight(testbed):
    bed = testbed()
    bed("loss", 10)
    assert mpi.run(bed, mpi.seqlane(), "session").figures()["received"] == 30
    assert bed.struck("loss") > 0
