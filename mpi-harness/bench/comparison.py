"""The yardstick over seqlane and every peer: at the points that have a target, and over a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .contenders import SEQLANE, Contender
from .report import Figures, Runner, number, section, size_label, table
from .turns import Scenario, compare

# For each figure, the least advantage over the best peer that seqlane is to keep.
TARGETS: dict[str, tuple[Scenario, Figures]] = {
    "clean": (
        Scenario("offload", 0, 10, 0.04),
        {"lat_8_p50": 1.0, "lat_4k_p50": 0.85, "lat_64k_p50": 1.0}
        | {"rate_8": 8, "bw_4k": 3, "bw_64k": 1.2, "bw_1m": 0.9},
    ),
    "wire": (Scenario("wire", 0, 10, 0.04), {"lat_8_p50": 1.0, "bw_64k": 1.0, "bw_1m": 0.85}),
    "loss1": (Scenario("wire", 1, 3, 0.5), {"lat_8_mean": 2.3, "lat_8_p999": 4, "bw_64k": 1.5}),
    "loss5": (Scenario("wire", 5, 3, 0.5), {"lat_8_mean": 3, "lat_8_p999": 4, "bw_64k": 2}),
}
MPICH_TARGETS: dict[str, tuple[Scenario, Figures]] = {
    "mpich_clean": (Scenario("offload", 0, 10, 0.04), {"lat_8_p50": 1.0, "rate_8": 1.0, "bw_1m": 1.0}),
    "mpich_loss1": (Scenario("wire", 1, 3, 0.5), {"bw_64k": 2}),
}


@dataclass(frozen=True)
class Panel:
    """One figure of every contender along one axis."""

    title: str
    unit: str
    lower_is_better: bool
    axis: str
    ticks: list[str]
    values: dict[str, list[float | None]]


def best(values: Iterable[float | None], lower_is_better: bool) -> float | None:
    return (min if lower_is_better else max)((value for value in values if value is not None), default=None)


def _advantages(values: dict[str, list[float | None]], lower_is_better: Sequence[bool]) -> list[float | None]:
    """seqlane over the best peer in each column, so that above 1 is better."""
    advantages: list[float | None] = []
    for column, lower in enumerate(lower_is_better):
        ours = values[SEQLANE.name][column]
        theirs = best((row[column] for name, row in values.items() if name != SEQLANE.name), lower)
        advantages.append((theirs / ours if lower else ours / theirs) if ours and theirs else None)
    return advantages


def _rows(values: dict[str, list[float | None]]) -> list[list[str]]:
    return [[name, *map(number, row)] for name, row in values.items()]


def against_targets(runner: Runner, contenders: Sequence[Contender], name: str) -> str:
    scenario, targets = (TARGETS | MPICH_TARGETS)[name]
    tests = list(dict.fromkeys("_".join(figure.split("_")[:2]) for figure in targets))
    means = compare(runner, name, contenders, scenario, tests)
    values = {who: [got.get(figure) for figure in targets] for who, got in means.items()}
    advantages = _advantages(values, [figure.startswith("lat") for figure in targets])
    short = [figure for figure, got in zip(targets, advantages, strict=True) if (got or 0) < targets[figure]]
    return section(
        f"Targets: {name}",
        f"Profile `{scenario.profile}`, {scenario.loss_percent:g}% loss. `lat` is half a round trip in µs, "
        "`bw` is MB/s, `rate` is million messages a second.",
        table(["", *targets], _rows(values | {"advantage": advantages, "target": list(targets.values())})),
        f"Short of its target: {', '.join(short)}." if short else "Every target is met against these peers.",
    )


def sweep_sizes(runner: Runner, contenders: Sequence[Contender], sizes: Sequence[int]) -> list[Panel]:
    tests = [f"{kind}_{size}" for kind in ("lat", "bw") for size in sizes]
    means = compare(runner, "sizes", contenders, Scenario("offload", 0, 4, 0.04), tests)
    for got in means.values():
        got.update({f"rate_{size}": got[f"bw_{size}"] / size for size in sizes if got})

    def panel(title: str, unit: str, figure: str) -> Panel:
        values = {who: [got.get(figure.format(size)) for size in sizes] for who, got in means.items()}
        return Panel(title, unit, figure.startswith("lat"), "message size", list(map(size_label, sizes)), values)

    return [
        panel("Median latency, no loss", "µs", "lat_{}_p50"),
        panel("Message rate, no loss", "million messages/s", "rate_{}"),
        panel("Bandwidth, no loss", "MB/s", "bw_{}"),
    ]


def sweep_losses(runner: Runner, contenders: Sequence[Contender], losses: Sequence[float]) -> list[Panel]:
    runs = [
        compare(runner, f"{loss:g}% loss", contenders, Scenario("wire", loss, 2, 0.5), ["lat_8", "bw_64k"])
        for loss in losses
    ]

    def panel(title: str, unit: str, figure: str) -> Panel:
        values = {each.name: [run[each.name].get(figure) for run in runs] for each in contenders}
        return Panel(title, unit, figure.startswith("lat"), "frames lost", [f"{loss:g}%" for loss in losses], values)

    return [
        panel("Mean latency of 8 B", "µs", "lat_8_mean"),
        panel("99.9th percentile latency of 8 B", "µs", "lat_8_p999"),
        panel("Bandwidth at 64 KiB", "MB/s", "bw_64k"),
    ]


def panel_section(panel: Panel) -> str:
    advantages = _advantages(panel.values, [panel.lower_is_better] * len(panel.ticks))
    rows = _rows(panel.values | {"advantage": advantages})
    return section(f"{panel.title} ({panel.unit})", table([panel.axis, *panel.ticks], rows))
