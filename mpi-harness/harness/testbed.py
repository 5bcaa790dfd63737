"""The `testbed` script as a context manager. The script's header describes the cluster and its faults."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from . import user
from .paths import TESTBED
from .process import CommandError, Process, Result, run

SCRIPT = TESTBED
# These change or probe a host's network, which is root's work.
ADMINISTRATION = {"ethtool", "ip", "mount", "nft", "ping", "sysctl", "tc"}
Profile = Literal["offload", "tso", "wire"]
_serial = itertools.count()


class NamespacesUnavailableError(Exception):
    """This user may not create network namespaces, or do in them what was asked."""


class Testbed:
    """Hosts h1..hN. The cluster and all that runs in it end with the `with` block, or with this process."""

    __test__ = False

    def __init__(self, hosts: int = 2, profile: Profile = "wire", mtu: int = 1500, rails: int = 1) -> None:
        self.hosts = [f"h{number + 1}" for number in range(hosts)]
        self.env = {"TESTBED": f"py{os.getpid()}-{next(_serial)}"}
        self._holder = subprocess.Popen(
            [str(word) for word in (SCRIPT, "hold", hosts, profile, mtu, rails)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **self.env},
            text=True,
            preexec_fn=user.regain_root,
        )
        assert self._holder.stdout
        if self._holder.stdout.readline() != "up\n":
            _, why = self._holder.communicate()
            raise NamespacesUnavailableError(why) if self._holder.returncode == 77 else CommandError(why)
        with contextlib.suppress(OSError):
            pid = self._holder.pid
            self.env["TESTBED_HOLDER"] = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()

    def __enter__(self) -> "Testbed":
        return self

    def __exit__(self, *_: object) -> None:
        self._holder.communicate(timeout=30)

    def __call__(self, *words: object) -> Result:
        """Any command of the script: `bed("loss", 1)`, `bed("cut", "h2")`, `bed("mend")`."""
        try:
            return run(SCRIPT, *words, env=self.env)
        except CommandError as error:
            if not user.has_root() and words[0] in ("corrupt", "congest") and "not permitted" in str(error):
                raise NamespacesUnavailableError("this kernel lets only root rewrite packets") from error
            raise

    def start(
        self,
        host: str,
        *command: object,
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
        root: bool = False,
    ) -> Process:
        """As the ordinary user, unless it is on the switch, in ADMINISTRATION, or asks for the cluster's `root`."""
        verb = "sudo" if root or command[0] in ADMINISTRATION else "exec"
        return Process([SCRIPT, verb, host, *command], {**self.env, **(env or {})}, timeout)

    def run(
        self,
        host: str,
        *command: object,
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
        check: bool = True,
        root: bool = False,
    ) -> Result:
        with self.start(host, *command, env=env, timeout=timeout, root=root) as process:
            return process.finish(check)

    def struck(self, fault: str) -> int:
        """How many frames a fault has struck so far. `queue` counts the drops at shaped ports."""
        return int(self("counters").figures()[fault])

    def received_bytes(self, host: str, rail: int = 0) -> int:
        return int(self.run(host, "cat", f"/sys/class/net/eth{rail}/statistics/rx_bytes").stdout)

    def leg_bytes(self, host: str) -> list[int]:
        """What each leg of a bond has carried to the host."""
        return [int(count) for _, count in sorted(self("leg-bytes", host).figures().items())]

    @staticmethod
    def address(host: str, rail: int = 0) -> str:
        return f"10.77.{rail}.{host.removeprefix('h')}"
