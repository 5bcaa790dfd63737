"""`seqlane run` with mock launchers. mpi-harness/tests/test_run_and_compare.py has the real ones."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

from harness.paths import PROGRAMS
from harness.process import Process, run

pytestmark = pytest.mark.timeout(30)

ODD = ["a b", "$(touch struck)", "; *", "", "--json", "it's"]
# Notes each signal for a while after the first, so that a second copy would show.
NOTE_SIGNALS = """
import os, signal, sys
watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print("ready", os.getppid(), flush=True)
patience = 20
while info := signal.sigtimedwait(watched, patience):
    print("got", info.si_signo, flush=True)
    patience = 0.2
sys.exit(7)
"""


def test_arguments_output_and_status_are_the_jobs(seqlane, launcher):
    job = [launcher("printf '<%s>' \"$@\"; printf 'warned\\nunfinished' >&2; exit 42"), *ODD]
    result = run(seqlane, "run", "--", *job, check=False)
    expected = (42, "".join(f"<{word}>" for word in ODD), "warned\nunfinished")
    assert (result.status, result.stdout, result.stderr) == expected
    plain = run(seqlane, "run", "--dry-run", "--", *job).stdout
    assert shlex.split(plain)[-len(ODD) :] == ODD
    assert run("sh", "-c", plain, check=False).stdout == result.stdout


def test_input_reaches_the_job_and_a_prompt_is_not_held_back(seqlane, launcher):
    command = [seqlane, "run", "--", launcher('printf "n? " >&2; read -r answer; echo "$answer"')]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        assert job.stderr.read(3) == b"n? "
        assert job.communicate(b"\xff9\n")[0] == b"\xff9\n"


def test_a_job_that_a_signal_kills_has_a_shells_status(seqlane, launcher):
    assert run(seqlane, "run", "--", launcher("kill -KILL $$"), check=False).status == 128 + signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_to_the_group_arrives_once(seqlane, launcher, number):
    with Process([seqlane, "run", "--", launcher(), sys.executable, "-c", NOTE_SIGNALS]) as job:
        job.wait_for("\n")
        os.killpg(int(job.so_far().stdout.split()[1]), number)
        result = job.finish(check=False)
    assert (result.status, result.stdout.splitlines()[1:]) == (7, [f"got {number:d}"])


def test_control_c_arrives_once(seqlane, launcher):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", seqlane, "run", "--", launcher(), sys.executable, "-c", NOTE_SIGNALS]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline().startswith("ready")
        os.write(ours, b"\x03")
        assert (job.stdout.read(), job.wait()) == (f"got {signal.SIGINT:d}\n", 7)
    for end in ours, theirs:
        os.close(end)


def test_a_job_without_seqlane_is_told_so_and_json_stays_apart(seqlane, launcher):
    result = run(seqlane, "run", "--json", "--", launcher("echo hello"))
    assert json.loads(result.stdout).items() >= {"mpi": "MPICH 4.0.2", "carrier": "unknown", "status": 0}.items()
    assert "hello\n" in result.stderr
    assert "used TCP after all" in result.stderr


@pytest.mark.parametrize("device", ["ch4:ucx", "ch3:nemesis"])
def test_an_mpich_without_libfabric_is_refused(seqlane, launcher, device):
    result = run(seqlane, "run", "--json", "--", launcher("echo started >&2", device), check=False)
    assert result.status == 1
    assert f"cannot use seqlane: its device is {device}" in json.loads(result.stdout)["error"]
    assert "started" not in result.stderr


def test_bad_input_is_named(seqlane, launcher, script):
    for words, env, cause in [
        (["absent-mpirun"], {}, 'cannot find the program "absent-mpirun"'),
        ([script("mpirun", "echo other 1.0")], {}, "names none of Open MPI, MPICH and Intel MPI"),
        (["/bin/true"], {"PATH": "/nowhere"}, "cannot tell which MPI"),
        ([launcher()], {"SEQLANE_CHECKSUM": "maybe"}, "checksum"),
    ]:
        result = run(seqlane, "run", "--", *words, env=env, check=False)
        assert result.status == 1
        assert cause in result.stderr
    assert run(seqlane, "run", check=False).status == 2


@pytest.mark.parametrize("flags", [["--export=NONE"], ["--export", "HOME"]])
def test_srun_gets_the_programs_mpi_and_exports_the_settings(seqlane, script, flags):
    job = [script("srun", "exit 1"), *flags, "-n", 2, PROGRAMS / "sizes", "--export=NONE"]
    report = json.loads(run(seqlane, "run", "--dry-run", "--json", "--", *job).stdout)
    assert report["mpi"].startswith("Open MPI")
    assert "seqlane" in report["environment"]["OMPI_MCA_btl"]
    exported = report["command"][len(flags)].removeprefix("--export=").split(",")
    assert set(exported) == {*report["environment"], *flags[1:]}
    assert report["command"][-1] == "--export=NONE"
