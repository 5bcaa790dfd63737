"""With a key, nothing crosses between hosts but by seqlane, or else the job ends and says where and why.

No job here asks for seqlane: each is a plain mpirun that could use any transport.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness import mpi, stats, strangers
from harness.capture import capturing
from harness.paths import PROGRAMS, STAGE, open_mpi_tool
from harness.process import run
from harness.sweeps import repeats

pytestmark = pytest.mark.links("auto")

MARK = "Attack-at-dawn!!"
SECONDS = 20
NO_SEQLANE = "OMPI_MCA_mca_base_component_path=SYSTEM_DEFAULT"
# A `^` list puts aside what the distribution's configuration excludes. UCX's and libfabric's TCP stand in for hardware.
PLAIN = mpi.installed().with_mca(pml=None, btl=None)
UCX = {"pml_ucx_tls": "any", "pml_ucx_devices": "any", "opal_common_ucx_tls": "any", "opal_common_ucx_devices": "any"}
OFI = {"btl_ofi_mode": 1, "opal_common_ofi_provider_exclude": "shm,udp,sockets"}
RIVALS = {
    "btl/tcp": ("messages", {"btl_tcp_exclusivity": 2000}),
    "btl/ofi": ("messages", {"btl": "^tcp", "pml": "ob1", "btl_seqlane_exclusivity": 1, **OFI}),
    "pml/ucx": ("messages", {"pml": "^cm", **UCX}),
    "pml/cm": ("messages", {"pml": "^ucx", "mtl": "ofi", "mtl_ofi_provider_include": "tcp", "pml_ob1_priority": 1}),
    "osc/ucx": ("windows", {"pml": "^cm", "osc": "^monitoring", "osc_ucx_priority": 200, **UCX}),
}
ON_ETH0 = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0", "FI_TCP_IFACE": "eth0", "FI_PROVIDER": "tcp,ofi_rxm"}


def keyed(transport, key_file, **env):
    return replace(transport, env={**transport.env, "SEQLANE_KEY_FILE": str(key_file), **env})


def with_odd_rank(rank, variable, *command):
    """A command under which one rank has a variable of its own."""
    script = 'rank=$1 variable=$2; shift 2; [ "$OMPI_COMM_WORLD_RANK" != "$rank" ] || export "$variable"; exec "$@"'
    return ["/bin/sh", "-c", script, "sh", rank, variable, *command]


@pytest.fixture
def watched(tmp_path):
    """Runs a job under a capture. Returns its result, and whether the switch saw the data."""

    def watch(bed, transport, *command, **options):
        file = tmp_path / "capture"
        file.unlink(missing_ok=True)
        with capturing(bed, "switch", file):
            result = mpi.run(bed, transport, *command, timeout=SECONDS, **options)
        return result, MARK.encode() in file.read_bytes()

    return watch


def assert_ends(result, *words):
    """One line of ours has all the words."""
    assert result.status != 0
    assert any(all(word in line for word in words) for line in stats.warnings(result)), str(result)


@pytest.mark.parametrize(
    "rival",
    [
        pytest.param("pml/ucx", marks=pytest.mark.short),
        # In 4.1 it sends no messages.
        pytest.param("btl/ofi", marks=pytest.mark.openmpi5),
        *repeats("btl/tcp", "pml/cm", "osc/ucx"),
    ],
)
def test_a_transport_that_would_win_is_shut(testbed, watched, key_file, rival):
    kind, mca = RIVALS[rival]
    bed, transport = testbed(), PLAIN.with_mca(**mca)
    result, is_seen = watched(bed, keyed(transport, "none", **ON_ETH0), "marked", kind, MARK)
    assert is_seen
    assert sum(rank["bytes_received"] for rank in stats.totals(result).values()) < result.figures()["bytes"]
    result, is_seen = watched(bed, keyed(transport, key_file, **ON_ETH0), "marked", kind, MARK)
    assert not is_seen
    assert stats.total(result, "bytes_received") >= 2 * result.figures()["bytes"]


@pytest.mark.repeat
def test_no_other_component_is_even_started(testbed, key_file):
    """This covers those that need hardware to win, such as coll/ucc and btl/uct."""
    anything = dict.fromkeys(("pml", "osc", "coll", "btl"), "^monitoring")
    verbose = {f"{framework}_base_verbose": 10 for framework in anything}
    transport = PLAIN.with_mca(**anything, **verbose, coll_ucc_enable=1, coll_hcoll_enable=1)
    bed, others = testbed(), {"ucx", "cm", "ucc", "hcoll", "tcp", "ofi", "uct", "openib", "usnic"}

    def started(key):
        said = mpi.run(bed, keyed(transport, key, **ON_ETH0), "collectives").output
        opened = re.findall(r"components_open: found loaded component (\w+)", said)
        btls = re.findall(r"select: no init function; ignoring component (\w+)", said)
        return {name for name in opened if opened.count(name) > btls.count(name)}

    assert {"tcp", "cm"} <= started("none")
    assert (names := started(key_file)) >= {"seqlane", "ob1", "tuned"}
    assert not names & others


@pytest.mark.parametrize("forced", [{"pml": "ucx"}, *repeats({"pml": "cm"}, {"osc": "ucx"})], ids=str)
def test_a_forced_transport_ends_the_job(testbed, key_file, forced):
    [(framework, name)] = forced.items()
    result = mpi.run(testbed(), keyed(PLAIN.with_mca(**forced), key_file), "sizes", 8, check=False, timeout=SECONDS)
    assert_ends(result, f"set to use {framework}/{name}", " on h")


@pytest.mark.repeat
def test_openshmem_ends_the_job(testbed, key_file, tmp_path):
    if not open_mpi_tool("oshcc").exists():
        pytest.skip("NOT TESTED: this Open MPI has no OpenSHMEM")
    (tmp_path / "app.c").write_text("#include <shmem.h>\nint main(void) { shmem_init(); shmem_finalize(); }\n")
    run(open_mpi_tool("oshcc"), "-o", tmp_path / "app", tmp_path / "app.c", env={"OSHMEM_CC": "cc", "OMPI_CC": "cc"})
    result = mpi.run(testbed(), keyed(PLAIN, key_file), tmp_path / "app", check=False, timeout=SECONDS)
    assert_ends(result, "OpenSHMEM", " on h")


def odd_variable(fault, key_file):
    """What gives a rank that fault, and what should be said of it."""
    other = key_file.with_name("other")
    if fault == "another key":
        run(STAGE / "bin/seqlane", "keygen", other)
    elif fault == "open key file":
        shutil.copy(key_file, other).chmod(0o644)
    elif fault == "damaged key file":
        shutil.copy(key_file, other).write_text("nonsense\n")
    if fault in strangers.KINDS:
        variables, reason = strangers.build(fault, key_file.parent)
        return f"LD_PRELOAD={variables['LD_PRELOAD']}", reason
    return {
        "no seqlane": (NO_SEQLANE, "seqlane is not running there"),
        "no key": ("SEQLANE_KEY_FILE=none", "key"),
        "another key": (f"SEQLANE_KEY_FILE={other}", "key"),
        "no interface": ("OMPI_MCA_btl_tcp_if_include=eth7", "leaves it no interface"),
    }.get(fault, (f"SEQLANE_KEY_FILE={other}", str(other)))


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param("no seqlane", marks=pytest.mark.short),
        "no key",
        *repeats("another key", "missing key file", "open key file", "damaged key file"),
        *repeats("no interface", "series", "debug", "release"),
    ],
)
def test_one_odd_host_ends_the_job(testbed, watched, key_file, fault):
    variable, cause = odd_variable(fault, key_file)
    command = with_odd_rank(1, variable, PROGRAMS / "marked", "messages", MARK)
    result, is_seen = watched(testbed(), keyed(PLAIN, key_file), *command, check=False)
    assert_ends(result, "on h2", cause)
    assert not is_seen


@pytest.mark.repeat
@pytest.mark.parametrize("odd", [0, 3])
@pytest.mark.parametrize("fetching", [{}, {"pmix_base_async_modex": 1, "pmix_base_collect_data": 0}], ids=["", "late"])
def test_a_rank_without_seqlane_is_found_before_anyone_sends(testbed, key_file, odd, fetching):
    """It would dial the others by btl/tcp, while they only wait for it."""
    hosts = ["h1", "h2", "h2", "h3"]
    command = with_odd_rank(odd, NO_SEQLANE, PROGRAMS / "traffic", "incast", 1000, 1)
    transport = keyed(PLAIN.with_mca(**fetching), key_file)
    result = mpi.run(testbed(hosts=3), transport, *command, hosts=hosts, check=False, timeout=SECONDS)
    assert_ends(result, f"rank {odd} on {hosts[odd]}", "not running there")
    assert "running" not in result.stdout


@pytest.mark.repeat
def test_a_rank_that_starts_late_is_waited_for(testbed, key_file):
    transport = keyed(PLAIN.with_mca(pmix_base_async_modex=1, pmix_base_collect_data=0), key_file)
    late = ["sh", "-c", '[ "$OMPI_COMM_WORLD_RANK" = 0 ] || sleep 7; exec "$@"', "sh", PROGRAMS / "sizes", 1000]
    result = mpi.run(testbed(), transport, Path("/usr/bin/env"), *late, timeout=60)
    assert result.figures()["sizes"] == 1
    assert stats.total(result, "bytes_received") >= 1000


@pytest.mark.repeat
def test_a_peer_on_no_common_network_ends_the_job(testbed, key_file):
    """btl/tcp would reach it by the launcher's network."""
    bed = testbed()
    bed("family", "h1", 4)
    bed("family", "h2", 6)
    transport = PLAIN.with_mca(btl_tcp_if_include="mgmt", btl_seqlane_if_include="eth0")
    assert mpi.run(bed, keyed(transport, "none"), "sizes", 8).figures()["sizes"] == 1
    result = mpi.run(bed, keyed(transport, key_file), "sizes", 8, check=False, timeout=SECONDS)
    assert_ends(result, "cannot encrypt for", "on h1", "on h2")


@pytest.mark.repeat
def test_a_blocked_peer_is_not_left_to_btl_tcp(testbed, key_file):
    bed = testbed()
    bed("cut", "h2")
    transport = PLAIN.with_mca(btl_tcp_if_include="mgmt", btl_seqlane_if_include="eth0", btl_seqlane_peer_timeout=2)
    result = mpi.run(bed, keyed(transport, key_file), "sizes", 8, check=False, timeout=SECONDS)
    assert_ends(result, "on h1", "on h2")


def childs_host():
    """The launcher of 5.0 at times crashes in a spawn onto another host, over btl/tcp too."""
    return "h1" if mpi.series() == "5.0" else "h2"


@pytest.mark.repeat
def test_spawn_works(testbed, key_file):
    result = mpi.run(
        testbed(), PLAIN.with_mca(btl_seqlane_key_file=key_file), "spawn", childs_host(), 1, timeout=SECONDS
    )
    assert result.figures()["children"] == 1


@pytest.mark.repeat
@pytest.mark.parametrize("lacking", ["parent", "child"])
def test_both_sides_of_a_spawn_need_seqlane(testbed, key_file, lacking):
    """The child waits for the parent's first message."""
    ours = mpi.COMPONENT_PATH["OMPI_MCA_mca_base_component_path"]
    parent, child = ("SYSTEM_DEFAULT", ours) if lacking == "parent" else (ours, "SYSTEM_DEFAULT")
    transport = replace(PLAIN.with_mca(btl_seqlane_key_file=key_file), env={"OMPI_MCA_mca_base_component_path": parent})
    result = mpi.run(testbed(), transport, "spawn", childs_host(), 1, child, check=False, timeout=SECONDS)
    # Under 6.0 a child is not told where its parent is.
    parents_host = "an unknown host" if mpi.series() == "6.0" else "h1"
    other = parents_host if lacking == "parent" else childs_host()
    assert_ends(result, f"of another job on {other}", "not running there")


@pytest.mark.repeat
@pytest.mark.parametrize("fault", ["no key", "missing key file"])
def test_a_child_needs_the_key(testbed, key_file, monkeypatch, fault):
    """It has the launcher's variables, and not its parent's."""
    variable, cause = odd_variable(fault, key_file)
    monkeypatch.setenv(*variable.split("="))
    result = mpi.run(testbed(), keyed(PLAIN, key_file), "spawn", childs_host(), 1, check=False, timeout=SECONDS)
    assert_ends(result, f"on {childs_host()}", cause)


@pytest.mark.repeat
def test_shared_memory_stays(testbed, key_file):
    result = mpi.run(testbed(), keyed(PLAIN, key_file), "traffic", "star", 1 << 20, 4, hosts=["h1", "h1", "h2"])
    received = {rank: counters["bytes_received"] for rank, counters in stats.totals(result).items()}
    assert received[1] < 1 << 20
    assert received[2] >= 4 << 20


@pytest.mark.repeat
def test_windows_work_on_uneven_hosts(testbed, key_file):
    cases = ["fence", "lock_all", "allocated", "dynamic", "accumulate", "compare_swap"]
    result = mpi.run(testbed(hosts=3), keyed(PLAIN, key_file), "windows", *cases, hosts=["h1", "h1", "h2", "h3"])
    assert result.passed() == cases


@pytest.mark.openmpi5
def test_device_buffers_go_by_seqlane(testbed, key_file):
    result = mpi.run(testbed(), keyed(PLAIN, key_file), "device", "contiguous", "strided", timeout=60)
    assert result.passed() == ["contiguous", "strided"]
    assert stats.totals(result)[1]["bytes_received"] > 50 << 20


@pytest.mark.openmpi5
def test_a_later_session_is_shut_too(testbed, key_file):
    transport = keyed(PLAIN.with_mca(**RIVALS["pml/ucx"][1]), key_file, **ON_ETH0)
    result = mpi.run_two_sessions(testbed(hosts=3), transport)
    assert result.figures()["received"] == 60
    received = re.findall(r"rank 1 on h2: total: .*?\bbytes_received=(\d+)", result.stderr)
    assert [int(count) > 300000 for count in received] == [True, True]
