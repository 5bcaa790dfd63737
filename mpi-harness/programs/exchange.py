"""Passes BYTES round a ring in a message, a pickle and a window, and checks them.

exchange.py BYTES

Each rank then prints `passed exchange`, and `loaded` with the number of seqlane's files that it has mapped.
"""

import random
import re
import sys
from pathlib import Path

from mpi4py import MPI

world, size = MPI.COMM_WORLD, int(sys.argv[1])
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
ours, theirs = (random.Random(rank).randbytes(size) for rank in (world.rank, left))

message = bytearray(size)
world.Sendrecv(ours, right, recvbuf=message, source=left)
assert message == theirs
assert world.sendrecv({"bytes": ours}, right, source=left) == {"bytes": theirs}

memory = bytearray(size)
window = MPI.Win.Create(memory, comm=world)
window.Fence()
window.Put(ours, right)
window.Fence()
window.Free()
assert memory == theirs

mapped = set(re.findall(r"[^/]*seqlane[^/]*\.so$", Path("/proc/self/maps").read_text(), re.MULTILINE))
sys.stdout.write(f"passed exchange\nloaded {len(mapped)}\n")
