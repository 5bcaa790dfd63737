"""mock_rank.py COUNTERS: reports to `seqlane run` or `compare` on this host, as a rank that closes does."""

import os
import socket
import sys

[setting] = {value for name, value in os.environ.items() if name.upper().endswith("SEQLANE_REPORT_TO")}
key, address, *_ = setting.split(",")
with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=10) as collector:
    assert collector.recv(8) == (int(key, 16) >> 64).to_bytes(8, "big")
    lines = [int(key, 16) % 2**64, "rank 0 on a", os.environ.get("PMI_SIZE", ""), " ".join(sys.argv[1:]), ""]
    collector.sendall("".join(f"{line}\n" for line in lines).encode())
    collector.shutdown(socket.SHUT_WR)
    collector.recv(1)
