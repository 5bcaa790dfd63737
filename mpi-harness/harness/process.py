"""Commands that run in the background, under a time limit."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from . import user
from .paths import TESTBED


class CommandError(Exception):
    """A command failed or ran out of time. The message holds its output."""


@dataclass(frozen=True)
class Result:
    command: str
    status: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def figures(self) -> dict[str, float]:
        """The `name number` lines of standard output."""
        found = {}
        for line in self.stdout.splitlines():
            with contextlib.suppress(ValueError):
                name, value = line.split()
                found[name] = float(value)
        return found

    def passed(self) -> list[str]:
        """The cases that a program reported with `passed NAME`."""
        return [line.split()[1] for line in self.stdout.splitlines() if line.startswith("passed ")]

    def __str__(self) -> str:
        return f"{self.command}\n--- stdout\n{self.stdout[-4000:]}\n--- stderr\n{self.stderr[-4000:]}"


def _contents(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


class Process:
    """A running command. Leaving its `with` block ends it.

    It has root, if the run began with that, only where `root` says so. The testbed's script always has, and itself
    gives it up for the commands that it runs.
    """

    def __init__(
        self, command: Sequence[object], env: Mapping[str, str] | None = None, timeout: float = 120, root: bool = False
    ) -> None:
        words = [str(word) for word in command]
        self._promote = user.be_as_started if root else user.regain_root if words[0] == str(TESTBED) else None
        self._command = shlex.join(words)
        self._deadline = time.monotonic() + timeout
        # Files, because a pipe blocks a talkative job and stays open for as long as any daemon it started.
        self._stdout, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            stderr=self._stderr,
            env={**os.environ, **(user.ROOTS_VARIABLES if root else {}), **(env or {})},
            preexec_fn=self._promote,
            start_new_session=True,
        )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        # SIGTERM first lets mpirun end its ranks.
        for blow in signal.SIGTERM, signal.SIGKILL:
            if self._child.poll() is None:
                kill = ["kill", "-s", blow.name, "--", f"-{self._child.pid}"]
                subprocess.run(kill, preexec_fn=self._promote, check=False)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(3)
        self._stdout.close()
        self._stderr.close()

    def so_far(self) -> Result:
        return Result(self._command, self._child.returncode, _contents(self._stdout), _contents(self._stderr))

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        """Returns once `condition` holds. Fails if the command ends, or its time does, before that."""
        began = time.monotonic()
        while True:
            ended = self._child.poll() is not None
            if condition():
                return
            if ended or time.monotonic() > self._deadline:
                raise CommandError(f"{'ended' if ended else 'timed out'} before {what}: {self.so_far()}")
            # Most commands take a few hundredths of a second, and long ones must not be disturbed.
            time.sleep(0.002 if time.monotonic() - began < 0.1 else 0.01)

    def wait_for(self, text: str) -> None:
        self.wait_until(lambda: text in self.so_far().output, f"it printed {text!r}")

    def wait_for_line(self, text: str) -> None:
        """For a line whose rest is to be read. A launcher may pass it on in pieces."""
        self.wait_until(lambda: text in self.so_far().stdout.rpartition("\n")[0], f"it printed a line with {text!r}")

    def finish(self, check: bool = True) -> Result:
        """Waits for the end. Running out of time is an error even without `check`."""
        self.wait_until(lambda: self._child.returncode is not None, "its end")
        result = self.so_far()
        if check and result.status:
            raise CommandError(f"exit status {result.status}: {result}")
        return result


def run(
    *command: object, env: Mapping[str, str] | None = None, timeout: float = 120, check: bool = True, root: bool = False
) -> Result:
    with Process(command, env, timeout, root) as process:
        return process.finish(check)
