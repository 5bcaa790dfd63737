"""Which of a host's addresses become rails, where there are too many or the site has chosen."""

import re

import pytest

from harness import mpi, ofi, stats

MIB = 1 << 20
# An address holds 16 rails, and a libfabric name four.
CROWDS = [
    pytest.param(mpi.run, mpi.seqlane, 17, "bridge", id="btl"),
    pytest.param(mpi.run, ofi.seqlane, 5, "routed_bridge", id="mtl_ofi"),
    pytest.param(ofi.run_mpich, ofi.seqlane, 5, "macvlan", id="mpich", marks=pytest.mark.mpich),
]


def configure(bed, host, commands):
    bed.run(host, "sh", "-c", 'echo "$0" | ip -batch -', "\n".join(commands), root=True)


def docker_bridges(count):
    """Each kind in turn: with a running container, and with none."""
    for number in range(2 * count):
        yield f"link add docker{number} up type bridge"
        yield f"addr add 172.17.{number}.1/24 dev docker{number}"
        if number % 2:
            yield f"link add veth{number} master docker{number} up type veth peer name inner{number}"
            yield f"link set inner{number} up"


def late_interface(bed, host, kind):
    """Moves the host's address from eth0 to an interface that is listed after all others."""
    address = f"{bed.address(host)}/24"
    yield f"addr del {address} dev eth0"
    if kind == "macvlan":
        yield "link add late link eth0 up type macvlan"
    else:
        yield "link add late up type bridge"
        if kind == "routed_bridge":
            # Only the route tells this bridge from a container's.
            yield from ["link set eth0 down", "link set eth0 name veth99", "link set veth99 master late up"]
        else:
            yield "link set eth0 master late"
    yield f"addr add {address} dev late"
    if kind == "routed_bridge":
        yield "route add default via 10.77.0.254"


def assert_carried(result, interface):
    assert result.figures()["sizes"] == 2
    assert stats.rails(result, 0)[interface]["bytes_received"] >= MIB


def warnings(result):
    return [line for line in stats.warnings(result) if not re.search(r"\w=\d", line)]


@pytest.mark.parametrize(("run", "seqlane", "bridges", "kind"), CROWDS)
def test_docker_bridges_leave_room_for_the_real_interface(testbed, run, seqlane, bridges, kind):
    bed = testbed()
    for host in bed.hosts:
        configure(bed, host, [*docker_bridges(bridges), *late_interface(bed, host, kind)])
    result = run(bed, seqlane(peer_timeout=10), "sizes", 8, MIB)
    assert_carried(result, "late")
    assert warnings(result) == []


def test_interface_that_might_work_and_finds_no_room_is_named(testbed):
    bed = testbed()
    configure(bed, "h1", [f"link add extra{number} link eth0 up type macvlan" for number in range(16)])
    configure(bed, "h1", [f"addr add 10.78.{number}.1/24 dev extra{number}" for number in range(16)])
    [warning] = warnings(mpi.run(bed, mpi.seqlane(), "sizes", 8, MIB))
    assert "only the first 16 addresses of this host, and not extra15 (10.78.15.1); choose with if_include" in warning


@pytest.mark.parametrize(
    ("chosen", "settings", "rails"),
    [
        ("eth1", {}, ["eth1", "lo"]),
        ("eth1", {"if_include": "eth0"}, ["eth0"]),
        ("eth1", {"if_exclude": "mgmt,lo"}, ["eth0", "eth1"]),
        ("eth", {}, ["eth0", "eth1", "lo", "mgmt"]),
    ],
    ids=["inherited", "if_include_wins", "if_exclude_wins", "unknown"],
)
def test_interface_of_the_tcp_provider(testbed, chosen, settings, rails):
    transport = ofi.seqlane(**{"if_exclude": "", **settings})
    result = mpi.run(
        testbed(rails=2), mpi.Transport(transport.mca, {**transport.env, "FI_TCP_IFACE": chosen}), "sizes", 8
    )
    assert result.figures()["sizes"] == 1
    assert sorted(stats.rails(result, 0)) == rails
    assert ("ignoring FI_TCP_IFACE = eth:" in result.stderr) == (chosen == "eth")
