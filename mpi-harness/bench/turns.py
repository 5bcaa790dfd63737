"""Keeps a yardstick job of every contender alive at once, and lets them take short turns.

A shared machine changes speed from one second to the next. Whole jobs, run one after another, would each meet
another machine, and the best of eight peers would be the luckiest.
"""

import contextlib
import os
import select
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.process import CommandError, Process
from harness.testbed import Profile

from .cluster import Cluster
from .contenders import Contender
from .report import Figures, Runner

# Long enough for a job's own threads and timers to fall quiet.
PAUSE = 0.025
JOB_LIMIT = 1800
TURN_LIMIT = 60


@dataclass(frozen=True)
class Scenario:
    profile: Profile
    loss_percent: float
    # For each test, in one round.
    turns: int
    seconds_a_turn: float


@dataclass(frozen=True)
class _Job:
    process: Process
    orders: Sequence[int]
    answers: int

    def order(self, line: str) -> None:
        for fifo in self.orders:
            os.write(fifo, f"{line}\n".encode())

    def answer(self) -> Figures:
        text, deadline = bytearray(), time.monotonic() + TURN_LIMIT

        def is_whole() -> bool:
            if time.monotonic() > deadline:
                raise CommandError(f"a turn took over {TURN_LIMIT} s: {self.process.so_far()}")
            while text.count(b"ready\n") < 2 and select.select([self.answers], [], [], 2)[0]:
                text.extend(os.read(self.answers, 4096))
            return text.count(b"ready\n") == 2

        self.process.wait_until(is_whole, "the end of its turn")
        self.order("rest")
        lines = (line.split() for line in text.decode().splitlines() if line != "ready")
        return {name: float(value) for name, value in lines}


@contextlib.contextmanager
def _job(contender: Contender, scenario: Scenario) -> Iterator[_Job]:
    """A job on a cluster of its own, asleep until it gets an order."""
    with contextlib.ExitStack() as stack:
        bed = stack.enter_context(Cluster(2, scenario.profile))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        fifos = []
        for name in "orders0", "orders1", "answers":
            os.mkfifo(Path(folder, name))
            fifos.append(os.open(Path(folder, name), os.O_RDWR))
            stack.callback(os.close, fifos[-1])
        if scenario.loss_percent:
            bed("loss", scenario.loss_percent)
        process = contender.start(bed, "yardstick", scenario.seconds_a_turn, "--turns", folder, timeout=JOB_LIMIT)
        job = _Job(stack.enter_context(process), fifos[:2], fifos[2])
        job.answer()
        yield job
        job.order("end")
        process.finish()
        if scenario.loss_percent and not bed.struck("loss"):
            raise CommandError("the switch dropped nothing, so this was no run under loss")


def compare(
    runner: Runner, title: str, contenders: Sequence[Contender], scenario: Scenario, tests: Sequence[str]
) -> dict[str, Figures]:
    """Each contender's figures, or none if it ever failed.

    They are geometric means, so the ratio of two is the mean of their ratios turn by turn.
    """
    samples: dict[str, dict[str, list[float]]] = {each.name: defaultdict(list) for each in contenders}
    failed: set[str] = set()

    @contextlib.contextmanager
    def blaming(name: str) -> Iterator[None]:
        try:
            yield
        except CommandError as error:
            runner.note_failure(name, title, error)
            failed.add(name)

    for done in range(runner.rounds):
        with contextlib.ExitStack() as stack:
            jobs: dict[str, tuple[_Job, contextlib.ExitStack]] = {}
            for each in (each for each in contenders if each.name not in failed):
                own = stack.enter_context(contextlib.ExitStack())
                with blaming(each.name):
                    jobs[each.name] = own.enter_context(_job(each, scenario)), own
            for test in tests:
                print(f"{title} [round {done + 1}/{runner.rounds}] {test}", file=sys.stderr)
                for name in (name for name in list(jobs) * scenario.turns if name not in failed):
                    job, own = jobs[name]
                    time.sleep(PAUSE)
                    # A job that fails is ended at once, or it would spin through the others' turns.
                    with blaming(name), contextlib.ExitStack() as on_failure:
                        on_failure.push(own)
                        job.order(test)
                        for figure, value in job.answer().items():
                            samples[name][figure].append(value)
                        on_failure.pop_all()
            for name, (_, own) in jobs.items():
                with blaming(name):
                    own.close()
    return {
        name: {} if name in failed else {figure: statistics.geometric_mean(values) for figure, values in got.items()}
        for name, got in samples.items()
    }
