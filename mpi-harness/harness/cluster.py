"""The `seqlane` command on a testbed, started as a user would start it."""

import shlex
import shutil
from pathlib import Path

from .ofi import MPICH
from .paths import STAGE, open_mpi_tool
from .process import Process, Result
from .testbed import SCRIPT, Testbed


class Cluster:
    """Hosts with a remote shell that passes no variable on, as ssh does not. `folder` is the user's home."""

    def __init__(self, bed: Testbed, folder: Path) -> None:
        self.bed, self.folder, self.seqlane, self.rsh = bed, folder, STAGE / "bin/seqlane", folder / "rsh"
        login = 'env -i HOME="$HOME" PATH="$PATH" TESTBED_INSIDE=1'
        self.write("rsh", f'exec {login} {shlex.quote(str(SCRIPT))} rsh "$@"')
        self.env = {
            "HOME": str(folder),
            "XDG_CONFIG_HOME": str(folder / ".config"),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_plm_rsh_agent": str(self.rsh),
            "PRTE_MCA_plm_ssh_agent": str(self.rsh),
            "OMPI_MCA_oob_tcp_if_include": "mgmt",
            "PRTE_MCA_prte_if_include": "mgmt",
            "OMPI_MCA_rtc": "^hwloc",
            "OMPI_MCA_odls_base_sigkill_timeout": "0",
            # The hosts share their cores.
            "I_MPI_PIN": "0",
        }

    def write(self, name: str, body: str) -> Path:
        """A shell script."""
        (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / name).chmod(0o755)
        return self.folder / name

    def script(self, job: list[object], before: str = "") -> Path:
        return self.write("job", f"{before}\n{shlex.join(map(str, job))}")

    def copy_install(self, without: str = "") -> Path:
        """From now on the command is that of a copy, which lacks the folder `without`."""
        prefix = self.folder / "prefix"
        shutil.copytree(STAGE, prefix, symlinks=True, ignore=shutil.ignore_patterns(without, "share"))
        self.seqlane = prefix / "bin/seqlane"
        return prefix

    def only_on_h1(self, path: Path) -> None:
        """The hosts share their files. So this one is reached by way of an interface that only h1 has."""
        real = path.rename(path.with_name(f"{path.name}.real"))
        self.bed.run("h1", "ip", "link", "add", "marker", "type", "bridge")
        path.symlink_to(f"/proc/sys/net/ipv4/conf/marker/../../../../../..{real}")

    def mpirun(self, *words: object, hosts: str = "h1,h2", launcher: Path | None = None) -> list[object]:
        flags = ["--bind-to", "none", "--mca", "btl_tcp_if_include", "eth0"]
        return [launcher or open_mpi_tool("mpirun"), *flags, "-H", hosts, *words]

    def hydra(self, *words: object, launcher: Path = MPICH / "bin/mpiexec") -> list[object]:
        flags = ["-bootstrap", "rsh", "-bootstrap-exec", self.rsh, "-iface", "mgmt", "-genv", "FI_TCP_IFACE", "eth0"]
        return [launcher, *flags, "-hosts", "h1,h2", "-ppn", 1, *words]

    def start(self, *words: object, **env: str) -> Process:
        return self.bed.start("h1", self.seqlane, *words, env={**self.env, **env}, timeout=80)

    def run(self, *words: object, check: bool = True, **env: str) -> Result:
        with self.start(*words, **env) as job:
            return job.finish(check)
