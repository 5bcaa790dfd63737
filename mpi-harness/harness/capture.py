"""Packet captures on the testbed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import user
from .testbed import Testbed

LAST_PORT = 9


@contextmanager
def capturing(bed: Testbed, host: str, file: Path, *options: object) -> Iterator[None]:
    """Captures the UDP and TCP of rail 0, on a host or at the `switch`.

    A last datagram shows when dumpcap has written all the others, so mend any fault before the block ends.
    """
    marker = f"the last of {file.name}"
    interface, sender = ("br0", "h1") if host == "switch" else ("eth0", host)
    dumpcap = ["dumpcap", "-q", "-i", interface, "-f", "udp or tcp", "-B", 64, "-w", file, *options]
    with bed.start(host, *user.keeping("net_raw", "net_admin"), *dumpcap, root=True) as capture:
        capture.wait_for("File:")
        yield
        other = bed.address("h1" if sender == "h2" else "h2")
        bed.run(sender, "bash", "-c", f'echo "$0" >/dev/udp/{other}/{LAST_PORT}', marker)
        capture.wait_until(lambda: marker.encode() in file.read_bytes()[-65536:], "the marker was captured")
