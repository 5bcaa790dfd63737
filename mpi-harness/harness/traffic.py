"""A job that keeps checked messages flowing while the network is changed under it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import mpi
from .process import Result
from .testbed import Testbed


class Traffic:
    """Runs programs/traffic.c. Its `with` block begins once a first round has crossed."""

    def __init__(
        self, bed: Testbed, transport: mpi.Transport, pattern: str, size: int, hosts: Sequence[str] | None = None
    ) -> None:
        self._bed = bed
        self._folder = tempfile.TemporaryDirectory()
        self._stop = Path(self._folder.name, "stop")
        self.job = mpi.start(bed, transport, "traffic", pattern, size, self._stop, hosts=hosts)

    def __enter__(self) -> "Traffic":
        try:
            self.job.wait_for("running")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.job.__exit__()
        self._folder.cleanup()

    def await_bytes(self, count: int, host: str, rail: int = 0) -> None:
        """Returns once that many more bytes have reached the host on that rail."""
        goal = self._bed.received_bytes(host, rail) + count
        self.job.wait_until(
            lambda: self._bed.received_bytes(host, rail) >= goal, f"{count} bytes reached {host} on rail {rail}"
        )

    def await_strike(self, fault: str) -> None:
        """Returns once the fault has struck another frame."""
        before = self._bed.struck(fault)
        self.job.wait_until(lambda: self._bed.struck(fault) > before, f"`{fault}` struck a frame")

    def stop(self) -> Result:
        self._stop.touch()
        return self.job.finish()
