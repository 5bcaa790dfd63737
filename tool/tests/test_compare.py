"""`seqlane compare` with a mock launcher, whose times are known."""

import json

import pytest

from harness.process import run

pytestmark = pytest.mark.timeout(30)

SUMMARY = "echo 'seqlane: rank 0 on a: total: segments_sent=200 segments_resent=3 bytes_sent=1024' >&2"


@pytest.fixture
def compare(seqlane, launcher, tmp_path):
    """Compares a job that prints the next of each transport's times."""

    def start(tcp, ours, *flags, summary=f"[[ $FI_PROVIDER != seqlane ]] || {SUMMARY}"):
        for name, times in ("tcp", tcp), ("seqlane", ours):
            (tmp_path / name).write_text("".join(f"took {time} s\n" for time in times))
        job = launcher(f'head -n 1 "$1/$FI_PROVIDER"; sed -i 1d "$1/$FI_PROVIDER"; {summary}')
        flags = ["--rounds", len(tcp), "--time-after", "took", *flags]
        return run(seqlane, "compare", *flags, "--", job, tmp_path, check=False)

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


def test_a_missing_time_and_a_single_round_are_refused(compare):
    assert 'printed no time after "took"' in compare([1, 1], ["ages", 1]).stderr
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


def test_a_time_in_several_parts_is_refused(compare):
    assert "as one plain number" in compare(["1:02:03"] * 2, ["1m59.0"] * 2).stderr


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
    body = f'echo "took 1$OMPI_MCA_osc_rdma_acc_use_amo"; [[ $OMPI_MCA_btl != *seqlane* ]] || {SUMMARY}'
    words = ["compare", "--json", "--rounds", 2, "--time-after", "took", "--", open_mpi("5.0.8", body=body)]
    report = json.loads(run(seqlane, *words, env={"OMPI_MCA_btl": "self,tcp"}).stdout)
    assert [run["time"] for run in report["runs"]] == [10] * 4
