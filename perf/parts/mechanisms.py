"""The part `mechanisms`: runs perf_mechanisms. docs/internals/mechanisms.md has the method."""

import json
from contextlib import ExitStack

from harness.outcome import ON_GPU, Outcome, Raw, Target, microseconds
from harness.processes import output_of
from harness.servers import Setup


def measure(_: ExitStack, setup: Setup) -> Raw:
    """Run this part."""
    flags = [] if setup.engine == "cuda" else ["--cpu-only"]
    printed = output_of(setup.program("perf_mechanisms"), "--turns", setup.plan.repeats, *flags)
    return {"study": json.loads(printed)}


def present(raw: Raw) -> Outcome:
    """Make a table of the longest chains, by mechanism and number of sessions."""
    study = raw["study"]
    epochs = max(row["epochs"] for row in study["rows"])
    times: dict[str, dict[int, float]] = {}
    for row in study["rows"]:
        if row["epochs"] == epochs:
            times.setdefault(row["mechanism"], {})[row["sessions"]] = row["ns"]
    sizes = sorted({size for by_size in times.values() for size in by_size})
    table = [[f"{epochs} decisions in a row, for sessions:", *(f"{size:,}" for size in sizes)]]
    for name, by_size in times.items():
        table.append([f"`{name}`", *(microseconds(by_size[n]) if n in by_size else "" for n in sizes)])

    missing = ", ".join(f"`{one['name']}`" for one in study["mechanisms"] if one["name"] not in times)
    goal = f"{ON_GPU}32 chained decisions of 256 sessions, sooner than by tail launch"
    return Outcome(
        "Mechanisms",
        [table],
        [Target(goal, study["times_sooner_cuda"], at_least=10)],
        warnings=[f"Not measured: {missing}."] if missing else [],
    )
