#!/usr/bin/env python3
"""Measure agentgpud beside Redis and the machine's own floors. docs/performance.md has the method."""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import durable
import in_memory
import machine
import restart
from outcome import Outcome
from processes import MeasurementError, output_of
from subjects import Plan, Setup, find_redis

SESSIONS = 1_000_000
LIMITS = {"sessions": 1 << 26, "repeats": 100, "seconds": 60}
QUICK = Plan(sessions=5000, repeats=2, seconds=0.1, slack_kb=64)


@dataclass(frozen=True)
class Part:
    """Measurements that can be taken by themselves."""

    measure: Callable[[ExitStack, Setup], Outcome]
    plan: Plan
    uses_redis: bool
    uses_disk: bool


PARTS = {
    "memory": Part(in_memory.measure, Plan(SESSIONS, 7, 1.5), uses_redis=True, uses_disk=False),
    "durable": Part(durable.measure, Plan(SESSIONS, 7, 2), uses_redis=True, uses_disk=True),
    "restart": Part(restart.measure, Plan(SESSIONS, 7, 0), uses_redis=False, uses_disk=True),
}


def run_part(part: Part, options: argparse.Namespace, redis: str | None) -> Outcome:
    """Measure in folders of its own, and leave no file or process behind."""
    given = {name: getattr(options, name) for name in LIMITS if getattr(options, name) is not None}
    plan = replace(QUICK if options.quick else part.plan, **given)
    with ExitStack() as stack:
        sockets, state = (
            Path(stack.enter_context(TemporaryDirectory(prefix="agentgpu-perf-", dir=parent))).resolve()
            for parent in (None, options.state_dir)
        )
        setup = Setup(plan, options.bin.resolve(), options.engine, redis, options.cpus, sockets, state)
        outcome = part.measure(stack, setup)

    outcome.details.update(sessions=plan.sessions, repeats=plan.repeats)
    if plan.sessions != SESSIONS:
        outcome.warnings.append(f"The goals are set for {SESSIONS:,} sessions, not for {plan.sessions:,}.")
    if part.uses_disk and (kind := machine.file_system(options.state_dir)) in machine.MEMORY_FILE_SYSTEMS:
        outcome.warnings.append(f"NO DISK was measured: {options.state_dir} is a {kind}. See --state-dir.")
    return outcome


def run(options: argparse.Namespace) -> dict[str, object]:
    """Run the chosen parts, print their tables, and give the report."""
    parts = {name: part for name, part in PARTS.items() if name in options.only}
    needs_redis = not options.without_redis and any(part.uses_redis for part in parts.values())
    redis = find_redis() if needs_redis else None
    hardware = machine.describe_hardware(options.engine)
    hardware["file_system"] = machine.file_system(options.state_dir)
    print(f"{hardware['cpu']}; {options.engine} engine; state on {hardware['file_system']}", flush=True)

    report: dict[str, object] = {
        "date": datetime.now(UTC).date().isoformat(),
        "method": "docs/performance.md",
        "hardware": hardware,
        "engine": options.engine,
        "redis": output_of(redis, "--version").strip() if redis else None,
    }
    for name, part in parts.items():
        outcome = run_part(part, options, redis)
        outcome.show()
        report[name] = outcome.report()
    return report


def parse_options() -> argparse.Namespace:
    """Read the command line, and refuse what can't work before anything starts."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    programs = Path(__file__).resolve().parent.parent / "build" / "bin"
    add("--bin", type=Path, default=programs, metavar="DIR", help="the built programs")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    add("--engine", choices=["cpu", "cuda"], default="cpu")
    add("--state-dir", type=Path, default="/var/tmp", metavar="DIR", help="on the disk; default %(default)s")
    add("--quick", action="store_true", help="a smoke test, whose figures mean little")
    add("--without-redis", action="store_true", help="report Redis as skipped")
    add("--output", type=Path, metavar="FILE", help="write the report there, as JSON")
    add("--sessions", type=int, help=f"default {SESSIONS}")
    add("--repeats", type=int, help="turns for each subject")
    add("--seconds", type=float, help="for one turn's rate")
    add("--cpus", type=int, nargs=2, metavar=("SERVER", "CLIENT"), help="where the part `memory` pins them")
    options = parser.parse_args()

    for name, most in LIMITS.items():
        if (given := getattr(options, name)) is not None and not 0 < given <= most:
            parser.error(f"--{name} must be above 0 and at most {most}")
    allowed = os.sched_getaffinity(0)
    if options.cpus and len(allowed & set(options.cpus)) != len(options.cpus):
        parser.error(f"--cpus needs two different ones of {sorted(allowed)}")
    if not options.state_dir.is_dir() or not os.access(options.state_dir, os.W_OK):
        parser.error(f"--state-dir needs a folder that can be written, and {options.state_dir} is not one")
    if options.output and (options.output.is_dir() or not os.access(options.output.parent, os.W_OK)):
        parser.error(f"cannot write {options.output}")
    return options


def main() -> int:
    """Fail on a wrong decision or a broken set-up, but never on speed."""
    options = parse_options()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # So that the servers are stopped.
    try:
        report = run(options)
        if options.output:
            options.output.write_text(json.dumps(report, indent=2) + "\n")
    except (MeasurementError, OSError, subprocess.SubprocessError) as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("compare.py: interrupted", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
