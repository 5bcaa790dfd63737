"""examples/kv.c, and the program in docs/c-api.md."""

import re

import pytest

from harness.paths import ROOT
from harness.process import run
from harness.sweeps import repeats

KV = ROOT / "examples" / "kv.c"


@pytest.mark.parametrize("keys", ["zipf", *repeats("uniform")])
def test_36_clients_and_7_servers_at_one_percent_loss(build, testbed, tmp_path, keys):
    kv, addresses, env = build(KV), tmp_path / "addresses", {"SEQLANE_IF_INCLUDE": "eth0"}
    bed = testbed()
    bed("loss", 1)
    with bed.start("h1", kv, "servers", addresses, 7, env=env) as servers:
        servers.wait_for("ready")
        figures = bed.run("h2", kv, "clients", addresses, 36, 1000, keys, env=env).figures()
        assert servers.finish().stderr == ""
    assert figures["operations"] == 36_000
    # Half of the operations take the median or longer, and each client has up to 4 in flight.
    assert 0 < figures["p50_us"] * 1e-6 * figures["operations_per_second"] / 2 <= 36 * 4
    assert figures["p50_us"] < figures["p99_us"] < figures["p99.9_us"]
    assert bed.struck("loss") > 100


def test_the_program_in_the_docs_runs(build, tmp_path):
    source = tmp_path / "hello.c"
    source.write_text(re.search(r"```c\n(.*?)```", (ROOT / "docs" / "c-api.md").read_text(), re.DOTALL)[1])
    assert run(build(source), env={"SEQLANE_IF_INCLUDE": "lo"}, timeout=30).stdout == "tag 1: hello\n"
