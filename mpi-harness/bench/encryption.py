"""What a key costs: seqlane with one, beside seqlane without, plain btl/tcp, and the cipher alone."""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness import keys
from harness.paths import STAGE
from harness.process import run

from . import applications
from .contenders import OVER_TCP, SEQLANE, Contender
from .report import Figures, Runner, number, section, table
from .turns import Scenario, compare

TCP = Contender("btl/tcp", "btl/tcp", OVER_TCP["btl/tcp"])
PLAIN = replace(SEQLANE, name="seqlane, no key", transport=SEQLANE.transport.with_mca(btl_seqlane_key_file="none"))
SCENARIO = Scenario("offload", 0, 10, 0.04)
FIGURES = {"lat_8_p50": "8 B latency, µs", "rate_8": "8 B, million a second", "bw_1m": "1 MiB, MB/s"}
METHOD = (
    "Two hosts on the `offload` profile. The three jobs are alive at once and take turns. The cipher alone is one core "
    "sealing, or opening, 1 MiB in the TCP link's records, timed before and after each round. The two ends work at "
    "once, so the slower counts. The limit is one over the sum of a byte's time there and in seqlane without a key."
)


def _ratio(one: float | None, other: float | None) -> float | None:
    return one / other if one and other else None


def _cipher() -> Figures:
    return run(STAGE / "bin/seqlane", "cipher").figures()


def _yardstick(runner: Runner, keyed: Contender) -> tuple[dict[str, Figures], Figures]:
    """Each contender's figures, and the cipher's."""
    once, rounds, ciphers = Runner(1), [], [_cipher()]
    for _ in range(runner.rounds):
        rounds.append(compare(once, "encryption", [TCP, PLAIN, keyed], SCENARIO, ["lat_8", "rate_8", "bw_1m"]))
        ciphers.append(_cipher())
    runner.failures += once.failures

    def mean(samples: list[Figures]) -> Figures:
        names = samples[0] if all(samples) else {}
        return {name: statistics.geometric_mean(sample[name] for sample in samples) for name in names}

    return {who: mean([each[who] for each in rounds]) for who in rounds[0]}, mean(ciphers)


def report(runner: Runner, only: Sequence[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        key = keys.make(Path(folder, "key"))
        keyed = replace(SEQLANE, transport=SEQLANE.transport.with_mca(btl_seqlane_key_file=key))
        means, cipher = _yardstick(runner, keyed)
        network, programs = applications.NETWORKS["1g"], [name for name in ("lammps", "hpcc") if name in only]
        outcome = applications.time_on(runner, network, network.title, [TCP, keyed], programs)

    tcp, plain, ours = (means[each.name] for each in (TCP, PLAIN, keyed))
    limit = 1 / (1 / plain["bw_1m"] + 1 / min(cipher.values())) if plain else None
    speedups = outcome.speedups(keyed.name)
    ratios = [
        ("8 B latency: without a key over with one", _ratio(plain.get("lat_8_p50"), ours.get("lat_8_p50")), 0.9),
        ("8 B rate, over btl/tcp's", _ratio(ours.get("rate_8"), tcp.get("rate_8")), 8),
        ("1 MiB bandwidth, over the limit", _ratio(ours.get("bw_1m"), limit), 0.85),
        *((f"{name} at 1 Gbit/s, speed over btl/tcp's", speedup, 1) for name, speedup in speedups.items()),
    ]
    names = {TCP.name: TCP.name, PLAIN.name: PLAIN.name, keyed.name: "seqlane, with a key"}
    rows = [[names[who], *(number(got.get(figure)) for figure in FIGURES)] for who, got in means.items()]
    alone = {"sealing alone": cipher["seal_mb_per_s"], "opening alone": cipher["open_mb_per_s"], "the limit": limit}
    rows += [[name, "-", "-", number(rate)] for name, rate in alone.items()]
    times = [[name, *(number(got.get(name)) for got in outcome.times.values())] for name in speedups]
    return section(
        "Encryption",
        METHOD,
        table(["", *FIGURES.values()], rows),
        table([network.title, *(f"{names[who]}, ms" for who in outcome.times)], times),
        table(["With a key", "ratio", "target"], [[name, number(got), f"{least:g}"] for name, got, least in ratios]),
    )
