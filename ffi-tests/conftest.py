import shlex

import pytest

from harness.process import run


@pytest.fixture(scope="session")
def build(stage, tmp_path_factory):
    """Compiles a C file as a user would, with the flags that pkg-config gives."""
    folder = tmp_path_factory.mktemp("programs")

    def pkg_config(*flags):
        return shlex.split(
            run("pkg-config", *flags, "seqlane", env={"PKG_CONFIG_PATH": f"{stage}/lib/pkgconfig"}).stdout
        )

    def compile_once(source):
        program = folder / source.stem
        if not program.exists():
            version = f'-DPKG_CONFIG_VERSION="{pkg_config("--modversion")[0]}"'
            flags = ["-std=gnu11", "-O1", "-g", "-pthread", "-Wall", "-Wextra", "-Werror", version]
            libraries = [*pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{stage}/lib", "-lm"]
            run("cc", *flags, "-o", program, source, *libraries)
        return program

    return compile_once
