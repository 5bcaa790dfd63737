"""callers.py ADDRESS PORT COUNT: connections that a job must turn away. Runs on a testbed host.

A third stay silent, a third send the start of a record, and a third send noise. It prints `connected`, and then how
many were closed within 8 seconds, and how many bytes they got.
"""

import contextlib
import random
import socket
import sys
import time

address, port, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
chance = random.Random(1)
callers = [socket.create_connection((address, port), timeout=10) for _ in range(count)]
for number, caller in enumerate(callers):
    caller.sendall([b"", b"\x61\x00", chance.randbytes(100)][number % 3])
print("connected", flush=True)
deadline, closed, received = time.monotonic() + 8, 0, 0
for caller in callers:
    caller.settimeout(max(deadline - time.monotonic(), 0.01))
    with contextlib.suppress(TimeoutError):
        with contextlib.suppress(ConnectionResetError):
            received += len(caller.recv(1000))
        closed += 1
print("closed", closed)
print("received", received)
