"""What needs Debian's kernel and its drivers. One boot of mpi-harness/vm runs all of in_vm.sh."""

import json
import re

import pytest

from harness.paths import BUILD, ROOT
from harness.process import run

pytestmark = [pytest.mark.vm, pytest.mark.timeout(660)]

SIZE, COUNT = 100001, 20


@pytest.fixture(scope="module")
def out(stage, tmp_path_factory):
    folder, harness = tmp_path_factory.mktemp("vm"), ROOT / "mpi-harness"
    env = {"VM_OUT": str(folder), "VM_CACHE": str(BUILD / "vm")}
    run(harness / "vm", harness / "tests" / "in_vm.sh", stage / "bin" / "seqlane", SIZE, COUNT, env=env, timeout=650)
    return folder


def verified(out, name, provider, interface):
    """Checks that the server got it all over `interface`. Returns the result's row."""
    report, server = json.loads((out / f"{name}.json").read_text()), (out / f"{name}.server").read_text()
    assert "error" not in report, server
    [row] = report["results"]
    assert (row["bytes"], row["iterations"]) == (SIZE, COUNT)
    assert report["client"]["provider"] == report["server"]["provider"] == provider
    assert int(re.search(rf"rail {interface}\S* .* bytes_received=(\d+)", server)[1]) >= SIZE * COUNT
    return row


def test_own_provider_on_a_nic_driver(out):
    verified(out, "driver", "seqlane", "nic0")


def test_loss_duplicates_and_reordering_on_a_nic_driver(out):
    assert verified(out, "netem", "seqlane", "nic0")["resends"] > 0


def test_verbs_on_soft_roce(out):
    verified(out, "verbs", "verbs", "rxe0")
