"""Users have no root, and neither has what the tests run."""

import os
import re
import shutil
import sys

import pytest

from harness import mpi, ofi, user
from harness.paths import ROOT
from harness.process import run

STATUS = ["/bin/grep", "-E", "^(Uid|Gid|Cap(Inh|Prm|Eff|Amb)):", "/proc/self/status"]


def assert_ordinary(result, processes):
    users = re.findall(r"^[UG]id:(.*)", result.stdout, re.MULTILINE)
    capabilities = re.findall(r"^Cap\w+:\s*(\w+)", result.stdout, re.MULTILINE)
    assert len(users) == 2 * processes
    assert "0" not in " ".join(users).split()
    assert [int(mask, 16) for mask in capabilities] == [0] * 4 * processes


@pytest.mark.short
def test_no_rank_has_root_or_a_capability(testbed):
    bed = testbed()
    assert_ordinary(mpi.run(bed, mpi.seqlane(), *STATUS), 2)
    assert_ordinary(mpi.run(None, mpi.seqlane(), *STATUS), 2)
    assert_ordinary(bed.run("h2", *STATUS), 1)
    assert_ordinary(run(*STATUS), 1)
    assert "not permitted" in bed.run("h1", "env", "ip", "link", "set", "eth0", "down", check=False).stderr


@pytest.mark.mpich
@pytest.mark.short
def test_no_rank_of_mpich_has_either(testbed):
    assert_ordinary(ofi.run_mpich(testbed(), ofi.seqlane(), *STATUS), 2)


def test_a_checkout_that_only_root_can_read_serves_and_what_holds_it_stays_closed(testbed, tmp_path):
    if not user.has_root():
        pytest.skip("NOT TESTED: a checkout of root's needs root")
    testbed()
    closed = tmp_path / "closed"
    shutil.copytree(ROOT / "mpi-harness", closed / "checkout/mpi-harness")
    (closed / "private").touch()
    run("sh", "-c", 'chown -R 0:0 "$0" && chmod -R go= "$0"', closed, root=True)
    script = (
        "from harness import user, testbed\n"
        "with user.ordinary(), testbed.Testbed() as bed:\n"
        f"    print(bed.run('h1', testbed.SCRIPT, 'rsh', 'h2', 'hostname; id -u; ls {closed}').stdout)"
    )
    try:
        result = run("env", f"--chdir={closed}/checkout/mpi-harness", sys.executable, "-c", script, root=True)
        assert result.stdout.split() == ["h2", str(user.NOBODY), "checkout"]
        assert not os.access(closed, os.X_OK)
    finally:
        run("rm", "-r", closed, root=True)
