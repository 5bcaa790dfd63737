"""The demo and the benchmarks run and report. How fast anything is, no test asks."""

import re
import sys
from xml.etree import ElementTree

import pytest

from harness.paths import ROOT, open_mpi_tool
from harness.process import run
from harness.sweeps import repeats

# The benchmarks make testbeds, so they start as `make bench` does, with root if there is any.
PYTHON = ["env", f"PYTHONPATH={ROOT}/mpi-harness", sys.executable]


def test_demo_prints_its_table():
    table = run(*PYTHON, "-m", "bench.demo").stdout
    assert re.search(r"seqlane µs \| btl/tcp µs", table)
    assert len(re.findall(r"^\| \d+ \w*B +(\| +[\d.,]+ ){4}\|$", table, re.MULTILINE)) == 5


@pytest.mark.parametrize(
    ("name", "rows"),
    [("lammps", ["LAMMPS melt", "LAMMPS peptide"]), *repeats(("kernels", ["poll_1000", "overlap_1m"]))],
)
def test_bench_times_the_applications(testbed, tmp_path, name, rows):
    if name == "lammps" and not open_mpi_tool("mpicc").is_relative_to("/usr/bin"):
        pytest.skip("NOT TESTED: LAMMPS is built for the distribution's Open MPI")
    testbed()
    run(*PYTHON, "-m", "bench", "apps_loss", "--only", name, "--out", tmp_path, timeout=200, root=True)
    results = (tmp_path / "results.md").read_text()
    for row in rows:
        assert re.search(rf"^\| {row} +(\| +[\d.,]+ ){{5}}\|$", results, re.MULTILINE)
    assert ElementTree.parse(tmp_path / "applications.svg").getroot().tag.endswith("svg")


@pytest.mark.long
def test_bench_writes_a_table_and_a_chart(testbed, tmp_path):
    testbed()  # Skips where there can be no cluster.
    narrowed = ["--peers", "stock", "--sizes", 8, 4096, "--losses", 0, "--out", tmp_path]
    run(*PYTHON, "-m", "bench", "sweep", "times_tso", *narrowed, root=True)
    results = (tmp_path / "results.md").read_text()
    for row in "btl/tcp stock", "seqlane", "advantage":
        assert len(re.findall(rf"^\| {row} +(\| +[\d.,]+ )+\|$", results, re.MULTILINE)) == 6
    assert len(re.findall(r"^\| (lone|exchange) (8 B|4 KiB) +(\| +[\d.,]+ ){4}\|$", results, re.MULTILINE)) == 4
    assert ElementTree.parse(tmp_path / "comparison.svg").getroot().tag.endswith("svg")


@pytest.mark.long
def test_bench_gives_each_figure_of_encryption(testbed, tmp_path):
    testbed()
    run(*PYTHON, "-m", "bench", "encryption", "--only", "lammps", "--out", tmp_path, timeout=250, root=True)
    ratios = (tmp_path / "results.md").read_text().partition("| With a key")[2]
    assert len(re.findall(r"^\| [^|]+\| +[\d.,]+ \| +[\d.]+ \|$", ratios, re.MULTILINE)) == 5
