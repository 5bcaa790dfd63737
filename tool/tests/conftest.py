import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def seqlane(stage):
    return stage / "bin" / "seqlane"


@pytest.fixture(scope="session")
def rank():
    """A shell command that reports the counters after it, as a rank does."""
    return f"{sys.executable} -IS {Path(__file__).with_name('mock_rank.py')}"


@pytest.fixture
def script(tmp_path):
    """Writes a shell script, and returns its path."""

    def write(name, body):
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return write


@pytest.fixture
def launcher(script):
    """Writes an `mpiexec` that claims to be MPICH's. It takes the -genv flags, and then runs `body`."""

    def write(body='exec "$@"', device="ch4:ofi"):
        script("mpichversion", f"echo 'MPICH Version: 4.0.2'; echo 'MPICH Device: {device}'")
        version = "[[ $1 != --version ]] || { echo 'HYDRA build details: Version: 4.0.2'; exit; }"
        return script("mpiexec", f'{version}\nwhile [[ $1 == -genv ]]; do export "$2=$3"; shift 3; done\n{body}')

    return write


@pytest.fixture
def open_mpi(script):
    """Writes an `mpirun` that claims to be Open MPI's, with or without our component. It runs `body`."""

    def write(version="4.1.4", component="btl:seqlane", body=":"):
        script("ompi_info", f"echo; echo mca:{component}:version")
        return script("mpirun", f"[[ $1 != --version ]] || {{ echo 'mpirun (Open MPI) {version}'; exit; }}\n{body}")

    return write
