#!/usr/bin/env python3
"""Write the figures of perf/reports/bench.json into README.md and docs/, and draw their charts.

`./dev bench-publish` runs this. It measures nothing.
Only what lies between the lines `<!-- figures: NAME -->` and `<!-- end -->` is replaced.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from harness import plots
from harness.outcome import STEADY_OFFER, Outcome, Raw, markdown
from harness.processes import MeasurementError
from parts import PARTS

ROOT = Path(__file__).resolve().parent.parent
REPORT = Path("perf/reports/bench.json")
PLOTS = Path("docs/internals/plots")

OPENING = re.compile(r"^<!-- figures: (.*) -->\n", re.MULTILINE)
CLOSING = "<!-- end -->"
ABSENT = "Not measured."


def read_report(path: Path) -> Raw:
    """Load what `write_report` wrote."""
    try:
        report: Raw = json.loads(path.read_text())
    except ValueError as error:
        raise MeasurementError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or not {"machine", "parts"} <= report.keys():
        raise MeasurementError(f"{path} is not a report of bench.py")
    return report


def write_report(path: Path, report: Raw) -> None:
    """Give each innermost object or list, such as a trial, one line."""
    text = re.sub(
        r"[{\[]\n[^{}\[\]]*\n *[}\]]",
        lambda innermost: re.sub(r"\n *", "", re.sub(r",\n *", ", ", innermost[0])),
        json.dumps(report, indent=1),
    )
    path.write_text(text + "\n")


def describe_processor(machine: Raw) -> str:
    """Say what ran the parts."""
    kind = "a virtual machine with " if machine["is_virtual"] else ""
    return f"{kind}{len(machine['cpus_allowed'])} CPUs of {machine['cpu']}"


def describe_machine(report: Raw) -> str:
    """Say where and when the parts were measured."""
    machine, parts = report["machine"], report["parts"].values()
    huge_pages = re.search(r"\[(.*)\]", machine["transparent_huge_pages"] or "")
    rows = {
        "processor": f"{describe_processor(machine)}; last-level cache {machine['cache']}",
        "memory": f"{machine['memory_bytes'] / 2**30:.0f} GiB; "
        f"transparent huge pages: {huge_pages[1] if huge_pages else 'none'}",
        "system": f"Linux {machine['kernel']}; state on {machine['file_system']}",
        "software": "; ".join(
            sorted({part[name] for part in parts for name in ("compiler", "redis") if part[name]})
        ),
        "measured": f"{', '.join(sorted({part['date'] for part in parts}))}, "
        f"in {sum(part['took_seconds'] for part in parts) / 60:.0f} minutes",
    }
    return "\n".join(["| Machine | |", "| --- | --- |", *(f"| {a} | {b} |" for a, b in rows.items())])


def warnings_of(outcomes: list[Outcome]) -> list[str]:
    """Give each of their warnings once."""
    return list(dict.fromkeys(warning for outcome in outcomes for warning in outcome.warnings))


def headline(report: Raw, outcomes: list[Outcome]) -> str:
    """Make the README's figures."""
    shown = [outcome for outcome in outcomes if outcome.headlines or outcome.remark]
    rows = [one.row() for outcome in shown for one in outcome.headlines]
    if not rows:
        return ABSENT
    steady = [f"{figure} at {STEADY_OFFER:,} a second" for figure in ("median latency", "share of a core")]
    paragraphs = [
        f"Measured on {describe_processor(report['machine'])}:",
        markdown([["", "durable", "events a second", "median round trip", *steady], *rows]),
        " ".join(outcome.remark for outcome in shown if outcome.remark),
        *warnings_of(shown),
    ]
    return "\n\n".join(filter(None, paragraphs))


def capitalised(heading: str) -> str:
    """Begin a table's heading with a capital, unless it begins with a name such as p99 or agentgpud."""
    return heading if re.match(r"p\d|agentgpu", heading) else heading[:1].upper() + heading[1:]


def section(outcome: Outcome) -> str:
    """Lay out a part for a page in docs/."""
    images = [f"![{one.y_label}, by {one.x_label}]({PLOTS.name}/{one.name}.svg)" for one in outcome.plots]
    tables = [[list(map(capitalised, heading)), *rows] for heading, *rows in outcome.tables]
    return "\n\n".join([*map(markdown, tables), *images, *outcome.warnings])


def fill(page: Path, regions: dict[str, str]) -> str:
    """Give a page's text with its regions made anew."""
    text, *pieces = OPENING.split(page.read_text())
    for name, piece in zip(pieces[::2], pieces[1::2], strict=True):
        if name not in regions:
            raise MeasurementError(f"{page} asks for the figures {name!r}; there are: {', '.join(regions)}")
        if CLOSING not in piece:
            raise MeasurementError(f"{page} lacks the {CLOSING} of the figures {name!r}")
        text += f"<!-- figures: {name} -->\n\n{regions[name]}\n\n{piece[piece.index(CLOSING) :]}"
    return text


def stale_files(root: Path) -> dict[Path, str]:
    """Give the right text of each page and plot that does not have it."""
    report = read_report(root / REPORT)
    parts = report["parts"]
    outcomes = {name: part.outcome(parts[name]) for name, part in PARTS.items() if name in parts}
    regions = {name: section(outcomes[name]) if name in outcomes else ABSENT for name in PARTS} | {
        "machine": describe_machine(report) if parts else ABSENT,
        "headline": headline(report, list(outcomes.values())),
    }
    files = {page: fill(page, regions) for page in [root / "README.md", *root.glob("docs/**/*.md")]}
    for outcome in outcomes.values():
        files |= {root / PLOTS / f"{plot.name}.svg": plots.svg(plot) for plot in outcome.plots}
    return {path: text for path, text in files.items() if not path.exists() or path.read_text() != text}


def publish(root: Path) -> None:
    """Bring the pages and plots in line with the report."""
    for path, text in stale_files(root).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def main() -> int:
    """Change nothing if any page has a mistake."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--root", type=Path, default=ROOT, metavar="DIR", help="the checkout; default this one"
    )
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file would change")
    options = parser.parse_args()
    try:
        if not options.check:
            publish(options.root)
        elif stale := stale_files(options.root):
            raise MeasurementError(f"these differ from the report: {', '.join(map(str, stale))}")
    except (MeasurementError, OSError) as error:
        print(f"publish.py: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
