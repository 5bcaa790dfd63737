"""What the tests of the packages share."""

from pathlib import Path

from .paths import BUILD, ROOT, open_mpi_tool
from .process import Result, run


def make(*args: str) -> Result:
    """As whoever started the run, who has Rust."""
    choices = [f"BUILD={BUILD}", f"MPICC={open_mpi_tool('mpicc')}"]
    return run("env", "-u", "MAKEFLAGS", "make", "-C", ROOT, *choices, *args, timeout=1700, root=True)


def files_under(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file()}
