#!/usr/bin/env python3
"""Measure agentgpud beside its peers. `./dev bench` runs this; see docs/internals/benchmark.md."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import publish
from harness import machine
from harness.outcome import Outcome, Raw, progress
from harness.processes import MeasurementError, output_of
from harness.servers import FIRST_COMMIT, Plan, Setup, find_redis
from parts import PARTS, SESSIONS, Part

LIMITS = {"sessions": 1 << 26, "repeats": 100, "seconds": 60}
QUICK = Plan(sessions=5000, repeats=2, seconds=0.1, slack_kb=64)


def caveats(part: Part, plan: Plan, options: argparse.Namespace) -> list[str]:
    """Say what keeps a part's figures from being comparable."""
    found, state_dir = [], options.state_dir
    if plan != part.plan:
        size = f"{plan.sessions:,} sessions, {plan.repeats} trials of {plan.seconds} s"
        found.append(f"This is not the usual plan: {size}.")
    if part.uses_disk and (kind := machine.file_system(state_dir)) in machine.MEMORY_FILE_SYSTEMS:
        found.append(f"NO DISK was measured: {state_dir} is a {kind}. See --state-dir.")
    if part.uses_first_release and not options.first_release:
        found.append(
            f"The first release was left out: it is built from commit {FIRST_COMMIT} in git's history."
        )
    return found


def run_part(part: Part, options: argparse.Namespace, redis: str | None) -> Raw:
    """Measure in folders of its own, and leave no file or process behind."""
    given = {name: getattr(options, name) for name in LIMITS if getattr(options, name) is not None}
    plan = replace(QUICK if options.quick else part.plan, **given)
    programs = options.bin.resolve()
    start, load_average = time.monotonic(), os.getloadavg()[0]
    with ExitStack() as stack:
        sockets, state = (
            Path(stack.enter_context(TemporaryDirectory(prefix="agentgpu-perf-", dir=parent))).resolve()
            for parent in (None, options.state_dir)
        )
        setup = Setup(
            plan, programs, options.engine, redis, options.cpus, sockets, state, options.first_release
        )
        raw = part.measure(stack, setup)

    version = redis and re.search(r"v=(\S+)", output_of(redis, "--version"))
    circumstances = {
        "date": datetime.now(UTC).date().isoformat(),
        "took_seconds": round(time.monotonic() - start, 1),
        "load_average_at_start": round(load_average, 2),
        "plan": asdict(plan),
        "engine": options.engine,
        "compiler": machine.compiler_of(programs),
        "redis": f"Redis {version[1]}" if version else None,
        "warnings": raw.pop("warnings", []) + caveats(part, plan, options),
    }
    as_stored: Raw = json.loads(json.dumps(circumstances | raw))
    return as_stored


def record(root: Path, report: Raw) -> None:
    """Put these parts in a checkout's report and pages. Its others stay, if they are from this machine."""
    path = root / publish.REPORT
    earlier = publish.read_report(path)
    kept = earlier["parts"]
    if kept and not machine.is_same(earlier["machine"], report["machine"]):
        progress(f"Dropping the parts that another machine measured: {', '.join(kept)}")
        kept = {}
    publish.write_report(path, report | {"parts": kept | report["parts"]})
    publish.publish(root)


def run(options: argparse.Namespace) -> None:
    """Run the chosen parts. Each is printed and saved as it ends, so a later failure does not lose it."""
    parts = {name: part for name, part in PARTS.items() if name in options.only}
    needs_redis = not options.without_redis and any(part.uses_redis for part in parts.values())
    redis = find_redis() if needs_redis else None
    if options.publish:
        publish.stale_files(options.publish)  # Fails now, if it would later.
    hardware = machine.describe_hardware(options.engine)
    hardware["file_system"] = machine.file_system(options.state_dir)
    print(f"{hardware['cpu']}; {options.engine} engine; state on {hardware['file_system']}", flush=True)

    report: Raw = {"method": "docs/internals/benchmark.md", "machine": hardware, "parts": {}}
    for name, part in parts.items():
        progress(name)
        report["parts"][name] = raw = run_part(part, options, redis if part.uses_redis else None)
        if options.output:
            publish.write_report(options.output, report)
        if options.publish:
            record(options.publish, report)
        part.outcome(raw).show()
    goals = [goal for name, raw in report["parts"].items() for goal in parts[name].outcome(raw).targets]
    if len(parts) > 1:
        Outcome("All goals that were measured", [], [goal for goal in goals if goal.value is not None]).show()


def parse_options() -> argparse.Namespace:
    """Read the command line, and refuse what can't work before anything starts."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    programs = publish.ROOT / "build/release/bin"
    add("--bin", type=Path, default=programs, metavar="DIR", help="the built programs")
    add(
        "--first-release",
        type=lambda text: Path(text).resolve(),
        metavar="DIR",
        help=f"the build folder of commit {FIRST_COMMIT}",
    )
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    add("--engine", choices=["cpu", "cuda"], default="cpu")
    add("--state-dir", type=Path, default="/var/tmp", metavar="DIR", help="on the disk; default %(default)s")
    add("--quick", action="store_true", help="a smoke test, whose figures mean little")
    add("--without-redis", action="store_true", help="report Redis as skipped")
    add("--output", type=Path, metavar="FILE", help="write the report there, as JSON")
    add(
        "--publish",
        type=Path,
        nargs="?",
        const=publish.ROOT,
        metavar="DIR",
        help="put the figures in the report, pages and plots of this checkout, or of that one",
    )
    add("--sessions", type=int, help=f"default {SESSIONS}")
    add("--repeats", type=int, help="trials for each subject")
    add("--seconds", type=float, help="for one trial's rate")
    add("--cpus", type=int, nargs=2, metavar=("SERVER", "CLIENT"), help="where the parts in memory pin them")
    options = parser.parse_args()

    for name, most in LIMITS.items():
        if (given := getattr(options, name)) is not None and not 0 < given <= most:
            parser.error(f"--{name} must be above 0 and at most {most}")
    for needed in ("bin/agentgpud", "bin/agentgpuctl", "lib/libagentgpu.so.0"):
        if options.first_release and not (options.first_release / needed).exists():
            parser.error(f"--first-release needs a build folder with {needed}")
    if options.publish and options.engine != "cpu":
        parser.error("--publish is for the CPU engine, which the pages describe; use --output")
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
        run(options)
    except (MeasurementError, OSError, subprocess.SubprocessError) as error:
        print(f"bench.py: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bench.py: interrupted", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
