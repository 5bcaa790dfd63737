import json

import pytest

from harness.paths import ROOT
from harness.process import run

NETS = ROOT / "sim" / "nets"


def simulate(seqlane, *words, env=None, status=0):
    result = run(seqlane, "sim", "--json", *words, env=env, check=False)
    assert result.status == status, result
    return json.loads(result.stdout)


@pytest.mark.parametrize(("pattern", "flows"), [("pair", 1), ("Incast", 26), ("all-to-all", 27 * 26), ("halo", 27 * 6)])
def test_patterns_on_a_fat_tree(seqlane, pattern, flows):
    report = simulate(seqlane, "--hosts", 27, "--pattern", pattern, "-s", "4KiB", "-n", 2)
    assert (report["delivered"], report["delivered_bytes"]) == (2 * flows, 2 * flows * 4096)


@pytest.mark.parametrize("net", sorted(NETS.glob("*.net")), ids=lambda net: net.name)
def test_example_nets_run(seqlane, net):
    assert "goodput" in run(seqlane, "sim", net, "-n", 1).stdout.lower()


@pytest.mark.links("auto", "udp")
def test_a_script_strikes_and_a_seed_replays(seqlane):
    words = [NETS / "two-rails.net", "--script", NETS / "two-rails.script", "-n", 100]
    report = simulate(seqlane, *words, "--seed", 5)
    assert report["counters"]["segments_resent"] > 0
    assert report == simulate(seqlane, *words, "--seed", 5)
    assert report["counters"] != simulate(seqlane, *words, "--seed", 6)["counters"]


@pytest.mark.links("auto", "udp")
def test_settings_reach_the_hosts(seqlane):
    words = [NETS / "two-rails.net", "--pattern", "pair", "-s", "4MiB", "-n", 3]
    assert simulate(seqlane, *words)["goodput_gbit"] > 10
    assert simulate(seqlane, *words, env={"SEQLANE_PATH_POLICY": "first"})["goodput_gbit"] < 10


def test_lost_messages_are_a_failure_with_a_report(seqlane, tmp_path):
    (tmp_path / "cut").write_text('Unlink "right"\n')
    report = simulate(seqlane, NETS / "two-rails.net", "--script", tmp_path / "cut", status=1)
    assert report["delivered"] == 0
    assert report["failures"]


def test_bad_input_is_named(seqlane, tmp_path):
    bad = tmp_path / "bad.net"
    bad.write_text('Hca 1 "a"\n\nnonsense here\n')
    assert "bad.net:3" in simulate(seqlane, bad, status=1)["error"]
    assert "absent.net" in simulate(seqlane, tmp_path / "absent.net", status=1)["error"]
    assert "hosts" in simulate(seqlane, "--hosts", 10**9, status=1)["error"]
    assert "too large" in simulate(seqlane, "--hosts", 2, "-s", "1TiB", status=1)["error"]
    assert run(seqlane, "sim", check=False).status == 2
