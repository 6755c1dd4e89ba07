"""Replay a load under each policy, and print the Markdown table of docs/gpu/replay.md."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import machine
from harness.processes import MeasurementError, output_of

Row = dict[str, Any]

POLICIES = ("eager", "window", "cohort")
# Each is a heading, a format and how to get the figure from a row of `replay --json`.
COLUMNS: tuple[tuple[str, str, Callable[[Row], float | None]], ...] = (
    ("F", "{:.2%}", lambda row: row["fixed_share"]),
    (r"P\*", "{:.2%}", lambda row: row["exact_share"]),
    ("A", "{:.2%}", lambda row: row["achieved_share"]),
    ("R", "{:z.2f}", lambda row: row["recovered"]),
    ("late", "{:.2%}", lambda row: row["late"] / row["events"]),
    ("answered late", "{:.2%}", lambda row: row["answered_late"] / row["events"]),
    ("p99 latency, ms", "{:.2f}", lambda row: row["latency_ns"]["p99"] / 1e6),
    ("p99 send lag, ms", "{:.2f}", lambda row: row["send_lag_ns"]["p99"] / 1e6),
    ("CPU µs an event", "{:.1f}", lambda row: row["cpu_seconds_per_event"] * 1e6),
)


def replay(options: argparse.Namespace, clock: str, seed: int) -> list[Row]:
    """Give a row for each policy."""
    flags = {
        "clock": clock,
        "engine": options.engine if clock == "real" else "cpu",
        "policy": ",".join(POLICIES),
        "sessions": options.sessions,
        "duration": options.duration,
        "seed": seed,
    }
    arguments = [*(options.traces or ["--primary"]), *(f"--{name}={value}" for name, value in flags.items())]
    print("replay", *arguments, file=sys.stderr)
    rows: list[Row] = json.loads(output_of(options.bin / "agentgpuctl", "replay", "--json", *arguments))[
        "rows"
    ]
    return rows


def cells_of(runs: tuple[Row, ...]) -> list[str]:
    """Give each column's mean over the seeds."""
    cells = []
    for _, form, figure_of in COLUMNS:
        figures = [figure for run in runs if (figure := figure_of(run)) is not None]
        cells.append(form.format(statistics.mean(figures)) if len(figures) == len(runs) else "none")
    return cells


def print_line(*cells: str) -> None:
    """Print a line of the table."""
    print("|", " | ".join(cells), "|", flush=True)


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("traces", nargs="*", help="recordings, in place of the primary load")
    parser.add_argument(
        "--bin", type=Path, default=Path(__file__).parents[2] / "build/release/bin", help="the programs"
    )
    parser.add_argument("--engine", choices=("cpu", "cuda"), default="cpu", help="on the real clock")
    parser.add_argument("--sessions", type=int, default=100_000, help="at once")
    parser.add_argument("--duration", default="60s", help="of each replay")
    parser.add_argument("--virtual-seeds", type=int, default=5, help="0 leaves that clock out")
    parser.add_argument("--real-seeds", type=int, default=1, help="0 leaves that clock out")
    return parser.parse_args()


def main() -> None:
    """Print the hardware to standard error, and the table as it is measured."""
    options = parse_options()
    print(json.dumps(machine.describe_hardware(options.engine)), file=sys.stderr)
    print_line("clock", "policy", *(heading for heading, _, _ in COLUMNS))
    print_line("---", "---", *["--:"] * len(COLUMNS))
    for clock, seeds in ("virtual", options.virtual_seeds), ("real", options.real_seeds):
        by_seed = [replay(options, clock, seed + 1) for seed in range(seeds)]
        for runs in zip(*by_seed, strict=True):
            print_line(clock, f"`{runs[0]['policy']}`", *cells_of(runs))


if __name__ == "__main__":
    try:
        main()
    except (MeasurementError, OSError) as error:
        sys.exit(f"policies.py: {error}")
