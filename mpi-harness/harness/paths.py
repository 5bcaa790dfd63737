"""Where `make` puts what tests and benchmarks run."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SEQLANE_TEST_BUILD", ROOT / "build"))
STAGE = BUILD / "stage"
TESTBED = ROOT / "mpi-harness" / "testbed"
PROGRAMS = BUILD / "programs"


def open_mpi_tool(name: str) -> Path:
    """A tool of the Open MPI that MPICC names: `mpicc.openmpi` goes with `mpirun.openmpi`."""
    mpicc = Path(shutil.which(os.environ.get("MPICC") or "mpicc") or "mpicc")
    suffixed = mpicc.with_name(name + mpicc.suffix)
    return suffixed if suffixed.exists() else mpicc.with_name(name)
