"""Starts the MPI programs of mpi-harness/programs, on a testbed or over loopback."""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from .paths import PROGRAMS, STAGE, open_mpi_tool
from .process import CommandError, Process, Result
from .testbed import SCRIPT, Testbed

COMPONENT_PATH = {"OMPI_MCA_mca_base_component_path": f"{STAGE}/lib/openmpi:SYSTEM_DEFAULT"}
TRIES_FOR_A_LATER_SESSION = 6


@dataclass(frozen=True)
class Transport:
    """What makes a job use one transport: MCA parameters, variables for each rank, and flags for mpirun."""

    mca: Mapping[str, object] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()

    def with_mca(self, **mca: object) -> "Transport":
        """A copy with these parameters set; None removes one."""
        return replace(self, mca={name: value for name, value in {**self.mca, **mca}.items() if value is not None})


def series() -> str:
    """The series of the Open MPI under test, such as "4.1"."""
    with Process([open_mpi_tool("mpicc"), "--showme:version"]) as mpicc:
        return str(re.findall(r"Open MPI (\d+\.\d+)", mpicc.finish().output)[0])


def seqlane(**settings: object) -> Transport:
    """seqlane and no other way between ranks, printing its counters. It is kept off the launcher's network."""
    settings = {"stats": 1, **({} if "if_include" in settings else {"if_exclude": "mgmt"}), **settings}
    mca = {f"btl_seqlane_{name}": value for name, value in settings.items()}
    return Transport({"pml": "ob1", "btl": "self,seqlane"}, COMPONENT_PATH).with_mca(**mca)


def installed(**settings: object) -> Transport:
    """A job that does not ask for seqlane: btl/tcp is allowed too, and only that is told which network to use."""
    mca = {f"btl_seqlane_{name}": value for name, value in {"stats": 1, **settings}.items()}
    return Transport(tcp().mca, COMPONENT_PATH).with_mca(btl="self,vader,tcp,seqlane", **mca)


def tcp(interfaces: str = "eth0") -> Transport:
    return Transport({"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": interfaces})


def start(
    bed: Testbed | None,
    transport: Transport,
    program: str | Path,
    *args: object,
    hosts: Sequence[str] | None = None,
    timeout: float = 120,
) -> Process:
    """Starts one rank for each entry of `hosts`: by default one on each host, or two here if `bed` is None.

    `program` is a name in mpi-harness/programs, or an absolute path.
    """
    hosts = hosts or (bed.hosts if bed else ["localhost"] * 2)
    mpirun = open_mpi_tool("mpirun")
    # By default mpirun waits seconds between the signals that end a failed job.
    mca = {"odls_base_sigkill_timeout": 0, **transport.mca}
    if len(hosts) > len(os.sched_getaffinity(0)):
        mca.setdefault("mpi_yield_when_idle", 1)
    launcher: list[object]
    if bed:
        launcher = [SCRIPT, "mpirun"]
        env = {**bed.env, "MPIRUN": str(mpirun)}
    else:
        launcher = [mpirun, "--allow-run-as-root", "--bind-to", "none"]
        env = {"OMPI_MCA_oob_tcp_if_include": "lo"}
        if series() != "4.1":
            # Its launcher keeps to loopback only where there is no other interface.
            launcher = [SCRIPT, "alone", *launcher]
    placement = ["-H", ",".join(f"{host}:{slots}" for host, slots in Counter(hosts).items()), "-np", len(hosts)]
    # Through `env`, since some builds of Open MPI 5 overwrite a component path given with -x.
    variables = [f"{name}={value}" for name, value in transport.env.items()]
    options = [*transport.flags, *(word for name, value in mca.items() for word in ("--mca", name, value))]
    command = [*launcher, *placement, "--oversubscribe", *options, "env", *variables, PROGRAMS / program, *args]
    return Process(command, env, timeout)


def run(
    bed: Testbed | None,
    transport: Transport,
    program: str | Path,
    *args: object,
    hosts: Sequence[str] | None = None,
    timeout: float = 120,
    check: bool = True,
) -> Result:
    with start(bed, transport, program, *args, hosts=hosts, timeout=timeout) as job:
        return job.finish(check)


def _prints_soon(job: Process, text: str) -> bool:
    deadline = time.monotonic() + 5
    job.wait_until(lambda: text in job.so_far().stdout or time.monotonic() > deadline, f"it printed {text!r}")
    return text in job.so_far().stdout


def run_two_sessions(bed: Testbed, transport: Transport) -> Result:
    """Open MPI 5.0's launcher loses a later session's fence at random, over TCP too. Such a job is started again."""
    for _ in range(TRIES_FOR_A_LATER_SESSION):
        with start(bed, transport, "session", 2, timeout=30) as job:
            job.wait_for("opened 0")
            if _prints_soon(job, "opened 1"):
                return job.finish()
            result = job.so_far()
    raise CommandError(f"the second session never opened: {result}")


def parameters(env: dict[str, str] | None = None) -> dict[str, dict[str, str]]:
    """What ompi_info says of each btl_seqlane_ parameter: its `value`, `help`, `type` and so on."""
    query = ["--param", "btl", "seqlane", "--level", "9", "--parsable"]
    with Process([open_mpi_tool("ompi_info"), *query], {**COMPONENT_PATH, **(env or {})}) as ompi_info:
        listing = ompi_info.finish().stdout
    found: dict[str, dict[str, str]] = {}
    for name, key, value in re.findall(r"^mca:btl:seqlane:param:btl_seqlane_(\w+):(\w+):(.*)", listing, re.MULTILINE):
        found.setdefault(name, {})[key] = value
    return found
