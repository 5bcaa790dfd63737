"""Users have no root, so a run that root starts goes on as `nobody`, and so does all that it starts.

The process keeps root as its saved user ID, which no program inherits. With that it makes testbeds, and runs the few
commands that ask for `root=True`.
"""

import atexit
import ctypes
import functools
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from .paths import BUILD, ROOT, open_mpi_tool

NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
CLONE_NEWNS = 0x20000
# For commands that ask for root: the variables that `ordinary` replaces.
ROOTS_VARIABLES = {name: os.environ[name] for name in ("HOME", "USER", "LOGNAME") if name in os.environ}
_libc = ctypes.CDLL(None, use_errno=True)
_first_mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)
_has_own_mounts = False


def has_root() -> bool:
    """Whether this process is root, or can be again."""
    return 0 in os.getresuid()


def regain_root() -> None:
    if has_root():
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


def be_as_started() -> None:
    """For a child: root again, and with the machine's own view of the files."""
    regain_root()
    if _has_own_mounts:
        folder = Path.cwd()
        _check(_libc.setns(_first_mounts, CLONE_NEWNS), "setns")
        os.chdir(folder)


def keeping(*capabilities: str) -> list[str]:
    """What to put before a command that has `root=True`, to make it the ordinary user with these capabilities."""
    kept = ",".join(f"+{name}" for name in capabilities)
    return [*AS_NOBODY, f"--inh-caps={kept}", f"--ambient-caps={kept}"] if os.getuid() and has_root() else []


def _check(status: int, call: str) -> None:
    if status:
        raise OSError(ctypes.get_errno(), f"{call}: {os.strerror(ctypes.get_errno())}")


def _needed_folders() -> list[Path]:
    """None lies in another."""
    named = ("MPICH", "CARGO_TARGET_DIR", "SEQLANE_TEST_MPIS")
    folders = {ROOT, BUILD, Path(sys.prefix), Path(sys.base_prefix), open_mpi_tool("mpicc").parent.parent}
    folders |= {Path(os.environ[name]) for name in named if os.environ.get(name)}
    folders |= {Path(os.path.realpath(sys.executable)).parent}
    found = {form for each in folders if each.is_dir() for form in (each.absolute(), each.resolve())}
    return sorted(each for each in found if found.isdisjoint(each.parents))


def _is_closed(folder: Path) -> bool:
    return not folder.stat().st_mode & stat.S_IXOTH


def _open_checkout() -> None:
    """For one that was made under a strict umask."""
    closed = ["(", "!", "-perm", "-o=r", "-o", "-perm", "-u=x", "!", "-perm", "-o=x", ")"]
    search = ["find", str(ROOT), "-ignore_readdir_race", "-name", ".git", "-prune", "-o", "!", "-type", "l", *closed]
    subprocess.run([*search, "-exec", "chmod", "o+rX", "{}", "+"], check=False)


def _open_the_way() -> None:
    """Covers each closed folder, such as /root, with one that holds only what is needed of it.

    The mounts are this process's own, and go with it.
    """
    global _has_own_mounts
    behind = {each: closed[-1] for each in _needed_folders() if (closed := list(filter(_is_closed, each.parents)))}
    if not behind:
        return
    _check(_libc.unshare(CLONE_NEWNS), "unshare")
    _has_own_mounts = True
    subprocess.run(["mount", "--make-rslave", "/"], check=True)
    handles = {folder: os.open(folder, os.O_PATH) for folder in behind}
    for cover in set(behind.values()):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "cover", cover], check=True)
    for folder, handle in handles.items():
        folder.mkdir(parents=True)
        bind = ["mount", "--no-canonicalize", "--rbind", f"/proc/self/fd/{handle}", str(folder)]
        subprocess.run(bind, pass_fds=[handle], check=True)
        os.close(handle)


@functools.cache
def _prepare() -> str | None:
    """Returns the user's home folder, or None where root cannot become that user."""
    home = tempfile.mkdtemp(prefix="seqlane-home-", dir="/tmp")
    atexit.register(shutil.rmtree, home)
    os.umask(0o022)
    try:
        os.chown(home, NOBODY, NOBODY)
        _open_checkout()
        _open_the_way()
    except OSError as error:
        print(f"NOT TESTED: running as an ordinary user, as root is refused this: {error}", file=sys.stderr)
        return None
    return home


@functools.cache
def _configuration_without_ours() -> str:
    """A configuration folder with all that the developer's has, such as pip's index, but seqlane's settings and key."""
    folder = Path(tempfile.mkdtemp(prefix="seqlane-config-", dir="/tmp"))
    atexit.register(shutil.rmtree, folder)
    folder.chmod(0o755)
    for entry in Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").glob("*"):
        if entry.name != "seqlane":
            (folder / entry.name).symlink_to(entry)
    return str(folder)


@contextmanager
def ordinary() -> Iterator[None]:
    """The first use must come before the process has other threads."""
    with ExitStack() as undo:
        undo.enter_context(patch.dict(os.environ))
        configuration = _configuration_without_ours()
        if os.getuid() == 0 and (home := _prepare()):
            undo.callback(os.setgroups, os.getgroups())
            undo.callback(regain_root)
            os.setgroups([])
            os.setresgid(NOBODY, NOBODY, NOBODY)
            os.setresuid(NOBODY, NOBODY, 0)
            # That user has no login shell, of which Open MPI would warn.
            os.environ.update(HOME=home, USER="nobody", LOGNAME="nobody", SHELL="/bin/sh")
            # Those that name root's own folders.
            for name in [name for name in os.environ if name == "TMPDIR" or name.startswith("XDG_")]:
                del os.environ[name]
            undo.enter_context(patch.object(tempfile, "tempdir", "/tmp"))
        os.environ["XDG_CONFIG_HOME"] = configuration
        if os.getuid():
            os.environ["TESTBED_USER"] = f"{os.getuid()}:{os.getgid()}"
        yield
