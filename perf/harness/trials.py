"""Runs interleaved trials of servers in memory, and computes their figures.

A subject is one of the things that a table compares, and a trial is one timed measurement of it.
Reports list a subject's trials under the key "turns".
"""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from peers import TOOL_LOOP

from harness import machine
from harness.outcome import Raw, Table, microseconds, progress, rounded
from harness.processes import Driver, cpu_seconds, memory_bytes, serving, wait_until
from harness.servers import REDIS_SETTINGS, TOOL_LOOP_LUA, Redis, Setup, daemon_command, status_of

FLOOR, HANDWRITTEN, OURS, REDIS = "floor", "hand-written", "agentgpud", "Redis"
PRESET = "agentgpud, shipped preset"  # Every other subject runs the frozen copy, or a port of it.
INTERPRETED = "agentgpud, interpreted"
FIRST = "first release"
FIRST_INTERPRETED = "first release, interpreted"

# Of the time that a rate gets.
WARM_UP_SHARE = 0.1
ROUND_TRIP_SHARE = 1 / 3

BUSY_SHARE_MIN = 0.9  # Of a core, for a process that spins on it.
PERCENTILES = {"p50": 0.5, "p99": 0.99, "p999": 0.999}
SAMPLES_ABOVE_MIN = 3  # A percentile with fewer is not shown.

Trial = dict[str, int]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Subject:
    """A server with its sessions open, and the driver that loads it."""

    driver: Driver
    server_pid: int
    prepare: Callable[[], object] = lambda: None  # Before each trial, if several subjects share a server.
    others: Sequence[Driver] = ()  # Further clients, which add load while the rate is measured.

    def load(self, command: str, seconds: float) -> Trial:
        """Add to the driver's answer what both sides have used meanwhile."""
        pids = {"server_cpu_ns": self.server_pid, "client_cpu_ns": self.driver.pid}
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        answer = self._ask_all(command, seconds) if self.others else self.driver.ask(command, seconds)
        return answer | {name: round((cpu_seconds(pid) - before[name]) * 1e9) for name, pid in pids.items()}

    def run_trial(self, seconds: float) -> Trial:
        """Measure the rate and then the round trip."""
        self.prepare()
        self.load("rate", seconds * WARM_UP_SHARE)
        rate = self.load("rate", seconds)
        trips = self.driver.ask("round_trip", seconds * ROUND_TRIP_SHARE)
        return {**rate, "samples": trips.pop("events"), **trips}

    def _ask_all(self, command: str, seconds: float) -> Trial:
        """Add up rates. The time is from before the first begins until the last has answered."""
        drivers = [self.driver, *self.others]
        with ThreadPoolExecutor(len(drivers)) as threads:
            start_ns = time.monotonic_ns()
            rates = list(threads.map(lambda driver: driver.ask(command, seconds), drivers))
            elapsed_ns = time.monotonic_ns() - start_ns
        events, waited_ns = (sum(rate[name] for rate in rates) for name in ("events", "waited_ns"))
        return {"events": events, "elapsed_ns": elapsed_ns, "waited_ns": waited_ns // len(rates)}


class Testbed:
    """Starts servers on one core and their drivers on another."""

    def __init__(self, stack: ExitStack, setup: Setup) -> None:
        """Choose the cores."""
        self._stack = stack
        self._setup = setup
        self._server_cpu, self._client_cpu = setup.cpus or machine.choose_cpus()
        self._drivers: list[Driver] = []
        self._daemon_sockets: dict[int, Path] = {}

    def floor(self, sessions: int) -> Subject:
        """Start the bare rings, whose driver forks its own server."""
        driver = self._drive("perf_floor", sessions, self._server_cpu)
        return Subject(driver, driver.setup_facts["server_pid"])

    def handwritten(self, sessions: int) -> Subject:
        """Start `tool_loop` in C++, under the daemon's own driver."""
        socket = self._new_socket()
        pid = self._serve([self._setup.program("perf_handwritten"), sessions, socket], socket)
        return Subject(self._drive("perf_agentgpud", sessions, socket, "memory", TOOL_LOOP), pid)

    def daemon(
        self,
        sessions: int,
        load: str = "tool_loop",
        clients: int = 1,
        program: Path | str = TOOL_LOOP,
        release: Setup | None = None,
    ) -> Subject:
        """Start agentgpud, with a table that the sessions fill exactly. `release` stands for another's."""
        socket, setup = self._new_socket(), release or self._setup
        command = [*daemon_command(setup, socket, sessions), "--engine-cpu", self._server_cpu]
        pid = self._serve(command, socket)
        self._daemon_sockets[pid] = socket
        arguments = socket, "memory", program, load, clients
        return Subject(self._drive("perf_agentgpud", sessions, *arguments, libraries=setup.libraries), pid)

    def interpreting_daemon(self, sessions: int, release: Setup | None = None) -> Subject:
        """Start agentgpud with the frozen copy and an event that nobody sends, so that it is not compiled."""
        program = self._setup.sockets / "interpreted.toml"
        text = TOOL_LOOP.read_text().replace("\n[events]\n", "\n[events]\nunsent = []\n")
        program.write_text(f'{text}\n[[rules]]\non = "unsent"\nset = {{ attempts = 0 }}\n')
        return self.daemon(sessions, program=program, release=release)

    def preset_daemon(self, sessions: int) -> Subject:
        """Start agentgpud with the shipped `tool_loop` in place of the frozen copy."""
        return self.daemon(sessions, program="preset")

    def sharded_daemon(self, sessions: int, shards: int, clients: int) -> Subject:
        """Start agentgpud, and client processes that share the sessions. Nothing is pinned."""
        socket = self._new_socket()
        room = sessions + sessions // 10 + 100 * shards  # Keys don't spread over the shards quite evenly.
        command = daemon_command(self._setup, socket, room) + (["--shards", shards] if shards > 1 else [])
        pid = self._stack.enter_context(serving(command, None, socket)).process.pid
        self._daemon_sockets[pid] = socket
        first, *others = (
            self._drive(
                "perf_agentgpud", (sessions + n) // clients, socket, "memory", TOOL_LOOP, is_pinned=False
            )
            for n in range(clients)
        )
        return Subject(first, pid, others=others)

    def redis(self, sessions: int) -> Subject:
        """Start Redis without persistence."""
        redis = Redis(self._setup, "memory-redis", REDIS_SETTINGS)
        pid = self._serve(redis.command, redis.socket)
        return Subject(self._drive("perf_redis", sessions, redis.socket, "memory", TOOL_LOOP_LUA, 1), pid)

    def status(self, daemon: Subject) -> Raw:
        """Ask an idle agentgpud about itself. Its counts are sure to be whole only once it has parked."""
        ask = partial(status_of, self._setup, self._daemon_sockets[daemon.server_pid])
        wait_until(lambda: ask()["parked"], "agentgpud to park")
        return ask()

    def run_trials(self, subjects: Mapping[str, Subject]) -> Raw:
        """Interleave them, so that a change in the machine's speed hits them all."""
        plan = self._setup.plan
        results: Raw = {name: {"turns": []} for name in subjects}
        for repeat, name in alternating(list(subjects), plan.repeats):
            subject, result = subjects[name], results[name]
            result["turns"].append(subject.run_trial(plan.seconds))
            if repeat == plan.repeats - 1:
                result["resident_bytes"] = memory_bytes(subject.server_pid, "Rss")
                result["huge_page_bytes"] = memory_bytes(subject.server_pid, "AnonHugePages")
        return {"server_cpu": self._server_cpu, "client_cpu": self._client_cpu, "subjects": results}

    def finish(self) -> None:
        """Let the drivers make their last checks."""
        for driver in self._drivers:
            driver.finish()

    def _new_socket(self) -> Path:
        return self._setup.sockets / f"{len(self._drivers)}.sock"

    def _serve(self, command: Sequence[object], socket: Path) -> int:
        return self._stack.enter_context(serving(command, self._server_cpu, socket)).process.pid

    def _drive(
        self,
        program: str,
        sessions: int,
        *arguments: object,
        is_pinned: bool = True,
        libraries: Path | None = None,
    ) -> Driver:
        progress(f"  {program} opens {sessions:,} sessions")
        path, cpu = self._setup.program(program), self._client_cpu if is_pinned else None
        self._drivers.append(Driver(self._stack, cpu, path, sessions, *arguments, libraries=libraries))
        return self._drivers[-1]


def alternating(keys: Sequence[Key], repeats: int) -> Iterator[tuple[int, Key]]:
    """Repeat the keys. The order reverses each time, so that a drift favours none."""
    for repeat in range(repeats):
        progress(f"  trial {repeat + 1} of {repeats}")
        for key in reversed(keys) if repeat % 2 else keys:
            yield repeat, key


def rate_of(trial: Trial) -> float:
    """Give the events a second."""
    return trial["events"] * 1e9 / trial["elapsed_ns"]


def p50_of(trial: Trial) -> float:
    """Give the median round trip in nanoseconds."""
    return trial["p50"]


def waiting_of(trial: Trial) -> float:
    """Give the share of the time in which the client had nothing to do."""
    return trial["waited_ns"] / trial["elapsed_ns"]


def figures(raw: Raw, name: str, figure: Callable[[Trial], float]) -> list[float]:
    """Give one figure of each of a subject's trials."""
    return list(map(figure, raw["subjects"][name]["turns"]))


def median_of(raw: Raw, name: str, figure: Callable[[Trial], float]) -> float:
    """Give the median of one figure over a subject's trials."""
    return statistics.median(figures(raw, name, figure))


def ratio(raw: Raw, figure: Callable[[Trial], float], name: str, other: str) -> float:
    """Compare two subjects trial by trial, and take the median."""
    pairs = zip(figures(raw, name, figure), figures(raw, other, figure), strict=True)
    return statistics.median(one / another for one, another in pairs)


def percentile_cells(trials: Sequence[Trial]) -> list[str]:
    """Write the medians of the trials' percentiles."""
    samples = statistics.median(trial["samples"] for trial in trials)
    return [
        microseconds(statistics.median(trial[name] for trial in trials))
        if samples * (1 - part) >= SAMPLES_ABOVE_MIN
        else ""
        for name, part in PERCENTILES.items()
    ]


def cpu_cell(trials: Sequence[Trial], events: str = "events") -> str:
    """Write the server's time for an event."""
    return f"{rounded(statistics.median(trial['server_cpu_ns'] / trial[events] for trial in trials))} ns"


def tabulate(raw: Raw, heading: str) -> Table:
    """Lay out each subject's medians."""
    rates, trips = ["events a second", "range"], ["round trip, p50", "p99", "p99.9"]
    table = [[heading, *rates, *trips, "CPU an event", "memory", "client waits"]]
    for name, result in raw["subjects"].items():
        trials = result["turns"]
        rate, each = median_of(raw, name, rate_of), figures(raw, name, rate_of)
        table.append(
            [
                name,
                rounded(rate),
                f"{min(each) / rate - 1:+.0%} to {max(each) / rate - 1:+.0%}",
                *percentile_cells(trials),
                cpu_cell(trials),
                f"{rounded(result['resident_bytes'] / 1e6)} MB",
                f"{median_of(raw, name, waiting_of):.0%}",
            ]
        )
    return table


def disturbance(raw: Raw) -> list[str]:
    """Warn if something else ran: on an idle machine both sides have all of their cores during a rate."""
    trials = [trial for result in raw["subjects"].values() for trial in result["turns"]]
    shares = [min(trial["server_cpu_ns"], trial["client_cpu_ns"]) / trial["elapsed_ns"] for trial in trials]
    is_undisturbed = statistics.median(shares) >= BUSY_SHARE_MIN
    return [] if is_undisturbed else ["Other work took part of the cores, so these figures are not reliable."]
