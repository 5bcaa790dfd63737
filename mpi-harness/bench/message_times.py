"""The time of one message at every size, on each kind of NIC: seqlane beside TCP as the system has it."""

from collections.abc import Sequence
from typing import get_args

from harness.testbed import Profile

from .applications import UNDER_MPICH, UNDER_OPEN_MPI
from .comparison import best
from .contenders import SEQLANE
from .report import Runner, number, section, size_label, table
from .turns import Scenario, compare

PROFILES: dict[str, Profile] = {profile: profile for profile in get_args(Profile)}
SIZES = [8, 1 << 10, 4 << 10, 16 << 10, 48 << 10, 128 << 10, 512 << 10, 2 << 20, 8 << 20]
# The least speed-up over the better TCP that seqlane is to keep.
FLOOR = 0.9


def report(runner: Runner, profile: Profile, under_mpich: bool, sizes: Sequence[int]) -> str:
    title = f"Message times: `{profile}`" + ", under MPICH" * under_mpich
    tests = {f"{kind}_{size}": f"{kind} {size_label(size)}" for kind in ("lone", "exchange") for size in sizes}
    contenders = UNDER_MPICH if under_mpich else UNDER_OPEN_MPI
    times = compare(runner, title, contenders, Scenario(profile, 0, 5, 0.04), list(tests))
    rows, short = [], []
    for test, label in tests.items():
        ours = times[SEQLANE.name].get(test)
        theirs = best((got.get(test) for name, got in times.items() if name != SEQLANE.name), lower_is_better=True)
        gain = theirs / ours if ours and theirs else None
        rows.append([label, *(number(got.get(test)) for got in times.values()), number(gain)])
        if (gain or 0) < FLOOR:
            short.append(label)
    return section(
        title,
        "`lone` is half a ping-pong, and `exchange` one message each way at once.",
        table(["", *(f"{name}, µs" for name in times), "advantage"], rows),
        f"Under {FLOOR}: {', '.join(short)}." if short else f"Every row reaches {FLOOR}.",
    )
