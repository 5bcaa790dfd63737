"""Source ports on a real bond, and under Linux's queueing disciplines. One boot of the guest runs bond_in_vm.sh."""

import json
import re

import pytest

from harness.paths import BUILD, ROOT
from harness.process import run

pytestmark = [pytest.mark.vm, pytest.mark.timeout(660)]

SIZE, COUNT = 1 << 20, 16


@pytest.fixture(scope="module")
def transfer(stage, tmp_path_factory):
    """Gives the sender's counters, and each link's share of the bytes, for a transfer that was verified."""
    out, harness = tmp_path_factory.mktemp("vm"), ROOT / "mpi-harness"
    env = {"VM_OUT": str(out), "VM_CACHE": str(BUILD / "vm")}
    script = harness / "tests" / "bond_in_vm.sh"
    run(harness / "vm", script, stage / "bin" / "seqlane", SIZE, COUNT, env=env, timeout=650, root=True)

    def read(name):
        report, client = json.loads((out / f"{name}.json").read_text()), (out / f"{name}.client").read_text()
        assert "error" not in report, client
        assert [(row["bytes"], row["iterations"]) for row in report["results"]] == [(SIZE, COUNT)]
        counters = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", re.search("total: .*", client)[0])}
        sent = [link["stats64"]["tx"]["bytes"] for link in json.loads((out / f"{name}.links").read_text())]
        return counters, [count / sum(sent) for count in sent]

    return read


@pytest.mark.parametrize("name", ["bond", "fair_bond"])
def test_every_link_of_a_bond_carries_its_share(transfer, name):
    _, shares = transfer(name)
    assert min(shares) > 0.5 / len(shares)


def test_a_fair_queue_brings_no_resends(transfer):
    counters, _ = transfer("fq")
    assert counters["segments_resent"] < counters["segments_sent"] / 100


def test_jitter_is_not_taken_for_loss_or_for_another_link(transfer):
    (calm, _), (lossy, _) = transfer("netem0"), transfer("netem1")
    assert calm["segments_resent"] == calm["ports_added"] == lossy["ports_added"] == 0
    assert 0 < lossy["segments_resent"] < lossy["segments_sent"] / 50
