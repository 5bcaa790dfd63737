"""Fills the wheel with what `make all` builds, or with the finished tree that SEQLANE_WHEEL_TREE names."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Open MPI and libfabric search lib/openmpi and lib/libfabric of their own prefix, which may be ours.
# In lib/seqlane the plug-ins reach only a job that `seqlane run` starts.
PLUGINS = ("lib/openmpi/", "lib/libfabric/")


class StageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise OSError("seqlane runs only on Linux")
        self._scratch = tempfile.TemporaryDirectory()
        tree = Path(os.environ.get("SEQLANE_WHEEL_TREE") or self._build())
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
        files = {str(file.relative_to(tree)): file for file in sorted(tree.rglob("*")) if file.is_file()}

        # A wheel holds no symbolic link, and does not know where it will be installed.
        _, *description = files["lib/pkgconfig/seqlane.pc"].read_text().splitlines(keepends=True)
        for name, text in {
            "lib/libseqlane.so": "INPUT(libseqlane.so.0)\n",
            "lib/pkgconfig/seqlane.pc": "".join(["prefix=${pcfiledir}/../..\n", *description]),
        }.items():
            files[name] = Path(self._scratch.name, Path(name).name)
            files[name].write_text(text)

        build_data["shared_scripts"] = {str(files.pop("bin/seqlane")): "seqlane"}
        build_data["shared_data"] = {
            str(file): name.replace("lib/", "lib/seqlane/", 1) if name.startswith(PLUGINS) else name
            for name, file in files.items()
        }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _build(self) -> Path:
        subprocess.run(["make", "all", f"BUILD={self._scratch.name}"], cwd=self.root, check=True)
        return Path(self._scratch.name, "stage")
