"""`lat`, `bw`, `check` and `info` with a key."""

import json
import shutil
from contextlib import ExitStack

import pytest

from harness import keys
from harness.capture import capturing
from harness.paths import ROOT
from harness.process import run
from harness.sweeps import repeats

pytestmark = [pytest.mark.timeout(90), pytest.mark.links("auto")]

# The conversations, the labels in addresses, and the zeros that `check` sends.
PLAIN_TEXT = [b'{"ok":', b'{"seqlane":', b'"h2"', b" on h1", b" on h2", bytes(500)]


def plain_text_in(file):
    return [word for word in PLAIN_TEXT if word in file.read_bytes()]


@pytest.mark.parametrize("words", ["bw -s 1MiB -n 3 --verify", *repeats("lat -n 20", "bw --op get -n 20 --verify")])
def test_a_measurement_and_its_handshake_are_sealed(seqlane, testbed, key_file, tmp_path, words):
    bed = testbed()
    for setting, is_keyed in (key_file, True), ("none", False):
        env, file = {"SEQLANE_KEY_FILE": str(setting)}, tmp_path / f"capture_{is_keyed}"
        command = [seqlane, *words.split(), "-d", "eth0"]
        with capturing(bed, "switch", file), bed.start("h1", *command, env=env, timeout=30) as server:
            server.wait_for("waiting for a client")
            report = json.loads(bed.run("h2", *command, "--json", bed.address("h1"), env=env, timeout=30).stdout)
            assert (", encrypted" in server.finish().stdout) == report["encrypted"] == is_keyed
        assert report["results"][0]["iterations"] > 0
        assert plain_text_in(file) == [] if is_keyed else b'{"seqlane":' in plain_text_in(file)


@pytest.mark.bears_load
@pytest.mark.parametrize(
    ("servers", "clients", "server_says", "client_says"),
    [
        ("key", "other", "has another key", "has another key"),
        ("key", "none", "has no key", "the server has a key, and this end has none"),
        ("none", "key", "the client has a key, and this end has none", "has no key"),
    ],
)
def test_ends_whose_keys_differ_both_say_so(seqlane, testbed, key_file, servers, clients, server_says, client_says):
    bed, command = testbed(), [seqlane, "lat", "-n", 5, "-d", "eth0"]
    files = {"key": key_file, "other": keys.make(key_file.with_name("other")), "none": "none"}
    env = {name: {"SEQLANE_KEY_FILE": str(file)} for name, file in files.items()}
    with bed.start("h1", *command, env=env[servers], timeout=30) as server:
        server.wait_for("waiting for a client")
        result = bed.run("h2", *command, "h1", env=env[clients], timeout=30, check=False)
        assert result.status == 1
        assert client_says in result.stderr
        server.wait_for(server_says)
        # A stranger cannot end the server.
        bed.run("h2", *command, "h1", env=env[servers], timeout=30)
        server.finish()


@pytest.fixture
def homes(tmp_path, key_file):
    """Gives the hosts from h1 on a configuration folder each, with a key that is as the words say."""

    def give(*states):
        for number, state in enumerate(states, 1):
            file = tmp_path / f"h{number}/seqlane/key"
            file.parent.mkdir(parents=True)
            if state == "other":
                keys.make(file)
            elif state != "none":
                shutil.copy(key_file, file)
                file.chmod(0o644 if state == "open" else 0o600)
        return tmp_path

    return give


@pytest.fixture(params=[*repeats("by_shell"), "launched"])
def check(request, seqlane, script):
    def by_shell(bed, folder, env):
        rsh = script("rsh", f'XDG_CONFIG_HOME={folder}/$1 exec {ROOT}/scripts/testbed-rsh "$@"')
        words = ["--rsh", rsh, "--hosts", ",".join(bed.hosts)]
        return bed.run("h1", *command, *words, env={**env, "XDG_CONFIG_HOME": f"{folder}/h1"}, check=False)

    def launched(bed, folder, env):
        # So that the ranks' own connections cross the rail, where the capture is.
        bed.run("switch", "sh", "-c", 'names=$(sed s/10.77.99/10.77.0/ /etc/hosts); echo "$names" >/etc/hosts')
        job = {**env, "HOME": str(folder), "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
        job["SLURM_STEP_NUM_TASKS"] = str(len(bed.hosts))
        with ExitStack() as stack:
            own = [
                {"SLURM_PROCID": str(rank), "XDG_CONFIG_HOME": f"{folder}/{it}"} for rank, it in enumerate(bed.hosts)
            ]
            starts = (bed.start(host, *command, env=job | it) for host, it in zip(bed.hosts, own, strict=True))
            ranks = [stack.enter_context(rank) for rank in starts]
            first, *others = (rank.finish(check=False) for rank in ranks)
        assert not any(rank.status for rank in others)
        return first

    def report(bed, folder):
        result = {"by_shell": by_shell, "launched": launched}[request.param](
            bed, folder, {"SEQLANE_IF_INCLUDE": "eth0"}
        )
        found = json.loads(result.stdout)
        assert result.status == bool(found["faults"])
        return found | {"faults": [it for it in found["faults"] if it["symptom"] not in ("slow", "late")]}

    command = [seqlane, "check", "--json", "-D", 0.01]
    return report


def test_check_names_each_host_whose_key_is_wrong_and_seals_all_it_sends(testbed, homes, check, tmp_path):
    bed, file = testbed(hosts=5), tmp_path / "capture"
    with capturing(bed, "switch", file):
        report = check(bed, homes("same", "none", "same", "other", "open"))
    faults = {fault["hosts"][0]: fault for fault in report["faults"]}
    assert {host: fault["symptom"] for host, fault in faults.items()} == dict.fromkeys(["h2", "h4", "h5"], "key")
    assert "it has no key" in faults["h2"]["what"]
    assert "h4/seqlane/key differs" in faults["h4"]["what"]
    assert "open to all users" in faults["h5"]["what"]
    assert report["encrypted"]
    assert report["seconds"] < 15
    assert [(link["from"], link["udp_link"], link["tcp_link"]) for link in report["links"]] == [
        ("h1", True, True),
        ("h3", True, True),
    ]
    assert all(link["seqlane"]["gbit_per_second"] > 0 for link in report["links"])
    assert plain_text_in(file) == []


@pytest.mark.repeat
def test_check_without_a_key_shows_in_that_capture(testbed, homes, check, tmp_path):
    bed, file = testbed(), tmp_path / "capture"
    with capturing(bed, "switch", file):
        report = check(bed, homes("none", "none"))
    assert not report["faults"]
    assert not report["encrypted"]
    assert bytes(500) in plain_text_in(file)


@pytest.mark.repeat
def test_check_finds_a_key_that_only_another_host_has(testbed, homes, check):
    [fault] = check(testbed(), homes("none", "same"))["faults"]
    assert fault["symptom"] == "key"
    assert "h1" in fault["what"]
    assert "h2" in fault["what"]


@pytest.mark.bears_load
def test_info_names_the_key_file_and_shows_none_of_the_secret(seqlane, tmp_path):
    env = {"XDG_CONFIG_HOME": str(tmp_path), "SEQLANE_IF_INCLUDE": "lo", "PATH": "/nowhere"}
    assert "Encryption\n  off" in run(seqlane, "info", env=env).stdout
    key_file = keys.make(tmp_path / "seqlane/key")
    text, data = (run(seqlane, "info", *flags, env=env).output for flags in ([], ["--json"]))
    assert f"on, with the key in {key_file}" in text
    assert json.loads(data).items() >= {"encrypted": True, "key_file": str(key_file)}.items()

    key_file.chmod(0o644)
    failed = run(seqlane, "info", "--json", env=env, check=False)
    [problem] = [problem for problem in json.loads(failed.stdout)["problems"] if problem["fatal"]]
    assert not [trace for trace in keys.traces(key_file) if trace in (text + data + failed.output).encode()]
    run("sh", "-c", problem["mend"])
    run(seqlane, "info", env=env)
