"""Repeats measurements, and lays their medians out as Markdown."""

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from harness.process import CommandError

Figures = dict[str, float]


class Runner:
    """Runs jobs turn by turn, so that a drift in the machine's speed falls on all alike."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.failures: list[str] = []

    def note_failure(self, name: str, title: str, error: CommandError) -> None:
        print(f"{name} failed: {error}", file=sys.stderr)
        self.failures.append(f"{name} in {title}")

    def medians(self, title: str, jobs: Mapping[str, Callable[[], Figures]]) -> dict[str, Figures]:
        """Each job's median figures. A job that failed in any round has none."""
        samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in jobs}
        turns = list(jobs) * self.rounds
        failed = set()
        for number, name in enumerate(turns, 1):
            print(f"{title} [{number}/{len(turns)}] {name}", file=sys.stderr)
            try:
                for figure, value in jobs[name]().items():
                    samples[name][figure].append(value)
            except CommandError as error:
                self.note_failure(name, title, error)
                failed.add(name)
        return {
            name: {} if name in failed else {figure: statistics.median(values) for figure, values in got.items()}
            for name, got in samples.items()
        }


def number(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return "-"
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"


def size_label(size: float) -> str:
    unit = min(int(math.log2(size)) // 10, 2)
    return f"{size / 1024**unit:g} {('B', 'KiB', 'MiB')[unit]}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table that is also aligned as plain text."""
    lines = [header, *rows]
    first, *others = (max(3, *map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in others)])
    aligned = ([line[0].ljust(first), *map(str.rjust, line[1:], others)] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in aligned)


def section(title: str, *paragraphs: str) -> str:
    return "\n\n".join([f"## {title}", *paragraphs]) + "\n"
