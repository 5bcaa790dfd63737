"""The archives of `make dist`, on a real glibc 2.28 and under QEMU, and the packages of `make rpm`."""

import json
import os
import platform
import re
import shlex
import shutil
from pathlib import Path

import pytest

from harness import mpi, stats, user
from harness.packages import files_under, make
from harness.paths import BUILD, PROGRAMS, ROOT, STAGE, open_mpi_tool
from harness.process import Process, run
from harness.testbed import SCRIPT

pytestmark = [pytest.mark.packages, pytest.mark.timeout(1800)]

NATIVE = platform.machine()
LOOPBACK = {"SEQLANE_IF_INCLUDE": "lo"}
# An emulated process has threads and signals of QEMU's, so it cannot count its own sleeps.
NOT_EMULATED = {"idle_sleepers_wake_less_than_once_a_second"}


class Archive:
    """An archive, unpacked far from where it was built, and a glibc 2.28 of its architecture to run it on."""

    def __init__(self, arch, folder):
        written = re.search(r"wrote (\S+), which", make("dist", f"ARCH={arch}").stdout)[1]
        run("tar", "--extract", "--file", written, "--directory", folder)
        [self.prefix] = folder.iterdir()
        self.arch, self.folder, tools = arch, folder, BUILD / "dist" / arch / "tools"
        self.compiler = tools / f"bin/{arch}-conda-linux-gnu-gcc"
        old = tools / f"{arch}-conda-linux-gnu/sysroot/lib64"
        libgcc = Path(run(self.compiler, "-print-file-name=libgcc_s.so.1").stdout.strip())
        libraries = f"{old}:{libgcc.parent}:{self.prefix}/lib"
        emulator = [] if arch == NATIVE else [f"qemu-{arch}"]
        self.loader = [*emulator, old / "ld-2.28.so", "--inhibit-cache", "--library-path", libraries]

    def build(self, source):
        query = run(
            "pkg-config", "--cflags", "--libs", "seqlane", env={"PKG_CONFIG_PATH": f"{self.prefix}/lib/pkgconfig"}
        )
        assert query.stdout.count(str(self.prefix)) == 2
        program = self.folder / source.stem
        run(self.compiler, "-std=gnu11", "-O2", "-pthread", "-o", program, source, *shlex.split(query.stdout), "-lm")
        return program


@pytest.fixture(scope="module", params=["x86_64", "aarch64"])
def archive(request, tmp_path_factory):
    if not shutil.which("micromamba"):
        pytest.skip("NOT TESTED: `make dist` needs micromamba")
    return Archive(request.param, tmp_path_factory.mktemp("elsewhere"))


def test_the_archive_has_what_is_installed_and_loads_on_glibc_2_28(archive, stage):
    assert files_under(stage) <= files_under(archive.prefix)
    for binary in archive.prefix / "bin/seqlane", *archive.prefix.rglob("*.so"):
        assert not re.search("RPATH|RUNPATH", run("readelf", "--dynamic", binary).stdout)
        loaded = run(*archive.loader, "--list", binary).output
        assert "sysroot/lib64/libc.so.6" in loaded
        assert "not found" not in loaded
    assert "seqlane" in run(*archive.loader, archive.prefix / "bin/seqlane", "--version").stdout


@pytest.mark.parametrize("name", ["messages", "one_sided", "threads", "waiting"])
def test_the_c_tests_pass_on_glibc_2_28(archive, name):
    source = ROOT / "ffi-tests" / "programs" / f"{name}.c"
    cases = re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE)
    cases = [case for case in cases if archive.arch == NATIVE or case not in NOT_EMULATED]
    assert run(*archive.loader, archive.build(source), *cases, env=LOOPBACK, timeout=300).passed() == cases


def test_the_archive_talks_to_this_build(archive, stage, tmp_path):
    source, native, addresses = ROOT / "examples" / "kv.c", tmp_path / "kv", tmp_path / "addresses"
    run("cc", "-pthread", "-o", native, source, f"-I{stage}/include", stage / "lib/libseqlane.so", "-lm")
    env = {**LOOPBACK, "SEQLANE_CHECKSUM": "on"}
    with Process([*archive.loader, archive.build(source), "servers", addresses, 2], env) as servers:
        servers.wait_for("ready")
        clients = run(native, "clients", addresses, 4, 2000, "zipf", env={**env, "LD_LIBRARY_PATH": f"{stage}/lib"})
        servers.finish()
    assert clients.figures()["operations"] == 8000


def assert_plugins_work(libdir, bed):
    transport = mpi.seqlane()
    component_path = {"OMPI_MCA_mca_base_component_path": f"{libdir}/openmpi:SYSTEM_DEFAULT"}
    result = mpi.run(bed, mpi.Transport(transport.mca, component_path), "traffic", "star", 1 << 20, 2)
    assert stats.total(result, "bytes_received") >= 4 << 20
    listing = bed.run("h1", "fi_info", "-p", "seqlane", env={"FI_PROVIDER_PATH": f"{libdir}/libfabric"})
    assert "provider: seqlane" in listing.stdout


@pytest.mark.parametrize("archive", [NATIVE], indirect=True)
def test_the_archive_carries_an_mpi_job(archive, testbed, tmp_path):
    bed, mpirun = testbed(), tmp_path / "mpirun"
    assert_plugins_work(archive.prefix / "lib", bed)
    mpirun.write_text(f'#!/bin/sh\nexec {archive.prefix}/bin/seqlane run --json -- {open_mpi_tool("mpirun")} "$@"\n')
    mpirun.chmod(0o755)
    job = [SCRIPT, "mpirun", "-H", "h1,h2", PROGRAMS / "traffic", "star", 1 << 20, 2]
    report = json.loads(run(*job, env={**bed.env, "MPIRUN": str(mpirun)}).stdout)
    assert (report["plugin"], report["carrier"]) == ("btl", "seqlane")


def test_the_rpm_packages_hold_what_is_installed(testbed, tmp_path):
    # The build's requirements are met by this system's own packages, of which rpm knows nothing.
    output = make("rpm", "ARGS=--nodeps").stdout
    packages = [path for path in re.findall(r"^wrote (\S+)", output, re.MULTILINE) if not path.endswith(".src.rpm")]
    assert len(packages) == 2
    as_root = [] if user.has_root() else ["unshare", "--map-root-user"]
    rpm = [*as_root, "rpm", "--root", tmp_path, "--dbpath", "/db"]
    run(*rpm, "--install", "--nodeps", *packages, root=True)
    [library] = tmp_path.rglob("libseqlane.so.0")
    installed = {re.sub(r"^lib64/|^lib/", "lib/", name.removesuffix(".gz")) for name in files_under(tmp_path / "usr")}
    assert installed >= files_under(STAGE)
    assert "seqlane" in run(tmp_path / "usr/bin/seqlane", "--version").stdout
    assert_plugins_work(library.parent, testbed())
    run(*rpm, "--erase", "--nodeps", "seqlane", "seqlane-devel", root=True)
    run("chown", "-hR", os.getuid(), tmp_path, root=True)
    assert files_under(tmp_path / "usr") == set()
