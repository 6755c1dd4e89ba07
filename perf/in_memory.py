"""The part `memory`: the bare-ring floor, and agentgpud and Redis without persistence."""

import statistics
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass

import machine
from outcome import Outcome, Table, Target, microseconds, progress, rounded, spread
from processes import Driver, cpu_seconds, memory_bytes, serving
from subjects import REDIS_SETTINGS, TOOL_LOOP_LUA, Plan, Redis, Setup, daemon_command

ROUND_TRIP_SHARE = 0.4  # Of the time that a rate gets.
IDLE_SHARE_MIN = 0.9  # Of a core, for a process that spins on it.

SESSION_BYTES_MAX = 192
VAR_BYTES = 8


@dataclass(frozen=True)
class Subject:
    """A server with its sessions open, and the driver that loads it."""

    driver: Driver
    server_pid: int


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


def start(stack: ExitStack, setup: Setup, server_cpu: int, client_cpu: int) -> dict[str, Subject]:
    """Start the servers on one core and their drivers on the other, and open the sessions."""
    sessions = setup.plan.sessions

    def drive(name: str, *arguments: object) -> Driver:
        return Driver(stack, client_cpu, setup.program(name), sessions, *arguments)

    floor = drive("perf_floor", server_cpu)  # It forks its own server.
    started = {"floor": Subject(floor, floor.greeting["server_pid"])}

    socket = setup.sockets / "memory.sock"
    command = [*daemon_command(setup, socket, sessions), "--engine-cpu", server_cpu]
    pid = stack.enter_context(serving(command, server_cpu, socket)).process.pid
    started["agentgpud"] = Subject(drive("perf_agentgpud", socket, "memory"), pid)

    if setup.redis:
        redis = Redis(setup, "memory-redis", REDIS_SETTINGS)
        pid = stack.enter_context(serving(redis.command, server_cpu, redis.socket)).process.pid
        started["Redis"] = Subject(drive("perf_redis", redis.socket, "memory", TOOL_LOOP_LUA, 1), pid)
    return started


def take_turn(subject: Subject, seconds: float) -> Figures:
    """Measure a subject's rate and then its round trip."""
    cpu_before = cpu_seconds(subject.server_pid)
    rate = subject.driver.ask("rate", seconds)
    cpu = cpu_seconds(subject.server_pid) - cpu_before
    trip = subject.driver.ask("round_trip", seconds * ROUND_TRIP_SHARE)
    return Figures(rate["events"] * 1e9 / rate["elapsed_ns"], trip["p50"], trip["p99"], cpu / rate["events"])


def summarise(subject: Subject, turns: list[Figures]) -> Result:
    """Take the medians, and read the server's memory."""
    medians = map(statistics.median, zip(*map(astuple, turns), strict=True))
    resident = memory_bytes(subject.server_pid, "Rss")
    huge = memory_bytes(subject.server_pid, "AnonHugePages")
    return Result(Figures(*medians), turns, resident, huge)


def take_turns(started: dict[str, Subject], plan: Plan) -> dict[str, Result]:
    """Let the subjects take turns, so that a change in the machine's speed hits them all."""
    turns: dict[str, list[Figures]] = {name: [] for name in started}
    for subject in started.values():
        subject.driver.ask("rate", plan.seconds / 3)  # Warms up.
    for repeat in range(plan.repeats):
        progress(f"memory: turn {repeat + 1} of {plan.repeats}")
        for name, subject in started.items():
            turns[name].append(take_turn(subject, plan.seconds))
    results = {name: summarise(subject, turns[name]) for name, subject in started.items()}
    for subject in started.values():
        subject.driver.finish()
    return results


def bytes_a_session(setup: Setup, resident_bytes: int) -> float | None:
    """Count all that a full daemon has beyond one with the smallest table."""
    if setup.engine != "cpu":
        return None  # The table is not in the daemon's memory.
    socket = setup.sockets / "empty.sock"
    with serving(daemon_command(setup, socket, 1), None, socket) as empty:
        return (resident_bytes - memory_bytes(empty.process.pid, "Rss")) / setup.plan.sessions


def judge(results: dict[str, Result], session_bytes: float | None, var_count: int) -> list[Target]:
    """Set the daemon's figures beside the goals."""
    ours, floor = results["agentgpud"].median, results["floor"].median
    redis = results.get("Redis")
    over_redis = ours.events_per_second / redis.median.events_per_second if redis else None
    bytes_max = SESSION_BYTES_MAX + VAR_BYTES * var_count
    return [
        Target("rate, of the floor's", ours.events_per_second / floor.events_per_second, at_least=0.15),
        Target("rate, to Redis's", over_redis, at_least=30),
        Target(
            "median round trip, to the floor's", ours.round_trip_p50_ns / floor.round_trip_p50_ns, at_most=3
        ),
        Target(f"bytes a session, with {var_count} vars", session_bytes, at_most=bytes_max),
    ]


def was_busy(floor: Result) -> bool:
    """Tell whether something else ran: on an idle machine the floor's server has all of its core."""
    shares = [turn.events_per_second * turn.server_cpu_seconds_per_event for turn in floor.turns]
    return statistics.median(shares) < IDLE_SHARE_MIN


def tabulate(results: dict[str, Result]) -> Table:
    """Lay out the medians."""
    table = [["", "events a second", "its turns", "round trip, p50", "p99", "CPU an event"]]
    for name, result in results.items():
        rate, p50, p99, cpu = astuple(result.median)
        rates = spread([turn.events_per_second for turn in result.turns])
        table.append(
            [name, rounded(rate), rates, microseconds(p50), microseconds(p99), f"{rounded(cpu * 1e9)} ns"]
        )
    return table


def measure(stack: ExitStack, setup: Setup) -> Outcome:
    """Run this part."""
    server_cpu, client_cpu = setup.cpus or machine.choose_cpus()
    progress(f"memory: opening {setup.plan.sessions:,} sessions in each")
    started = start(stack, setup, server_cpu, client_cpu)
    results = take_turns(started, setup.plan)
    session_bytes = bytes_a_session(setup, results["agentgpud"].resident_bytes)
    busy = "Other work took part of the server's core, so these figures are not reliable."
    return Outcome(
        f"In memory: servers on CPU {server_cpu}, clients on CPU {client_cpu}",
        [tabulate(results)],
        judge(results, session_bytes, started["agentgpud"].driver.greeting["vars"]),
        {
            "server_cpu": server_cpu,
            "client_cpu": client_cpu,
            "rate_seconds": setup.plan.seconds,
            "round_trip_seconds": round(setup.plan.seconds * ROUND_TRIP_SHARE, 6),
            "redis_settings": REDIS_SETTINGS,
            "results": {name: asdict(result) for name, result in results.items()},
        },
        [busy] if was_busy(results["floor"]) else [],
    )
