"""Starts the MPI programs on a libfabric provider: under MPICH, or under Open MPI's mtl/ofi.

That is no way for users, but it drives the tagged endpoint without a second MPI.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .mpi import Transport
from .paths import BUILD, ROOT, STAGE
from .process import Process, Result
from .testbed import Testbed

MPICH = Path(os.environ.get("MPICH", BUILD / "mpich"))
MPICH_PROGRAMS = BUILD / "mpich-programs"
PROVIDER_PATH = {"FI_PROVIDER_PATH": str(STAGE / "lib" / "libfabric")}


def provider(name: str, **variables: str) -> Transport:
    """That provider and no other, under either MPI."""
    mca = {"pml": "cm", "mtl": "ofi", "btl": "self", "mtl_ofi_provider_include": name}
    return Transport(mca, {"FI_PROVIDER": name, "MPIR_CVAR_CH4_NETMOD": "ofi", **variables})


def seqlane(**settings: object) -> Transport:
    """Our tagged endpoint, printing its counters. It is kept off the launcher's network."""
    settings = {"stats": 1, **({} if "if_include" in settings else {"if_exclude": "mgmt"}), **settings}
    variables = {f"SEQLANE_{name.upper()}": str(value) for name, value in settings.items()}
    return provider("seqlane", **PROVIDER_PATH, **variables)


def start_mpich(
    bed: Testbed,
    transport: Transport,
    program: str,
    *args: object,
    hosts: Sequence[str] | None = None,
    timeout: float = 120,
) -> Process:
    """As `mpi.start`. Only the transport's variables count."""
    hosts = hosts or bed.hosts
    launcher = ["-launcher", "rsh", "-launcher-exec", ROOT / "scripts" / "testbed-rsh", "-iface", "mgmt"]
    placement = ["-hosts", ",".join(f"{host}:{slots}" for host, slots in Counter(hosts).items()), "-n", len(hosts)]
    command = [MPICH / "bin" / "mpiexec", *launcher, *placement, MPICH_PROGRAMS / program, *args]
    return bed.start("h1", *command, env=transport.env, timeout=timeout)


def run_mpich(
    bed: Testbed,
    transport: Transport,
    program: str,
    *args: object,
    hosts: Sequence[str] | None = None,
    timeout: float = 120,
) -> Result:
    with start_mpich(bed, transport, program, *args, hosts=hosts, timeout=timeout) as job:
        return job.finish()
