import contextlib
import json
import re
import shlex
import socket
import time

import pytest

from harness.process import Process, run
from harness.sweeps import repeats

LATENCY_COLUMNS = (
    "#bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] t_stdev[usec] "
    "99% percentile[usec] 99.9% percentile[usec]"
)


@pytest.fixture
def serve(seqlane):
    """Starts a server on loopback, and returns it with its port."""
    with contextlib.ExitStack() as servers:

        def start(words):
            command = [seqlane, *words.split(), "-d", "lo", "--bind", "127.0.0.1", "-p", 0]
            server = servers.enter_context(Process(command, timeout=30))
            server.wait_for("\n")
            return server, int(re.search(r"TCP port (\d+)", server.so_far().stderr)[1])

        yield start


@pytest.fixture
def client(seqlane):
    return lambda words, port: [seqlane, *words.split(), "-d", "lo", "-p", port, "127.0.0.1"]


@pytest.fixture
def over_loopback(serve, client):
    def pair(server_words, client_words, env=None):
        server, port = serve(server_words)
        result = run(*client(client_words, port), env=env, timeout=30, check=False)
        return server.finish(check=False), result

    return pair


def across(bed, seqlane, words, env=None):
    """The control connection takes the management network, where no fault can stall it."""
    test, *flags = words.split()
    common = [seqlane, test, "-d", "eth0", "--json"]
    with bed.start("h1", *common, env=env, timeout=60) as server:
        server.wait_for("waiting for a client")
        result = bed.run("h2", *common, *flags, "h1", env=env, timeout=60, check=False)
        return server.finish(check=False), result


def rows(result):
    assert result.status == 0, result
    return json.loads(result.stdout)["results"]


def table(result):
    assert result.status == 0, result
    titles, *lines = result.stdout.split("-\n")[1].splitlines()
    return " ".join(titles.split()), [line.split() for line in lines]


@pytest.mark.links("udp")
@pytest.mark.parametrize("op", ["send", "put", "get"])
def test_latency_under_loss(seqlane, testbed, op):
    bed = testbed()
    bed("loss", 5)
    server, result = across(bed, seqlane, f"lat --op {op} --verify -s 3000 -n 300 -H")
    [row] = rows(result)
    assert (row["bytes"], row["iterations"]) == (3000, 300)
    times = [time for time, count in row.pop("histogram") for _ in range(count)]
    assert (len(times), times[-1]) == (300, row["t_max_us"])
    expected = [times[0], times[149], times[296], times[299], sum(times) / 300]
    found = [row[name] for name in ("t_min_us", "t_typical_us", "p99_us", "p99.9_us", "t_avg_us")]
    assert found == pytest.approx(expected, rel=0.01)
    assert rows(server) == [pytest.approx(row)]
    assert row["resends"] > 0
    assert bed.struck("loss") > 0


@pytest.mark.links("udp")
@pytest.mark.parametrize(
    ("flags", "directions"), [("--op send", 1), ("--op get", 1), ("--op put -b", 2), *repeats(("-b", 2))]
)
def test_bandwidth_under_loss(seqlane, testbed, flags, directions):
    bed = testbed()
    bed("loss", 2)
    server, result = across(bed, seqlane, f"bw {flags} --verify -s 100001 -n 100 -t 16")
    [row] = rows(result)
    assert row["average_bytes_per_second"] * row["seconds"] == pytest.approx(directions * 100 * 100001)
    assert row["peak_bytes_per_second"] >= row["average_bytes_per_second"] * 0.999
    assert rows(server) == [pytest.approx(row)]
    assert 0 < bed.struck("loss") <= 2 * row["resends"]
    assert bed.received_bytes("h1") + bed.received_bytes("h2") > directions * 100 * 100001


@pytest.mark.links("udp")
@pytest.mark.parametrize("op", ["send", "put", "get"])
def test_verify_finds_damage_and_the_checksum_cures_it(seqlane, testbed, op):
    """With one message in flight each frame starts a packet, so byte 700 is payload and never a frame's header."""
    bed = testbed()
    bed("corrupt", 5, 700)
    for end in across(bed, seqlane, f"bw --op {op} --verify -n 50 -t 1"):
        assert end.status == 1
        assert "arrived damaged" in json.loads(end.stdout)["error"]
    _, result = across(bed, seqlane, f"bw --op {op} --verify -n 50", env={"SEQLANE_CHECKSUM": "on"})
    assert rows(result)[0]["resends"] > 0


@pytest.mark.parametrize("setting", ["auto", "udp", "tcp"])
def test_each_value_of_links_is_measured_on_its_link(seqlane, testbed, setting):
    bed = testbed(profile="offload")
    for words in "lat -s 3000 -n 200", "bw -s 1MiB -n 20":
        ends = across(bed, seqlane, f"{words} --verify", env={"SEQLANE_LINKS": setting, "SEQLANE_STATS": "on"})
        [row] = rows(ends[1])
        assert rows(ends[0]) == [pytest.approx(row)]
        total = re.search("total:.*", ends[1].stderr)[0]
        sent, by_tcp = (int(re.search(rf" {name}=(\d+)", total)[1]) for name in ("bytes_sent", "tcp_bytes_sent"))
        assert sent >= row["bytes"] * row["iterations"]
        assert {"udp": by_tcp == 0, "tcp": by_tcp == sent, "auto": by_tcp < sent}[setting]


@pytest.mark.parametrize("fault", ["firewall", "tcp-firewall"])
def test_one_blocked_link_does_not_stop_a_test(seqlane, testbed, fault):
    bed = testbed()
    bed(fault, "all")
    _, result = across(bed, seqlane, "bw -s 1MiB -n 5 --verify", env={"SEQLANE_LINKS": "auto"})
    assert rows(result)[0]["iterations"] == 5
    assert bed.struck(fault) > 0


def test_a_firewall_is_named(seqlane, testbed):
    bed = testbed()
    bed("firewall", "all")
    bed("tcp-firewall", "all")
    for end in across(bed, seqlane, "lat", env={"SEQLANE_PEER_TIMEOUT": "300ms"}):
        assert end.status == 1
        assert "firewall" in end.stderr


def test_unequal_mtus_are_refused_unless_allowed(seqlane, testbed):
    bed = testbed()
    bed.run("h2", "ip", "link", "set", "eth0", "mtu", 1300)
    for end in across(bed, seqlane, "bw"):
        assert end.status == 1
        assert re.search("mismatch in MTU.*the server has 1500, the client 1300", end.stderr)
    _, result = across(bed, seqlane, "bw -n 20 --verify --mixed-mtu")
    assert rows(result)[0]["iterations"] == 20


@pytest.mark.parametrize("words", ["lat", "lat -t 3 --op PUT", "bw -b", "bw --op get"])
def test_all_sizes(over_loopback, words):
    server, result = over_loopback(words.split()[0], f"{words} -a -n 3 --verify")
    _, lines = table(result)
    assert [line[:2] for line in lines] == [[str(2**power), "3"] for power in range(1, 24)]
    assert table(server) == table(result)


def test_columns_are_perftests(over_loopback):
    titles, [line] = table(over_loopback("lat", "lat")[1])
    assert (titles, line[:2], len(line)) == (f"{LATENCY_COLUMNS} resends", ["2", "1000"], 10)

    mebibytes, gigabits = map(table, over_loopback("bw -s 64KiB -n 1000", "bw --report_gbits"))
    assert mebibytes[0] == "#bytes #iterations BW peak[MiB/sec] BW average[MiB/sec] MsgRate[Mpps] resends"
    assert gigabits[0] == mebibytes[0].replace("MiB", "Gb")
    size, iterations, _, average, rate, _ = map(float, mebibytes[1][0])
    assert (size, iterations) == (65536, 1000)
    assert average * 2**20 == pytest.approx(rate * 1e6 * size, rel=0.01)
    assert float(gigabits[1][0][3]) == pytest.approx(average * 2**20 * 8 / 1e9, abs=0.01)


def test_a_timed_run_shows_progress_only_on_a_terminal(serve, client):
    server, port = serve("lat")
    on_terminal = shlex.join(map(str, client("lat -D 1 -s 0", port)))
    result = run("script", "--quiet", "--return", "--command", on_terminal, "/dev/null", env={"TERM": "xterm"})
    assert re.search(r"0 bytes .* \d+%", result.stdout)
    titles, [line] = table(server.finish())
    assert titles == f"{LATENCY_COLUMNS} tps average resends"
    assert int(line[1]) / float(line[9]) > 0.99

    _, port = serve("bw")
    result = run(*client("bw -D 1 --json", port))
    assert result.stderr == ""
    assert rows(result)[0]["seconds"] >= 1


@pytest.mark.parametrize(
    ("server_words", "client_words", "named"),
    [
        ("lat", "bw", "test: the server has lat, the client bw"),
        ("bw -a", "bw", "size: the server has all, the client 65536"),
        ("lat -D 5", "lat -n 7", "length: the server has 5 s, the client 7 iterations"),
        ("bw -t 4 --op put", "bw", "op: the server has put, the client send; and in tx-depth: the server has 4"),
        ("bw -b", "bw", "bidirectional"),
        ("lat --verify", "lat", "verify"),
    ],
)
def test_a_mismatch_is_refused_by_name(over_loopback, server_words, client_words, named):
    for end in over_loopback(server_words, client_words):
        assert (end.status, end.stdout) == (1, "")
        assert f"mismatch in {named}" in end.stderr


def test_unequal_providers_are_refused(over_loopback):
    for end in over_loopback("lat", "lat", env={"SEQLANE_PROVIDER": "udp"}):
        assert end.status == 1
        assert "mismatch in provider: the server has seqlane, the client udp" in end.stderr


@pytest.fixture
def greeting(client):
    """What a real client says first. It is told that its server is of another version."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        with Process(client("bw", listener.getsockname()[1])) as process, listener.accept()[0] as connection:
            hello = json.loads(connection.makefile().readline())
            connection.sendall(b'{"seqlane": "9.9\\u001b[2J"}\n')
            result = process.finish(check=False)
    assert result.status == 1
    assert "mismatch in version: the server has 9.9?[2J" in result.stderr
    return hello


@pytest.mark.parametrize(
    ("plan", "hello", "refusal"),
    [
        ({"sizes": 2**26 + 1}, {}, "size 67108865 is outside the limits"),
        ({"depth": 2**63}, {}, "tx-depth 9223372036854775808 is outside"),
        ({"depth": 0}, {}, "tx-depth 0 is outside"),
        ({"length": {"iterations": 10**9 + 1}}, {}, "iters 1000000001 is outside"),
        ({"length": {"seconds": 3601}}, {}, "duration 3601 is outside"),
        ({"operation": "erase"}, {}, "malformed"),
        ({}, {"seqlane": "0.0.1"}, "mismatch in version: the client has 0.0.1"),
    ],
)
def test_the_server_bounds_what_a_client_asks(serve, greeting, plan, hello, refusal):
    server, port = serve("bw")
    request = {**greeting, **hello, "plan": {**greeting["plan"], **plan}}
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        connection.sendall(json.dumps(request).encode() + b"\n")
        assert refusal in json.loads(connection.makefile().readline())["error"]
    assert server.finish(check=False).status == 1


def test_strangers_do_not_use_the_server_up(serve, client):
    server, port = serve("lat")
    for junk in b"", b"GET / HTTP/1.1\r\n\r\n", b"[]\n", b"x" * 20_000:
        with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
            connection.sendall(junk)
    run(*client("lat -n 5", port))
    assert server.finish().stderr.count("ignoring") == 4


def test_the_server_takes_one_client_and_notices_its_death(serve, client):
    server, port = serve("bw")
    with Process(client("bw -D 60", port)):
        server.wait_for("#bytes")
        second = run(*client("bw", port), check=False)
    killed_at = time.monotonic()
    assert second.status == 1
    assert "no server answers" in second.stderr
    result = server.finish(check=False)
    assert result.status == 1
    assert "the client has gone" in result.stderr
    assert time.monotonic() - killed_at < 5


@pytest.mark.parametrize(
    "words", ["lat -s 65MiB", "lat -s lots", "bw -n 0", "bw -n 5 -D 5", "bw -a -s 8", "bw -t 8193", "lat -b", "bw -H"]
)
def test_a_wrong_command_line_exits_with_2(client, words):
    assert run(*client(words, 0), check=False).status == 2


def test_an_absent_device_is_named(seqlane):
    result = run(seqlane, "lat", "-d", "absent0", "--bind", "127.0.0.1", "--json", check=False)
    assert result.status == 1
    assert "absent0" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    "words", ["bw -s 1MiB -t 8192 --op get -b", "lat -s 8MiB -t 128 --op put", *repeats("bw -s 16MiB")]
)
def test_timed_run_posts_no_more_than_fits_its_time(seqlane, testbed, words):
    bed = testbed(profile="offload")
    for host in bed.hosts:
        bed("shape", host, "1gbit", "1mb")
    [row] = rows(across(bed, seqlane, f"{words} -D 1")[1])
    # A second carries 125 MB each way. A full queue is at least 1 GiB.
    assert 0 < row["iterations"] * row["bytes"] < 400e6
