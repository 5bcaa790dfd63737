"""settings.toml, the site's and the user's, holds for every way in."""

import json
import re
from dataclasses import replace

import pytest

from harness import mpi, ofi, stats
from harness.paths import ROOT, STAGE
from harness.process import run
from harness.sweeps import repeats

MIB = 1 << 20
SEQLANE = STAGE / "bin/seqlane"
# `info` takes a second over those that it finds.
NO_MPI = {"PATH": "/nowhere"}
PORTS = "20000-20009"
SITE = f'port_range = "{PORTS}"\nif_exclude = ["mgmt"]\n'
# No variable or parameter of ours but the one that prints the counters.
BARE_BTL = mpi.seqlane(if_exclude=None)
BARE_PROVIDER = ofi.provider("seqlane", **ofi.PROVIDER_PATH, SEQLANE_STATS="1")


@pytest.fixture
def users_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "seqlane").mkdir()
    return tmp_path / "seqlane/settings.toml"


def give_site(bed, text):
    """The cluster gets a copy of /etc, which goes with it."""
    script = 'cp -a /etc /run; mkdir -p /run/etc/seqlane && printf %s "$0" >/run/etc/seqlane/settings.toml'
    bed.run("switch", "sh", "-c", f"{script} && mount --bind /run/etc /etc", text)


def firewalled(testbed):
    """Each host lets in only PORTS on its rail, and the answers to its own connections."""
    bed = testbed()
    rules = f"""add table inet site; add chain inet site input {{ type filter hook input priority 0; }}
        add rule inet site input iifname eth0 udp dport != {PORTS} drop
        add rule inet site input iifname eth0 tcp flags & (syn | ack) == syn tcp dport != {PORTS} drop"""
    for host in bed.hosts:
        bed.run(host, "nft", rules)
    return bed


def assert_carried_in_range(result):
    assert stats.totals(result)[1]["bytes_received"] >= 2 * MIB
    assert re.findall(r"rail (?!lo)(\S+) \S+:(\d+):", result.stderr) == [("eth0", "20000")] * 2
    assert not stats.warnings(result)


def check(bed):
    words = ["check", "--json", "-D", 0.01, "--rsh", ROOT / "scripts/testbed-rsh", "--hosts", "h1,h2"]
    report = json.loads(bed.run("h1", SEQLANE, *words, check=False).stdout)
    return report["links"], [fault["symptom"] for fault in report["faults"] if fault["symptom"] not in ("slow", "late")]


def test_one_port_range_gets_open_mpi_and_check_through_a_firewall(testbed):
    bed = firewalled(testbed)
    give_site(bed, SITE)
    assert_carried_in_range(mpi.run(bed, BARE_BTL, "traffic", "star", MIB, 2))
    links, faults = check(bed)
    assert not faults
    assert [(link["network"], link["tcp"]["reached"]) for link in links] == [("10.77.0.0/24", True)] * 2


@pytest.mark.mpich
@pytest.mark.short
def test_one_port_range_gets_mpich_through_a_firewall(testbed):
    bed = firewalled(testbed)
    give_site(bed, SITE)
    assert_carried_in_range(ofi.run_mpich(bed, BARE_PROVIDER, "traffic", "star", MIB, 2))


@pytest.mark.repeat
def test_that_firewall_stops_a_site_without_the_range(testbed):
    bed = firewalled(testbed)
    give_site(bed, 'if_exclude = "mgmt"')
    assert check(bed)[1] == ["unreachable"]


@pytest.mark.bears_load
def test_each_source_beats_those_before_it(testbed, users_file):
    bed = testbed()
    give_site(bed, 'dscp = 1\nsource_ports = 1\nif_exclude = "mgmt"\npeer_timeout = 1\nlog = "off"')
    users_file.write_bytes(b'\xef\xbb\xbf\r\nSource-Ports = 2\r\nif_include = ["lo"]\r\npeer_timeout = 2\r\n')
    env = {"SEQLANE_PEER_TIMEOUT": "3", "SEQLANE_LOG": ""}
    report = json.loads(bed.run("h1", SEQLANE, "info", "--json", env=env).stdout)
    found = {it["name"]: (it["value"], it["source"], it.get("file"), it.get("line")) for it in report["settings"]}
    assert found["dscp"] == ("1", "file", "/etc/seqlane/settings.toml", 1)
    assert found["source_ports"] == ("2", "file", str(users_file), 2)
    assert found["peer_timeout"] == ("3", "variable", None, None)
    assert found["log"] == ("warn", "variable", None, None)
    assert found["if_exclude"] == ("", "default", None, None)
    assert {it["name"] for it in report["interfaces"] if it["used"]} == {"lo"}
    assert f"SEQLANE_SOURCE_PORTS=2 (from {users_file}, line 2)" in bed.run("h1", SEQLANE, "info").stdout


@pytest.mark.parametrize(
    ("mca", "env", "expected"),
    [
        ({"btl_tcp_if_include": "eth0"}, {}, "eth1"),
        *repeats(({"btl_seqlane_if_exclude": "eth1,mgmt"}, {}, "eth0")),
        pytest.param({}, {"SEQLANE_IF_EXCLUDE": "eth1,mgmt"}, "eth0", marks=pytest.mark.repeat),
        pytest.param(
            {"btl_seqlane_if_include": "", "btl_tcp_if_include": "eth0"}, {}, "eth0", marks=pytest.mark.repeat
        ),
    ],
    ids=["over_tcps", "under_parameter", "under_variable", "taken_back"],
)
def test_a_files_list_ranks_under_open_mpi(testbed, users_file, mca, env, expected):
    users_file.write_text('if_include = "eth1"')
    transport = replace(BARE_BTL.with_mca(**mca), env={**BARE_BTL.env, **env})
    result = mpi.run(testbed(rails=2), transport, "traffic", "star", MIB, 2)
    assert stats.totals(result)[1]["bytes_received"] >= 2 * MIB
    assert set(stats.rails(result, 0)) - {"lo"} == {expected}


def test_a_bad_file_ends_a_job_that_could_use_tcp_and_is_named_once(testbed, users_file):
    users_file.write_text("# ours\nchecksum = 'maybe'\n")
    result = mpi.run(testbed(), mpi.installed(), "traffic", "star", 8, 1, hosts=["h1", "h2", "h2", "h2"], check=False)
    assert result.status != 0
    assert "running" not in result.stdout
    [message] = stats.warnings(result)
    assert f'{users_file}, line 2: checksum = "maybe": expected' in message


@pytest.mark.mpich
def test_a_bad_file_ends_a_job_under_mpich(testbed, users_file):
    users_file.write_text("chekcsum = true")
    with ofi.start_mpich(testbed(), BARE_PROVIDER, "traffic", "star", 8, 1, timeout=30) as job:
        result = job.finish(check=False)
    assert result.status != 0
    assert f"{users_file}, line 1: chekcsum" in result.stderr


@pytest.mark.bears_load
@pytest.mark.parametrize("words", ["info", "lat localhost", "bw localhost", "check --hosts a,b", "run -- mpirun true"])
def test_a_bad_file_stops_each_subcommand(users_file, words):
    users_file.write_text("\nport_range = 20000-20009\n")
    result = run(SEQLANE, *words.split(), env=NO_MPI, check=False, timeout=30)
    assert result.status == 1
    assert f"{users_file}, line 2: " in result.output


@pytest.mark.bears_load
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        ('touch "$0"; chmod 0 "$0"', "Permission denied"),
        ('chmod 0 "${0%/*}"', "Permission denied"),
        ('ln -s nowhere "$0"', "No such file"),
        ('mkfifo "$0"', "not a regular file"),
        ('yes "#" | head -c 65537 >"$0"', "larger than 64 KiB"),
        ('echo \'if_include = "absent0"\' >"$0"', "line 1: if_include = absent0 matches nothing"),
    ],
    ids=["closed", "closed_folder", "broken_link", "pipe", "large", "cannot_be_honoured"],
)
def test_a_file_that_cannot_be_used_is_never_passed_over(users_file, spoil, cause):
    run("sh", "-c", spoil, users_file)
    result = run(SEQLANE, "info", "--json", env=NO_MPI, check=False, timeout=30)
    users_file.parent.chmod(0o700)
    [problem] = [problem for problem in json.loads(result.stdout)["problems"] if problem["fatal"]]
    assert str(users_file) in problem["what"]
    assert cause in problem["what"]
    assert problem["mend"].endswith(str(users_file))


@pytest.mark.bears_load
def test_a_closed_home_holds_no_settings(tmp_path):
    (home := tmp_path / "home").mkdir(0)
    run(SEQLANE, "info", env={"HOME": str(home), "XDG_CONFIG_HOME": "", "SEQLANE_IF_INCLUDE": "lo", **NO_MPI})
    home.rmdir()
