"""seqlane and the transports it is compared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import mpi, ofi
from harness.process import Process
from harness.testbed import Testbed


@dataclass(frozen=True)
class Contender:
    name: str
    # A chart shows one line for each family: its best member's figure at each point.
    family: str
    transport: mpi.Transport
    sysctls: Sequence[str] = ()
    launch: Callable[..., Process] = mpi.start
    # TCP's, in place of cubic.
    algorithm: str | None = None

    def start(self, bed: Testbed, program: str, *args: object, timeout: float) -> Process:
        for host in bed.hosts if self.sysctls else ():
            # -e, because tcp_rto_min_us needs Linux 6.11.
            bed.run(host, "sysctl", "-eqw", *self.sysctls)
        if self.algorithm:
            bed("congctl", self.algorithm)
        return self.launch(bed, self.transport, program, *args, timeout=timeout)


def _over_libfabric(provider: str, interface_variable: str) -> mpi.Transport:
    mca = {"pml": "cm", "mtl": "ofi", "btl": "self", "mtl_ofi_provider_include": provider}
    return mpi.Transport(mca, {interface_variable: "eth0"})


OVER_TCP = {
    "btl/tcp": mpi.tcp(),
    "ucx/tcp": mpi.Transport(
        {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any", "btl": "self"},
        {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0"},
    ),
    "ofi/tcp": _over_libfabric("tcp;ofi_rxm", "FI_TCP_IFACE"),
}
TUNING = ["net.ipv4.tcp_rto_min_us=1000", "net.ipv4.tcp_slow_start_after_idle=0"]
SEQLANE = Contender("seqlane", "seqlane", mpi.seqlane(if_include="eth0"))


def congestion_algorithms() -> list[str]:
    allowed = Path("/proc/sys/net/ipv4/tcp_allowed_congestion_control").read_text().split()
    return list(dict.fromkeys(["cubic", *allowed]))


def peers() -> list[Contender]:
    """Stock btl/tcp, each TCP transport as an expert would tune it, and libfabric's reliable datagrams."""
    tuned = [
        Contender(
            f"{name} {algorithm}",
            "best tuned TCP",
            transport,
            TUNING,
            algorithm=algorithm,
        )
        for name, transport in OVER_TCP.items()
        for algorithm in congestion_algorithms()
    ]
    return [
        Contender("btl/tcp stock", "btl/tcp stock", OVER_TCP["btl/tcp"]),
        *tuned,
        Contender("ofi/rxd", "ofi/rxd", _over_libfabric("udp;ofi_rxd", "FI_UDP_IFACE")),
    ]


def under_mpich() -> list[Contender]:
    """libfabric's two reliable providers for Ethernet, the TCP one as an expert would tune it, and ours."""
    tcp = ofi.provider("tcp", FI_TCP_IFACE="eth0")
    return [
        *(Contender(f"tcp {name}", "tcp", tcp, TUNING, ofi.start_mpich, name) for name in ("cubic", "reno")),
        Contender("udp;ofi_rxd", "rxd", ofi.provider("udp;ofi_rxd", FI_UDP_IFACE="eth0"), (), ofi.start_mpich),
        Contender(SEQLANE.name, SEQLANE.family, ofi.seqlane(if_include="eth0"), (), ofi.start_mpich),
    ]
