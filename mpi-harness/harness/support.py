"""The MPIs that scripts/get-mpis installs, and how each is made to use the provider."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .ofi import PROVIDER_PATH
from .paths import BUILD, ROOT
from .process import Result, run
from .testbed import SCRIPT, Testbed

MPIS = Path(os.environ.get("SEQLANE_TEST_MPIS", BUILD / "mpis"))
SOURCES = ROOT / "mpi-harness" / "programs"
RSH = ROOT / "scripts" / "testbed-rsh"
ON_PROVIDER = {**PROVIDER_PATH, "FI_PROVIDER": "seqlane", "SEQLANE_STATS": "1", "SEQLANE_IF_EXCLUDE": "mgmt"}


@dataclass(frozen=True)
class Mpi:
    """`name` is its folder, and `banner` a pattern for what `mpiexec --version` prints."""

    name: str
    banner: str
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def prefix(self) -> Path:
        return MPIS / self.name

    @property
    def mpiexec(self) -> Path:
        return self.prefix / "bin" / "mpiexec"

    def build(self, program: str) -> Path:
        """With the system's compiler, since the wrappers want their own."""
        binary, source = BUILD / "support-programs" / self.name / program, SOURCES / f"{program}.c"
        inputs = [source, *SOURCES.glob("*.h"), self.prefix / "include"]
        if not binary.exists() or any(each.stat().st_mtime > binary.stat().st_mtime for each in inputs):
            # The build folder is of whoever started the run.
            run("mkdir", "-p", binary.parent, root=True)
            flags = ["-std=gnu11", "-O2", "-pthread", "-Wall", "-Wextra", "-Werror"]
            library = [f"-L{self.prefix}/lib", f"-Wl,-rpath,{self.prefix}/lib", "-lmpi"]
            run("cc", *flags, "-isystem", self.prefix / "include", "-o", binary, source, *library, root=True)
        return binary

    def run(self, bed: Testbed, program: str | Path, *args: object, hosts: Sequence[str], check: bool = True) -> Result:
        """One rank for each entry of `hosts`, which names each host equally often. A path is run as it is."""
        command = [program if isinstance(program, Path) else self.build(program), *args]
        return run(*self.launcher(Counter(hosts)), *command, env={**bed.env, **self.environment()}, check=check)

    def environment(self) -> dict[str, str]:
        return {**ON_PROVIDER, **self.env}

    def launcher(self, slots: Counter[str]) -> list[object]:
        raise NotImplementedError

    def hydra(self, slots: Counter[str], *remote_shell: object) -> list[object]:
        placement = ["-hosts", ",".join(slots), "-ppn", max(slots.values()), "-n", slots.total()]
        return [SCRIPT, "exec", "h1", self.mpiexec, *remote_shell, "-iface", "mgmt", *placement]


class Mpich(Mpi):
    def launcher(self, slots: Counter[str]) -> list[object]:
        return self.hydra(slots, "-launcher", "rsh", "-launcher-exec", RSH)


class IntelMpi(Mpi):
    def environment(self) -> dict[str, str]:
        """Its activation script sets the first three. The hosts share their cores, so ranks must not be pinned."""
        path, libraries = f"{self.prefix}/bin:{os.environ['PATH']}", f"{self.prefix}/lib"
        activated = {"I_MPI_ROOT": str(self.prefix), "PATH": path, "LD_LIBRARY_PATH": libraries}
        return {**activated, "I_MPI_PIN": "0", **super().environment()}

    def launcher(self, slots: Counter[str]) -> list[object]:
        return self.hydra(slots, "-bootstrap", "rsh", "-bootstrap-exec", RSH)


class OpenMpi(Mpi):
    def environment(self) -> dict[str, str]:
        return {"MPIRUN": str(self.mpiexec), "OMPI_MCA_mpi_yield_when_idle": "1", **super().environment()}

    def launcher(self, slots: Counter[str]) -> list[object]:
        hosts = ",".join(f"{host}:{count}" for host, count in slots.items())
        forwarded = [word for name in ON_PROVIDER for word in ("-x", name)]
        return [SCRIPT, "mpirun", "-H", hosts, "-np", slots.total(), "--oversubscribe", *forwarded]


OFI_NETMOD = {"MPIR_CVAR_CH4_NETMOD": "ofi"}
OFI_COMPONENTS = {
    "pml": "ob1",
    "pml_ob1_max_rdma_per_request": "0",
    "btl": "self,sm,ofi",
    "btl_ofi_mode": "2",
    "osc": "sm,rdma",
    "osc_rdma_acc_use_amo": "0",
}
INTEL = IntelMpi("intel", r"Intel\(R\) MPI Library .* Version 2021\.18")
OPEN_MPI = OpenMpi("openmpi5", r"\(Open MPI\) 5\.0\.", {f"OMPI_MCA_{key}": to for key, to in OFI_COMPONENTS.items()})
ON_THE_PROVIDER = [
    OPEN_MPI,
    Mpich("mpich4.2", r"Version:\s+4\.2\.", OFI_NETMOD),
    Mpich("mpich4.3", r"Version:\s+4\.3\.", OFI_NETMOD),
    Mpich("mpich5", r"Version:\s+5\.0\.", OFI_NETMOD),
    INTEL,
]


def summed(result: Result, counter: str) -> Counter[int]:
    """One counter for each rank, over all its endpoints."""
    sums: Counter[int] = Counter()
    for rank, value in re.findall(rf"seqlane: rank (\d+) on \S+: total:.* {counter}=(\d+)", result.stderr):
        sums[int(rank)] += int(value)
    return sums


class TcpMeter:
    """Counts the bytes of TCP between hosts from now on, on every network: the launcher's too."""

    def __init__(self, bed: Testbed) -> None:
        self._bed = bed
        rules = [
            "add table bridge tally",
            "add chain bridge tally all_tcp { type filter hook forward priority -1; }",
            "flush chain bridge tally all_tcp",
            "add rule bridge tally all_tcp meta l4proto tcp counter",
        ]
        bed.run("switch", "nft", "; ".join(rules))

    def read(self) -> int:
        listing = self._bed.run("switch", "nft", "list table bridge tally").stdout
        return int(re.findall(r" bytes (\d+)", listing)[0])
