"""Runs the cases of provider/*.c, the reliable endpoint's own semantics, over loopback."""

import re

import pytest

from harness import ofi
from harness.paths import ROOT
from harness.process import run

SOURCES = sorted((ROOT / "mpi-harness" / "provider").glob("*.c"))
CASES = [(source, case) for source in SOURCES for case in re.findall(r"^CASE\((\w+)\)", source.read_text(), re.M)]
LOOPBACK = {**ofi.PROVIDER_PATH, "FI_PROVIDER": "seqlane", "SEQLANE_IF_INCLUDE": "lo", "IPATH_NO_BACKTRACE": "1"}
LIBRARIES = [
    pytest.param({}, id="system"),
    pytest.param({"LD_LIBRARY_PATH": str(ofi.MPICH / "lib")}, id="of_mpich", marks=pytest.mark.mpich),
]


@pytest.fixture(scope="module")
def programs(stage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("provider")
    for source in SOURCES:
        run("cc", "-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror", "-o", folder / source.stem, source, "-lfabric")
    return folder


@pytest.mark.parametrize("libfabric", LIBRARIES)
@pytest.mark.parametrize(("source", "case"), CASES, ids=[case for _, case in CASES])
def test_case(programs, source, case, libfabric):
    result = run(programs / source.stem, case, env=LOOPBACK | libfabric, timeout=60)
    assert result.passed() == [case]
    if case.startswith("a_dead_peer"):
        assert "127.0.0.1" in result.stderr
    elif case == "a_bad_setting_is_named":
        assert 'peer_timeout = "soon"' in result.stderr
    else:
        assert result.stderr == ""
