import re

import pytest

from harness.process import run

COMMANDS = ["run", "compare", "check", "info", "keygen", "lat", "bw", "sim"]
SCRIPTS = [
    "bash-completion/completions/seqlane",
    "zsh/site-functions/_seqlane",
    "fish/vendor_completions.d/seqlane.fish",
]


@pytest.fixture(scope="module")
def share(seqlane, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("odd $prefix")
    run(seqlane, "generate", prefix)
    return prefix / "share"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_man_page_and_the_completions(seqlane, share, command):
    flags = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", run(seqlane, command, "--help").stdout, re.MULTILINE))
    assert "--json" in flags
    page = (share / f"man/man1/seqlane-{command}.1").read_text().replace("\\-", "-")
    scripts = [(share / script).read_text().replace(" -l ", " --") for script in SCRIPTS]
    for text in page, run(seqlane, "completions", "bash").stdout, *scripts:
        assert not {flag for flag in flags if flag not in text}


def test_only_commands_for_users_are_offered(share):
    pages = {page.stem for page in (share / "man/man1").iterdir()}
    assert pages == {"seqlane", *(f"seqlane-{command}" for command in [*COMMANDS, "completions"])}
    complete = 'source "$0"; COMP_WORDS=(seqlane ""); COMP_CWORD=1; _seqlane seqlane "" seqlane; echo "${COMPREPLY[@]}"'
    offered = {word for word in run("bash", "-c", complete, share / SCRIPTS[0]).stdout.split() if word[0] != "-"}
    assert offered == {*COMMANDS, "completions", "help"}


def test_a_prefix_that_cannot_be_written_is_named(seqlane):
    result = run(seqlane, "generate", "/dev/null/prefix", check=False)
    assert result.status == 1
    assert "cannot write under /dev/null/prefix" in result.stderr


def test_a_report_that_cannot_be_written_is_a_failure(seqlane):
    result = run("sh", "-c", '"$0" completions zsh >/dev/full', seqlane, check=False)
    assert result.status == 1
    assert "cannot write the report" in result.stderr
