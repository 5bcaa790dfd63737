"""A peer that has exited is reported as such, and no firewall makes a live one look so.

`peer_timeout` is 0 throughout, so no report can come from a timeout.
"""

import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_name("helpers") / "echo.c"
EXITED = "which has exited or restarted"
# Twice the time in which an exit is reported.
LONG_ENOUGH = 1.6

pytestmark = [pytest.mark.links("auto"), pytest.mark.bears_load]


class Pair:
    """A server on h2, and a client on h1 that keeps sending to it."""

    def __init__(self, bed, program, folder):
        self.bed, self.program, self.address = bed, program, folder / "address"
        self.env = {"SEQLANE_IF_EXCLUDE": "mgmt", "SEQLANE_PEER_TIMEOUT": "0"}

    @contextmanager
    def server(self, address=None):
        with self.bed.start("h2", self.program, "serve", address or self.address, env=self.env, timeout=30) as server:
            server.wait_for("pid")
            self.pid = int(server.so_far().figures()["pid"])
            yield server

    @contextmanager
    def client(self):
        with self.bed.start("h1", self.program, "call", self.address, env=self.env, timeout=30) as client:
            yield client

    def signal_server(self, number):
        self.bed.run("h2", "kill", f"-{number.value}", self.pid)

    def firewall(self, *rules):
        """Replaces h2's rules for what comes in."""
        chain = "add table inet test; add chain inet test in { type filter hook input priority 0; }"
        counted = (rule.replace("reject", "counter reject") for rule in rules)
        rules = [f'add rule inet test in iifname != "mgmt" {rule}' for rule in counted]
        self.bed.run("h2", "nft", "; ".join([chain, "flush chain inet test in", *rules]))

    def rejected(self):
        """How many packets those rules have struck."""
        return sum(map(int, re.findall(r"packets (\d+)", self.bed.run("h2", "nft", "list table inet test").stdout)))


@pytest.fixture
def pair(build, testbed, tmp_path):
    return Pair(testbed(rails=2), build(SOURCE), tmp_path)


def await_echoes(client):
    before = len(client.so_far().stdout)
    client.wait_until(lambda: len(client.so_far().stdout) > before + 2, "more echoes came")


def assert_exit_is_reported(client):
    report = client.finish(check=False).stderr
    assert "the client on h1 cannot reach the server on h2, " + EXITED in report
    assert "firewall" not in report


@pytest.mark.parametrize("family", [4, 6])
def test_a_killed_peer(pair, family):
    for host in pair.bed.hosts:
        pair.bed("family", host, family)
    with pair.server(), pair.client() as client:
        await_echoes(client)
        pair.signal_server(signal.SIGKILL)
        assert_exit_is_reported(client)


def test_a_peer_that_restarted_on_its_port_before_it_was_first_called(pair, tmp_path):
    pair.env["SEQLANE_PORT_RANGE"] = "47000-47000"
    with pair.server():
        pass
    with pair.server(tmp_path / "new address"), pair.client() as client:
        assert_exit_is_reported(client)


@pytest.mark.parametrize(
    "rules",
    [
        pytest.param(["meta l4proto udp reject"], id="udp"),
        pytest.param(["meta l4proto { tcp, udp } reject"], id="all"),
        pytest.param(['iifname "eth0" meta l4proto tcp reject with tcp reset', "meta l4proto udp reject"], id="a_rail"),
    ],
)
def test_a_firewall_that_begins_to_reject_ends_no_peer(pair, rules):
    # Or the probes would use up the ICMP errors that the host may send.
    pair.bed.run("h2", "sysctl", "-w", "net.ipv4.icmp_ratemask=0")
    with pair.server(), pair.client() as client:
        await_echoes(client)
        pair.firewall(*rules)
        time.sleep(LONG_ENOUGH)
        assert pair.rejected() > 0
        pair.firewall()
        await_echoes(client)


def outlast_a_stop(pair, client):
    await_echoes(client)
    pair.signal_server(signal.SIGSTOP)
    time.sleep(LONG_ENOUGH)
    pair.signal_server(signal.SIGCONT)
    await_echoes(client)


def test_a_stopped_peer_behind_a_firewall_that_resets_is_kept(pair):
    pair.firewall("meta l4proto tcp reject with tcp reset")
    with pair.server(), pair.client() as client:
        outlast_a_stop(pair, client)
    assert pair.rejected() > 0


def test_a_stopped_peer_outlasts_the_timeout_and_a_dead_host_does_not(pair):
    pair.env["SEQLANE_PEER_TIMEOUT"] = "0.5"
    with pair.server(), pair.client() as client:
        outlast_a_stop(pair, client)
        pair.signal_server(signal.SIGSTOP)
        time.sleep(0.5)
        pair.bed("cut", "h2")
        assert "Check the process, its host" in client.finish(check=False).stderr


def test_the_setting_leaves_an_exit_to_the_timeout(pair):
    pair.env |= {"SEQLANE_DETECT_EXITS": "off", "SEQLANE_PEER_TIMEOUT": str(LONG_ENOUGH)}
    with pair.server(), pair.client() as client:
        await_echoes(client)
        pair.signal_server(signal.SIGKILL)
        report = client.finish(check=False).stderr
    assert float(re.findall(r"after (\S+) s", report)[0]) >= LONG_ENOUGH
