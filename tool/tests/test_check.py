"""`seqlane check` on a testbed, by a remote shell. mpi-harness/tests/test_launched.py has it under launchers."""

import json
import re
import shutil
import sys

import pytest

from harness.one_way import lose_towards
from harness.paths import ROOT
from harness.process import run

pytestmark = [pytest.mark.timeout(90), pytest.mark.links("auto")]

RSH = ROOT / "scripts/testbed-rsh"
LOOPBACK = {"SEQLANE_IF_INCLUDE": "lo"}
# Crowds rank 0's port, and prints its threads. Then tells whether it outlives that port.
CROWD = """
import os, socket, subprocess, time
def port():
    return subprocess.check_output(["ss", "-Hltnp"], text=True)
while "seqlane" not in (listed := port()):
    time.sleep(0.01)
address, tasks = listed.split()[3], f"/proc/{listed.split('pid=')[1].split(',')[0]}/task"
crowd = [socket.socket() for _ in range(200)]
for caller in crowd:
    caller.connect(("127.0.0.1", int(address.split(":")[-1])))
    time.sleep(0.002)
print("threads", len(os.listdir(tasks)), flush=True)
while address in port():
    time.sleep(0.01)
time.sleep(0.3)
print("threads_later", len(os.listdir(tasks)))
"""


@pytest.fixture
def check(seqlane):
    def on(bed, *flags, seconds=0.02, **env):
        words = ["check", "-D", seconds, "--rsh", RSH, "--hosts", ",".join(bed.hosts), *flags]
        return bed.run("h1", seqlane, *words, env={"SEQLANE_IF_EXCLUDE": "mgmt", **env}, timeout=80, check=False)

    return on


def faults(result, by_speed=False):
    """A busy machine can make any link slow, so faults of speed count only on request."""
    found = json.loads(result.stdout)["faults"]
    assert result.status == (1 if found else 0)
    found = [fault for fault in found if by_speed or fault["symptom"] not in ("slow", "late")]
    return [(fault["symptom"], fault["scope"], *fault["hosts"]) for fault in found]


def test_every_pair_is_measured_on_every_network(testbed, check):
    bed = testbed(hosts=3, mtu=9000, rails=2)
    bed("decoy")
    result = check(bed, "--json", SEQLANE_PORT_RANGE="7000-7000")
    assert not faults(result)
    links = json.loads(result.stdout)["links"]
    ways = [(a, b, f"10.77.{rail}.0/24") for a in bed.hosts for b in bed.hosts for rail in (0, 1) if a != b]
    assert [(link["from"], link["to"], link["network"]) for link in links] == ways
    for link in links:
        assert (link["packet_size"], link["packets_lost"]) == (8972, 0)
        assert (link["udp_link"], link["tcp_link"], link["udp_offload"]) == (True, True, False)
        assert all(link[by]["latency_us"] > 0 and link[by]["gbit_per_second"] > 0 for by in ("seqlane", "tcp"))


def test_loss_towards_one_host_of_four_names_that_host(testbed, check):
    bed = testbed(hosts=4)
    lose_towards(bed, "h3", 3)
    result = check(bed, "--json")
    assert faults(result) == [("loss", "host", "h3")]
    links = json.loads(result.stdout)["links"]
    lost, sent = (sum(link[key] for link in links if link["to"] == "h3") for key in ("packets_lost", "packets_sent"))
    assert 0.015 < lost / sent < 0.05


def test_the_text_ends_with_the_link_at_fault(testbed, check):
    bed = testbed()
    bed("routed")
    assert check(bed, seconds=0.1).stdout.endswith("No faults found.\n")
    bed.run("h1", "ip", "link", "set", "eth0", "mtu", 1300)
    result = check(bed, "--all", seconds=0.1)
    assert result.status == 1
    assert "the path between h1 and h2: packets towards h1 are limited to 1272 bytes" in result.stdout.splitlines()[-1]
    assert "h2    h1  1 of 1  1 of 1  1272" in result.stdout


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (("cut", "h2"), ("unreachable", "host", "h2")),
        (("firewall", "h3"), ("udp_blocked", "host", "h3")),
        (("tcp-firewall", "h3"), ("tcp_blocked", "host", "h3")),
        (("loss", 2), ("loss", "network")),
    ],
)
@pytest.mark.bears_load
def test_each_kind_of_fault_is_told_apart(testbed, check, fault, expected):
    bed = testbed(hosts=3)
    bed(*fault)
    assert faults(check(bed, "--json")) == [expected]


@pytest.mark.parametrize(("blocked", "other"), [("UDP", "TCP"), ("TCP", "UDP")])
@pytest.mark.bears_load
def test_a_link_that_is_closed_to_callers_is_named_and_the_job_would_run(testbed, check, blocked, other):
    bed = testbed(profile="offload")
    calls = {"UDP": "meta l4proto udp ct state new", "TCP": "tcp flags == syn"}[blocked]
    rule = f"type filter hook input priority 0; iifname eth0 {calls} drop;"
    bed.run("h2", "nft", f"table ip wall {{ chain input {{ {rule} }}; }}")
    result = check(bed)
    assert result.status == 1
    said = f"between h1 and h2 on 10.77.0.0/24: {blocked} is blocked towards h2. A job would still run, on {other}"
    assert said in result.stdout
    assert re.search(r"^ +h1 +eth0 +yes ", result.stdout, re.MULTILINE)


@pytest.mark.bears_load
def test_a_blocked_tcp_link_does_not_hide_a_fault_of_the_other(testbed, check):
    bed = testbed()
    bed("tcp-reset", "all")
    bed("loss", 2)
    assert faults(check(bed, "--json")) == [("tcp_blocked", "link", "h1", "h2"), ("loss", "link", "h1", "h2")]


def test_a_narrow_switch_is_found(testbed, check):
    bed = testbed()
    bed("narrow", 1300)
    assert faults(check(bed, "--json", seconds=0.1)) == [("small_packets", "link", "h1", "h2")]


@pytest.mark.bears_load
def test_only_the_links_that_the_settings_allow_count(testbed, check):
    bed = testbed()
    bed("firewall", "all")
    assert not faults(check(bed, "--json", SEQLANE_LINKS="tcp"))
    result = check(bed, "--json", SEQLANE_LINKS="udp")
    assert faults(result) == [("unreachable", "link", "h1", "h2")]
    assert "UDP does not get through, and the settings allow no other link" in result.stdout


def test_a_slow_port_names_its_host(testbed, check):
    bed = testbed(hosts=3)
    bed("shape", "h2", "20mbit", "256kb")
    assert ("slow", "host", "h2") in faults(check(bed, "--json"), by_speed=True)


@pytest.mark.long
def test_sixteen_hosts_take_under_a_minute(seqlane, testbed):
    bed = testbed(hosts=16)
    lose_towards(bed, "h11", 3)
    words = ["check", "--json", "--rsh", RSH, "--hosts", ",".join(bed.hosts)]
    result = bed.run("h1", seqlane, *words, env={"SEQLANE_IF_INCLUDE": "eth0"}, timeout=60, check=False)
    assert faults(result, by_speed=True) == [("loss", "host", "h11")]
    assert len(json.loads(result.stdout)["links"]) == 16 * 15


def test_names_are_text_and_settings_go_along(seqlane, script, tmp_path):
    program = shutil.copy(seqlane, tmp_path / "odd $(name)")
    ssh = f'shift 2; echo "$1" >>{tmp_path}/names; echo Welcome; printf unfinished; shift; exec env -i sh -c "$*"'
    names = ["a b", f"$(touch {tmp_path}/struck);x"]
    env = {**LOOPBACK, "PATH": f"{script('ssh', ssh).parent}:/usr/bin:/bin"}
    result = run(program, "check", "--json", "-D", 0.01, "--hosts", ",".join(names), env=env, check=False)
    assert not faults(result)
    report = json.loads(result.stdout)
    assert sorted((tmp_path / "names").read_text().splitlines()) == sorted(names)
    assert [(link["from"], link["from_interface"]) for link in report["links"]] == [(name, "lo") for name in names]
    assert not (tmp_path / "struck").exists()


@pytest.mark.bears_load
def test_hosts_that_cannot_take_part_are_named_and_the_rest_measured(seqlane, script):
    rsh = script(
        "rsh",
        """case $1 in
             down) echo 'No route to host' >&2; exit 255 ;;
             old) echo '{"ok": {"seqlane": "0.0.1 (wire 0)"}}'; read -r ;;
             dies) sed -u 2q | sh -c "${*:2}" ;;
             *) exec sh -c "${*:2}" ;;
           esac""",
    )
    words = ["check", "--json", "-D", 0.01, "--rsh", rsh, "--hosts", "a,down,old,dies,b"]
    result = run(seqlane, *words, env=LOOPBACK, check=False)
    assert faults(result) == [("absent", "host", name) for name in ("down", "old", "dies")]
    report = json.loads(result.stdout)
    assert "No route to host" in report["faults"][0]["what"]
    assert "it has seqlane 0.0.1" in report["faults"][1]["what"]
    assert [link["from"] + link["to"] for link in report["links"]] == ["ab", "ba"]


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 2, "name the hosts"),
        (["--hosts=a,-b"], 2, "take this name for a flag"),
        (["--hosts=a,,b"], 2, "name is empty"),
        (["--hosts=a,b", "-D", "nan"], 2, "from 0.01 to 10"),
        (["--hosts=a,a"], 1, "2 to 256 different hosts, not 1"),
        (["--hosts=a,b", "--rsh", "absent -x"], 1, 'cannot find the remote shell "absent -x"'),
    ],
)
def test_bad_input_is_named(seqlane, words, status, cause):
    result = run(seqlane, "check", *words, env={"PATH": "/nowhere"}, check=False)
    assert result.status == status
    assert cause in result.stderr


def test_ranks_of_a_plain_srun_meet_in_the_home_folder(seqlane, testbed, tmp_path):
    bed, hosts = testbed(), ["h1", "h2", "h2"]
    slurm = {"HOME": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}
    words = [seqlane, "check", "--json", "-D", 0.01]
    ranks = [bed.start(host, *words, env={**slurm, "SLURM_PROCID": str(rank)}) for rank, host in enumerate(hosts)]
    with ranks[0], ranks[1], ranks[2]:
        first, *others = (rank.finish(check=False) for rank in ranks)
    assert not faults(first)
    assert json.loads(first.stdout)["hosts"] == ["h1", "h2"]
    assert not any(rank.output or rank.status for rank in others)
    assert not list(tmp_path.iterdir())


def test_rank_0_bears_a_crowd_and_closes_its_port_once_all_have_come(seqlane, testbed, tmp_path):
    bed = testbed()
    slurm = {"HOME": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    words = [seqlane, "check", "--json", "-D", 0.2]
    with (
        bed.start("h1", sys.executable, "-c", CROWD) as crowd,
        bed.start("h1", *words, env={**slurm, "SLURM_PROCID": "0"}) as first,
    ):
        crowd.wait_for("threads")
        bed.run("h2", *words, env={**slurm, "SLURM_PROCID": "1"})
        assert not faults(first.finish(check=False))
        figures = crowd.finish().figures()
    assert figures["threads"] < 140
    assert 1 < figures["threads_later"] < 12
