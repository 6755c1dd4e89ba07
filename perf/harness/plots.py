"""Line charts as small SVG files. The same figures always give the same bytes."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT = 640, 280
LEFT, RIGHT, TOP, BOTTOM = 56, 500, 36, 236
COLOURS = {"agentgpud": "#0072b2", "hand-written": "#009e73", "floor": "#666", "Redis": "#d55e00"}

Line = dict[int, list[float]]  # For each x, the figures of its trials.


@dataclass(frozen=True)
class Plot:
    """Lines through the medians of the trials, with bars from the least to the greatest."""

    name: str
    x_label: str
    y_label: str
    lines: dict[str, Line]
    is_y_logarithmic: bool = False  # x always is.


@dataclass(frozen=True)
class Axis:
    """Maps the range of its ticks to pixels."""

    ticks: Sequence[float]
    start: int
    end: int
    is_logarithmic: bool

    def place(self, value: float) -> int:
        """Give a value's pixel."""
        low, high, at = map(
            math.log if self.is_logarithmic else float, (self.ticks[0], self.ticks[-1], value)
        )
        return round(self.start + (self.end - self.start) * (at - low) / (high - low or 1))


def brief(number: float) -> str:
    """Write a tick's number."""
    size, suffix = next((unit for unit in ((1e6, "M"), (1e3, "k")) if number >= unit[0]), (1, ""))
    return f"{number / size:g}{suffix}"


def y_ticks(values: Sequence[float], is_logarithmic: bool) -> list[float]:
    """Choose round numbers that span the values, and 0 if the axis is linear."""
    most = max(values)
    if is_logarithmic:
        return [10.0**n for n in range(math.floor(math.log10(min(values))), math.ceil(math.log10(most)) + 1)]
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= most)
    return [step * n for n in range(math.ceil(most / step) + 1)]


def text(x: int, y: int, anchor: str, words: str) -> str:
    """Write a label."""
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def frame(plot: Plot, x: Axis, y: Axis) -> Iterator[str]:
    """Draw the grid and its labels."""
    yield f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>'
    yield text(8, 18, "start", plot.y_label)
    yield text((LEFT + RIGHT) // 2, HEIGHT - 8, "middle", plot.x_label)
    for tick in y.ticks:
        yield f'<path d="M{LEFT} {y.place(tick)}H{RIGHT}" stroke="#ddd"/>'
        yield text(LEFT - 6, y.place(tick) + 4, "end", brief(tick))
    for tick in x.ticks:
        yield text(x.place(tick), BOTTOM + 17, "middle", brief(tick))


def stroke(line: Line, x: Axis, y: Axis) -> str:
    """Draw one line with its bars, in the colour of its group."""
    medians = " ".join(f"{x.place(at)},{y.place(statistics.median(trials))}" for at, trials in line.items())
    bars = "".join(
        f"M{x.place(at)} {y.place(min(trials))}V{y.place(max(trials))}" for at, trials in line.items()
    )
    return f'<polyline points="{medians}" fill="none" stroke-width="2"/><path d="{bars}"/>'


def svg(plot: Plot) -> str:
    """Give the file's text."""
    lines = {name: line for name, line in plot.lines.items() if line}
    values = [value for line in lines.values() for trials in line.values() for value in trials]
    x = Axis(sorted({at for line in lines.values() for at in line}), LEFT + 16, RIGHT - 16, True)
    y = Axis(y_ticks(values, plot.is_y_logarithmic), BOTTOM, TOP, plot.is_y_logarithmic)
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    parts += frame(plot, x, y)
    for row, (name, line) in enumerate(lines.items()):
        height = TOP + 8 + 20 * row
        key = f'<path d="M{RIGHT + 14} {height}h18" stroke-width="2"/>'
        parts.append(f'<g stroke="{COLOURS[name]}">{stroke(line, x, y)}{key}</g>')
        parts.append(text(RIGHT + 38, height + 4, "start", name))
    return "\n".join([*parts, "</svg>\n"])
