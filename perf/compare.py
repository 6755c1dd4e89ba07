#!/usr/bin/env python3
"""Measure the bare-ring floor, agentgpud and Redis side by side. docs/performance.md has the method."""

import argparse
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path

import subjects
from subjects import MeasurementError, Setup, Subject

SESSIONS_MAX = 1 << 26
REPEATS_MAX = 100
SECONDS_MAX = 60
ROUND_TRIP_SHARE = 0.4  # Of the time that a rate gets.
IDLE_SHARE_MIN = 0.9  # Of a core, for a process that spins on it.

SESSION_BYTES_MAX = 192
VAR_BYTES = 8


@dataclass(frozen=True)
class Plan:
    """How much to measure."""

    sessions: int
    repeats: int
    seconds: float


FULL = Plan(sessions=1_000_000, repeats=7, seconds=1.5)
QUICK = Plan(sessions=5000, repeats=2, seconds=0.1)


@dataclass(frozen=True)
class Figures:
    """One turn of one subject, or the medians of its turns."""

    events_per_second: float
    round_trip_p50_ns: float
    round_trip_p99_ns: float
    server_cpu_seconds_per_event: float


@dataclass(frozen=True)
class Result:
    """All that was measured of one subject."""

    median: Figures
    turns: list[Figures]
    resident_bytes: int
    huge_page_bytes: int


@dataclass(frozen=True)
class Target:
    """A figure beside its goal. One that was not measured has no value."""

    name: str
    value: float | None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool | None:
        """Tell whether the goal is reached."""
        if self.value is None:
            return None
        return (self.at_least or 0) <= self.value <= (self.at_most or self.value)


def take_turn(subject: Subject, seconds: float) -> Figures:
    """Measure a subject's rate and then its round trip."""
    cpu_before = subjects.cpu_seconds(subject.server_pid)
    rate = subject.driver.ask("rate", seconds)
    cpu = subjects.cpu_seconds(subject.server_pid) - cpu_before
    trip = subject.driver.ask("round_trip", seconds * ROUND_TRIP_SHARE)
    return Figures(rate["events_per_second"], trip["p50"], trip["p99"], cpu / rate["events"])


def summarise(subject: Subject, turns: list[Figures]) -> Result:
    """Take the medians, and read the server's memory."""
    medians = [statistics.median(getattr(turn, field.name) for turn in turns) for field in fields(Figures)]
    resident = subjects.memory_bytes(subject.server_pid, "Rss")
    huge = subjects.memory_bytes(subject.server_pid, "AnonHugePages")
    return Result(Figures(*medians), turns, resident, huge)


def measure(started: dict[str, Subject], plan: Plan) -> dict[str, Result]:
    """Let the subjects take turns, so that a change in the machine's speed hits them all."""
    turns: dict[str, list[Figures]] = {name: [] for name in started}
    for subject in started.values():
        subject.driver.ask("rate", plan.seconds / 3)  # Warms up.
    for repeat in range(plan.repeats):
        print(f"turn {repeat + 1} of {plan.repeats}", file=sys.stderr)
        for name, subject in started.items():
            turns[name].append(take_turn(subject, plan.seconds))
    results = {name: summarise(subject, turns[name]) for name, subject in started.items()}
    for subject in started.values():
        subject.driver.finish()
    return results


def judge(results: dict[str, Result], session_bytes: float | None, var_count: int) -> list[Target]:
    """Set the daemon's figures beside the goals."""
    ours, floor = results["agentgpud"].median, results["floor"].median
    redis = results.get("redis")
    over_redis = ours.events_per_second / redis.median.events_per_second if redis else None
    return [
        Target("rate / the floor's", ours.events_per_second / floor.events_per_second, at_least=0.15),
        Target("rate / Redis's", over_redis, at_least=30),
        Target(
            "median round trip / the floor's", ours.round_trip_p50_ns / floor.round_trip_p50_ns, at_most=3
        ),
        Target(
            f"bytes a session, with {var_count} vars",
            session_bytes,
            at_most=SESSION_BYTES_MAX + VAR_BYTES * var_count,
        ),
    ]


def choose_cpus() -> tuple[int, int]:
    """Pick the server's and the client's processor: neighbours, but not two threads of one core."""
    allowed = sorted(os.sched_getaffinity(0), reverse=True)  # The first ones take most interrupts.

    def core(cpu: int) -> str:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return siblings.read_text() if siblings.exists() else str(cpu)

    if len(allowed) == 1:
        raise MeasurementError("the server and the client need a processor each, and only one is allowed")
    server, *others = allowed
    return server, next((cpu for cpu in others if core(cpu) != core(server)), others[0])


def first_line(*command: str) -> str:
    """Run a program that describes something."""
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]


def describe_hardware(engine: str) -> dict[str, object]:
    """Say what the figures were taken on."""
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")]
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    gpu_query = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return {
        "cpu": models[0] if models else platform.machine(),
        "cpus": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
        "transparent_huge_pages": huge_pages.read_text().strip() if huge_pages.exists() else None,
        "gpu": first_line(*gpu_query) if engine == "cuda" else None,
        "load_average_at_start": os.getloadavg()[0],
    }


def was_busy(floor: Result) -> bool:
    """Tell whether something else ran: on an idle machine the floor's server has all of its core."""
    shares = [turn.events_per_second * turn.server_cpu_seconds_per_event for turn in floor.turns]
    return statistics.median(shares) < IDLE_SHARE_MIN


def print_tables(results: dict[str, Result], targets: list[Target]) -> None:
    """Print the medians, and then the goals."""
    row = "{:10}{:>12}{:>28}{:>10}{:>10}{:>14}".format
    print(row("", "events/s", "slowest to fastest turn", "p50 ns", "p99 ns", "CPU ns/event"))
    for name, result in results.items():
        rate, p50, p99, cpu = astuple(result.median)
        rates = [turn.events_per_second for turn in result.turns]
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(row(name, f"{rate:,.0f}", spread, f"{p50:,.0f}", f"{p99:,.0f}", f"{cpu * 1e9:,.1f}"))
    if "redis" not in results:
        print(f"{'redis':10}{'skipped':>12}")
    print()
    for target in targets:
        goal = f"at least {target.at_least}" if target.at_most is None else f"at most {target.at_most}"
        value = "" if target.value is None else f"{target.value:.3f}"
        verdict = {None: "skipped", True: "met", False: "MISSED"}[target.met]
        print(f"{target.name:34}{value:>10}  {goal:15}{verdict}")


def run(options: argparse.Namespace, plan: Plan, stack: ExitStack) -> dict[str, object]:
    """Make one run, print its tables, and give its report."""
    redis_version = None if options.without_redis else first_line(subjects.find_redis(), "--version")
    hardware = describe_hardware(options.engine)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agentgpu-perf-")))
    setup = Setup(options.bin.resolve(), folder, plan.sessions, *(options.cpus or choose_cpus()))

    print(f"opening {plan.sessions:,} sessions in each", file=sys.stderr)
    started = {
        "floor": subjects.start_floor(stack, setup),
        "agentgpud": subjects.start_agentgpud(stack, setup, options.engine),
    }
    if redis_version:
        started["redis"] = subjects.start_redis(stack, setup)
    results = measure(started, plan)

    session_bytes = None  # The CUDA engine's table is not in the daemon's memory.
    if options.engine == "cpu":
        growth = results["agentgpud"].resident_bytes - subjects.empty_daemon_bytes(setup)
        session_bytes = growth / plan.sessions
    var_count = started["agentgpud"].driver.greeting["vars"]
    targets = judge(results, session_bytes, var_count)

    print(
        f"{hardware['cpu']}; {options.engine} engine; {plan.sessions:,} sessions; medians of {plan.repeats}\n"
    )
    print_tables(results, targets)
    if plan.sessions != FULL.sessions:
        print(f"\nThe goals are set for {FULL.sessions:,} sessions, so this run does not test them.")
    if busy := was_busy(results["floor"]):
        print("\nOther work took part of the server's core, so these figures are not reliable.")
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "hardware": hardware,
        "machine_was_busy": busy,
        "method": {
            "described_in": "docs/performance.md",
            "engine": options.engine,
            "sessions": plan.sessions,
            "turns": plan.repeats,
            "rate_seconds": plan.seconds,
            "round_trip_seconds": round(plan.seconds * ROUND_TRIP_SHARE, 6),
            "server_cpu": setup.server_cpu,
            "client_cpu": setup.client_cpu,
            "redis": {"version": redis_version, "settings": subjects.REDIS_SETTINGS}
            if redis_version
            else None,
        },
        "results": {name: asdict(result) for name, result in results.items()},
        "skipped": [] if redis_version else ["redis"],
        "session": {"bytes": session_bytes, "vars": var_count},
        "targets": [{**asdict(target), "met": target.met} for target in targets],
    }


def parse_options() -> tuple[argparse.Namespace, Plan]:
    """Read the command line, and refuse what can't work before anything starts."""
    parser = argparse.ArgumentParser(description=__doc__)
    programs = Path(__file__).resolve().parent.parent / "build" / "bin"
    parser.add_argument("--bin", type=Path, default=programs, metavar="DIR", help="the built programs")
    parser.add_argument("--engine", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quick", action="store_true", help="a smoke test, whose figures mean little")
    parser.add_argument("--without-redis", action="store_true", help="report Redis as skipped")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the report there, as JSON")
    parser.add_argument("--sessions", type=int, help=f"default {FULL.sessions}")
    parser.add_argument("--repeats", type=int, help=f"turns for each subject; default {FULL.repeats}")
    parser.add_argument("--seconds", type=float, help=f"for one turn's rate; default {FULL.seconds}")
    parser.add_argument("--cpus", type=int, nargs=2, metavar=("SERVER", "CLIENT"), help="where to pin them")
    options = parser.parse_args()

    chosen = asdict(QUICK if options.quick else FULL)
    for name, most in (("sessions", SESSIONS_MAX), ("repeats", REPEATS_MAX), ("seconds", SECONDS_MAX)):
        if (given := getattr(options, name)) is not None:
            if not 0 < given <= most:
                parser.error(f"--{name} must be above 0 and at most {most}")
            chosen[name] = given
    allowed = os.sched_getaffinity(0)
    if options.cpus and len(allowed & set(options.cpus)) != len(options.cpus):
        parser.error(f"--cpus needs two different ones of {sorted(allowed)}")
    if options.output and (options.output.is_dir() or not os.access(options.output.parent, os.W_OK)):
        parser.error(f"cannot write {options.output}")
    return options, Plan(**chosen)


def main() -> int:
    """Fail on a wrong decision or a broken set-up, but never on speed."""
    options, plan = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    try:
        with ExitStack() as stack:
            report = run(options, plan, stack)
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
