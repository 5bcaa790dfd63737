"""Runs the cases of provider/*.c, the tagged endpoint's own semantics, over loopback."""

import re

import pytest

from harness import ofi
from harness.paths import ROOT
from harness.process import run

SOURCES = sorted((ROOT / "mpi-harness" / "provider").glob("*.c"))
LOOPBACK = {**ofi.PROVIDER_PATH, "FI_PROVIDER": "seqlane", "SEQLANE_IF_INCLUDE": "lo", "IPATH_NO_BACKTRACE": "1"}
LIBRARIES = [
    pytest.param({}, id="system"),
    pytest.param({"LD_LIBRARY_PATH": str(ofi.MPICH / "lib")}, id="of_mpich", marks=pytest.mark.mpich),
]
MARKS = dict.fromkeys(["completions", "peers"], pytest.mark.bears_load)

# What each line of a program's standard error must hold.
COMPLAINTS = {
    "completions": [*["127.0.0.1"] * 6, "messages that it has sent were lost", "another wire version"],
    "peers": ["stopped answering"],
    "setup": ['peer_timeout = "soon"', "wire version 2"],
}


@pytest.mark.parametrize("libfabric", LIBRARIES)
@pytest.mark.parametrize(
    "source", [pytest.param(it, marks=MARKS.get(it.stem, ())) for it in SOURCES], ids=lambda source: source.stem
)
def test_cases(stage, tmp_path, source, libfabric):
    program = tmp_path / source.stem
    run("cc", "-std=gnu11", "-O1", "-pthread", "-Wall", "-Wextra", "-Werror", "-o", program, source, "-lfabric")
    result = run(program, env=LOOPBACK | libfabric, timeout=90)
    assert sorted(result.passed()) == sorted(re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE))
    expected, lines = COMPLAINTS.get(source.stem, []), result.stderr.splitlines()
    assert len(lines) == len(expected), result
    for words, line in zip(expected, lines, strict=True):
        assert words in line
