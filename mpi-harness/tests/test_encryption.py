"""With a key the switch sees none of the data. Each case also runs without one, to show that the capture would."""

import re

import pytest

from harness import keys, mpi, ofi, stats
from harness.capture import capturing
from harness.paths import ROOT, STAGE
from harness.process import run
from harness.sweeps import repeats
from harness.traffic import Traffic

MARK = "Attack-at-dawn!!"
UNEVEN = ["h1"] * 7 + ["h2"] + ["h3"] * 4 + ["h4"] * 2
MPICH = [pytest.mark.mpich]

pytestmark = [pytest.mark.links("auto"), pytest.mark.timeout(200)]


@pytest.fixture
def captured(tmp_path):
    """Runs `marked` under a capture at the switch. Returns its result, and the bytes of the capture."""

    def capture(bed, way, kind, hosts=None, fault=(), **settings):
        file = tmp_path / "capture"
        file.unlink(missing_ok=True)
        with capturing(bed, "switch", file):
            if fault:
                bed(*fault)
            if way == "mpich":
                result = ofi.run_mpich(bed, ofi.seqlane(**settings), "marked", kind, MARK, hosts=hosts)
            else:
                transport = mpi.seqlane(one_sided="on" if way == "one_sided" else None, **settings)
                result = mpi.run(bed, transport, "marked", kind, MARK, hosts=hosts)
            if fault:
                bed("mend")
        # Ranks of one host may share memory.
        places, totals = hosts or bed.hosts, stats.totals(result)
        for rank in (rank for rank, host in enumerate(places) if host != places[rank - 1]):
            assert totals[rank]["bytes_received"] >= result.figures()["bytes"]
        return result, file.read_bytes()

    return capture


def assert_hidden(result, seen, key_file, crossings=2):
    """`crossings` ranks have their next on another host. Labels travel in each Hello."""
    assert len(seen) > crossings * result.figures()["bytes"]
    assert not [word for word in (MARK[:8].encode(), b" on h1", b" on h2", *keys.traces(key_file)) if word in seen]


def assert_shown(result, seen, crossings=2):
    assert seen.count(MARK.encode()) * len(MARK) > 0.9 * crossings * result.figures()["bytes"]


def tcp_share(result):
    return stats.total(result, "tcp_bytes_sent") / stats.total(result, "bytes_sent")


@pytest.mark.parametrize(
    ("way", "kind", "link"),
    [
        ("open_mpi", "messages", "udp"),
        ("open_mpi", "messages", "tcp"),
        *repeats(*((way, "windows", link) for way in ("one_sided", "open_mpi") for link in ("udp", "tcp"))),
        pytest.param("mpich", "messages", "udp", marks=MPICH),
        pytest.param("mpich", "messages", "tcp", marks=[*MPICH, pytest.mark.short]),
        *(pytest.param("mpich", "windows", link, marks=MPICH) for link in ("udp", "tcp")),
    ],
)
def test_the_switch_sees_the_data_only_without_a_key(testbed, captured, key_file, way, kind, link):
    bed = testbed()
    result, seen = captured(bed, way, kind, links=link, key_file=key_file)
    assert tcp_share(result) == (link == "tcp")
    assert_hidden(result, seen, key_file)
    assert not stats.warnings(result)
    assert stats.total(result, "dropped_unauthentic") == 0

    result, seen = captured(bed, way, kind, links=link)
    assert tcp_share(result) == (link == "tcp")
    assert_shown(result, seen)


@pytest.mark.parametrize("way", ["open_mpi", pytest.param("mpich", marks=MPICH)])
def test_blocked_udp_moves_a_job_to_sealed_tcp(testbed, captured, key_file, way):
    bed = testbed()
    result, seen = captured(bed, way, "messages", fault=("firewall", "all"), key_file=key_file)
    assert bed.struck("firewall") > 0
    assert tcp_share(result) == 1
    assert_hidden(result, seen, key_file)


@pytest.mark.parametrize(
    ("way", "kind", "link"),
    [
        *repeats(*(("open_mpi", "messages", link) for link in ("udp", "auto", "tcp"))),
        ("one_sided", "windows", "udp"),
        *(pytest.param("mpich", "messages", link, marks=MPICH) for link in ("udp", "auto")),
    ],
)
def test_resends_are_sealed_too(testbed, captured, key_file, way, kind, link):
    bed = testbed()
    result, seen = captured(bed, way, kind, fault=("loss", 1), links=link, key_file=key_file)
    assert bed.struck("loss") > 10
    assert link != "udp" or stats.total(result, "segments_resent") > 10
    assert stats.total(result, "dropped_unauthentic") == 0
    assert_hidden(result, seen, key_file)


# In the packet's number, the pair's id, the serial, and the cipher text.
@pytest.mark.repeat
@pytest.mark.parametrize("byte", [4, 8, 26, 30, 100])
def test_a_flipped_bit_costs_only_time(testbed, captured, key_file, byte):
    bed = testbed()
    result, seen = captured(bed, "open_mpi", "messages", fault=("corrupt", 1, byte), links="udp", key_file=key_file)
    dropped = stats.total(result, "dropped_unauthentic") + stats.total(result, "dropped_stray")
    assert 10 < dropped <= bed.struck("corrupt")
    assert_hidden(result, seen, key_file)


@pytest.mark.parametrize(
    ("way", "kind"),
    [*repeats(("open_mpi", "messages"), ("one_sided", "windows")), pytest.param("mpich", "messages", marks=MPICH)],
)
def test_fourteen_ranks_placed_unevenly(testbed, captured, key_file, way, kind):
    result, seen = captured(testbed(hosts=4, profile="offload"), way, kind, hosts=UNEVEN, key_file=key_file)
    assert_hidden(result, seen, key_file, crossings=4)


@pytest.mark.repeat
@pytest.mark.parametrize("link", ["auto", "udp", "tcp"])
def test_fourteen_ranks_all_talk_to_all_under_loss(testbed, key_file, link):
    bed = testbed(hosts=4, rails=2)
    bed("loss", 1)
    result = mpi.run(bed, mpi.seqlane(key_file=key_file, links=link), "traffic", "alltoall", 70_000, 5, hosts=UNEVEN)
    assert bed.struck("loss") > 100
    assert all(it["bytes_received"] > 13 * 5 * 70_000 for it in stats.totals(result).values())
    assert stats.total(result, "dropped_unauthentic") == 0


@pytest.mark.repeat
def test_the_c_api_uses_the_usual_key_and_its_address_holds_none_of_it(testbed, tmp_path):
    bed, echo, address, file = testbed(), tmp_path / "echo", tmp_path / "address", tmp_path / "capture"
    library = [f"-I{STAGE}/include", f"-L{STAGE}/lib", "-lseqlane", f"-Wl,-rpath,{STAGE}/lib"]
    run("cc", "-o", echo, ROOT / "ffi-tests/helpers/echo.c", *library)
    env = {"XDG_CONFIG_HOME": str(tmp_path), "SEQLANE_IF_INCLUDE": "eth0"}

    def words_seen():
        with capturing(bed, "switch", file), bed.start("h2", echo, "serve", address, env=env, timeout=30) as server:
            server.wait_for("pid")
            with bed.start("h1", echo, "call", address, env=env, timeout=30) as client:
                client.wait_for("." * 10)
        return [word for word in (b"ping", b"the client") if word in file.read_bytes()]

    assert words_seen() == [b"ping", b"the client"]
    file.unlink()
    key_file = keys.make(tmp_path / "seqlane/key")
    assert words_seen() == []
    assert not [trace for trace in keys.traces(key_file) if trace in address.read_bytes()]


def test_no_secret_is_in_logs_counters_command_lines_or_variables(testbed, key_file):
    bed = testbed()
    transport = mpi.seqlane(key_file=key_file, log="info").with_mca(btl_base_verbose=100)
    with Traffic(bed, transport, "pair", 100_000) as traffic:
        # The testbed has processes of its own, so these are the launcher's and the ranks'.
        script = "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2>/dev/null | od -An -v -tx1"
        processes = bytes.fromhex(bed.run("h1", "sh", "-c", script).stdout)
        result = traffic.stop()
    assert f"key_file={key_file}".encode() in processes
    assert len(re.findall(r"rails .*, encrypted", result.stderr)) == 2
    assert stats.total(result, "bytes_sent") > 100_000
    assert not [trace for trace in keys.traces(key_file) if trace in processes + result.output.encode()]
