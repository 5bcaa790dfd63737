"""What a site has told btl/tcp holds for seqlane too."""

import re
from dataclasses import replace

import pytest

from harness import mpi, stats

MIB = 1 << 20
# Neither transport is told which network to use.
FREE = mpi.installed().with_mca(btl_tcp_if_include=None)


def with_env(transport, **env):
    return replace(transport, env={**transport.env, **env})


def interfaces(bed, transport):
    result = mpi.run(bed, transport, "traffic", "star", MIB, 2)
    assert stats.totals(result)[1]["bytes_received"] >= 2 * MIB
    return set(stats.rails(result, 0)) - {"lo"}


@pytest.mark.parametrize(
    ("mca", "expected"),
    [
        ({"btl_tcp_if_include": "eth0"}, {"eth0"}),
        ({"btl_tcp_if_include": "10.77.1.0/24,eth0", "btl": "self,seqlane"}, {"eth0", "eth1"}),
        ({"btl_tcp_if_exclude": "127.0.0.1/8,10.77.99.0/24"}, {"eth0", "eth1"}),
        # btl/tcp takes an excluded name as a prefix.
        ({"btl_tcp_if_exclude": "lo,eth", "btl": "self,seqlane"}, {"mgmt"}),
        ({"btl_tcp_if_include": "eth0", "btl_seqlane_if_exclude": "eth0,mgmt"}, {"eth1"}),
    ],
    ids=["name", "block_without_tcp", "excluded_block", "excluded_prefix", "ours_wins"],
)
def test_interface_lists(testbed, mca, expected):
    assert interfaces(testbed(rails=2), FREE.with_mca(**mca)) == expected


def test_our_variable_beats_the_list(testbed):
    assert interfaces(testbed(rails=2), with_env(mpi.installed(), SEQLANE_IF_INCLUDE="eth1")) == {"eth1"}


def test_list_from_a_file_without_tcp(testbed, tmp_path, monkeypatch):
    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("btl_tcp_if_include = eth1\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert interfaces(testbed(rails=2), FREE.with_mca(btl="self,seqlane")) == {"eth1"}


def test_list_that_leaves_nothing_does_not_end_a_job_on_one_host(testbed):
    result = mpi.run(testbed(), FREE.with_mca(btl_tcp_if_include="ib0"), "sizes", MIB, hosts=["h1", "h1"])
    assert "sizes 1" in result.stdout
    assert len(re.findall("staying off, because btl_tcp_if_include", result.stderr)) == 2


def test_list_that_tcp_ignores_does_not_end_the_job(testbed):
    assert "sizes 1" in mpi.run(testbed(), FREE.with_mca(btl_tcp_if_include="10.99.0.0/16,%s%n/"), "sizes", MIB).stdout


def test_bad_setting_is_not_blamed_on_the_list(testbed):
    result = mpi.run(testbed(), mpi.installed(path_policy="random"), "sizes", 8, check=False)
    assert result.status != 0
    assert "path_policy" in result.stderr
    assert "staying off" not in result.stderr


def test_eager_limit(testbed):
    """Blocking sends that finish before their receives are posted, as they would over TCP."""
    transport = mpi.seqlane().with_mca(btl_tcp_eager_limit=MIB)
    assert mpi.run(testbed(), transport, "flood", "send", MIB // 2, 20).figures()["growth_kib"] > 8 * 1024
