"""Starts Python programs as their users do: from an activated environment, with the `mpiexec` that it has."""

import json
import shlex
from pathlib import Path
from typing import Any, Literal

from .cluster import Cluster
from .paths import ROOT
from .process import Process, Result
from .testbed import SCRIPT, Testbed

Family = Literal["openmpi", "mpich", "intel"]
PROGRAMS = ROOT / "mpi-harness" / "programs"
# Neither Rust nor any MPI but the system's.
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
SHARING_CORES = {
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # Spawned processes too are then bound to no core.
    "PRTE_MCA_rmaps_default_inherit": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "I_MPI_THREAD_YIELD": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Environment(Cluster):
    """A virtual or conda environment at `prefix`. It is activated on h1 alone."""

    def __init__(self, prefix: Path, family: Family, bed: Testbed, home: Path) -> None:
        super().__init__(bed, home)
        self.prefix, self.family = prefix, family
        self.write(
            "rsh", f'exec env -i HOME="$HOME" PATH={SYSTEM_PATH} TESTBED_INSIDE=1 {shlex.quote(str(SCRIPT))} rsh "$@"'
        )
        self.env |= {**SHARING_CORES, "PATH": f"{prefix}/bin:{SYSTEM_PATH}", "SHELL": "/bin/sh", "TMPDIR": "/run/tmp"}

    def type_in(self, *command: object, timeout: float = 120, **variables: str) -> Process:
        """Starts a command on h1."""
        words = [f"{name}={value}" for name, value in {**self.env, **variables}.items()]
        return self.bed.start("h1", "env", "-i", f"--chdir={self.folder}", *words, *command, timeout=timeout)

    def shell(self, *command: object, check: bool = True, **variables: str) -> Result:
        with self.type_in(*command, timeout=120, **variables) as process:
            return process.finish(check)

    def mpiexec(self, *program: object) -> list[object]:
        """One rank on each host, with room for those that they spawn."""
        if self.family == "openmpi":
            return self.mpirun("--map-by", "node", "-n", 2, *program, hosts="h1:8,h2:8", launcher=Path("mpiexec"))
        return self.hydra("-n", 2, *program, launcher=Path("mpiexec"))

    def over_tcp(self) -> dict[str, str]:
        """The variables for the MPI's own TCP between hosts."""
        if self.family == "openmpi":
            return {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "^ofi,uct,openib", "OMPI_MCA_osc": "^ucx"}
        if self.family == "mpich":
            return {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
        # Outside conda, nothing tells Intel's libfabric where its providers are.
        [plugin] = self.prefix.glob("lib/**/libtcp-fi.so")
        return {"FI_PROVIDER": "tcp", "I_MPI_OFI_PROVIDER": "tcp", "FI_PROVIDER_PATH": str(plugin.parent)}


def report_of(result: Result) -> dict[str, Any]:
    """What `seqlane run --json` printed."""
    return dict(json.loads(result.stdout))
