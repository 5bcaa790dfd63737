"""Holds openmpi/abi against Open MPI's real headers. It turns our declarations into assertions, and compiles those."""

import os
import re
import shutil
from pathlib import Path

import pytest

from harness import mpi
from harness.paths import ROOT
from harness.process import run

pytestmark = [pytest.mark.bears_load, pytest.mark.short]

ABI = ROOT / "openmpi/abi"
HEADERS = """
    ompi_config.h mpi.h ompi/group/group.h ompi/info/info.h ompi/mca/osc/base/base.h ompi/proc/proc.h
    ompi/runtime/mpiruntime.h ompi/runtime/params.h ompi/win/win.h opal/class/opal_bitmap.h opal/class/opal_hash_table.h
    opal/datatype/opal_convertor.h opal/mca/base/mca_base_pvar.h opal/mca/btl/base/base.h opal/runtime/opal_progress.h
    ompi/mca/coll/base/base.h ompi/mca/pml/base/base.h opal/util/argv.h opal/util/info.h
"""
PRELUDE = """
#if OMPI_MAJOR_VERSION == 4
#include "opal/mca/pmix/pmix.h"
#else
#include "ompi/mca/part/base/base.h"
#include "opal/mca/accelerator/accelerator.h"
#include "opal/mca/pmix/pmix-internal.h"
#endif
#define MEMBER(type, name) (((type *)0)->name)
#define HOLDS(...) _Static_assert(__VA_ARGS__, #__VA_ARGS__);
#define SAME_TYPE(...) HOLDS(__builtin_types_compatible_p(__VA_ARGS__))
"""
# Open MPI 5 and later do not install these two, which their other headers include.
MISSING = {
    "threads": "",
    "mutex": "#include <pthread.h>\ntypedef pthread_mutex_t opal_thread_internal_mutex_t;\n"
    "typedef pthread_cond_t opal_thread_internal_cond_t;\n"
    + "".join(f"int opal_thread_internal_mutex_{verb}(pthread_mutex_t *);\n" for verb in ("lock", "trylock", "unlock")),
}
# What a build may choose, and must make no difference.
OPTIONS = ["OPAL_CUDA_SUPPORT", "OPAL_CUDA_GDR_SUPPORT", "OPAL_ENABLE_HETEROGENEOUS_SUPPORT"]
OPEN_ENDED = "/* And more. */"


def top_level(text):
    """Splits at the semicolons that are not inside braces."""
    return [part.strip() for part in re.findall(r"((?:[^{};]|\{(?:[^{}]|\{[^{}]*\})*\})+);", text)]


def members(body, prefix=""):
    """Each named member, and whether it is a function."""
    for member in top_level(body):
        if nested := re.fullmatch(r"union \{(.*)\} (\w+)", member, re.DOTALL):
            yield from members(nested[1], f"{nested[2]}.")
        elif function := re.search(r"\(\*(\w+)\)\(", member):
            yield prefix + function[1], True
        elif not (name := re.search(r"(\w+)(\[\w+\])?$", member)[1]).startswith("unused"):
            yield prefix + name, member.split()[0].endswith("_fn_t")


def check_struct(kind, body, name):
    ours, real = f"ours_{name}", name.removesuffix("_end")
    yield f"typedef {kind} {{{body.replace('OPEN_ENDED', '')}}} {ours};"
    start = f"sizeof({real}) - sizeof({ours})" if real != name else 0
    relation = "<=" if "OPEN_ENDED" in body or start else ">=" if "unused_room" in body else "=="
    yield f"HOLDS(sizeof({ours}) {relation} sizeof({real}))"
    for member, is_function in members(body):
        yield f"HOLDS({start} + offsetof({ours}, {member}) == offsetof({real}, {member}))"
        if is_function:
            yield f"SAME_TYPE(__typeof__(MEMBER({ours}, {member})), __typeof__(MEMBER({real}, {member})))"
        elif (real, member) != ("opal_value_t", "data"):
            yield f"HOLDS(sizeof MEMBER({ours}, {member}) == sizeof MEMBER({real}, {member}))"


def check_section(text):
    text = re.sub(r"/\*.*?\*/", "", text.replace(OPEN_ENDED, "OPEN_ENDED"), flags=re.DOTALL)
    for name, value in re.findall(r'^#define (\w+) (".*")', text, re.MULTILINE):
        yield f"HOLDS(!__builtin_strcmp({name}, {value}))"
    for declaration in top_level(re.sub(r"^#.*", "", text, flags=re.MULTILINE)):
        parts = re.fullmatch(r"(?:typedef )?(struct|union|enum) (\w+ )?\{(.*)\} ?(\w*)", declaration, re.DOTALL)
        if not parts:
            # C allows a typedef to be repeated only with the same type.
            assert declaration.startswith("typedef ")
            yield f"{declaration};"
        elif parts[1] == "enum":
            yield from (f"HOLDS({constant.replace('=', '==')})" for constant in parts[3].split(",") if constant.strip())
            if parts[4]:
                yield f"HOLDS(sizeof({parts[4]}) == sizeof(int))"
        else:
            yield from check_struct(parts[1], parts[3], parts[4] or parts[2].strip())


def assertions(abi, series):
    for header in "base.h", "btl.h", "datatype.h", "mpi.h", "pmix.h":
        _, *sections = re.split(r"/\* ---- (.*) ---- \*/", (abi / header).read_text())
        for heading, text in zip(sections[::2], sections[1::2], strict=True):
            if series in heading:
                yield from check_section(text)
    symbols = re.findall(r"^SYMBOL\((\d), (\w+), (\w+),(.*?)\)$", (abi / "symbols.h").read_text(), re.M | re.DOTALL)
    for first, last, name, kind in symbols:
        if first <= series[0] <= last:
            # In place of `volatile` or `_Atomic`, which the comparison would mind.
            real = f"+{name}" if name == "ompi_mpi_state" else name
            yield f"SAME_TYPE(__typeof__({real}), {kind})"


def compile_against_real_headers(folder, options=(), abi=ABI):
    """Returns the compiler's complaints."""
    root = Path(os.environ.get("SEQLANE_TEST_HEADERS") or "/")
    includes = [*root.glob("usr/lib/*/openmpi/include"), *root.glob("usr/lib/*/pmix2/include")]
    config = includes and includes[0] / "openmpi/opal_config.h"
    series = mpi.series()
    if not config or not re.search(rf"#define OPAL_MAJOR_VERSION {series[0]}\b", config.read_text()):
        pytest.skip(f"NOT TESTED: {root} has no Debian package with the headers of Open MPI {series}")
    built = config.read_text()
    for option in options:
        built, found = re.subn(rf"#define {option} 0", f"#define {option} 1", built)
        assert found
    (folder / "opal_config.h").write_text(built)
    stand_ins = folder / "opal/mca/threads/pthreads"
    stand_ins.mkdir(parents=True)
    for name, text in MISSING.items():
        (stand_ins / f"threads_pthreads_{name}.h").write_text(text)
    source = [f'#include "{header}"' for header in ["opal_config.h", *HEADERS.split()]]
    source += [PRELUDE, *(re.sub(r"_v\d\b", "", line) for line in assertions(abi, series))]
    assert len(source) > 400
    (folder / "abi.c").write_text("\n".join(source))
    search = [f"-isystem{path}" for path in (folder, *includes, includes[0] / "openmpi")]
    result = run("cc", "-fsyntax-only", *search, folder / "abi.c", check=False)
    return result.stderr if result.status else ""


@pytest.mark.parametrize("options", [[], OPTIONS], ids=["plain", "with_options"])
def test_declarations_match(tmp_path, options):
    complaints = compile_against_real_headers(tmp_path, options)
    assert not complaints, complaints


def test_each_kind_of_mistake_is_caught(tmp_path):
    abi = Path(shutil.copytree(ABI, tmp_path / "abi"))
    mistakes = {
        "MCA_BTL_FLAGS_GET": ("btl.h", "MCA_BTL_FLAGS_GET = 0x4", "MCA_BTL_FLAGS_GET = 0x2"),
        "des_flags": ("btl.h", "unused_by_us[2]", "unused_by_us[1]"),
        "btl_finalize": ("btl.h", "int (*btl_finalize)", "void (*btl_finalize)"),
        "sizeof(ours_mca_base_pvar_t)": ("base.h", "opal_list_t unused_handles;", ""),
        "opal_argv_split": ("symbols.h", "char **(const char *, int)", "char **(const char *)"),
    }
    for header, right, wrong in mistakes.values():
        (abi / header).write_text((abi / header).read_text().replace(right, wrong))
    failed = "".join(re.findall("static assertion failed.*", compile_against_real_headers(tmp_path, abi=abi)))
    assert [name for name in mistakes if name not in failed] == []
