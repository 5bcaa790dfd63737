"""How Open MPI chooses the component, and how a user configures and watches it."""

import re
from dataclasses import replace

import pytest

from harness import mpi, stats
from harness.paths import PROGRAMS

MIB = 1 << 20
SETTINGS = [
    *("provider", "if_include", "if_exclude", "port_range", "socket_buffer"),
    *("peer_timeout", "close_timeout", "path_policy", "checksum", "stats"),
]
COUNTERS = {
    *("segments_sent", "segments_received", "segments_resent", "bytes_sent", "bytes_received", "acks_sent"),
    *("probes_sent", "duplicates", "ecn_marks", "window_cuts", "path_failures", "send_errors"),
    *("dropped_version", "dropped_malformed", "dropped_stray", "dropped_checksum", "dropped_window"),
}
# Open MPI's own choice among all its BTLs. The counters then show what seqlane carried.
UNFORCED = mpi.seqlane().with_mca(btl=None, btl_tcp_if_include="eth0")


def test_ompi_info_shows_the_settings():
    parameters = mpi.parameters()
    assert all(parameters[setting]["help"] for setting in SETTINGS)
    assert parameters["provider"]["value"] == "seqlane"


def test_ranks_above_tcp_and_below_shared_memory(testbed):
    result = mpi.run(testbed(), UNFORCED, "traffic", "star", MIB, 4, hosts=["h1", "h1", "h2"])
    received = {rank: counters["bytes_received"] for rank, counters in stats.totals(result).items()}
    assert received[1] < MIB
    assert received[2] >= 4 * MIB


def test_ranks_without_seqlane_fall_back_to_tcp(testbed):
    hide = '[ "$OMPI_COMM_WORLD_RANK" != 2 ] || export OMPI_MCA_mca_base_component_path=SYSTEM_DEFAULT; exec "$@"'
    result = mpi.run(testbed(hosts=3), UNFORCED, "/bin/sh", "-c", hide, "sh", PROGRAMS / "traffic", "alltoall", MIB, 4)
    assert result.figures()["rounds"] == 4
    totals = stats.totals(result)
    assert set(totals) == {0, 1}
    assert all(4 * MIB <= counters["bytes_received"] < 6 * MIB for counters in totals.values())


def test_child_without_seqlane_falls_back_to_tcp(testbed):
    result = mpi.run(testbed(), UNFORCED, "spawn", "h2", 1, "SYSTEM_DEFAULT", timeout=60)
    assert result.figures()["children"] == 1
    assert stats.totals(result)[0]["bytes_received"] < 300000


def test_addresses_fetched_on_demand(testbed):
    transport = mpi.seqlane().with_mca(pmix_base_async_modex=1, pmix_base_collect_data=0)
    assert mpi.run(testbed(), transport, "sizes", MIB).figures()["sizes"] == 1


def test_silent_unless_asked(testbed):
    assert "seqlane:" not in mpi.run(testbed(), mpi.seqlane(stats=None), "sizes", MIB).output


@pytest.mark.links("auto", "udp")
def test_verbose_line_and_summary(testbed):
    bed = testbed(rails=2)
    bed("loss", 1)
    result = mpi.run(bed, mpi.seqlane().with_mca(btl_base_verbose=1), "traffic", "star", MIB, 8)
    assert bed.struck("loss") > 0
    for rank, host in enumerate(bed.hosts):
        [line] = re.findall(rf"seqlane: rank {rank} on {host}: provider seqlane, rails .*", result.stderr)
        assert re.search(rf"eth0 {bed.address(host)}:\d+ \(1472-byte packets\)", line)
        assert f"eth1 {bed.address(host, 1)}:" in line
        assert "mgmt" not in line

        total, rails = stats.totals(result)[rank], stats.rails(result, rank)
        assert set(total) >= COUNTERS
        assert min(total["bytes_sent"], total["bytes_received"]) >= 8 * MIB
        assert 0 < total["segments_resent"] < total["segments_sent"]
        assert sum(rail["segments_sent"] for rail in rails.values()) == total["segments_sent"]
        busiest = max(rails.values(), key=lambda rail: rail["bytes_sent"])
        assert busiest["rtt_us"] > 0
        assert busiest["packet_size"] == 1472


def test_mpi_t_has_the_same_counters(testbed):
    result = mpi.run(testbed(), mpi.seqlane(), "pvars", "btl_seqlane_")
    risen = result.figures()
    assert set(risen) == set(stats.totals(result)[0])
    assert MIB <= risen["bytes_sent"] < 2 * MIB
    assert risen["dropped_checksum"] == 0


def test_settings_from_the_environment(testbed):
    transport = mpi.seqlane()
    transport = replace(transport, env={**transport.env, "SEQLANE_PORT_RANGE": "6000-6000"})
    assert "eth0 10.77.0.1:6000:" in mpi.run(testbed(), transport, "sizes", 8).stderr


def test_each_parameter_that_has_gone_brings_one_warning(testbed):
    gone = {"direct": "off", "min_rdma_pipeline_size": 0, "tcp_fallback": "off"}
    result = mpi.run(testbed(), mpi.seqlane(**gone), "sizes", MIB)
    assert result.figures()["sizes"] == 1
    assert sorted(re.findall(r"btl_seqlane_(\w+) is ignored", result.stderr)) == list(gone)


@pytest.mark.short
def test_ob1s_put_pipeline_cannot_be_turned_on():
    given = {"OMPI_MCA_btl_seqlane_min_rdma_pipeline_size": "0"}
    assert int(mpi.parameters(given)["min_rdma_pipeline_size"]["value"]) == 1 << 60


def test_capped_socket_buffer_names_the_sysctl(testbed):
    transport = mpi.seqlane(socket_buffer="512MiB").with_mca(btl_base_verbose=1)
    assert "net.core.rmem_max" in mpi.run(testbed(), transport, "sizes", MIB).stderr


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("if_include", "eth7"),
        ("if_include", "10.99.0.0/16"),
        ("port_range", "6000-5000"),
        ("socket_buffer", "lots"),
        ("peer_timeout", "%s%n"),
        ("path_policy", "random"),
        ("provider", "nonesuch"),
        ("one_sided", "%s%n"),
        ("links", "both"),
    ],
)
def test_bad_setting_fails_at_start(testbed, setting, value):
    result = mpi.run(testbed(), mpi.seqlane(**{setting: value}), "traffic", "pair", 8, 1, check=False)
    assert result.status != 0
    assert "running" not in result.stdout
    assert any(setting in line and value in line for line in result.stderr.splitlines()), result


@pytest.mark.short
def test_matched_receive_into_a_type_with_gaps(testbed):
    result = mpi.run(testbed(), UNFORCED.with_mca(pml=None), "matched")
    assert result.passed() == ["strided_mrecv"]
    assert stats.total(result, "bytes_received") > 2 * MIB
