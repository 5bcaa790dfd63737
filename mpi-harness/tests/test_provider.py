"""libfabric's own tools find and drive the provider."""

import re

import pytest

from harness import mpi, ofi
from harness.paths import ROOT
from harness.process import run


@pytest.fixture
def provider_path(stage):
    return {"FI_PROVIDER_PATH": str(stage / "lib" / "libfabric")}


@pytest.mark.bears_load
def test_fi_info_lists_it(testbed, provider_path):
    listing = testbed().run("h1", "fi_info", "-p", "seqlane", env=provider_path).stdout
    assert "provider: seqlane" in listing
    assert "type: FI_EP_DGRAM" in listing
    assert "domain: eth0" in listing


@pytest.mark.bears_load
def test_only_those_who_name_it_find_it(testbed, provider_path):
    bed = testbed()
    for names, is_found in {"": False, "^tcp": False, "^tcp,seqlane": False, "tcp,Seqlane": True}.items():
        env = provider_path | ({"FI_PROVIDER": names} if names else {})
        listing = bed.run("h1", "fi_info", env=env).stdout
        kinds = set(re.findall(r"provider: seqlane\n(?:    .*\n)*?    type: (\w+)", listing))
        assert kinds == ({"FI_EP_RDM", "FI_EP_DGRAM"} if is_found else set()), names


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(mpi.run, id="open_mpi", marks=pytest.mark.short),
        pytest.param(ofi.run_mpich, id="mpich", marks=pytest.mark.mpich),
    ],
)
def test_a_plain_job_does_not_take_it(testbed, provider_path, run):
    env = {**provider_path, "SEQLANE_STATS": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"}
    result = run(testbed(), mpi.Transport(env=env), "sizes", 8, 1 << 20, hosts=["h1", "h1"])
    assert result.figures()["sizes"] == 2
    assert "seqlane" not in result.stderr


def test_fi_pingpong_runs_on_it(testbed, provider_path):
    bed = testbed()
    pingpong = ["fi_pingpong", "-p", "seqlane", "-e", "dgram", "-d", "eth0", "-c", "-I", 100, "-S", 1024]
    with bed.start("h1", *pingpong, env=provider_path, timeout=30) as server:
        server.wait_until(lambda: bed.run("h1", "ss", "-Hltn").stdout, "the server listened")
        client = bed.run("h2", *pingpong, bed.address("h1"), env=provider_path, timeout=30)
        server.finish()
    assert re.search(r"^1k\s+100\s+=100\s", client.stdout, re.MULTILINE), client


@pytest.mark.parametrize(
    "libfabric",
    [
        pytest.param({}, id="system"),
        pytest.param({"LD_LIBRARY_PATH": str(ofi.MPICH / "lib")}, id="of_mpich", marks=pytest.mark.mpich),
    ],
)
@pytest.mark.bears_load
def test_log_names_the_hint_that_was_refused(provider_path, tmp_path, libfabric):
    program = tmp_path / "setup"
    run("cc", "-o", program, ROOT / "mpi-harness" / "provider" / "setup.c", "-lfabric")

    def reasons(case, level):
        env = {**provider_path, **libfabric, "FI_PROVIDER": "seqlane", "FI_LOG_LEVEL": level}
        result = run(program, case, env=env, timeout=30)
        assert result.passed() == [case]
        return re.findall(r":seqlane:core:fi_getinfo\(\):0<info> (.*)", result.stderr)

    logged = reasons("hints_that_cannot_be_met_find_nothing", "info")
    expected = [
        *(f"no FI_EP_RDM: caps asks for FI_{name}," for name in ("HMEM", "SOURCE", "TRIGGER", "COLLECTIVE", "FENCE")),
        "caps asks for FI_RMA_EVENT,",
        "domain_attr->mr_mode lacks FI_MR_ALLOCATED, FI_MR_PROV_KEY,",
        "ep_attr->type asks for FI_EP_MSG,",
        "addr_format asks for",
        "tx_attr->inject_size is 16385, and the most on offer is 16384",
        "tx_attr->op_flags asks for",
        "tx_attr->msg_order asks for FI_ORDER_WAR,",
        "rx_attr->iov_limit is 5,",
        "domain_attr->cq_data_size is 9,",
        'domain_attr->name asks for "absent0",',
    ]
    for words, line in zip(expected, logged, strict=True):
        assert words in line
    assert reasons("hints_that_cannot_be_met_find_nothing", "warn") == []
    assert reasons("version_zero_lists_all_that_later_versions_get", "info") == [
        "the API version is 1.4, and the oldest on offer is 1.5"
    ]
