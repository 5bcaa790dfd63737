"""`seqlane run`, `compare` and `check` under real MPIs. tool/tests has what a mock launcher can show."""

import json
import math
import os
import shlex
import sys

import pytest

from harness import mpi, stats
from harness.cluster import Cluster
from harness.ofi import MPICH_PROGRAMS
from harness.one_way import lose_towards
from harness.paths import PROGRAMS

pytestmark = pytest.mark.timeout(90)

SIZE, ROUNDS = 200_000, 10
LOAD = [PROGRAMS / "traffic", "pair", SIZE, ROUNDS]
# For an interval of 95% from two samples.
STUDENTS_T = 12.706


@pytest.fixture
def cluster(testbed, stage, tmp_path):
    return Cluster(testbed(), tmp_path)


@pytest.mark.short
def test_the_btl_is_picked_and_settings_reach_every_host(cluster, links):
    cluster.bed("loss", 1)
    job = cluster.mpirun("--mca", "btl", "self,tcp", *LOAD)
    result = cluster.run("run", "--json", "--", *job, SEQLANE_PORT_RANGE="7100-7100", SEQLANE_STATS="on")
    report = json.loads(result.stdout)
    assert report.items() >= {"plugin": "btl", "carrier": "seqlane", "ranks": 2, "hosts": 2, "status": 0}.items()
    assert report["mpi"].startswith(f"Open MPI {mpi.series()}")
    assert report["bytes_sent"] == stats.total(result, "bytes_sent") >= SIZE * ROUNDS
    assert (report["segments_resent"] > 0) == (links != "tcp")
    assert "rail eth0 10.77.0.2:7100" in result.stderr
    assert "pmix_mca" not in result.stderr
    assert "leaving out `--mca btl self,tcp`" in result.stderr


@pytest.fixture
def without_component(cluster):
    cluster.copy_install(without="openmpi")


@pytest.mark.short
@pytest.mark.usefixtures("without_component")
def test_without_the_component_a_strided_mrecv_is_right(cluster):
    job = cluster.mpirun(PROGRAMS / "matched")
    result = cluster.run("run", "--", *job)
    assert result.passed() == ["strided_mrecv"]
    if mpi.series() == "4.1":
        assert "running without seqlane: Open MPI 4.1" in result.stderr
    else:
        assert "through the libfabric provider: seqlane carried" in result.stderr


@pytest.mark.openmpi5
@pytest.mark.usefixtures("without_component")
@pytest.mark.parametrize(
    ("program", "cases"),
    [pytest.param("semantics", 9, marks=pytest.mark.short), ("collectives", 5), ("windows", 9), ("window_atomics", 3)],
)
def test_mpis_rules_hold_on_the_provider(cluster, program, cases):
    cluster.bed("loss", 1)
    job = cluster.mpirun("--mca", "mpi_yield_when_idle", 1, PROGRAMS / program, hosts="h1:2,h2:2")
    result = cluster.run("run", "--", *job)
    assert len(result.passed()) == cases
    assert "through the libfabric provider: seqlane carried" in result.stderr
    assert cluster.bed.struck("loss") > 0


@pytest.mark.openmpi5
@pytest.mark.usefixtures("without_component")
def test_an_open_mpi_without_the_component_gets_the_provider(cluster):
    result = cluster.run("run", "--", *cluster.mpirun(*LOAD))
    assert "through the libfabric provider: seqlane carried" in result.stderr
    assert "for 2 ranks on 2 hosts" in result.stderr
    assert "total:" not in result.stderr
    assert "running" in result.stdout
    assert cluster.bed.received_bytes("h2") >= SIZE * ROUNDS
    alone = cluster.run("compare", "--", *cluster.mpirun(*LOAD, hosts="h1:2"), check=False)
    assert alone.status == 1
    assert "all ranks were on one host" in alone.stderr


@pytest.mark.parametrize("plugin", ["btl", pytest.param("provider", marks=pytest.mark.openmpi5)])
def test_an_appfile_is_carried(cluster, tmp_path, plugin):
    cluster.copy_install(without="openmpi" if plugin == "provider" else "")
    (tmp_path / "appfile").write_text("".join(f"-H {host} -n 1 {' '.join(map(str, LOAD))}\n" for host in ("h1", "h2")))
    report = json.loads(cluster.run("run", "--json", "--", *cluster.mpirun("--app", tmp_path / "appfile")).stdout)
    assert report.items() >= {"plugin": plugin, "carrier": "seqlane", "ranks": 2, "hosts": 2}.items()


def test_the_dry_run_is_a_command_that_works(cluster):
    plain = cluster.run("run", "--dry-run", "--", *cluster.mpirun(*LOAD), SEQLANE_STATS="on").stdout
    assert cluster.bed.received_bytes("h2") < SIZE
    assert stats.total(cluster.bed.run("h1", "sh", "-c", plain, env=cluster.env), "bytes_sent") >= SIZE * ROUNDS


def assert_a_script_that_logs_is_carried(cluster, job, folder):
    """Its ranks have a firewall before one of the command's addresses."""
    script, log = folder / "job", folder / "log"
    script.write_text(f"#!/bin/sh\n{shlex.join(map(str, job))} >{log} 2>&1\n")
    script.chmod(0o755)
    cluster.bed.run("h1", "ip", "addr", "add", "10.77.0.201/24", "dev", "eth0")
    rule = "type filter hook input priority 0; ip daddr 10.77.0.201 meta l4proto tcp drop;"
    cluster.bed.run("h1", "nft", f"table ip wall {{ chain input {{ {rule} }}; }}")
    path = f"{job[0].parent}:{os.environ['PATH']}"
    result = cluster.run("run", "--json", "--", script, PATH=path, SEQLANE_IF_INCLUDE="10.77.0.0/25")
    assert json.loads(result.stdout).items() >= {"carrier": "seqlane", "ranks": 2, "hosts": 2}.items()
    assert "seqlane" not in log.read_text()


@pytest.mark.short
def test_a_script_that_logs_is_known_by_its_ranks(cluster, tmp_path):
    assert_a_script_that_logs_is_carried(cluster, cluster.mpirun(*LOAD), tmp_path)


@pytest.mark.mpich
@pytest.mark.short
def test_a_script_that_logs_is_known_by_its_ranks_under_mpich(cluster, tmp_path):
    assert_a_script_that_logs_is_carried(cluster, cluster.hydra(MPICH_PROGRAMS / "collectives"), tmp_path)


@pytest.mark.links("auto")
def test_a_job_without_udp_is_carried_on_the_tcp_link(cluster):
    cluster.bed("firewall", "all")
    report = json.loads(cluster.run("run", "--json", "--", *cluster.mpirun(*LOAD)).stdout)
    assert report["carrier"] == "seqlane"
    assert report["bytes_sent"] >= report["tcp_bytes_sent"] >= SIZE * ROUNDS


def test_a_rank_without_seqlane_is_noticed(cluster):
    without = ["-n", 1, "env", "OMPI_MCA_btl=self,tcp", *LOAD]
    result = cluster.run("run", "--json", "--", *cluster.mpirun("-n", 1, *LOAD, ":", *without), SEQLANE_LOG="off")
    assert json.loads(result.stdout)["carrier"] == "tcp"
    assert "only 1 of its 2 ranks" in result.stderr


def test_ranks_that_seqlane_cannot_join_are_noticed(cluster):
    cluster.bed("family", "h2", 46)
    cluster.bed("family", "h1", 46)
    ranks = [["-n", 1, "env", f"SEQLANE_IF_INCLUDE={block}", *LOAD] for block in ("10.77.0.0/24", "fd77::/64")]
    result = cluster.run("run", "--json", "--", *cluster.mpirun(*ranks[0], ":", *ranks[1]), SEQLANE_LOG="off")
    report = json.loads(result.stdout)
    assert (report["carrier"], report["ranks"]) == ("tcp", 2)
    assert "cannot reach rank" in report["fallback"]


def test_a_collector_that_is_gone_or_a_stranger_costs_the_job_nothing(cluster):
    stranger = (
        "import socket; server = socket.create_server(('', 7300)); print('up', flush=True);"
        "rank = server.accept()[0]; rank.send(bytes(8)); print(rank.recv(9))"
    )
    with cluster.bed.start("h2", sys.executable, "-c", stranger) as server:
        server.wait_for("up")
        transport = mpi.seqlane(report_to=f"{'7' * 32},10.77.0.2:7300,10.77.0.2:7301")
        assert stats.warnings(mpi.run(cluster.bed, transport, *LOAD)) == []
        assert server.finish().stdout == "up\nb''\n"


def test_a_signal_ends_the_ranks_on_every_host(cluster, tmp_path):
    def live_ranks():
        return int(cluster.bed.run("h2", "pgrep", "--count", "-x", "-r", "R,S,D", "traffic", check=False).stdout)

    with cluster.start("run", "--", *cluster.mpirun(PROGRAMS / "traffic", "pair", 8, tmp_path / "never")) as job:
        job.wait_for("running")
        assert live_ranks() == 2
        # The cluster numbers its processes for itself.
        cluster.bed.run("h1", "kill", cluster.bed.run("h1", "pgrep", "-x", "seqlane").stdout.strip())
        assert job.finish(check=False).status != 0
    assert live_ranks() == 0


def assert_compared(cluster, job):
    report = json.loads(cluster.run("compare", "--json", "--rounds", 2, "--", *job).stdout)
    assert [run["carrier"] for run in report["runs"]] == ["seqlane", "tcp", "tcp", "seqlane"]
    assert all(run["bytes_sent"] > 0 for run in report["runs"] if run["carrier"] == "seqlane")
    times = [run["time"] for run in report["runs"]]
    first, second = math.log(times[1] / times[0]), math.log(times[2] / times[3])
    mean, margin = (first + second) / 2, STUDENTS_T * abs(first - second) / 2
    found = [math.log(report["speed_up"][name]) for name in ("low", "factor", "high")]
    assert found == pytest.approx([mean - margin, mean, mean + margin], abs=0.001 * (1 + margin))
    return report


def test_compare_under_open_mpi(cluster):
    assert_compared(cluster, cluster.mpirun(*LOAD))
    assert cluster.bed.received_bytes("h2") >= 4 * SIZE * ROUNDS


@pytest.mark.mpich
@pytest.mark.short
def test_run_and_compare_under_mpich(cluster):
    job = cluster.hydra("-genvnone", "-genv", "FI_PROVIDER", "tcp", MPICH_PROGRAMS / "windows")
    report = json.loads(cluster.run("run", "--json", "--", *job).stdout)
    assert report.items() >= {"plugin": "provider", "carrier": "seqlane", "ranks": 2, "hosts": 2}.items()
    assert assert_compared(cluster, cluster.hydra(MPICH_PROGRAMS / "collectives"))["mpi"].startswith("MPICH")


@pytest.mark.mpich
@pytest.mark.short
def test_the_launcher_of_another_mpi_is_refused(cluster):
    result = cluster.run("run", "--", *cluster.mpirun(MPICH_PROGRAMS / "windows"), check=False)
    assert result.status == 1
    assert "linked with MPICH" in result.stderr
    assert "the launcher is that of Open MPI" in result.stderr


def assert_checked(cluster, launch):
    lose_towards(cluster.bed, "h2", 5)
    job = launch(cluster.seqlane, "check", "--json", "-D", 0.01)
    result = cluster.bed.run("h1", *job, env=cluster.env, timeout=80, check=False)
    assert result.status == 1
    # A busy machine can make any link slow.
    [fault] = (fault for fault in json.loads(result.stdout)["faults"] if fault["symptom"] != "slow")
    assert (fault["symptom"], fault["hosts"], fault["network"]) == ("loss", ["h1", "h2"], "10.77.0.0/24")
    assert "towards h2" in fault["what"]


@pytest.mark.short
@pytest.mark.links("auto")
def test_check_under_open_mpi(cluster):
    # With no home folder, the ranks can meet only through PMIx.
    assert_checked(cluster, lambda *words: cluster.mpirun("env", "HOME=/nowhere", *words))


@pytest.mark.mpich
@pytest.mark.short
@pytest.mark.links("auto")
def test_check_under_mpich(cluster):
    assert_checked(cluster, cluster.hydra)
