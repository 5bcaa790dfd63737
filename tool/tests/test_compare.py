"""`seqlane compare` with a mock launcher, whose times are known."""

import json
import subprocess

import pytest

from harness.process import run

pytestmark = [pytest.mark.timeout(30), pytest.mark.bears_load]

# The launcher finds `$RANK` in its environment.
SUMMARY = "$RANK segments_sent=200 segments_resent=3 bytes_sent=1024"


@pytest.fixture(autouse=True)
def _rank(monkeypatch, rank):
    monkeypatch.setenv("RANK", rank)


@pytest.fixture
def compare(seqlane, launcher, tmp_path):
    """Compares a job that prints the next of each transport's times, or lines."""

    def start(tcp, ours, *flags, summary=f"[[ $FI_PROVIDER != seqlane ]] || {SUMMARY}", by=("--time-after", "took")):
        for name, times in ("tcp", tcp), ("seqlane", ours):
            lines = (time if isinstance(time, str) else f"took {time} s" for time in times)
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        job = launcher(f'head -n 1 "$1/$FI_PROVIDER"; sed -i 1d "$1/$FI_PROVIDER"; {summary}')
        return run(seqlane, "compare", "--rounds", len(tcp), *by, *flags, "--", job, tmp_path, check=False)

    return start


def test_the_figures_are_those_of_the_runs(compare):
    report = json.loads(compare([2, 4, 6], [1, 2, 3], "--json").stdout)
    assert [run["time"] for run in report["runs"]] == [1, 2, 4, 2, 3, 6]
    assert report["tcp"] == {"mean": 4, "stdev": 2, "min": 2, "max": 6}
    assert report["speed_up"]["factor"] == pytest.approx(2)
    assert sum(run["segments_resent"] for run in report["runs"]) == 9


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [([5, 5.1, 4.9], "seqlane is faster"), ([20, 21, 19], "TCP is faster"), ([9, 11, 9.5], "within the noise")],
)
def test_the_verdict_heeds_the_spread(compare, ours, verdict):
    text = compare([10, 10.1, 9.9], ours).stdout
    assert verdict in text.splitlines()[-1]
    assert "3 (1.50%)" in text
    assert "The baseline is the MPI's own TCP" in text


@pytest.mark.parametrize(
    ("summary", "cause"),
    [
        (":", "over seqlane: there is nothing to compare: no rank reported"),
        (SUMMARY, "over TCP: the job chose for itself"),
        ("echo last words; exit 3", "failed with status 3. Its output ended with:\ntook 1 s\nlast words"),
    ],
)
def test_a_run_that_is_not_what_it_should_be_stops_it(compare, summary, cause):
    result = compare([1, 1], [1, 1], summary=summary)
    assert (result.status, result.stdout) == (1, "")
    assert cause in result.stderr


def test_the_default_as_baseline_is_the_job_as_it_stands(seqlane, launcher):
    job = launcher(f"if [[ -z $FI_PROVIDER$MPIR_CVAR_CH4_NETMOD ]]; then echo took 1; else echo took 2; {SUMMARY}; fi")
    words = [seqlane, "compare", "--baseline", "default", "--rounds", 2, "--time-after", "took", "--", job]
    text = run(*words).stdout
    assert "The baseline is the MPI's default" in text
    assert "The default is faster" in text
    assert json.loads(run(*words[:2], "--json", *words[2:]).stdout)["baseline"] == "default"


def test_a_missing_time_and_a_single_round_are_refused(compare):
    assert 'printed no time after "took"' in compare([1, 1], ["took ages", 1]).stderr
    assert compare([1], [1]).status == 2


def test_every_run_reads_the_whole_input_file(seqlane, launcher, tmp_path):
    (tmp_path / "input").write_text("took 7\n")
    job = launcher(f"cat; [[ $FI_PROVIDER == tcp ]] || {SUMMARY}")
    result = run("sh", "-c", '"$0" compare --json --time-after took -- "$1" <"$2"', seqlane, job, tmp_path / "input")
    assert [run["time"] for run in json.loads(result.stdout)["runs"]] == [7] * 10


def test_the_whole_command_is_timed_and_a_terminal_sees_progress(seqlane, launcher):
    job = launcher(f"if [[ $FI_PROVIDER == tcp ]]; then sleep 0.4; else {SUMMARY}; fi")
    command = f"stty cols 80; {seqlane} compare --json --rounds 2 -- {job}"
    shown = run("script", "--quiet", "--return", "--command", command, "/dev/null", env={"TERM": "xterm"}).stdout
    assert "4 runs" in shown
    assert json.loads(shown[shown.index("{") :])["tcp"]["min"] >= 0.4


def test_units_are_honoured(compare):
    report = json.loads(compare(["took 1.9 s", "took 1m54.0s"], ["took 950 ms", "took 57 sec"], "--json").stdout)
    assert [run["time"] for run in report["runs"]] == pytest.approx([0.95, 1.9, 114, 57])
    assert (report["unit"], report["speed_up"]["factor"]) == ("s", pytest.approx(2))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("took 1:02:03", "not one plain number"),
        ("took 300 iterations", '"iterations" is not a unit of time'),
        ("took 2", 'its unit is "", and the first run\'s was "s"'),
        ("took 0 s", "not above zero"),
    ],
)
def test_what_is_no_time_is_refused(compare, line, cause):
    result = compare([line] * 2, [1, 1])
    assert (result.status, result.stdout) == (1, "")
    assert cause in result.stderr


def test_a_rate_counts_only_where_the_user_says_so(compare):
    tcp, ours = ([f"Performance: {rate} ns/day, 2.4 hours/ns"] * 2 for rate in (10, 20))
    assert "use --rate-after" in compare(tcp, ours, by=["--time-after", "Performance:"]).stderr
    text = compare(tcp, ours, by=["--rate-after", "Performance:"]).stdout
    assert "Speed-up: 2.00" in text
    assert "seqlane is faster" in text
    report = json.loads(compare(["got 2 GB/s"] * 2, ["got 500 MB/s"] * 2, "--json", by=["--rate-after", "got"]).stdout)
    assert ([run["rate"] for run in report["runs"]], report["unit"]) == ([500, 2000, 2000, 500], "MB/s")
    assert "Use --time-after" in compare([1, 1], [1, 1], by=["--rate-after", "took"]).stderr


def test_a_bare_number_needs_its_unit(compare):
    lines, by = ["result 250"] * 2, ["--time-after", "result"]
    assert "--time-unit" in compare(lines, lines, by=by).stderr
    assert json.loads(compare(lines, lines, "--json", "--time-unit", "ms", by=by).stdout)["tcp"]["mean"] == 0.25


@pytest.mark.parametrize(
    ("source", "reader", "time"),
    [
        ("echo 50", "cat", 50),
        ("seq 300000", "wc -l", 300000),
        ("yes 7", "head -n 100000 | tail -n 1", 7),
        ("echo 3; exec sleep 20", "head -n 1", 3),
        ("exec sleep 20", "echo 4", 4),
    ],
    ids=["short", "long", "endless", "left_open", "silent"],
)
def test_every_run_gets_what_comes_by_a_pipe(seqlane, launcher, source, reader, time):
    job = launcher(f'echo "took $({reader})"; [[ $FI_PROVIDER == tcp ]] || {SUMMARY}')
    command = [seqlane, "compare", "--json", "--rounds", "2", "--time-after", "took", "--", job]
    with subprocess.Popen(["sh", "-c", source], stdout=subprocess.PIPE) as producer:
        printed = subprocess.check_output(command, stdin=producer.stdout, timeout=15)
        producer.kill()
    assert [run["time"] for run in json.loads(printed)["runs"]] == [time] * 4


def test_the_wait_for_late_input_counts_against_no_transport(seqlane, launcher):
    job = launcher(f"[[ $(cat) == 50 ]] || exit; [[ $FI_PROVIDER == tcp ]] || {SUMMARY}")
    result = run("sh", "-c", '(sleep 2; echo 50) | "$0" compare --json --rounds 2 -- "$1"', seqlane, job)
    assert json.loads(result.stdout)["seqlane"]["max"] < 1.5


def test_a_job_that_misses_the_terminal_is_told_so(seqlane, launcher):
    command = f"{seqlane} compare -- {launcher('read -r answer')}"
    shown = run("script", "--quiet", "--return", "--command", command, "/dev/null", check=False).stdout
    assert "give it by a pipe or a file" in shown


def test_an_interface_that_only_seqlane_is_held_to_is_noted(seqlane, launcher, open_mpi):
    def said(*job, **env):
        return run(seqlane, "compare", "--", *job, env=env, check=False).stderr

    assert "Set FI_TCP_IFACE" in said(launcher(":"), SEQLANE_IF_INCLUDE="lo")
    assert "another network" not in said(launcher(":"), SEQLANE_IF_INCLUDE="lo", FI_TCP_IFACE="lo")
    assert "another network" not in said(launcher(":"))
    job = [open_mpi(), "--mca", "btl_seqlane_if_exclude", "mgmt"]
    assert "Set btl_tcp_if_include" in said(*job)
    assert "another network" not in said(*job, "--mca", "btl_tcp_if_exclude", "mgmt")


def test_both_transports_do_without_open_mpi_5s_emulated_atomics(seqlane, open_mpi):
    body = f'echo "took 1$OMPI_MCA_osc_rdma_acc_use_amo"; [[ $OMPI_MCA_btl == *seqlane* ]] || {SUMMARY}'
    words = ["compare", "--json", "--rounds", 2, "--time-after", "took", "--", open_mpi("5.0.8", body=body)]
    report = json.loads(run(seqlane, *words, env={"OMPI_MCA_btl": "self,tcp"}).stdout)
    assert [run["time"] for run in report["runs"]] == [10] * 4
