"""`seqlane run` never makes a job worse: with a host that lacks seqlane, a script's own MPI, or the user's settings."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import mpi, stats
from harness.cluster import CONDA_OPEN_MPI, INTEL, MPICH_OFI, OPEN_MPI, PYPI_MPICH, PYPI_OPEN_MPI, Cluster, each
from harness.paths import PROGRAMS, open_mpi_tool

pytestmark = pytest.mark.timeout(120)

MIB = 1 << 20


@pytest.fixture
def cluster(testbed, stage, tmp_path):
    return Cluster(testbed(), tmp_path)


def report_of(cluster, *words, **env):
    result = cluster.run("run", "--json", *words, **env)
    return json.loads(result.stdout), result


@each(OPEN_MPI, CONDA_OPEN_MPI)
@pytest.mark.parametrize("is_script", [False, pytest.param(True, marks=pytest.mark.repeat)], ids=["command", "script"])
def test_a_host_without_the_component_talks_tcp(testbed, stage, tmp_path, row, is_script):
    cluster = Cluster(testbed(hosts=3), tmp_path)
    cluster.only_on_h1(cluster.copy_install() / "lib")
    job = row.job(cluster, "windows", "fence", hosts="h1,h2,h3")
    report, result = report_of(cluster, "--", *([cluster.script(job)] if is_script else job))
    assert "passed fence" in result.stderr
    assert (report["carrier"], report["ranks"]) == ("tcp", 1)
    assert "only 1 of its 3 ranks" in result.stderr


@each(MPICH_OFI, PYPI_OPEN_MPI, PYPI_MPICH, INTEL)
def test_a_host_without_the_provider_ends_the_job_and_is_named(cluster, row):
    cluster.only_on_h1(cluster.copy_install() / "lib")
    result = cluster.fail_promptly("run", "--", *row.job(cluster, "sizes", 8), **row.activated())
    assert "host h2 has no libseqlane-fi.so" in result.stderr


@each(MPICH_OFI, PYPI_OPEN_MPI, PYPI_MPICH, INTEL)
@pytest.mark.parametrize("lacking", ["", pytest.param("lib", marks=pytest.mark.repeat)], ids=["all", "lib"])
def test_a_script_ends_at_a_host_without_the_provider(cluster, row, lacking):
    cluster.only_on_h1(cluster.copy_install() / lacking)
    result = cluster.fail_promptly("run", "--", cluster.script(row.job(cluster, "sizes", 8)), **row.activated())
    naming = {PYPI_OPEN_MPI: "is on host: h2", INTEL: "on host h2" if lacking else "@h2] HYD_spawn"}
    assert naming.get(row, "RUNNING AT h2") in result.output


@each(MPICH_OFI, PYPI_MPICH, INTEL)
def test_a_scripts_abort_keeps_its_status(cluster, row):
    job = row.job(cluster, "abort", 42)
    assert cluster.run("run", "--", cluster.script(job), check=False, **row.activated()).status == 42


@each(MPICH_OFI, PYPI_MPICH)
@pytest.mark.repeat
def test_a_scripts_own_choices_hold_at_an_abort(cluster, row):
    def status(before):
        script = cluster.script(row.job(cluster, "abort", 42), before)
        return cluster.run("run", "--", script, check=False, **row.activated()).status

    assert status("export FI_PROVIDER=tcp") == 42
    assert status("ulimit -c 0; export MPIR_CVAR_COREDUMP_ON_ABORT=1") not in (0, 42)


@each(INTEL)
def test_a_script_may_activate_intel_mpi(cluster, row):
    prefix = row.launcher.parents[1]
    activate = f"CONDA_PREFIX={prefix} PATH={prefix}/bin:$PATH; . {prefix}/etc/conda/activate.d/mpivars.activate.sh"
    job = row.job(cluster, "sizes", 8, MIB)
    report, result = report_of(cluster, "--", cluster.script(job, activate))
    assert (report["carrier"], report["ranks"], "sizes 2" in result.stderr) == ("seqlane", 2, True)
    for name in "FI_PROVIDER", "I_MPI_OFI_PROVIDER":
        report, result = report_of(cluster, "--", cluster.script(job, f"{activate}; export {name}=tcp"))
        assert (report["carrier"], "sizes 2" in result.stderr) == ("unknown", True)
    # Likewise where it was activated beforehand.
    script = cluster.script(job, "export FI_PROVIDER=tcp")
    assert "sizes 2" in cluster.run("run", "--", script, FI_PROVIDER_PATH=f"{prefix}/lib", **row.activated()).stdout


@each(MPICH_OFI, INTEL)
@pytest.mark.parametrize("flags", [["-envnone"], ["-envlist", "PATH,HOME"], ["-genvnone"]], ids=lambda it: it[0])
@pytest.mark.repeat
def test_flags_that_drop_variables_keep_ours(cluster, row, flags):
    job = row.job(cluster, "sizes", 8)
    job[-2:-2] = flags if flags == ["-genvnone"] else ["-n", 2, *flags]
    assert report_of(cluster, "--", *job, **row.activated())[0]["carrier"] == "seqlane"


@each(MPICH_OFI)
@pytest.mark.repeat
def test_a_wrapper_may_choose_another_mpi(cluster, row):
    job = ["mpiexec", *row.job(cluster, "sizes", 8)[1:]]
    report, _ = report_of(cluster, "--", "env", f"PATH={row.activated()['PATH']}", *job)
    assert (report["mpi"], report["carrier"]) == (None, "seqlane")


@each(OPEN_MPI, MPICH_OFI, PYPI_OPEN_MPI, INTEL)
@pytest.mark.repeat
def test_an_empty_variable_beats_the_file_on_every_host(cluster, row):
    (cluster.folder / ".config/seqlane").mkdir(parents=True)
    (cluster.folder / ".config/seqlane/settings.toml").write_text("stats = true\n")
    job = row.job(cluster, "sizes", 8)
    assert len(stats.totals(cluster.run("run", "--", *job, **row.activated()))) == 2
    report, result = report_of(cluster, "--", *job, SEQLANE_STATS="", **row.activated())
    assert (report["carrier"], ": total: " in result.stderr) == ("seqlane", False)


@each(MPICH_OFI, PYPI_OPEN_MPI, INTEL)
@pytest.mark.repeat
def test_a_provider_that_cannot_start_ends_the_job_and_names_the_host(cluster, row):
    cluster.bed.run("h1", "ip", "link", "add", "only1", "link", "eth0", "up", "type", "macvlan")
    cluster.bed.run("h1", "ip", "addr", "add", "10.78.0.1/24", "dev", "only1")
    job = cluster.script(row.job(cluster, "sizes", 8))
    result = cluster.fail_promptly("run", "--", job, SEQLANE_IF_INCLUDE="only1", **row.activated())
    assert "cannot start on host h2: if_include = only1 matches nothing" in result.stderr


@each(OPEN_MPI)
@pytest.mark.repeat
def test_require_ends_a_job_at_a_host_without_the_component(cluster, row):
    job = row.job(cluster, "sizes", 8)
    assert "seqlane carried" in cluster.run("run", "--require", "--", *job).stderr
    cluster.only_on_h1(cluster.copy_install() / "lib")
    result = cluster.fail_promptly("run", "--require", "--", *job)
    assert {"h2", "seqlane"} <= {
        line.split()[-1] for line in result.stderr.splitlines() if ":  " in line or "Component:" in line
    }


@each(OPEN_MPI, MPICH_OFI, CONDA_OPEN_MPI, PYPI_MPICH, INTEL)
def test_a_script_may_choose_another_mpi_than_the_one_on_path(cluster, row):
    job = cluster.script(row.job(cluster, "sizes", 8, MIB), before=f"PATH={row.launcher.parent}:$PATH")
    on_path = cluster.folder / "on_path"
    on_path.mkdir()
    other = "HYDRA build details: Version: 4.3.2" if row.way == "component" else "mpirun (Open MPI) 5.0.8"
    cluster.write("on_path/mpirun", f"echo '{other}'")
    report, result = report_of(cluster, "--", job, PATH=f"{on_path}:{os.environ['PATH']}")
    assert report.items() >= {"mpi": None, "plugin": None, "carrier": "seqlane", "ranks": 2, "hosts": 2}.items()
    assert report["bytes_sent"] >= MIB
    assert result.stderr.splitlines()[0] == "sizes 2"
    assert [line[:24] for line in result.stderr.splitlines()[1:]] == ["seqlane: seqlane carried"]


@each(OPEN_MPI, CONDA_OPEN_MPI)
@pytest.mark.repeat
def test_a_scripts_own_flags_lead_neither_to_mtl_ofi_nor_to_btl_ofi(cluster, row):
    flags = ["--mca", "pml", "^ucx", "--mca", "btl", "^openib", "-x", "HOME"]
    launcher, *rest = row.job(cluster, "matched")
    report, result = report_of(cluster, "--", cluster.script([launcher, *flags, *rest]), SEQLANE_STATS="1")
    assert "passed strided_mrecv" in result.stderr
    assert (report["carrier"], result.stderr.count(": total: ")) == ("seqlane", 2)


@each(PYPI_OPEN_MPI)
def test_a_script_that_chooses_an_open_mpi_without_dlopen_needs_the_flag(cluster, row):
    job = cluster.script(row.job(cluster, "matched"))
    report, result = report_of(cluster, "--", job)
    assert "passed strided_mrecv" in result.stderr
    assert report["carrier"] == "unknown"
    assert "name that with --mpi" in result.stderr
    for words, env in (["--mpi", row.launcher.parents[1]], {}), ([], row.activated()):
        report, result = report_of(cluster, *words, "--", job, **env)
        assert "passed strided_mrecv" in result.stderr
        assert (report["carrier"], report["ranks"]) == ("seqlane", 2)
    # What is set for that one does no harm to another.
    other = cluster.script(OPEN_MPI.job(cluster, "windows"))
    assert report_of(cluster, "--", other, **row.activated())[0]["carrier"] == "seqlane"


@each(OPEN_MPI, MPICH_OFI, PYPI_OPEN_MPI, CONDA_OPEN_MPI, PYPI_MPICH)
def test_spawned_processes_get_the_settings(cluster, row):
    """Open MPI 5.0's launcher fails at random if a spawn spans hosts. There the parent is on the child's host."""
    is_on_one_host = row == CONDA_OPEN_MPI or (row == OPEN_MPI and mpi.series() == "5.0")
    job = row.job(cluster, "spawn", "h2", 1, hosts="h2:2" if is_on_one_host else "h1,h2:2")
    job[1:1] = ["-n", 1]
    report, result = report_of(cluster, "--", *job, SEQLANE_STATS="1", SEQLANE_PORT_RANGE="7100-7101")
    assert "children 1" in result.stderr
    assert (report["carrier"], report["ranks"], report["hosts"]) == ("seqlane", 2, 2 - is_on_one_host)
    assert len(re.findall(r"rail eth0 10\.77\.0\.\d:710[01]:", result.stderr)) == 2


@each(PYPI_OPEN_MPI)
@pytest.mark.parametrize(
    ("program", "cases"), [("semantics", 9), ("matched", 1), ("windows", 9), ("window_atomics", 3), ("collectives", 5)]
)
def test_an_open_mpi_without_dlopen_keeps_mpis_rules(cluster, row, program, cases):
    cluster.bed("loss", 1)
    job = row.job(cluster, program, hosts="h1:3,h2")
    result = cluster.run("run", "--", *job, OMPI_MCA_mpi_yield_when_idle="1")
    assert len(result.passed()) == cases
    assert "through the libfabric provider: seqlane carried" in result.stderr


@each(PYPI_OPEN_MPI)
def test_ranks_of_one_host_share_memory_without_dlopen(cluster, row):
    report, _ = report_of(cluster, "--", *row.job(cluster, "sizes", 8, 4 * MIB, hosts="h1:2"))
    assert (report["carrier"], report["ranks"], report["bytes_sent"]) == ("nothing", 2, 0)


@each(OPEN_MPI, PYPI_OPEN_MPI)
@pytest.mark.parametrize(
    "line", ["btl_tcp_if_include = eth0", pytest.param("btl_tcp_if_exclude=lo,mg", marks=pytest.mark.repeat)]
)
def test_the_users_file_of_parameters_is_obeyed(cluster, row, line):
    (cluster.folder / ".openmpi").mkdir()
    (cluster.folder / ".openmpi/mca-params.conf").write_text(
        f"# Mine.\n{line}\nbtl = self,tcp\nbtl_seqlane_stats = 1\n"
    )
    job = [
        word
        for word in row.job(cluster, "sizes", MIB, hosts="h1:2")
        if word not in ("--mca", "btl_tcp_if_include", "eth0")
    ]
    report, result = report_of(cluster, "--", *job)
    # That list has no shared memory.
    assert report["bytes_sent"] >= MIB
    assert {line.split(": rail ")[1].split()[0] for line in result.stderr.splitlines() if ": rail " in line} == {"eth0"}


@each(OPEN_MPI, PYPI_OPEN_MPI)
@pytest.mark.repeat
def test_a_settings_file_in_a_folder_of_the_users_choice_holds_on_every_host(cluster, row):
    (cluster.folder / "moved/seqlane").mkdir(parents=True)
    (cluster.folder / "moved/seqlane/settings.toml").write_text('stats = true\nif_include = "mgmt"\n')
    result = cluster.run("run", "--", *row.job(cluster, "sizes", 8), XDG_CONFIG_HOME=str(cluster.folder / "moved"))
    assert [list(stats.rails(result, rank)) for rank in (0, 1)] == [["mgmt"]] * 2


@pytest.mark.parametrize("where", ["variable", pytest.param("script", marks=pytest.mark.repeat)])
def test_the_users_own_components_are_still_found(cluster, where):
    if mpi.series() != "4.1":
        pytest.skip("NOT TESTED: only Open MPI 4.1 keeps its own components in files, which can be copied")
    listing = cluster.bed.run("h1", open_mpi_tool("ompi_info"), "--parsable", "--path", "pkglibdir").stdout
    own = shutil.copytree(Path(listing.strip().split(":", 2)[2]), cluster.folder / "components")
    name, job = "OMPI_MCA_mca_base_component_path", cluster.mpirun(PROGRAMS / "sizes", 8)
    if where == "script":
        words, env = [cluster.script(job, before=f"export {name}={own}:${name}")], {}
    else:
        words, env = job, {name: str(own)}
    report, result = report_of(cluster, "--", *words, LD_DEBUG="files", **env)
    assert report["carrier"] == "seqlane"
    assert f"file={own}/mca_pml_ob1.so" in result.stderr


@each(OPEN_MPI, MPICH_OFI, PYPI_OPEN_MPI, INTEL)
@pytest.mark.repeat
def test_compare_takes_the_mpis_default_as_its_baseline(cluster, row):
    job = row.job(cluster, "sizes", 8, MIB)
    activation = {"FI_PROVIDER_PATH": f"{row.launcher.parents[1]}/lib"} if row.name == "intel" else {}
    words = ["compare", "--baseline", "default", "--rounds", 2, "--", *job]
    text = cluster.run(*words, **mpi.COMPONENT_PATH, **row.activated(), **activation).stdout
    assert "The baseline is the MPI's default" in text
    assert "Speed-up" in text


@each(OPEN_MPI, MPICH_OFI, PYPI_OPEN_MPI, CONDA_OPEN_MPI, PYPI_MPICH, INTEL)
@pytest.mark.parametrize("variable", ["CONDA_PREFIX", "VIRTUAL_ENV"])
@pytest.mark.repeat
def test_info_lists_the_mpi_of_an_environment_and_its_way(cluster, row, variable):
    prefix = row.launcher.parents[1]
    found = json.loads(cluster.run("info", "--json", **{variable: str(prefix)}).stdout)["mpis"]
    assert row.way in [it["way"] for it in found if Path(it["launcher"]).resolve().parents[1] == prefix.resolve()]
