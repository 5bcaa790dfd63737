"""libfabric's own tools find and drive the provider."""

import re

import pytest


@pytest.fixture
def provider_path(stage):
    return {"FI_PROVIDER_PATH": str(stage / "lib" / "libfabric")}


def test_fi_info_lists_it(testbed, provider_path):
    listing = testbed().run("h1", "fi_info", "-p", "seqlane", env=provider_path).stdout
    assert "provider: seqlane" in listing
    assert "type: FI_EP_DGRAM" in listing
    assert "domain: eth0" in listing


def test_fi_pingpong_runs_on_it(testbed, provider_path):
    bed = testbed()
    pingpong = ["fi_pingpong", "-p", "seqlane", "-e", "dgram", "-d", "eth0", "-c", "-I", 100, "-S", 1024]
    with bed.start("h1", *pingpong, env=provider_path, timeout=30) as server:
        server.wait_until(lambda: bed.run("h1", "ss", "-Hltn").stdout, "the server listened")
        client = bed.run("h2", *pingpong, bed.address("h1"), env=provider_path, timeout=30)
        server.finish()
    assert re.search(r"^1k\s+100\s+=100\s", client.stdout, re.MULTILINE), client
