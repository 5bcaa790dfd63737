"""With a key, `seqlane run` and the provider let nothing cross in plain text, or else end the job and say why."""

import json
import re
import sys

import pytest

from harness import support
from harness.cluster import (
    CONDA_OPEN_MPI,
    INTEL,
    MPICH_OFI,
    OPEN_MPI,
    PYPI_MPICH,
    PYPI_OPEN_MPI,
    Cluster,
    each,
)
from harness.ofi import PROVIDER_PATH

pytestmark = pytest.mark.timeout(120)

MIB = 1 << 20
# What a launcher and the reports may send by TCP.
LAUNCHER_BYTES = 256 << 10
ON_THE_PROVIDER = MPICH_OFI, PYPI_OPEN_MPI, INTEL
# Prints all that crosses the host's interfaces, in hexadecimal, until the file is there.
SNIFFER = """
import os, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.settimeout(0.1)
print("listening", flush=True)
while True:
    try:
        print(tap.recv(65536).hex())
    except TimeoutError:
        if os.path.exists(sys.argv[1]):
            break
"""


@pytest.fixture
def cluster(testbed, stage, tmp_path):
    """Its user has a key in the usual place."""
    cluster = Cluster(testbed(), tmp_path)
    cluster.run("keygen")
    return cluster


@pytest.fixture
def key(cluster):
    return cluster.folder / ".config/seqlane/key"


@each(OPEN_MPI, MPICH_OFI, PYPI_OPEN_MPI, CONDA_OPEN_MPI, PYPI_MPICH, INTEL)
def test_nothing_else_crosses_whatever_the_job_asks_for(cluster, row):
    job = row.job(cluster, "windows")
    if row.way == "provider":
        job[1:1] = ["-genv", "FI_PROVIDER", "tcp", "-genv", "MPIR_CVAR_CH4_NETMOD", "ucx"]
    else:
        job[1:1] = ["--mca", "pml", "ucx", "--mca", "btl", "self,tcp", "--mca", "osc", "ucx"]
        job = [cluster.script(job)]
    meter = support.TcpMeter(cluster.bed)
    result = cluster.run("run", "--json", "--", *job, SEQLANE_LINKS="udp", **row.activated())
    report = json.loads(result.stdout)
    assert (report["carrier"], report["encrypted"], result.stderr.count("passed ")) == ("seqlane", True, 9)
    assert report["bytes_sent"] > 6 * MIB
    assert meter.read() < LAUNCHER_BYTES
    assert "all of it encrypted" in result.stderr


@pytest.mark.parametrize("is_sealed", [True, False], ids=["key", "none"])
def test_the_reports_are_sealed_and_the_key_goes_nowhere(cluster, key, is_sealed):
    done, digits = cluster.folder / "done", key.read_text().strip().partition(":")[2]
    with cluster.bed.start("h1", sys.executable, "-c", SNIFFER, done, root=True) as sniffer:
        sniffer.wait_for("listening")
        env = {} if is_sealed else {"SEQLANE_KEY_FILE": "none"}
        result = cluster.run("run", "--json", "--", *OPEN_MPI.job(cluster, "sizes", 8), **env)
        done.touch()
        crossed = sniffer.finish().stdout
    report = json.loads(result.stdout)
    assert (report["ranks"], report["encrypted"], "encrypted" in result.stderr) == (2, is_sealed, is_sealed)
    assert (b"segments_sent=".hex() in crossed) != is_sealed
    assert not [text for text in (digits, digits.encode().hex()) if text in crossed + result.output]


@each(OPEN_MPI, *ON_THE_PROVIDER)
@pytest.mark.parametrize("is_script", [False, True], ids=["command", "script"])
@pytest.mark.repeat
def test_a_host_without_seqlane_ends_the_job(cluster, row, is_script):
    cluster.only_on_h1(cluster.copy_install() / "lib")
    job = row.job(cluster, "sizes", 8)
    result = cluster.fail_promptly("run", "--", *([cluster.script(job)] if is_script else job), **row.activated())
    assert re.search(r"\bh2\b", result.output)
    assert "sizes 1" not in result.stdout


@each(OPEN_MPI, *ON_THE_PROVIDER)
@pytest.mark.parametrize("hosts", ["h1,h2", pytest.param("h2,h2", marks=pytest.mark.repeat)])
def test_a_host_without_the_key_ends_the_job_even_if_no_rank_has_it(cluster, key, row, hosts):
    cluster.only_on_h1(key)
    result = cluster.fail_promptly("run", "--", *row.job(cluster, "sizes", 8, hosts=hosts), **row.activated())
    assert re.search(r"\bh2\b.*cannot use the key file .*No such file", result.stderr)


@each(*ON_THE_PROVIDER)
@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        ("another", r"(rank 1 on h2 has another key|has another key than rank 1 on h2)"),
        pytest.param("none", r"rank 1 on h2 has no key", marks=pytest.mark.repeat),
        pytest.param("damaged", r"host h2: cannot use the key file .*does not begin", marks=pytest.mark.repeat),
    ],
    ids=["another", "none", "damaged"],
)
def test_the_provider_ends_a_job_whose_keys_differ(cluster, row, theirs, cause):
    """Each host's key is chosen behind the command's back, as under a plain launcher."""
    cluster.run("keygen", cluster.folder / "another")
    (cluster.folder / "damaged").write_text("secret\n")
    (cluster.folder / "damaged").chmod(0o600)
    chosen = theirs if theirs == "none" else cluster.folder / theirs
    *launch, program, size = row.job(cluster, "sizes", 8)
    chooser = cluster.write("chooser", f'[ "$(hostname)" = h1 ] || export SEQLANE_KEY_FILE={chosen}; exec "$@"')
    result = cluster.fail_promptly("run", "--", *launch, chooser, program, size, **row.activated())
    assert re.search(cause, result.stderr)
    assert "sizes 1" not in result.stdout


@pytest.mark.bears_load
def test_the_plain_datagram_endpoint_is_not_offered(cluster):
    def kinds(**env):
        listing = cluster.bed.run("h1", "fi_info", "-p", "seqlane", env={**cluster.env, **PROVIDER_PATH, **env}).stdout
        return set(re.findall(r"type: (\w+)", listing))

    assert kinds() == kinds(SEQLANE_KEY_FILE="/missing") == {"FI_EP_RDM"}
    assert kinds(SEQLANE_KEY_FILE="none") == {"FI_EP_RDM", "FI_EP_DGRAM"}


@each(OPEN_MPI, MPICH_OFI)
@pytest.mark.repeat
def test_compare_says_that_its_baseline_is_plain_text(cluster, row):
    result = cluster.run("compare", "--rounds", 2, "--", *row.job(cluster, "sizes", 8))
    assert "as plain text" in result.stderr
    assert "seqlane's runs were encrypted, and the baseline's were plain text" in result.stdout


@each(MPICH_OFI)
def test_a_script_that_undoes_the_settings_is_not_called_encrypted(cluster, row):
    job = cluster.script(row.job(cluster, "sizes", 8), before="export FI_PROVIDER=tcp")
    result = cluster.run("run", "--json", "--", job, check=False)
    assert (result.status, json.loads(result.stdout)["encrypted"]) == (1, False)
    assert "the job may not have been encrypted" in result.stderr


@pytest.mark.repeat
def test_ranks_that_have_a_key_which_the_command_lacks_are_not_called_absent(cluster, key):
    job = cluster.script(OPEN_MPI.job(cluster, "sizes", 8), before=f"export OMPI_MCA_btl_seqlane_key_file={key}")
    result = cluster.run("run", "--", job, SEQLANE_KEY_FILE="none")
    assert "they and this command do not have the same key" in result.stderr
