"""The component under an Open MPI that it does not know, and in a process that loads Open MPI privately."""

import sys
from dataclasses import replace

import pytest

from harness import mpi, stats, strangers
from harness.paths import STAGE, open_mpi_tool
from harness.process import run
from harness.sweeps import repeats


def test_needs_no_library_or_symbol_of_an_mpi():
    component = STAGE / "lib/openmpi/mca_btl_seqlane.so"
    needs = run("readelf", "--dynamic", component).stdout + run("nm", "--dynamic", "--undefined-only", component).stdout
    assert not [name for name in ("mpi", "opal", "open-pal", "mca_base", "pmix") if name in needs.lower()]


@pytest.mark.parametrize("kind", ["debug", *repeats("series")])
def test_stays_off_in_silence_and_says_why_if_asked(testbed, tmp_path, kind):
    preload, reason = strangers.build(kind, tmp_path)
    bed, transport = testbed(), mpi.installed()
    transport = replace(transport.with_mca(btl=None), env={**transport.env, **preload})
    result = mpi.run(bed, transport, "sizes", 1 << 20)
    assert result.figures()["sizes"] == 1
    assert "seqlane" not in result.output

    assert "seqlane" not in run(open_mpi_tool("ompi_info"), env=transport.env).output
    for asking in {"OMPI_MCA_btl_base_verbose": "1"}, {"OMPI_MCA_btl_seqlane_log": "info"}, {"SEQLANE_LOG": " Info"}:
        said = run(open_mpi_tool("ompi_info"), env={**transport.env, **asking}).stderr
        assert "staying off, because Open MPI" in said
        assert reason in said


@pytest.mark.short
def test_open_mpi_loaded_privately_as_by_python(testbed):
    folder = run(open_mpi_tool("mpicc"), "--showme:libdirs").stdout.split()[0]
    script = (
        "import ctypes, sys; mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL); mpi.MPI_Init(None, None);"
        "mpi.MPI_Barrier(ctypes.byref(ctypes.c_char.in_dll(mpi, 'ompi_mpi_comm_world'))); mpi.MPI_Finalize()"
    )
    result = mpi.run(testbed(), mpi.seqlane(), sys.executable, "-c", script, f"{folder}/libmpi.so")
    assert stats.total(result, "bytes_received") > 0
