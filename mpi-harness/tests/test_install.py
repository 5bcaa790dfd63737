"""Installing as users do, and using the result after the checkout is gone."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import mpi, stats, user
from harness.paths import ROOT, STAGE, open_mpi_tool
from harness.process import run

pytestmark = pytest.mark.bears_load

COMPONENT = "lib/openmpi/mca_btl_seqlane.so"
LAYOUT = {
    *("include/seqlane.h", "lib/libseqlane.so", "lib/libseqlane.so.0", "lib/pkgconfig/seqlane.pc"),
    *("bin/seqlane", "lib/libfabric/libseqlane-fi.so", "lib/wireshark/plugins/seqlane.lua", COMPONENT),
    *("share/man/man1/seqlane.1", "share/man/man1/seqlane-info.1", "share/bash-completion/completions/seqlane"),
}
# No flag names seqlane: the variables only keep it off the launcher's network and make it print its counters.
PLAIN_MPIRUN = mpi.Transport(env={"SEQLANE_STATS": "on", "SEQLANE_IF_EXCLUDE": "mgmt"})


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


def exported(library):
    return {line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", library).stdout.splitlines()}


class Machine:
    """A home folder that holds a copy of the checkout, with the Rust part built. Its PATH has no cargo."""

    def __init__(self, folder):
        self.home = folder / "home"
        self.checkout = self.home / "checkout"
        git = ["git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard"]
        listed = run(*git, root=True).stdout.splitlines()
        release = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "release")
        copies = {name: ROOT / name for name in listed}
        copies |= {f"target/release/{path.name}": path for path in release.glob("*seqlane*")}
        for name, source in copies.items():
            if source.is_file():
                (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, self.checkout / name)

    def make(self, *args, root=False, check=True):
        clean = ["env", "-i", f"HOME={self.home}", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"]
        choices = ["CARGO=", f"MPICC={open_mpi_tool('mpicc')}"]
        return run(*clean, "make", "-j2", "-C", self.checkout, *choices, *args, check=check, root=root)

    def delete_checkout(self):
        shutil.rmtree(self.checkout)


@pytest.fixture
def machine(stage):
    with tempfile.TemporaryDirectory() as folder:
        yield Machine(Path(folder))


def assert_seqlane_carries_a_plain_job(bed):
    result = mpi.run(bed, PLAIN_MPIRUN, "traffic", "star", 1 << 20, 2)
    assert stats.total(result, "bytes_received") >= 4 << 20


def assert_c_program_builds_with_pkg_config(prefix, folder):
    """The program refers to every function, so the link fails if the header declares one that is missing."""
    functions = sorted(exported(prefix / "lib/libseqlane.so"))
    references = ", ".join(f"(void (*)(void)){name}" for name in functions)
    (folder / "app.c").write_text(
        f"#include <seqlane.h>\nvoid (*functions[])(void) = {{{references}}};\n"
        "int main(void) { return !functions[0]; }\n"
    )
    build = "cc -Wall -Wextra -Werror app.c -o app $(pkg-config --cflags --libs seqlane) && ./app"
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    run("env", f"--chdir={folder}", "sh", "-c", build, env=env)
    assert "[libseqlane.so.0]" in run("readelf", "--dynamic", folder / "app").stdout


def test_library_exports_its_header_and_knows_no_mpi(stage):
    library = stage / "lib/libseqlane.so"
    header = run("cc", "-E", "-P", stage / "include/seqlane.h").stdout
    assert exported(library) == set(re.findall(r"\b(seqlane_\w+)\s*\((?!\*)", header))
    dynamic = run("readelf", "--dynamic", library).stdout
    assert "Library soname: [libseqlane.so.0]" in dynamic
    assert not re.search(r"libmpi|libopen-pal|libfabric", dynamic)


def test_plugins_export_their_entry_point_alone(stage):
    assert exported(stage / COMPONENT) == {"mca_btl_seqlane_component"}
    assert exported(stage / "lib/libfabric/libseqlane-fi.so") == {"fi_prov_ini"}


def test_user_install_needs_no_flag(machine, testbed, tmp_path, monkeypatch):
    machine.make("install")
    machine.delete_checkout()
    prefix = machine.home / ".local"
    assert files_under(prefix) == files_under(STAGE) >= LAYOUT
    assert_c_program_builds_with_pkg_config(prefix, tmp_path)
    manual = run("man", "seqlane-info", env={"PATH": f"{prefix}/bin:/usr/bin:/bin", "MANPATH": ":"})
    assert "--json" in manual.stdout
    monkeypatch.setenv("HOME", str(machine.home))
    assert f"{prefix}/lib/wireshark/plugins/seqlane.lua" in run("tshark", "-G", "plugins").stdout
    assert_seqlane_carries_a_plain_job(testbed())


def test_uninstall_removes_its_own_files_only(machine):
    old, new = machine.home / "old prefix", machine.home / "new"
    link = machine.home / ".openmpi/components/mca_btl_seqlane.so"
    machine.make("install", f"PREFIX={old}")
    machine.make("install", "PREFIX=~/new")
    (old / "lib/theirs.so").touch()
    machine.make("uninstall", f"PREFIX={old}")
    assert files_under(old) == {"lib/theirs.so"}
    assert link.readlink() == new / COMPONENT
    machine.make("uninstall", "PREFIX=~/new")
    assert files_under(new) == files_under(machine.home / ".openmpi") == set()


def test_destdir_holds_everything(machine):
    destdir = machine.home / "destdir"
    machine.make("install", "PREFIX=/opt/seqlane", f"DESTDIR={destdir}")
    assert files_under(destdir) == {f"opt/seqlane/{name}" for name in files_under(STAGE)}
    assert {path.name for path in machine.home.iterdir()} == {"checkout", "destdir"}
    assert "prefix=/opt/seqlane\n" in (destdir / "opt/seqlane/lib/pkgconfig/seqlane.pc").read_text()
    machine.make("uninstall", "PREFIX=/opt/seqlane", f"DESTDIR={destdir}")
    assert files_under(destdir) == set()


@pytest.mark.skipif(not user.has_root(), reason="NOT TESTED: installing as root needs root")
def test_sudo_install_builds_as_the_user(machine, tmp_path):
    machine.make("install", "SUDO_USER=nobody", f"DESTDIR={tmp_path}", root=True)
    run("chown", "-hR", os.getuid(), tmp_path, root=True)
    assert files_under(tmp_path / "usr/local") >= LAYOUT
    [link] = (path for path in tmp_path.rglob("mca_btl_*") if path.is_symlink())
    assert link.readlink() == Path("/usr/local", COMPONENT)
    assert {path.owner() for path in machine.checkout.rglob("*")} == {"nobody"}


def test_build_needs_no_open_mpi(machine):
    machine.make("install", "MPICC=")
    assert files_under(machine.home / ".local") == files_under(STAGE)
    assert files_under(machine.home / ".openmpi") == {"components/mca_btl_seqlane.so"}


def test_deb_makes_plain_mpirun_use_seqlane(machine, testbed, tmp_path):
    if not open_mpi_tool("mpicc").is_relative_to("/usr/bin"):
        pytest.skip("NOT TESTED: the package is for the distribution's Open MPI")
    machine.make("deb")
    [package] = (machine.checkout / "build").glob("seqlane_*.deb")
    assert "libopenmpi" not in run("dpkg-deb", "--field", package, "Depends").stdout
    run("dpkg-deb", "--extract", package, tmp_path)
    machine.delete_checkout()

    # The package's files lie over /usr inside the cluster only.
    bed = testbed()
    bed.run("switch", "mount", "-t", "overlay", "package", "-o", f"lowerdir={tmp_path}/usr:/usr", "/usr")
    assert_seqlane_carries_a_plain_job(bed)
    assert "provider: seqlane" in bed.run("h1", "fi_info", "-p", "seqlane").stdout
    assert "-lseqlane" in bed.run("h1", "pkg-config", "--libs", "seqlane").stdout


@pytest.mark.long
@pytest.mark.timeout(900)
def test_install_from_a_fresh_clone(testbed, tmp_path, monkeypatch):
    checkout, home = tmp_path / "checkout", tmp_path / "home"
    # Rust belongs to whoever started the run.
    run("git", "clone", ROOT.as_uri(), checkout, root=True)
    folders = [f"PREFIX={home}/.local", f"MCA_DIR={home}/.openmpi/components"]
    run("env", "-u", "MAKEFLAGS", "make", "-C", checkout, "install", *folders, timeout=800, root=True)
    run("chown", "-hR", os.getuid(), tmp_path, root=True)
    shutil.rmtree(checkout)
    assert_c_program_builds_with_pkg_config(home / ".local", tmp_path)
    monkeypatch.setenv("HOME", str(home))
    assert_seqlane_carries_a_plain_job(testbed())
