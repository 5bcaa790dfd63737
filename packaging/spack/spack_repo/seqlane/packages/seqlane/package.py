# Spack's recipes take their whole vocabulary from one star import.
# ruff: noqa: F403, F405
from pathlib import Path

from spack.package import *
from spack_repo.builtin.build_systems.makefile import MakefilePackage


class Seqlane(MakefilePackage):
    """An MPI transport for plain Ethernet: a libfabric provider, an Open MPI component and a C library."""

    # The checkout that holds this recipe.
    git = Path(__file__).resolve().parents[6].as_uri()

    license("MIT")

    version("main", branch="main")

    variant("btl", default=False, description="Build the component, for an external Open MPI with internal headers")

    depends_on("c", type="build")
    depends_on("rust@1.88:", type="build")
    depends_on("llvm+clang", type="build")
    depends_on("pkgconfig", type="build")
    depends_on("libfabric", type=("build", "link"))
    depends_on("openmpi@4.1,5.0", when="+btl")

    requires("platform=linux")

    def make_variables(self):
        mpicc = self.spec["openmpi"].prefix.bin.mpicc if self.spec.satisfies("+btl") else ""
        return [f"PREFIX={self.prefix}", f"MPICC={mpicc}", "MCA_DIR="]

    @property
    def build_targets(self):
        return ["all", *self.make_variables()]

    @property
    def install_targets(self):
        return ["install", *self.make_variables()]

    def setup_build_environment(self, env):
        # bindgen calls libclang itself, and so bypasses Spack's compiler wrapper.
        env.set("LIBCLANG_PATH", self.spec["llvm"].prefix.lib)
        env.prepend_path("CPATH", self.spec["libfabric"].prefix.include)

    def setup_run_environment(self, env):
        env.prepend_path("FI_PROVIDER_PATH", self.prefix.lib.libfabric)
        if self.spec.satisfies("+btl"):
            env.set("OMPI_MCA_mca_base_component_path", f"{self.prefix.lib.openmpi}:SYSTEM_DEFAULT")

    def check(self):
        """`make test` installs system packages, so this only starts the command."""
        Executable(join_path(self.stage.source_path, "build", "stage", "bin", "seqlane"))("--version")
