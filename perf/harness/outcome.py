"""The tables, charts and goals that a part of the benchmark produces, and their Markdown."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from harness.plots import Plot

Raw = dict[str, Any]  # Plain JSON: what a part has measured, trial by trial.
Table = list[list[str]]  # The first row is the heading.

ON_GPU = "on an H100: "  # Starts the name of a goal.
STEADY_OFFER = 10_000  # The events a second at which the README gives latency and CPU.


@dataclass(frozen=True)
class Target:
    """A figure beside its goal. One that was not measured has no value."""

    name: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "times"

    @property
    def met(self) -> bool | None:
        """Tell whether the goal is reached."""
        if self.value is None:
            return None
        return self.value >= (self.at_least or 0) if self.at_most is None else self.value <= self.at_most

    def row(self) -> list[str]:
        """Give its line in the table of goals."""
        unit = self.unit if self.unit == "%" else f" {self.unit}"
        goal = f"at least {self.at_least}" if self.at_most is None else f"at most {self.at_most}"
        value = "" if self.value is None else rounded(self.value) + unit
        return [
            self.name,
            value,
            goal + unit,
            {None: "not measured", True: "met", False: "**missed**"}[self.met],
        ]


@dataclass(frozen=True)
class Steady:
    """What a steady load costs."""

    p50_ns: float
    core_share: float


@dataclass(frozen=True)
class Headline:
    """A row of the README's table."""

    subject: str
    is_durable: bool
    events_per_second: float
    round_trip_ns: float | None = None
    steady: Steady | None = None  # At STEADY_OFFER.

    def row(self) -> list[str]:
        """Give its cells."""
        trip = "" if self.round_trip_ns is None else microseconds(self.round_trip_ns)
        steady = (
            [microseconds(self.steady.p50_ns), percent(self.steady.core_share)] if self.steady else ["", ""]
        )
        return [
            self.subject,
            "yes" if self.is_durable else "no",
            rounded(self.events_per_second),
            trip,
            *steady,
        ]


@dataclass(frozen=True)
class Outcome:
    """All that one part measured."""

    title: str
    tables: list[Table]
    targets: list[Target]
    details: dict[str, object] = field(default_factory=dict)  # What `report` keeps of the trials.
    warnings: list[str] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    headlines: list[Headline] = field(default_factory=list)
    remark: str = ""  # A sentence for the README.

    def show(self) -> None:
        """Print the figures, and then the goals, which appear only in the terminal."""
        goals = [goal_table(self.targets)] if self.targets else []
        paragraphs = [f"### {self.title}", *map(markdown, [*self.tables, *goals]), *self.warnings]
        print("\n" + "\n\n".join(paragraphs), flush=True)

    def report(self) -> dict[str, object]:
        """Give its part of bench_python.py's report."""
        targets = [{**asdict(target), "met": target.met} for target in self.targets]
        return {**self.details, "targets": targets, "warnings": self.warnings}


def goal_table(targets: Sequence[Target]) -> Table:
    """Lay out figures beside their goals."""
    return [["agentgpud", "this run", "goal", ""], *(target.row() for target in targets)]


def markdown(table: Table) -> str:
    """Lay out a table whose first column is text and whose others are figures."""
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]

    def line(row: Sequence[str]) -> str:
        label, *figures = row
        return f"| {' | '.join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(map(line, [table[0], rule, *table[1:]]))


def rounded(number: float) -> str:
    """Write a number with three significant digits."""
    return f"{float(f'{number:.3g}'):,.10g}"


def spread(numbers: Sequence[float]) -> str:
    """Write the least and the greatest."""
    return f"{rounded(min(numbers))} to {rounded(max(numbers))}"


def microseconds(ns: float) -> str:
    """Write a time."""
    return f"{rounded(ns / 1000)} µs"


def percent(share: float) -> str:
    """Write a share of 1."""
    return f"{rounded(100 * share)}%"


def progress(text: str) -> None:
    """Say what is going on, apart from the figures."""
    print(text, file=sys.stderr)
