"""Draws the sweeps as one SVG: a row of panels for each sweep, a line for each family of contenders."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .comparison import Panel, best
from .contenders import SEQLANE, Contender

# Told apart by colour-blind readers too, and by marker in print.
PEER_STYLES = [("#6b7280", "s"), ("#0072b2", "^"), ("#009e73", "D"), ("#cc79a7", "v"), ("#56b4e9", "P")]
OUR_STYLE = ("#d55e00", "o")
MUTED = "#4b5563"


def _draw(axes: Axes, panel: Panel, contenders: Sequence[Contender]) -> None:
    places = range(len(panel.ticks))
    for index, family in enumerate(dict.fromkeys(each.family for each in contenders)):
        members = [panel.values[each.name] for each in contenders if each.family == family]
        line = [best(column, panel.lower_is_better) or math.nan for column in zip(*members, strict=True)]
        ours = family == SEQLANE.family
        colour, marker = OUR_STYLE if ours else PEER_STYLES[index % len(PEER_STYLES)]
        axes.plot(places, line, label=family, color=colour, marker=marker, markersize=5, linewidth=2.8 if ours else 1.4)
    axes.set_title(panel.title, loc="left", fontweight="bold")
    axes.set_xlabel(panel.axis, color=MUTED)
    axes.set_ylabel(f"{panel.unit} ({'lower' if panel.lower_is_better else 'higher'} is better)", color=MUTED)
    axes.set_xticks(places, panel.ticks)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="both", length=0, labelsize=9, colors=MUTED)
    axes.grid(axis="y", color="#e5e7eb")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#9ca3af")


def write(path: Path, rows: Sequence[Sequence[Panel]], contenders: Sequence[Contender], caption: str) -> None:
    figure = Figure(figsize=(14, 3.8 * len(rows) + 1), layout=ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.15))
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for row_of_axes, row in zip(grid, rows, strict=True):
        for axes, panel in zip(row_of_axes, row, strict=True):
            _draw(axes, panel, contenders)
    lines, labels = grid[0][0].get_legend_handles_labels()
    figure.legend(lines[::-1], labels[::-1], loc="outside upper center", ncols=len(labels), frameon=False, fontsize=12)
    figure.supxlabel(caption, fontsize=9, color=MUTED)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """With a fixed salt and no date, so that the same figures give the same file."""
    with matplotlib.rc_context({"svg.hashsalt": "seqlane"}):
        figure.savefig(path, metadata={"Date": None})
