"""Draws the applications as one SVG: a panel for each network, and in it a bar for each program's speed-up."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import NullLocator

from .applications import Outcome
from .chart import MUTED, OUR_STYLE, save
from .contenders import SEQLANE

LOSS_COLOUR = "#0072b2"


def _draw(axes: Axes, outcome: Outcome, figures: Sequence[str], least: float) -> None:
    ours, rival = outcome.speedups(SEQLANE.name), outcome.speedups("ucx/tcp")
    gains, places = [ours.get(figure, math.nan) for figure in figures], range(len(figures))
    colours = [OUR_STYLE[0] if gain >= 1 else LOSS_COLOUR for gain in gains]
    axes.barh(places, [gain - 1 for gain in gains], left=1, height=0.62, color=colours)
    axes.plot([rival.get(figure, math.nan) for figure in figures], places, "|", color="black", markersize=11)
    for place, (gain, colour) in enumerate(zip(gains, colours, strict=True)):
        label = f"{gain:.1f}" if gain >= 10 else f"{gain:.2f}"
        axes.text(1, place, label, transform=axes.get_yaxis_transform(), ha="right", va="center", color=colour)
    axes.axvline(1, color=MUTED, linewidth=1)
    axes.set_title(outcome.title, loc="left", fontweight="bold")
    axes.set_xscale("log")
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(least, 60)
    axes.set_yticks(places, figures)
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e5e7eb")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)


def write(path: Path, outcomes: Sequence[Outcome], caption: str) -> None:
    figures = list(dict.fromkeys(figure for outcome in outcomes for figure in outcome.times[SEQLANE.name]))
    gains = (gain for outcome in outcomes for gain in outcome.speedups(SEQLANE.name).values())
    least = 0.8 * min([0.5, *gains])
    size = (max(3.2 * len(outcomes) + 1.6, 10), 0.3 * len(figures) + 1.6)
    drawing = Figure(figsize=size, layout=ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.1))
    (row,) = drawing.subplots(1, len(outcomes), sharey=True, squeeze=False)
    for axes, outcome in zip(row, outcomes, strict=True):
        _draw(axes, outcome, figures, least)
    row[0].invert_yaxis()
    drawing.suptitle("Time over btl/tcp ÷ time over seqlane. Orange is faster, blue slower; the tick is UCX over TCP.")
    drawing.supxlabel(caption, fontsize=9, color=MUTED)
    save(drawing, path)
