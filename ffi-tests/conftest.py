import functools
import shlex

import pytest

from harness.process import run


@pytest.fixture(scope="session")
def build(stage, tmp_path_factory):
    """Compiles a C file as a user would, with the flags that pkg-config gives, or against another header."""

    def pkg_config(*flags):
        return shlex.split(
            run("pkg-config", *flags, "seqlane", env={"PKG_CONFIG_PATH": f"{stage}/lib/pkgconfig"}).stdout
        )

    @functools.cache
    def compile_once(source, header_folder=None):
        program = tmp_path_factory.mktemp("program") / source.stem
        version = f'-DPKG_CONFIG_VERSION="{pkg_config("--modversion")[0]}"'
        flags = ["-std=gnu11", "-O1", "-g", "-pthread", "-Wall", "-Wextra", "-Werror", version]
        headers = [f"-I{header_folder}"] if header_folder else pkg_config("--cflags")
        libraries = [*pkg_config("--libs"), f"-Wl,-rpath,{stage}/lib", "-lm"]
        run("cc", *flags, *headers, "-o", program, source, *libraries)
        return program

    return compile_once
