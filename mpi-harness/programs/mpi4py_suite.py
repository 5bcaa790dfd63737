"""Runs mpi4py's own tests until one fails, and then ends the job.

mpi4py_suite.py TESTS NOTES [LAST]

TESTS is the `test` folder of mpi4py's source. The file NOTES/todo names the tests to run. If there is none, all are
run, and it is written. The job also ends after a test whose name starts with LAST.
Each rank adds a line to NOTES/done-RANK for each test that all ranks have come through. A failure makes NOTES/failed.
"""

import faulthandler
import os
import sys
import traceback
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpi4py import MPI

SECONDS_TO_A_STACK_DUMP = 30


def flattened(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from flattened(each) if isinstance(each, unittest.TestSuite) else [each]


class Notes(unittest.TestResult):
    def __init__(self, folder: Path, last: tuple[str, ...]) -> None:
        super().__init__()
        self._folder, self._last, self._ranks = folder, last, MPI.COMM_WORLD.Dup()
        self._done = (folder / f"done-{self._ranks.rank}").open("w", buffering=1)

    def stopTest(self, test: unittest.TestCase) -> None:
        self._ranks.Barrier()
        self._done.write(f"{test.id()} {'skipped' if self.skipped else 'passed'}\n")
        self.skipped.clear()
        faulthandler.dump_traceback_later(SECONDS_TO_A_STACK_DUMP)
        if test.id().startswith(self._last):
            self.stop()

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        """The other ranks may be left inside a collective, so nothing later could be trusted."""
        (self._folder / "failed").write_text("".join(traceback.format_exception(*err)))
        os._exit(1)

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self.addError(test, err)


def main(folder: Path, notes: Path, last: tuple[str, ...]) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_TO_A_STACK_DUMP)
    sys.path.insert(0, str(folder))
    todo = notes / "todo"
    names = todo.read_text().split() if todo.exists() else sorted(file.stem for file in folder.glob("test_*.py"))
    # Some modules communicate as they are imported.
    tests = list(flattened(unittest.defaultTestLoader.loadTestsFromNames(names)))
    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 0:
        todo.write_text("\n".join(test.id() for test in tests))
    MPI.COMM_WORLD.Barrier()
    unittest.TestSuite(tests).run(Notes(notes, last))
    MPI.Finalize()


main(Path(sys.argv[1]), Path(sys.argv[2]), tuple(sys.argv[3:]))
