#!/usr/bin/env python3
"""Count what a round of the shipped kernel does, and keep the report and the docs' tables in line with that.

The emulator does the counting, so these are no times, and they are the same on every machine.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness.outcome import markdown
from publish import ROOT, write_report

REPORT = Path("perf/kernel_cost.json")
PAGE = Path("docs/internals/engines.md")
PTX = "emulated/sm_90.ptx"
TOLERANCE = 0.05
REGION = re.compile(r"(<!-- counts: ([^>]*) -->\n).*?(<!-- end -->)", re.DOTALL)
COLUMNS = {
    "instructions": "warp instructions",
    "first_warp_instructions": "in the first warp",
    "barriers": "barriers",
    "lines_loaded": "lines loaded",
    "lines_stored": "lines stored",
    "shared_passes": "shared passes",
    "trips": "trips",
    "acquires": "acquires",
}

Counts = dict[str, int]
Rounds = dict[str, dict[str, Counts]]  # By kind of round, and then by phase.


def measure(build: Path, ptx: Path) -> Rounds:
    """Run the counter, and add each round's total."""
    printed = subprocess.run(
        [build / "emulated/bin/perf_kernel_cost"],
        env=os.environ | {"AGENTGPU_EMULATOR_PTX": str(ptx)},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    rounds: Rounds = json.loads(printed)
    for phases in rounds.values():
        phases["total"] = {name: sum(counts[name] for counts in phases.values()) for name in phases["poll"]}
    return rounds


def compiler_of(ptx: Path) -> str:
    """Give the version of nvcc, which its output begins with."""
    return "nvcc " + ptx.read_text().partition(", V")[2].partition("\n")[0]


def flattened(rounds: Rounds) -> Counts:
    """Give every count under its whole name."""
    return {
        f"{name} of {phase} ({kind})": count
        for kind, phases in rounds.items()
        for phase, counts in phases.items()
        for name, count in counts.items()
    }


def changes(reported: Rounds, measured: Rounds) -> Iterator[str]:
    """Name the counts that have moved too far. One that has shrunk would leave room to grow back unseen."""
    old, new = flattened(reported), flattened(measured)
    for name in old | new:
        if name not in old or name not in new or abs(new[name] - old[name]) > TOLERANCE * old[name]:
            yield f"{name}: {old.get(name)} in the report, {new.get(name)} now"


def table(rounds: Rounds, region: str) -> str:
    """Lay out the totals of all rounds, or the phases of one."""
    if region == "totals":
        title, rows = "round", {kind: phases["total"] for kind, phases in rounds.items()}
    else:
        title, rows = region, {p: c for p, c in rounds[region].items() if p != "total"}
    body = [[label, *(f"{counts[name]:,}" for name in COLUMNS)] for label, counts in rows.items()]
    return markdown([[title, *COLUMNS.values()], *body])


def filled(page: str, rounds: Rounds) -> str:
    """Make the page's tables anew."""
    return REGION.sub(lambda found: f"{found[1]}\n{table(rounds, found[2])}\n\n{found[3]}", page)


def check(rounds: Rounds, compiler: str) -> int:
    """Compare with what is committed."""
    report = json.loads((ROOT / REPORT).read_text())
    if (page := (ROOT / PAGE).read_text()) != filled(page, report["rounds"]):
        sys.exit(f"{PAGE} differs from {REPORT}. Run ./dev kernel-cost and commit what it writes.")
    problems = list(changes(report["rounds"], rounds))
    if not problems:
        print(f"{len(flattened(rounds))} counts are within {TOLERANCE:.0%} of {REPORT}")
        return 0
    print(*problems, "If that is meant, run ./dev kernel-cost and commit what it writes.", sep="\n")
    if compiler != report["compiler"] and os.environ.get("CI") != "true":
        print(f"The report is for {report['compiler']}, so with {compiler} this is only advice.")
        return 0
    return 1


def main() -> int:
    """Write the report and the tables, unless told to check them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with the emulated programs")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a count has moved")
    options = parser.parse_args()
    ptx = options.build / PTX
    if options.check:  # The report itself is always of the shipped kernel.
        ptx = Path(os.environ.get("AGENTGPU_EMULATOR_PTX", ptx))
    try:
        rounds, compiler = measure(options.build, ptx), compiler_of(ptx)
        if options.check:
            return check(rounds, compiler)
        write_report(ROOT / REPORT, {"compiler": compiler, "architecture": "sm_90", "rounds": rounds})
        (ROOT / PAGE).write_text(filled((ROOT / PAGE).read_text(), rounds))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"kernel_cost.py: {error}")
    print(table(rounds, "totals"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
