from dataclasses import replace
from pathlib import Path

import pytest

from harness.paths import BUILD, open_mpi_tool
from harness.process import run


@pytest.fixture(scope="session")
def counting_puts(stage, tmp_path_factory):
    """Makes a transport's jobs print the figure `bytes_put`."""
    source, library = Path(__file__).with_name("count_puts.c"), tmp_path_factory.mktemp("preload") / "count_puts.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *(BUILD / "openmpi.flags").read_text().split()]
    # An auxiliary library's functions would take the place of the ones that this defines.
    flags = [flag for flag in flags if "--auxiliary" not in flag]
    run(open_mpi_tool("mpicc"), *flags, "-o", library, source)
    return lambda transport: replace(transport, env={**transport.env, "LD_PRELOAD": str(library)})
