"""`seqlane run` with mock launchers. mpi-harness/tests/test_launched.py has the real ones."""

import json
import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
import time

import pytest

from harness.paths import PROGRAMS, open_mpi_tool
from harness.process import Process, run

pytestmark = [pytest.mark.timeout(30), pytest.mark.bears_load]

SEARCH_PATH = "OMPI_MCA_opal_mca_base_component_path"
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
    with Process(
        ["env", "--default-signal", seqlane, "run", "--", launcher(), sys.executable, "-c", NOTE_SIGNALS]
    ) as job:
        job.wait_for("\n")
        os.killpg(int(job.so_far().stdout.split()[1]), number)
        result = job.finish(check=False)
    assert (result.status, result.stdout.splitlines()[1:]) == (7, [f"got {number:d}"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1])
def test_a_signal_to_the_group_reaches_a_scripts_children(seqlane, script, number):
    command = ["env", "--default-signal", seqlane, "run", "--", script("job", "(echo ready; exec sleep 25); :")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as job:
        assert job.stdout.readline() == b"ready\n"
        os.killpg(job.pid, number)
        # The pipe ends with the last process that holds it.
        assert job.communicate(timeout=10)[0] == b""


def test_control_c_arrives_once(seqlane, launcher):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", seqlane, "run", "--", launcher(), sys.executable, "-c", NOTE_SIGNALS]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline().startswith("ready")
        os.write(ours, b"\x03")
        assert (job.stdout.read(), job.wait()) == (f"got {signal.SIGINT:d}\n", 7)
    for end in ours, theirs:
        os.close(end)


@pytest.mark.parametrize("redirection", ["", "</dev/null"], ids=["as_input", "beside"])
@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["to_the_group", "to_the_command"])
def test_a_signal_arrives_once_on_a_terminal(seqlane, launcher, redirection, send):
    ours, theirs = pty.openpty()
    job = [seqlane, "run", "--", launcher(), sys.executable, "-c", NOTE_SIGNALS]
    command = ["setsid", "--ctty", "sh", "-c", f'exec "$@" {redirection}', "sh", *job]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True) as job:
        group = int(job.stdout.readline().split()[1])
        # Stopped, it cannot send its copy so soon that the two merge.
        os.kill(group, signal.SIGSTOP)
        send(group, signal.SIGTERM)
        time.sleep(0.05)
        os.kill(group, signal.SIGCONT)
        assert (job.stdout.read(), job.wait()) == (f"got {signal.SIGTERM:d}\n", 7)
    for end in ours, theirs:
        os.close(end)


def test_a_job_whose_input_is_a_file_can_ask_at_the_terminal_as_ssh_does(seqlane, launcher):
    ours, theirs = pty.openpty()
    job = [seqlane, "run", "--", launcher('read -r answer </dev/tty; echo "$answer"')]
    os.write(ours, b"yes\n")
    command = ["setsid", "--ctty", "sh", "-c", 'exec "$@" </dev/null', "sh", *job]
    assert subprocess.check_output(command, stdin=theirs, timeout=10) == b"yes\n"
    for end in ours, theirs:
        os.close(end)


def test_a_signal_that_nohup_ignores_is_not_passed_on(seqlane, launcher):
    with Process(["nohup", seqlane, "run", "--", launcher(), sys.executable, "-c", NOTE_SIGNALS]) as job:
        job.wait_for("\n")
        for number in signal.SIGHUP, signal.SIGTERM:
            os.kill(int(job.so_far().stdout.split()[1]), number)
        assert job.finish(check=False).stdout.splitlines()[1:] == [f"got {signal.SIGTERM:d}"]


def test_the_job_has_our_very_files(seqlane, launcher):
    """So nothing that it writes can be lost, reordered or held up on the way."""
    show = "readlink /proc/$$/fd/[012]"
    result = run("bash", "-c", f'{show}; "$@"', "bash", seqlane, "run", "--", launcher(show))
    assert result.stdout.splitlines()[:3] * 2 == result.stdout.splitlines()


def test_what_a_job_prints_says_nothing_of_its_carrier(seqlane, open_mpi, rank):
    lines = "seqlane: rank 0 on a: total: bytes_sent=7\nseqlane: rank 0 on a: staying off\n"
    for report, expected in (":", ("unknown", 0)), (f"{rank} bytes_sent=8 tcp_bytes_sent=6", ("seqlane", 8)):
        result = run(seqlane, "run", "--json", "--", open_mpi(body=f"printf '{lines}' >&2; {report}"))
        assert tuple(json.loads(result.stdout)[name] for name in ("carrier", "bytes_sent")) == expected
        assert result.stderr.startswith(lines)
    assert "75% of it on its TCP link" in result.stderr


def test_callers_without_the_key_neither_count_nor_hold_up_a_rank(seqlane, launcher, rank):
    call = "exec {fd}<>/dev/tcp/127.0.0.1/${SEQLANE_REPORT_TO##*:}"
    forge = f"{call}; printf '1\\nrank 9 on z\\n\\nbytes_sent=1\\n\\n' >&$fd; head -c 8 <&$fd >&2; exec {{fd}}>&-"
    job = launcher(f"{forge}; for _ in {{1..600}}; do {call}; done; {rank} bytes_sent=8")
    report = json.loads(run(seqlane, "run", "--json", "--", job).stdout)
    assert (report["ranks"], report["bytes_sent"]) == (1, 8)


def test_the_port_for_reports_can_be_chosen_and_a_busy_one_is_named(seqlane, launcher):
    job = launcher('echo "${SEQLANE_REPORT_TO##*:}"')
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"on TCP port {port}" in run(seqlane, "run", "--report-port", port, "--", job, check=False).stderr
    assert run(seqlane, "run", "--report-port", port, "--", job).stdout == f"{port}\n"


def test_a_job_without_seqlane_is_told_so_and_json_stays_apart(seqlane, launcher):
    result = run(seqlane, "run", "--json", "--", launcher("echo hello"))
    assert json.loads(result.stdout).items() >= {"mpi": "MPICH 4.0.2", "carrier": "unknown", "status": 0}.items()
    assert "hello\n" in result.stderr
    assert "MPICH 4.0.2: no rank reported" in result.stderr


@pytest.mark.parametrize(
    ("counters", "ending", "status"),
    [("bytes_sent=8", 0, 0), ("bytes_sent=0", 0, 1), (None, 0, 1), (None, 5, 5), ("bytes_sent=8", 5, 5)],
)
def test_require_fails_a_job_that_seqlane_did_not_carry(seqlane, launcher, rank, counters, ending, status):
    job = launcher(f"{rank} {counters}; exit {ending}" if counters else f"exit {ending}")
    result = run(seqlane, "run", "--require", "--", job, check=False)
    assert (result.status, "because of --require" in result.stderr) == (status, status == 1)


def test_inside_a_launcher_each_rank_speaks_only_of_trouble(seqlane, launcher, rank, tmp_path):
    launcher().rename(tmp_path / "mpirun")
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "PMI_RANK": "1", "PMI_SIZE": "2"}
    summary = f"echo $FI_PROVIDER; {rank} bytes_sent=0"
    result = run(seqlane, "run", "--", "sh", "-c", summary, env=env)
    assert (result.stdout, result.stderr) == ("seqlane\n", "")
    assert "ran without seqlane" in run(seqlane, "run", "--", "true", env=env).stderr


@pytest.mark.parametrize("device", ["ch4:ucx", "ch3:nemesis"])
def test_an_mpich_without_libfabric_runs_as_it_is_unless_seqlane_is_required(seqlane, launcher, script, device):
    job = launcher('echo "started$FI_PROVIDER$MPIR_CVAR_CH4_NETMOD$*" >&2', device)
    cause = f"cannot use seqlane: its device is {device}"
    first, second = run(seqlane, "run", "--", job).stderr.splitlines()
    assert (cause in first, second) == (True, "started")
    for words in ["run", "--require"], ["compare"]:
        result = run(seqlane, *words, "--json", "--", job, check=False)
        assert result.status == 1
        assert cause in json.loads(result.stdout)["error"]
        assert "started" not in result.stderr
    # It would end at the name of a netmod that it lacks.
    job = script("job", 'echo "<$MPIR_CVAR_CH4_NETMOD>"')
    assert run(seqlane, "run", "--", job, env={"PATH": f"{job.parent}:/usr/bin"}).stdout == "<>\n"


def test_with_a_key_a_job_that_would_not_be_encrypted_is_not_started(seqlane, launcher, script, key_file, tmp_path):
    started = tmp_path / "started"
    mpiexec, env = launcher(f"touch {started}", "ch3:nemesis"), {"SEQLANE_KEY_FILE": str(key_file)}
    for words, more, cause in [
        ([mpiexec], {}, "its device is ch3:nemesis"),
        ([mpiexec, "-genv", "SEQLANE_KEY_FILE", key_file], {"SEQLANE_KEY_FILE": "none"}, "would not be encrypted"),
        ([script("job", "mpiexec")], {"PATH": f"{tmp_path}:/usr/bin"}, "name that with --mpi"),
        ([script("mpirun-1.0", f"[[ $1 == --version ]] || touch {started}")], {}, "names none of"),
        ([mpiexec], {"SEQLANE_KEY_FILE": str(tmp_path / "absent")}, "cannot use the key file"),
    ]:
        result = run(seqlane, "run", "--", *words, env={**env, **more}, check=False)
        assert (result.status, started.exists()) == (1, False)
        assert cause in result.stderr


def test_with_a_key_a_plain_report_counts_for_nothing(seqlane, launcher, key_file):
    call = "exec {fd}<>/dev/tcp/127.0.0.1/${SEQLANE_REPORT_TO##*:}; token=${SEQLANE_REPORT_TO%%,*}"
    forge = r"printf '%u\nrank 0 on a\n1\nbytes_sent=1\n\n' 0x${token: -16} >&$fd; head -c 8 <&$fd >&2"
    forge = f"trap : PIPE; {call}; {forge}; exec {{fd}}>&-; sleep 0.3"
    for key, ranks in (key_file, 0), ("none", 1):
        report = json.loads(
            run(seqlane, "run", "--json", "--", launcher(forge), env={"SEQLANE_KEY_FILE": str(key)}).stdout
        )
        assert (report["ranks"], report["encrypted"]) == (ranks, False)


def test_with_a_key_no_other_install_hides_the_component(seqlane, open_mpi, key_file, stage, tmp_path):
    (tmp_path / "mca_btl_seqlane.so").touch()
    job = [open_mpi(), "--mca", "mca_base_component_path", f"/usr:{tmp_path}", "app"]
    result = run(seqlane, "run", "--dry-run", "--json", "--", *job, env={"SEQLANE_KEY_FILE": str(key_file)})
    assert json.loads(result.stdout)["environment"][SEARCH_PATH] == f"/usr:{stage}/lib/openmpi:{tmp_path}"


def test_bad_input_is_named(seqlane, launcher, script):
    for words, env, cause in [
        (["--", "absent-mpirun"], {}, 'cannot find the program "absent-mpirun"'),
        (["--require", "--", script("mpirun", "echo other 1.0")], {}, "names none of Open MPI, MPICH and Intel MPI"),
        (["--mpi", "/etc", "--", "true"], {}, '--mpi: "/etc" is neither'),
        (["--mpi", open_mpi_tool("mpirun"), "--", launcher()], {}, "but the command uses MPICH 4.0.2"),
        (["--", launcher()], {"SEQLANE_CHECKSUM": "maybe"}, "checksum"),
    ]:
        result = run(seqlane, "run", *words, env=env, check=False)
        assert result.status == 1
        assert cause in result.stderr
    assert run(seqlane, "run", check=False).status == 2


@pytest.mark.parametrize("flags", [["--export=NONE"], ["--export", "HOME"]])
def test_srun_gets_the_programs_mpi_and_exports_the_settings(seqlane, script, flags):
    job = [script("srun", "exit 1"), *flags, "-n", 2, PROGRAMS / "sizes", "--export=NONE"]
    report = json.loads(run(seqlane, "run", "--dry-run", "--json", "--", *job).stdout)
    assert report["mpi"].startswith("Open MPI")
    assert "lib/openmpi" in report["environment"][SEARCH_PATH]
    exported = report["command"][len(flags)].removeprefix("--export=").split(",")
    assert set(exported) == {*report["environment"], *flags[1:]}
    assert report["command"][-1] == "--export=NONE"


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("srun --export=NONE app --export=NONE", "--export={ours} app --export=NONE <>"),
        ("srun -n 2 --export HOME,FI_PROVIDER=tcp app", "-n 2 --export HOME,{ours} app <>"),
        ("SLURM_EXPORT_ENV=NONE srun app", "app <{ours}>"),
        ("srun --export=ALL,A=1 app", "--export=ALL,A=1 app <>"),
    ],
)
def test_the_steps_of_a_script_export_the_settings(seqlane, script, tmp_path, step, expected):
    script("srun", 'echo "$* <$SLURM_EXPORT_ENV> $PATH" >"$HOME/step"')
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
    report = json.loads(run(seqlane, "run", "--json", "--", script("job", step), env=env).stdout)
    assert {"FI_PROVIDER", SEARCH_PATH} <= set(report["environment"])
    ours = ",".join(name for name in report["environment"] if name != "I_MPI_GTOOL")
    assert (tmp_path / "step").read_text() == f"{expected.format(ours=ours)} {env['PATH']}\n"
    assert not list((tmp_path / ".cache").iterdir())


@pytest.fixture
def plan(seqlane):
    """The environment of a job's plain command, and its words as one text."""

    def read(launcher, line, **env):
        report = json.loads(run(seqlane, "run", "--dry-run", "--json", "--", launcher, *line.split(), env=env).stdout)
        return report["environment"], " ".join(report["command"][1:])

    return read


@pytest.mark.parametrize("name", ["mpirun.sh", "mpiexec-job", "mpirun_all"])
def test_a_script_that_is_named_like_a_launcher_runs_once(seqlane, script, tmp_path, name):
    run(seqlane, "run", "--", script(name, f'echo "ran $*" >>{tmp_path}/log'), "now")
    assert (tmp_path / "log").read_text() == "ran now\n"


def test_only_a_plain_wrapper_shows_its_launcher(plan, launcher, script):
    mpiexec = launcher()
    for wrapper in "nice -n 5", "timeout 9 env A=1":
        assert "-genv FI_PROVIDER seqlane" in plan(*f"{wrapper} {mpiexec} app".split(" ", 1))[1]
    for first, rest in (script("drive", ":"), f"--launcher {mpiexec} -n 2"), ("env", f"PATH=/x {mpiexec} app"):
        environment, words = plan(first, rest)
        assert (environment["FI_PROVIDER"], words) == ("seqlane", rest)


def test_other_hosts_get_the_prefix_as_the_user_named_it(seqlane, launcher, stage, tmp_path):
    (tmp_path / "home").symlink_to(stage)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/seqlane").symlink_to(seqlane)
    for prefix, expected in (tmp_path / "home", tmp_path / "home"), (tmp_path, stage.resolve()):
        plain = run(prefix / "bin/seqlane", "run", "--dry-run", "--", launcher(), "app").stdout
        assert f"FI_PROVIDER_PATH {expected}/lib/libfabric " in plain


def test_a_step_finds_the_provider_after_the_script_has_replaced_its_path(seqlane, script, stage, tmp_path):
    script("srun", 'echo "$FI_PROVIDER_PATH"')
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path)}
    job = script("job", "export I_MPI_ROOT=/intel FI_PROVIDER_PATH=/intel; srun app")
    assert run(seqlane, "run", "--", job, env=env).stdout == f"{stage}/lib/libfabric:/intel\n"


def test_no_job_is_led_to_mtl_ofi(seqlane, plan, open_mpi):
    environment, words = plan(open_mpi("5.0.8", "btl:ofi"), "--mca pml cm app", OMPI_MCA_pml="cm")
    assert (environment["OMPI_MCA_pml"], environment["OMPI_MCA_mtl"], words) == ("ob1", "^ofi", "app")
    for version, component, cause in ("5.0.8", "mtl:ofi", "lacks btl/ofi"), ("4.1.4", "btl:ofi", "before 5.0"):
        assert plan(open_mpi(version, component), "app") == ({}, "app")
        assert cause in run(seqlane, "run", "--", open_mpi(version, component), "app").stderr


def test_the_users_lists_and_paths_are_kept(plan, open_mpi, launcher, stage):
    environment, _ = plan(open_mpi(), "--mca btl self,sm --mca osc ^rdma app")
    assert environment["OMPI_MCA_btl"] == "^ofi,openib,portals4,smcuda,tcp,uct,ugni,usnic"
    assert environment["OMPI_MCA_osc"] == "^portals4,rdma,ucx"
    environment, _ = plan(open_mpi(), "--mca mca_base_component_path /usr:SYSTEM_DEFAULT app")
    assert environment[SEARCH_PATH] == f"/usr:SYSTEM_DEFAULT:{stage}/lib/openmpi"
    for line, env in ("-genv FI_PROVIDER_PATH @/a:/b app", {}), ("app", {"FI_PROVIDER_PATH": "@/a:/b"}):
        words = plan(launcher(), line, **env)[1]
        assert f"-genv FI_PROVIDER_PATH @{stage}/lib/libfabric:/a:/b " in words
        assert words.count("-genv FI_PROVIDER_PATH") == 1


def test_a_guarded_rank_is_started_as_the_launcher_would(seqlane, launcher, script, tmp_path):
    script("app", 'printf "<%s>" "$@"; greet')
    env = {"BASH_FUNC_greet%%": "() { echo hello; }"}
    result = run("env", f"--chdir={tmp_path}", seqlane, "run", "--", launcher(), "app", *ODD, env=env)
    assert result.stdout == "".join(f"<{word}>" for word in ODD) + "hello\n"


def test_each_program_keeps_its_own_settings(plan, launcher, open_mpi):
    line = "-env SEQLANE_IF_INCLUDE eth0 app : -env SEQLANE_IF_INCLUDE ens5 app"
    words = plan(launcher(), line, SEQLANE_CHECKSUM="on")[1]
    assert words.endswith(line)
    assert "-genv SEQLANE_IF_INCLUDE" not in words
    assert "-genv SEQLANE_CHECKSUM on" in words
    for flag in "-x SEQLANE_IF_INCLUDE=", "--mca btl_seqlane_if_include ":
        environment, words = plan(open_mpi(), f"{flag}eth0 app : {flag}ens5 app", SEQLANE_IF_INCLUDE="lo")
        assert f"{flag}eth0 app" in words
        assert f"{flag}ens5 app" in words
        assert "OMPI_MCA_btl_seqlane_if_include" not in environment


@pytest.mark.parametrize("flags", ["--output-filename test", "-H true", "--unknown 4", "--wdir /opt --oversubscribe"])
def test_a_flags_value_is_no_program_and_a_programs_arguments_stay(plan, open_mpi, flags):
    program = "absent --mca btl tcp -x OMPI_MCA_pml=ucx"
    assert plan(open_mpi(), f"{flags} --mca btl self,tcp {program}")[1] == f"{flags} {program}"


def test_srun_ends_a_step_whose_rank_cannot_use_the_provider(plan, script):
    name, srun = "SLURM_KILL_BAD_EXIT", script("srun", "exit 1")
    assert plan(srun, "python3 app.py")[0][name] == "1"
    assert name not in plan(srun, "python3 app.py", **{name: "0"})[0]
    assert name not in plan(srun, str(PROGRAMS / "sizes"))[0]


def test_a_value_of_sruns_is_no_program(plan, script):
    words = plan(script("srun", "exit 1"), f"-p test -l --export=NONE {PROGRAMS / 'sizes'}")[1]
    assert words.startswith("-p test -l --export=OMPI_MCA_")


def test_open_mpi_5_does_without_emulated_atomics_unless_asked(plan, open_mpi):
    name = "OMPI_MCA_osc_rdma_acc_use_amo"
    assert name not in plan(open_mpi("4.1.4"), "app")[0]
    assert plan(open_mpi("5.0.8"), "app")[0][name] == "0"
    environment, words = plan(open_mpi("5.0.8"), "--mca osc_rdma_acc_use_amo 1 app")
    assert (name in environment, words) == (False, "--mca osc_rdma_acc_use_amo 1 app")
