"""Real programs, and the kernels that such programs are made of: over TCP and over seqlane, on five networks.

The problems are small, as they are on each rank of a job that has been scaled out.
"""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import ofi, stats
from harness.process import CommandError, Result
from harness.testbed import Profile, Testbed

from .cluster import Cluster
from .contenders import OVER_TCP, SEQLANE, Contender
from .report import Figures, Runner, number, section, table

LAMMPS_EXAMPLES = Path("/usr/share/lammps/examples")
HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
# In the folder that is its first argument, on the core of its rank's number, and with one thread.
IN_PLACE = 'cd "$0" && OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 exec taskset -c "$OMPI_COMM_WORLD_RANK" "$@"'


@dataclass(frozen=True)
class Network:
    title: str
    profile: Profile = "offload"
    # The rate and the queue of each host's port.
    shape: Sequence[str] = ()
    loss_percent: float = 0

    @contextmanager
    def build(self) -> Iterator[Testbed]:
        with Cluster(2, self.profile) as bed:
            for host in bed.hosts if self.shape else ():
                bed("shape", host, *self.shape)
            bed("loss", self.loss_percent)
            yield bed


NETWORKS = {
    "clean": Network("Unlimited, no loss"),
    "tso": Network("Offload for TCP only", "tso"),
    "10g": Network("10 Gbit/s, 128 KiB queue", shape=("10gbit", "128kb")),
    "1g": Network("1 Gbit/s, 256 KiB queue", shape=("1gbit", "256kb")),
    "loss": Network("0.1% loss", "wire", loss_percent=0.1),
}


@dataclass(frozen=True)
class Job:
    """One contender on one network, with a folder for its files."""

    bed: Testbed
    contender: Contender
    folder: Path

    def run_program(self, program: str, *args: object) -> Result:
        with self.contender.start(self.bed, program, *args, timeout=300) as process:
            result = process.finish()
        if self.contender.name == SEQLANE.name and len(stats.totals(result)) != 2:
            raise CommandError(f"seqlane did not carry the job: {result}")
        return result

    def run_installed(self, *command: object) -> Result:
        return self.run_program("/bin/sh", "-c", IN_PLACE, self.folder, *command)


def _find(pattern: str, text: str) -> float:
    if not (found := re.search(pattern, text)):
        raise CommandError(f"the output lacks {pattern!r}: {text[-1000:]}")
    return float(found[1])


def _lammps(job: Job, example: str, steps: int, edit: Callable[[str], str] = str) -> float:
    script = edit((LAMMPS_EXAMPLES / example / f"in.{example}").read_text())
    script = script.replace("data.", f"{LAMMPS_EXAMPLES / example}/data.")
    (job.folder / "script").write_text(re.sub(r"^run\s.*", f"run {steps}", script, flags=re.MULTILINE))
    return 1e3 * _find(r"Loop time of (\S+)", job.run_installed("lmp", "-in", "script", "-log", "none").stdout)


def lammps(job: Job) -> Figures:
    """melt has 500 atoms and short-range forces. peptide has 2,004, with FFTs for the long-range ones."""
    return {
        "LAMMPS melt": _lammps(job, "melt", 3000, partial(re.sub, r"block( 0 10){3}", "block" + " 0 5" * 3)),
        "LAMMPS peptide": _lammps(job, "peptide", 60),
    }


def hpcc(job: Job) -> Figures:
    """Debian's sample input, on a grid of 1 by 2. FFT and PTRANS report rates: here per gigaflop and per gigabyte."""
    (job.folder / "hpccinf.txt").write_text(re.sub(r"\d+(?= +Ps)", "1", HPCC_INPUT.read_text()))
    job.run_installed("hpcc")
    report = (job.folder / "hpccoutf.txt").read_text()
    _find(r"Success=(1)", report)
    return {
        "HPCC RandomAccess": 1e3 * _find(r"MPIRandomAccess_time=(\S+)", report),
        "HPCC FFT": 1e3 / _find(r"MPIFFT_Gflops=(\S+)", report),
        "HPCC PTRANS": 1e3 / _find(r"PTRANS_GBs=(\S+)", report),
    }


def kernels(job: Job) -> Figures:
    return {name: time / 1e3 for name, time in job.run_program("kernels", 0.15).figures().items()}


Application = Callable[[Job], Figures]
APPLICATIONS: dict[str, Application] = {each.__name__: each for each in (lammps, hpcc, kernels)}
# The first of each list is what the speed-ups are over. TCP is as the distributions have it.
UNDER_OPEN_MPI = [*(Contender(name, name, OVER_TCP[name]) for name in ("btl/tcp", "ucx/tcp")), SEQLANE]
UNDER_MPICH = [
    Contender("tcp", "tcp", ofi.provider("tcp", FI_TCP_IFACE="eth0"), (), ofi.start_mpich),
    Contender(SEQLANE.name, SEQLANE.family, ofi.seqlane(if_include="eth0"), (), ofi.start_mpich),
]


@dataclass(frozen=True)
class Outcome:
    title: str
    # Milliseconds, by contender and then by figure.
    times: dict[str, Figures]

    def speedups(self, contender: str) -> Figures:
        base = next(iter(self.times.values()))
        return {figure: base[figure] / time for figure, time in self.times[contender].items() if figure in base}

    def report(self) -> str:
        base, *others = self.times
        figures = dict.fromkeys(figure for times in self.times.values() for figure in times)
        columns = [*self.times.values(), *map(self.speedups, others)]
        rows = [[figure, *(number(column.get(figure)) for column in columns)] for figure in figures]
        header = ["", *(f"{name}, ms" for name in self.times), *(f"{name} over {base}" for name in others)]
        return section(f"Applications: {self.title}", table(header, rows))


def measure(runner: Runner, network: Network, under_mpich: bool, only: Sequence[str]) -> Outcome:
    """Debian builds the real programs for Open MPI, so MPICH runs the kernels alone."""
    contenders, names = (UNDER_MPICH, ["kernels"]) if under_mpich else (UNDER_OPEN_MPI, only)
    return time_on(runner, network, network.title + ", under MPICH" * under_mpich, contenders, names)


def time_on(
    runner: Runner, network: Network, title: str, contenders: Sequence[Contender], names: Sequence[str]
) -> Outcome:
    outcome = Outcome(title, {each.name: {} for each in contenders})

    def run(bed: Testbed, contender: Contender, application: Application) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            drops = bed.struck("loss")
            figures = application(Job(bed, contender, Path(folder)))
            if network.loss_percent and bed.struck("loss") == drops:
                raise CommandError("the switch dropped nothing, so this was no run under loss")
            return figures

    with network.build() as bed:
        for name in names:
            jobs = {each.name: partial(run, bed, each, APPLICATIONS[name]) for each in contenders}
            for contender, figures in runner.medians(f"{name}, {outcome.title}", jobs).items():
                outcome.times[contender].update(figures)
    return outcome
