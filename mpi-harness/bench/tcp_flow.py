"""One bulk TCP flow between testbed hosts: `tcp_flow.py sink|source SINK_ADDRESS SECONDS`."""

import contextlib
import socket
import sys
import time

PORT = 5201


def sink(address: str, seconds: float) -> None:
    """Prints the MB/s that arrive, once the flow has had a fifth of that time to settle."""
    with socket.create_server((address, PORT)) as server:
        print("listening", flush=True)
        flow, _ = server.accept()
    buffer = bytearray(1 << 20)
    with flow:
        for duration in seconds / 5, seconds:
            began, received = time.monotonic(), 0
            while time.monotonic() - began < duration:
                received += flow.recv_into(buffer)
        print(f"mb_per_s {received / (time.monotonic() - began) / 1e6}")


def source(address: str, seconds: float) -> None:
    """Sends until the sink closes."""
    deadline = time.monotonic() + 10 * seconds
    with socket.create_connection((address, PORT)) as flow, contextlib.suppress(ConnectionError):
        while time.monotonic() < deadline:
            flow.sendall(bytes(1 << 20))


if __name__ == "__main__":
    {"sink": sink, "source": source}[sys.argv[1]](sys.argv[2], float(sys.argv[3]))
