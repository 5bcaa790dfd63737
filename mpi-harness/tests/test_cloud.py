"""What docs/cloud.md says, behind a firewall on each host that admits only what it lists, and answers to its own."""

import pytest

from harness import stats, support
from harness.python_jobs import PROGRAMS, Environment, report_of

pytestmark = pytest.mark.support

SIZE = 3_000_000
SEQLANE_PORTS, LAUNCHER_PORTS, REPORT_PORT = "20000-20063", "21000-21063", 21100
ROWS = {"system": "openmpi", "openmpi5": "openmpi", "pypi-mpich": "mpich", "intel": "intel"}
LAUNCHERS = {
    "system": {"OMPI_MCA_oob_tcp_dynamic_ipv4_ports": LAUNCHER_PORTS},
    "openmpi5": {"PRTE_MCA_oob_tcp_dynamic_ipv4_ports": LAUNCHER_PORTS},
    "pypi-mpich": {"MPIEXEC_PORT_RANGE": LAUNCHER_PORTS.replace("-", ":")},
    "intel": {"I_MPI_PORT_RANGE": LAUNCHER_PORTS.replace("-", ":")},
}


def admit_only(bed, *rules):
    chain = "add table inet group; add chain inet group in { type filter hook input priority 0; policy drop; }"
    rules = ["iifname lo", "ct state established", *rules]
    for host in bed.hosts:
        bed.run(host, "nft", "; ".join([chain, *(f"add rule inet group in {rule} accept" for rule in rules)]))


@pytest.fixture(params=ROWS)
def row(request):
    if not (support.MPIS / request.param).exists():
        pytest.skip(f"NOT TESTED: {request.param} is not in {support.MPIS}; `make test-support` installs it")
    return request.param


@pytest.fixture
def job(row, stage, tmp_path):
    def run(bed, *options, **variables):
        environment = Environment(support.MPIS / row, ROWS[row], bed, tmp_path)
        command = environment.mpiexec(environment.prefix / "bin/python", PROGRAMS / "exchange.py", SIZE)
        result = environment.shell(stage / "bin/seqlane", "run", "--json", *options, "--", *command, **variables)
        assert result.stderr.count("passed exchange") == 2
        assert report_of(result)["carrier"] == "seqlane"
        assert report_of(result)["bytes_sent"] >= 6 * SIZE
        return result

    return run


def test_a_group_that_was_made_for_tcp_costs_at_most_a_warning(job, testbed):
    bed = testbed()
    # A packet that a host sends opens the way for answers, so two peers that both send may get through all the same.
    admit_only(bed, "meta l4proto tcp")
    result = job(bed)
    assert all("goes on over TCP" in line for line in result.stderr.splitlines() if line.startswith("seqlane: rank"))


def test_three_rules_are_enough(job, row, testbed, tmp_path):
    bed, settings = testbed(), tmp_path / ".config/seqlane/settings.toml"
    settings.parent.mkdir(parents=True)
    settings.write_text(f'port_range = "{SEQLANE_PORTS}"\n')
    admit_only(bed, f"udp dport {SEQLANE_PORTS}", f"tcp dport {{ {SEQLANE_PORTS}, {LAUNCHER_PORTS}, {REPORT_PORT} }}")
    result = job(bed, "--report-port", REPORT_PORT, **LAUNCHERS[row])
    assert not [line for line in stats.warnings(result) if line.startswith("seqlane: rank")]
    assert 0 < report_of(result)["tcp_bytes_sent"] < report_of(result)["bytes_sent"]


@pytest.mark.parametrize("row", ["system", "pypi-mpich"], indirect=True)
def test_a_path_that_is_narrower_than_the_hosts_is_survived(job, testbed):
    bed = testbed(mtu=9001)
    bed("narrow", 1500)
    job(bed)
    assert bed.struck("narrow") > 0
