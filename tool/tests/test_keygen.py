import json
import re
import stat

import pytest

from harness.process import run

pytestmark = pytest.mark.bears_load


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_usual_key_is_private_in_use_and_never_overwritten(seqlane, tmp_path):
    env, key = {"XDG_CONFIG_HOME": str(tmp_path / "new")}, tmp_path / "new" / "seqlane" / "key"
    result = run("sh", "-c", 'umask 0; "$0" keygen', seqlane, env=env)
    text = key.read_text()
    assert re.fullmatch(r"seqlane-key-v1:[0-9a-f]{64}\n", text)
    assert (mode(key), mode(key.parent)) == (0o600, 0o700)
    assert str(key) in result.stdout
    assert "is encrypted" in result.stdout
    assert text[15:31] not in result.stdout + result.stderr

    again = run(seqlane, "keygen", env=env, check=False)
    assert (again.status, key.read_text()) == (1, text)
    assert "exists" in again.stderr


def test_a_key_elsewhere_is_new_and_not_yet_in_use(seqlane, tmp_path):
    keys = [tmp_path / "one", tmp_path / "a folder" / "%s two"]
    for key in keys:
        assert json.loads(run(seqlane, "keygen", "--json", key).stdout) == {"key_file": str(key), "in_use": False}
    assert keys[0].read_text() != keys[1].read_text()


def test_a_link_is_not_followed_and_a_bad_place_is_named(seqlane, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    (tmp_path / "file").touch()
    assert "exists" in run(seqlane, "keygen", tmp_path / "link", check=False).stderr
    assert not (tmp_path / "target").exists()
    assert "cannot write" in run(seqlane, "keygen", tmp_path / "file" / "key", check=False).stderr
