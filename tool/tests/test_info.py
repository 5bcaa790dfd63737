import json
import os
import re
import shutil

import pytest

from harness import mpi
from harness.paths import open_mpi_tool
from harness.process import run

pytestmark = pytest.mark.bears_load


@pytest.fixture
def info(seqlane, tmp_path):
    """Runs `seqlane info` with an empty home folder, and with the ompi_info that goes with MPICC."""
    for name in "ompi_info", "mpirun":
        (tmp_path / name).symlink_to(open_mpi_tool(name))
    base = {"SEQLANE_IF_INCLUDE": "lo", "HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def inspect(env=None, after=":", program=seqlane, status=0):
        result = run("sh", "-c", f'{after}\nexec "$0" info --json', program, env={**base, **(env or {})}, check=False)
        assert result.status == status, result
        return json.loads(result.stdout)

    return inspect


def problems(report, words):
    return [problem for problem in report["problems"] if words in problem["what"]]


def test_interfaces_and_offloads_are_the_hosts(seqlane, testbed):
    bed = testbed(profile="offload", mtu=9000, rails=2)
    env = {"SEQLANE_IF_INCLUDE": "eth1", "SEQLANE_SOCKET_BUFFER": "64KiB"}

    def inspect():
        return json.loads(bed.run("h1", seqlane, "info", "--json", env=env).stdout)

    bed.run("h1", "ethtool", "-K", "eth1", "gro", "off")
    report = inspect()
    assert {"lo", "eth0", "eth1"} <= {interface["name"] for interface in report["interfaces"]}
    [used] = [interface for interface in report["interfaces"] if interface["used"]]
    expected = {"address": bed.address("h1", 1), "mtu": 9000, "packet_size": 8972, "gso": True, "gro": True}
    assert used.items() >= {**expected, "nic_gro": False}.items()
    assert report["socket_buffer"]["granted"] == 65536
    assert not problems(report, "socket buffers")

    [problem] = problems(report, "offloads")
    bed.run("h1", *problem["mend"].removeprefix("sudo ").split())
    assert not problems(inspect(), "offloads")


@pytest.mark.parametrize(("profile", "offloads"), [("offload", True), ("tso", False)])
def test_udp_offload_is_shown_without_ethtool_and_matters_only_to_udp(seqlane, testbed, profile, offloads):
    bed = testbed(profile=profile)
    bed.run("h1", "ethtool", "-K", "eth0", "gro", "on")
    for setting, links in ("auto", ["udp", "tcp"]), ("udp", ["udp"]), ("tcp", ["tcp"]):
        env = {"SEQLANE_IF_INCLUDE": "eth0", "SEQLANE_LINKS": setting, "SEQLANE_SOCKET_BUFFER": "1GiB"}
        report = json.loads(bed.run("h1", "env", "PATH=/nowhere", seqlane, "info", "--json", env=env).stdout)
        assert report["links"] == links
        assert [it["nic_segmentation"] for it in report["interfaces"] if it["used"]] == [offloads]
        assert bool(problems(report, "offloads")) == ("udp" in links and not offloads)
        assert bool(problems(report, "socket buffers")) == ("udp" in links)


@pytest.mark.links("auto", "udp")
def test_the_text_shows_providers_settings_and_mends(seqlane):
    env = {"SEQLANE_IF_INCLUDE": "lo", "SEQLANE_SOCKET_BUFFER": "1GiB", "SEQLANE_CHEKSUM": "on"}
    text = run(seqlane, "info", env=env).stdout
    for line in [
        r"seqlane +in use",
        r"udp +available",
        r"lo +127\.0\.0\.1 +yes",
        r"SEQLANE_SOCKET_BUFFER=1GiB \(from the variable\)",
        r"SEQLANE_PATH_POLICY=adaptive ",
        r"\$ sudo sysctl -w net.core.rmem_max=1073741824",
        r"\$ unset SEQLANE_CHEKSUM",
    ]:
        assert re.search(f"^ +{line}", text, re.MULTILINE), text


@pytest.mark.parametrize(
    ("variable", "value"), [("SEQLANE_CHECKSUM", "maybe"), ("SEQLANE_PROVIDER", "absent"), ("SEQLANE_IF_EXCLUDE", "lo")]
)
def test_a_bad_setting_fails_and_its_mend_works(info, variable, value):
    [problem] = [problem for problem in info({variable: value}, status=1)["problems"] if problem["fatal"]]
    assert problem["mend"] == f"unset {variable}"
    info({variable: value}, after=problem["mend"])


def test_an_absent_interface_fails(info):
    [problem] = problems(info({"SEQLANE_IF_INCLUDE": "absent0"}, status=1), "absent0")
    assert problem["mend"] == "unset SEQLANE_IF_INCLUDE"


def test_open_mpi_finds_the_component_after_the_mend(info, stage, tmp_path):
    prefix = shutil.copytree(stage, tmp_path / "odd $prefix", symlinks=True)
    (tmp_path / "empty").mkdir()
    env = {"OMPI_MCA_mca_base_component_path": str(tmp_path / "empty")}
    report = info(env, program=prefix / "bin/seqlane")
    assert report["open_mpi"]["component"] == str(prefix / "lib/openmpi/mca_btl_seqlane.so")
    [problem] = problems(report, "does not find")
    report = info(env, after=problem["mend"], program=prefix / "bin/seqlane")
    assert report["open_mpi"]["finds_component"]
    assert not problems(report, "Open MPI")


def test_defects_of_osc_rdma_are_named_where_it_serves(info):
    if mpi.series() != "4.1":
        pytest.skip("NOT TESTED: only Open MPI 4.1 has another component for these windows")
    debian = {**mpi.COMPONENT_PATH, "OMPI_MCA_osc": "^ucx,pt2pt"}
    asked = {**mpi.COMPONENT_PATH, "OMPI_MCA_osc": "rdma,pt2pt", "OMPI_MCA_btl_seqlane_one_sided": "on"}
    for env in debian, asked:
        [problem] = problems(info(env), "osc/rdma")
        assert "a strided accumulate is very slow" in problem["what"]
    report = info(asked, after=problem["mend"])
    assert report["open_mpi"]["windows"] == "pt2pt"
    assert not problems(report, "osc/rdma")


@pytest.mark.parametrize(
    ("version", "way", "mend"), [("3.1.6", None, "pip install"), ("6.0.0", "btl_ofi", "seqlane run -- mpirun")]
)
def test_an_open_mpi_that_does_not_load_the_component_is_named(info, script, tmp_path, version, way, mend):
    for name in "ompi_info", "mpirun":
        (tmp_path / name).unlink()
    script("ompi_info", f"printf '%s\\n' ompi:version:full:{version} mca:btl:ofi:version")
    launcher = script("mpirun", f"echo 'mpirun (Open MPI) {version}'")
    report = info()
    assert report["mpis"][0] == {"name": f"Open MPI {version}", "launcher": str(launcher), "way": way}
    [problem] = problems(report, f"Open MPI {version}")
    assert problem["mend"].startswith(mend)
