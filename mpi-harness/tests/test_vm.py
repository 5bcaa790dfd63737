"""What needs Debian's kernel and its drivers. One boot of mpi-harness/vm runs in_vm.sh, and one info_in_vm.sh."""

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
    run(
        harness / "vm",
        harness / "tests" / "in_vm.sh",
        stage / "bin" / "seqlane",
        SIZE,
        COUNT,
        env=env,
        timeout=650,
        root=True,
    )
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


@pytest.fixture(scope="module")
def nic():
    """Of QEMU's NICs only igb has several queues and a hash to set."""
    return "igb" if '"igb"' in run("qemu-system-x86_64", "-device", "help").stdout else "e1000e"


@pytest.fixture(scope="module")
def mends(stage, nic, tmp_path_factory):
    """What `seqlane info` offers for the problems that hold some words, having checked that the mends worked.

    It runs without root or ethtool, for a bridge on a VLAN on a bond of two NICs.
    """
    folder, harness = tmp_path_factory.mktemp("vm"), ROOT / "mpi-harness"
    env = {"VM_OUT": str(folder), "VM_CACHE": str(BUILD / "vm"), "NIC": nic}
    run(harness / "vm", harness / "tests" / "info_in_vm.sh", stage / "bin" / "seqlane", env=env, timeout=650, root=True)
    before, after = (json.loads((folder / f"{name}.json").read_text())["problems"] for name in ("before", "after"))

    def find(words):
        assert not [problem for problem in after if words in problem["what"]]
        return [problem["mend"] for problem in before if words in problem["what"]]

    return find


def test_info_names_a_bond_that_ignores_ports(mends):
    assert mends("ignores ports") == ["sudo ip link set dev bond0 type bond xmit_hash_policy layer3+4"]


def test_info_names_heavy_coalescing(mends):
    assert mends("coalesces interrupts") == ["sudo ethtool -C nic1 rx-usecs 10"]


def test_info_names_nics_that_do_not_hash_ports(mends, nic):
    if nic != "igb":
        assert not mends("does not hash"), "a NIC with one queue needs no hash"
        pytest.skip("NOT TESTED: a NIC with several queues needs QEMU 8 or later")
    assert mends("does not hash") == [f"sudo ethtool -N {name} rx-flow-hash udp4 sdfn" for name in ("nic0", "nic1")]
