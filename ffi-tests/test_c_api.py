"""Runs the cases of programs/*.c: each alone over loopback, and some again under valgrind and under loss."""

import re
from pathlib import Path

import pytest

from harness import user
from harness.paths import ROOT
from harness.process import run
from harness.sweeps import repeats

SOURCES = {source.stem: source for source in sorted((Path(__file__).parent / "programs").glob("*.c"))}
LOOPBACK = {"SEQLANE_IF_INCLUDE": "lo"}
SKIPPED = 77
MARKS = {
    "an_idle_pair_sends_only_keep_alives": pytest.mark.links("auto", "udp"),
    "idle_sleepers_wake_less_than_once_a_second": pytest.mark.bears_load,
    "peers_that_come_and_go_leave_nothing_behind": pytest.mark.bears_load,
}


def cases(program):
    return re.findall(r"^CASE\((\w+)\)", SOURCES[program].read_text(), re.MULTILINE)


def parameters(program, case):
    return pytest.param(program, case, marks=MARKS.get(case, ()))


@pytest.mark.parametrize(("program", "case"), [parameters(each, case) for each in SOURCES for case in cases(each)])
def test_case(build, program, case):
    # Some cases measure the heap, where glibc counts its cache of freed blocks as in use.
    env = {**LOOPBACK, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    result = run(build(SOURCES[program]), case, env=env, timeout=60, check=False)
    if result.status == SKIPPED:
        pytest.skip(result.stdout)
    assert (result.status, result.passed()) == (0, [case]), result.stderr
    if case == "without_a_callback_a_failure_is_logged":
        assert "%s survivor" in result.stderr
        assert "victim" in result.stderr
    elif case == "data_that_a_closing_peer_never_took_is_warned_of":
        assert "closed before it had taken all" in result.stderr
    else:
        assert result.stderr == ""


@pytest.mark.parametrize("program", ["arguments", "messages", "one_sided"])
@pytest.mark.bears_load
def test_valgrind_finds_no_error_or_leak(build, program):
    valgrind = ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes"]
    assert run(*valgrind, build(SOURCES[program]), env=LOOPBACK).passed() == cases(program)


@pytest.mark.parametrize(
    ("program", "provider"),
    [
        *(("messages", "seqlane"), ("messages", "udp"), ("one_sided", "seqlane")),
        pytest.param("waiting", "seqlane", marks=pytest.mark.bears_load),
        *repeats(("one_sided", "udp"), ("waiting", "udp")),
    ],
)
@pytest.mark.links("auto", "udp")
def test_across_a_switch_that_drops_a_tenth(build, testbed, program, provider):
    bed = testbed()
    bed("loss", 10)
    env = {"NAMESPACES": "/run/netns", "SEQLANE_IF_INCLUDE": "eth0,lo", "SEQLANE_PROVIDER": provider}
    # One process has its contexts on both hosts, and may enter them only with this capability.
    command = [*user.keeping("sys_admin"), build(SOURCES[program])]
    assert bed.run("h1", *command, env=env, root=True).passed() == cases(program)
    assert bed.struck("loss") > 100


@pytest.mark.parametrize("program", ["messages", "one_sided"])
@pytest.mark.parametrize("links", ["auto", "tcp"])
@pytest.mark.bears_load
def test_with_a_key(build, key_file, program, links):
    env = {**LOOPBACK, "SEQLANE_KEY_FILE": str(key_file), "SEQLANE_LINKS": links, "SEQLANE_LOG": "info"}
    result = run(build(SOURCES[program]), env=env)
    assert result.passed() == cases(program)
    assert ", encrypted" in result.stderr


def test_every_function_of_the_header_is_called():
    declared = set(re.findall(r"\b(seqlane_\w+)\(", (ROOT / "include" / "seqlane.h").read_text()))
    called = set(re.findall(r"\b(seqlane_\w+)\(", "".join(source.read_text() for source in SOURCES.values())))
    assert declared
    assert declared <= called


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]], ids=["c99", "c++11"])
@pytest.mark.bears_load
def test_the_header_stands_alone(stage, language):
    run("cc", *language, "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", stage / "include" / "seqlane.h")
