"""Draws the benchmark's charts as SVG. With the pinned matplotlib, the same figures give the same bytes."""

import io
import statistics
from dataclasses import dataclass
from itertools import pairwise

# The background is transparent, so every colour must be readable on a light page and on a dark one.
GREY = "#7a7a7a"
COLOURS_AND_MARKERS = {
    "agentgpud": ("#2b85d6", "o"),
    "hand-written": ("#009e73", "s"),
    "floor": (GREY, "^"),
    "Redis": ("#d55e00", "D"),
}
STYLE = {
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "agentgpu",  # Otherwise the elements' ids are random.
    "font.sans-serif": ["DejaVu Sans"],
    "figure.figsize": (7, 3),
    "savefig.transparent": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    **dict.fromkeys(
        ["axes.edgecolor", "axes.labelcolor", "grid.color", "text.color", "xtick.color", "ytick.color"], GREY
    ),
}

TICK_RATIO_MIN = 1.5  # The labels of closer ones would overlap.

Line = dict[int, list[float]]  # For each x, the figures of its trials.


@dataclass(frozen=True)
class Plot:
    """Lines through the medians of the trials, with bars from the least to the greatest."""

    name: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    is_y_logarithmic: bool = False  # x always is.


def svg(plot: Plot) -> str:
    """Give the file's text."""
    # Imported here, so that a run that only measures needs nothing but the standard library.
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    with style.context(["default", STYLE]):
        figure = Figure()
        figure.subplots_adjust(left=0.11, right=0.78, bottom=0.17, top=0.95)
        axes = figure.add_subplot(xscale="log", xlabel=plot.x_label, ylabel=plot.y_label)
        for name, line in plot.lines.items():
            colour, marker = COLOURS_AND_MARKERS[name]
            xs, trials = list(line), line.values()
            medians = list(map(statistics.median, trials))
            axes.plot(xs, medians, color=colour, marker=marker, markersize=4, label=name, gid=name)
            axes.vlines(xs, list(map(min, trials)), list(map(max, trials)), color=colour, linewidth=1)

        if plot.is_y_logarithmic:
            axes.set_yscale("log")
            low, high = axes.get_ylim()
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
        else:
            axes.set_ylim(bottom=0)
        ticks = sorted({x for line in plot.lines.values() for x in line})
        axes.set_xticks([x for before, x in pairwise([0, *ticks]) if x >= TICK_RATIO_MIN * before])
        axes.minorticks_off()
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()
