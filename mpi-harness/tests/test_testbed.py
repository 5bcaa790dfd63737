"""The testbed itself: its faults strike as told, and it leaves nothing behind."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from harness.process import CommandError, run
from harness.testbed import SCRIPT

SEND_2000 = """
import socket, time
sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for count in range(2000):
    sender.sendto(bytes(1000), ("10.77.0.2", 9))
    time.sleep(0.1 if count == 0 else 0)
"""

# Prints what becomes of a connection to each address.
CONNECT = """
import socket, sys
for address in sys.argv[1:]:
    try:
        socket.create_connection((address, 7000), timeout=0.5).close()
        print("connected")
    except OSError as error:
        print(type(error).__name__)
"""
LISTEN = """
import socket, time
listener = socket.create_server(("", 7000))
print("listening", flush=True)
time.sleep(60)
"""
FLOOD = """
import socket, time
sender, end = socket.socket(socket.AF_INET, socket.SOCK_DGRAM), time.monotonic() + 1
while time.monotonic() < end:
    sender.sendto(bytes(1400), ("10.77.0.2", 9))
"""


def is_running(pattern):
    return run("pgrep", "-f", pattern, check=False).status == 0


def comes_to(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_faults_strike_as_told_and_only_their_own_cluster(testbed):
    lossy, clean = testbed(), testbed()
    lossy("loss", 25)
    for bed in lossy, clean:
        bed.run("h1", sys.executable, "-c", SEND_2000)
    assert 350 < lossy.struck("loss") < 650
    assert clean.struck("loss") == 0
    assert lossy.received_bytes("h2") < 1_800_000 < 2_000_000 < clean.received_bytes("h2")


@pytest.mark.parametrize(
    ("fault", "outcome"), [("tcp-firewall", "TimeoutError"), ("tcp-reset", "ConnectionRefusedError")]
)
@pytest.mark.bears_load
def test_tcp_is_stopped_on_the_rails_alone_until_mended(testbed, fault, outcome):
    bed = testbed(hosts=3, profile="tso")

    def connect(host):
        return bed.run(host, sys.executable, "-c", CONNECT, bed.address("h2"), "h2").stdout.split()

    with bed.start("h2", sys.executable, "-c", LISTEN) as listener:
        listener.wait_for("listening")
        bed(fault, "h1")
        assert (connect("h1"), connect("h3")) == ([outcome, "connected"], ["connected"] * 2)
        for hosts in "h2", "all":
            bed(fault, hosts)
            assert connect("h3") == [outcome, "connected"]
        bed("mend", fault)
        assert connect("h1") == ["connected"] * 2
    assert bed.struck(fault) >= 3


@pytest.mark.parametrize("protocols", ["udp", "all"])
def test_a_policer_passes_its_rate_and_a_burst(testbed, protocols):
    bed = testbed()
    bed("police", "2mbit", protocols)
    bed.run("h1", sys.executable, "-c", FLOOD)
    assert 400_000 < bed.received_bytes("h2") < 600_000
    assert bed.struck("police") > 0


@pytest.mark.bears_load
def test_cubic_holds_on_every_rail(testbed):
    bed = testbed(rails=2)
    bed("congctl", "reno")
    bed("cubic")
    for rail in 0, 1:
        assert "congctl cubic" in bed.run("h1", "ip", "route", "get", bed.address("h2", rail)).stdout


@pytest.mark.bears_load
def test_no_host_has_a_way_out(testbed):
    bed = testbed()
    routes = bed.run("h1", "ip", "route").stdout.splitlines()
    assert [route.split()[0] for route in routes] == ["10.77.0.0/24", "10.77.99.0/24"]
    assert bed.run("switch", "ip", "route").stdout == ""


@pytest.mark.parametrize("words", [("loss", "1%"), ("loss", 101), ("cut", "h9"), ("family", "h1", 5), ("up",)], ids=str)
@pytest.mark.bears_load
def test_bad_commands_are_refused(testbed, words):
    with pytest.raises(CommandError, match="testbed: "):
        testbed()(*words)


@pytest.mark.bears_load
def test_without_root_and_without_traces():
    """The harness gives no root to a copy of the script."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(f"{SCRIPT}-login", folder)
        name = f"traces{os.getpid()}"
        script = ["env", f"--chdir={folder}", f"TESTBED={name}", shutil.copy(SCRIPT, folder)]
        before = Path("/etc/hosts").read_text()
        up = run(*script, "up", check=False)
        if up.status == 77:
            pytest.skip(f"NOT TESTED: {up.stderr}")
        try:
            assert up.status == 0, up
            assert run(*script, "exec", "h2", "getent", "hosts", "h1").stdout.split() == ["10.77.99.1", "h1"]
            remote = run(*script, "exec", "h1", script[-1], "rsh", "h2", "hostname; grep CapEff /proc/self/status")
            assert remote.stdout.split() == ["h2", "CapEff:", "0" * 16]
            run(*script, "exec", "h2", "setsid", "--fork", "bash", "-c", f"exec -a straggler-{name} sleep 60")
            assert comes_to(lambda: is_running(f"^straggler-{name}"))
            assert Path("/etc/hosts").read_text() == before
        finally:
            run(*script, "down")
        assert comes_to(lambda: not is_running(f"^(straggler|seqlane-testbed)-{name}"))
