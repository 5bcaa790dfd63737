"""A fault in one direction, which the `testbed` script does not have."""

from .testbed import Testbed


def lose_towards(bed: Testbed, host: str, percent: int) -> None:
    """Drops that share of the TCP and UDP frames that go to `host` on rail 0."""
    chance = f"meta l4proto {{ tcp, udp }} numgen random mod 100 < {percent}"
    rules = [
        "add table bridge one_way",
        "add chain bridge one_way loss { type filter hook forward priority 20; }",
        f"add rule bridge one_way loss oifname p0{host} {chance} drop",
    ]
    bed.run("switch", "nft", "; ".join(rules))
