"""The testbed as the benchmarks use it."""

from harness.testbed import Profile, Testbed


class Cluster(Testbed):
    """Its TCP uses cubic, as the distributions' does, whatever this machine's default is."""

    def __init__(self, hosts: int = 2, profile: Profile = "wire", mtu: int = 1500, rails: int = 1) -> None:
        super().__init__(hosts, profile, mtu, rails)
        self("cubic")
