"""The component under another series of Open MPI, and in a process that loads Open MPI privately."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness import mpi, stats
from harness.paths import STAGE, open_mpi_tool
from harness.process import run


def assert_says_what_to_do(result, stage, built_for, running):
    assert f"{stage}/lib/openmpi/mca_btl_seqlane.so was built for Open MPI {built_for}," in result.stderr
    assert f"stays off under Open MPI {running}" in result.stderr
    assert "make install MPICC=" in result.stderr


def test_unknown_series_is_refused(tmp_path):
    (tmp_path / "version.c").write_text('const char opal_version_string[] = "9.7.1";\n')
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "version.so", tmp_path / "version.c")
    result = run(open_mpi_tool("ompi_info"), env={**mpi.COMPONENT_PATH, "LD_PRELOAD": str(tmp_path / "version.so")})
    assert_says_what_to_do(result, STAGE, mpi.series(), "9.7.1")
    assert "btl: seqlane" not in result.stdout


@pytest.mark.openmpi5
@pytest.mark.parametrize("binding", ["", "1"], ids=["lazy", "now"])
@pytest.mark.parametrize("stranger", ["component", "open_mpi"])
def test_wrong_series_says_what_to_do_and_leaves_the_job_to_tcp(testbed, monkeypatch, stranger, binding):
    ours = (mpi.series(), STAGE, os.environ["MPICC"])
    monkeypatch.setenv("MPICC", os.environ["SEQLANE_TEST_OTHER_MPICC"])
    other = (mpi.series(), Path(os.environ["SEQLANE_TEST_OTHER_STAGE"]), os.environ["MPICC"])
    if ours[0] == other[0]:
        pytest.skip(f"NOT TESTED: both Open MPIs are of series {ours[0]}")
    (built_for, stage, _), (running, its_stage, mpicc) = (other, ours) if stranger == "component" else (ours, other)
    monkeypatch.setenv("MPICC", mpicc)
    program = its_stage.parent / "programs" / "sizes"
    env = {"OMPI_MCA_mca_base_component_path": f"{stage}/lib/openmpi:SYSTEM_DEFAULT", "LD_BIND_NOW": binding}
    result = mpi.run(testbed(), replace(mpi.tcp().with_mca(btl=None), env=env), program, 1 << 20)
    assert result.figures()["sizes"] == 1
    assert_says_what_to_do(result, stage, built_for, running)


def test_open_mpi_loaded_privately_as_by_python(testbed):
    folder = run(open_mpi_tool("mpicc"), "--showme:libdirs").stdout.split()[0]
    script = (
        "import ctypes, sys; mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL); mpi.MPI_Init(None, None);"
        "mpi.MPI_Barrier(ctypes.byref(ctypes.c_char.in_dll(mpi, 'ompi_mpi_comm_world'))); mpi.MPI_Finalize()"
    )
    result = mpi.run(testbed(), mpi.seqlane(), sys.executable, "-c", script, f"{folder}/libmpi.so")
    assert stats.total(result, "bytes_received") > 0
