"""The C tests of the last release, unchanged and built against its header, on today's library."""

import hashlib
import re
from pathlib import Path

import pytest

from harness.paths import ROOT
from harness.process import run

COMMIT = "c3feb1e"
RELEASED = Path(__file__).with_name("released")
# Each folder of the copy, and where the commit has it.
ORIGINS = {"include": "include", "programs": "ffi-tests/programs"}
DIGEST = "30dca27d6de76babacbe3a6188273e5e5a76eee9680652181062e332ce84a994"
EXCLUDED = {
    # It poses as a later header by setting the word after the struct, and expects a refusal. That word has
    # since become `flags`. A program that gives the struct's true size, as every other case does, is unaffected.
    "options_of_older_and_newer_headers",
}
# These add no call to the other programs', and today's versions of them run in test_c_api.py.
REPEATS = dict.fromkeys(["costs", "pressure"], pytest.mark.repeat)
CASES = [
    pytest.param(source, case, id=f"{source.stem}-{case}", marks=REPEATS.get(source.stem, ()))
    for source in sorted(RELEASED.glob("programs/*.c"))
    for case in re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE)
    if case not in EXCLUDED
]


@pytest.mark.parametrize(("source", "case"), CASES)
@pytest.mark.links("auto", "udp")
def test_case(build, source, case):
    program = build(source, header_folder=RELEASED / "include")
    assert run(program, case, env={"SEQLANE_IF_INCLUDE": "lo"}, timeout=60).passed() == [case]


def test_the_copy_is_the_releases():
    """The digest guards the copy in a checkout that lacks the commit."""
    copy = {
        f"{origin}/{path.name}": path.read_text()
        for folder, origin in ORIGINS.items()
        for path in sorted((RELEASED / folder).iterdir())
    }
    git = ["git", "-C", ROOT]
    listing = run(*git, "ls-tree", "-r", "--name-only", COMMIT, *ORIGINS.values(), check=False, root=True)
    if listing.status == 0:
        assert copy == {
            name: run(*git, "show", f"{COMMIT}:{name}", root=True).stdout for name in listing.stdout.split()
        }
    assert hashlib.sha256("".join(copy.values()).encode()).hexdigest() == DIGEST
