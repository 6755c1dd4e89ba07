#!/usr/bin/env python3
"""Measure the Python package beside its peers and its first release. `./dev bench-python` runs this."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from harness import machine
from harness.outcome import Outcome
from harness.processes import MeasurementError
from python_package import agents, batches, chats, cluster, deltas, first_release, flows, takeovers, watchers

PARTS = "chats", "agents", "flows", "cluster", "deltas", "watchers", "takeovers", "batches", "release"


def measure(options: argparse.Namespace) -> dict[str, object]:
    """Print each part's figures, and give the report."""
    file_system = machine.file_system(options.state_dir)
    if file_system in machine.MEMORY_FILE_SYSTEMS:
        raise MeasurementError(f"{options.state_dir} is in memory, where a sync is free; give --state-dir")
    report: dict[str, object] = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": machine.describe_hardware("cpu"),
        "python": sys.version.split()[0],
        "file_system": file_system,
    }
    parts: dict[str, Callable[[], Outcome]] = {
        "chats": lambda: chats.outcome(options.state_dir),  # First, while no memory is free to be reused.
        "agents": lambda: agents.outcome(options.state_dir, repeats=5, seconds=1.5),
        "flows": lambda: flows.outcome(options.state_dir, repeats=5, seconds=4),
        "cluster": lambda: cluster.outcome(options.bin, options.state_dir, repeats=5, seconds=3),
        "deltas": lambda: deltas.outcome(options.state_dir),
        "watchers": lambda: watchers.outcome(options.state_dir),
        "takeovers": lambda: takeovers.outcome(options.state_dir),
        "batches": lambda: batches.outcome(options.bin),
        "release": lambda: first_release.outcome(
            options.first_release, options.state_dir, repeats=9, seconds=1.5
        ),
    }
    for name in options.only:
        outcome = parts[name]()
        outcome.show()
        report[name] = outcome.report()
    return report


def main() -> int:
    """Fail on a wrong answer or a broken set-up, but never on speed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the built programs")
    parser.add_argument(
        "--state-dir", type=Path, default=Path("/var/tmp"), help="a folder on the disk to measure"
    )
    parser.add_argument("--first-release", type=Path, required=True, help="the folder with its package")
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="also write every trial there")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS)
    )
    options = parser.parse_args()
    os.environ.pop("AGENTGPU_SOCKET", None)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # So that the servers are stopped.
    try:
        report = measure(options)
        if options.output:
            options.output.write_text(json.dumps(report, indent=1) + "\n")
    except (MeasurementError, OSError, KeyboardInterrupt) as error:
        print(f"bench_python.py: {str(error) or 'interrupted'}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
