"""The part `restart`: from exec to the first right answer, beside the least that any recovery must do."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass

from harness.outcome import Outcome, Raw, Table, Target, progress, rounded, spread
from harness.processes import Driver, MeasurementError, Server, memory_bytes, starting
from harness.servers import DurableDaemon, Setup
from harness.trials import FIRST, OURS, alternating
from peers import TOOL_LOOP

START_SECONDS_MAX = 60
HUGE_SHARE_MIN = 0.9  # Of the huge pages that the baseline asks for.


@dataclass(frozen=True)
class Memory:
    """A process's own memory, by the size of its pages."""

    huge_bytes: int
    small_bytes: int

    @staticmethod
    def of(pid: int) -> "Memory":
        """Read it. The pages of files don't count."""
        huge = memory_bytes(pid, "AnonHugePages")
        return Memory(huge, memory_bytes(pid, "Anonymous") - huge)

    def beyond(self, other: "Memory") -> "Memory":
        """Give what this has more."""
        return Memory(
            max(self.huge_bytes - other.huge_bytes, 0), max(self.small_bytes - other.small_bytes, 0)
        )


@dataclass(frozen=True)
class Baseline:
    """One run of perf_reread."""

    elapsed_ns: int
    read_ns: int
    touch_ns: int
    file_bytes: int
    huge_bytes: int  # That it was given.


@dataclass(frozen=True)
class Trial:
    """A restart, and the baseline on the same files."""

    files: int
    baseline: Baseline
    restart_ns: int

    @property
    def ratio(self) -> float:
        """Compare the two."""
        return self.restart_ns / self.baseline.elapsed_ns


class Restarter:
    """A daemon that is killed and restarted, and the client that checks its sessions."""

    def __init__(self, stack: ExitStack, setup: Setup, name: str) -> None:
        """Start both, and open the sessions."""
        self.name = name
        self._stack = stack
        self._setup = setup
        self._daemon = DurableDaemon(setup, name, setup.plan.sessions)
        self.server: Server = stack.enter_context(self._daemon.serving())
        arguments = (setup.plan.sessions, self._daemon.socket, "disk", TOOL_LOOP)
        self._driver = Driver(
            stack, None, setup.program("perf_agentgpud"), *arguments, libraries=setup.libraries
        )

    def step_all(self) -> None:
        """Check that every session is there, by sending it an event."""
        self._driver.ask("step_all")
        if (found := self._daemon.sessions()) != self._setup.plan.sessions:
            raise MeasurementError(f"agentgpud has {found:,} of {self._setup.plan.sessions:,} sessions")

    def time_restart(self) -> int:
        """Start the next daemon."""
        start_ns = time.monotonic_ns()
        self.server = self._stack.enter_context(starting(self._daemon.command, None, self._daemon.socket))
        return self._driver.ask("first_answer", START_SECONDS_MAX)["done_ns"] - start_ns

    def time_baseline(self, table: Memory) -> Baseline:
        """Read and checksum the journal's files, and touch as much memory as the table takes."""
        program = self._setup.program("perf_reread")
        with ExitStack() as stack:
            start_ns = time.monotonic_ns()
            reread = Driver(stack, None, program, self._daemon.folder, table.huge_bytes, table.small_bytes)
            done = reread.setup_facts
            huge_bytes = Memory.of(reread.pid).huge_bytes
        return Baseline(
            done["done_ns"] - start_ns, done["read_ns"], done["touch_ns"], done["bytes"], huge_bytes
        )

    def run_trial(self, table: Memory) -> Trial:
        """Kill the daemon after an event for each session, and time the baseline and the restart."""
        self.server.resume()
        self.step_all()
        self.server.kill()
        files = len(self._daemon.files())
        # Unmeasured, so that both find the files cached and the free memory lately used.
        self.time_baseline(table)
        baseline = self.time_baseline(table)
        trial = Trial(files, baseline, self.time_restart())
        self.server.suspend()  # It may be compacting, which would slow another's trial.
        return trial


def table_memory(setup: Setup, restarter: Restarter) -> Memory:
    """Restart once, and see what the daemon has beyond one with the smallest table."""
    with DurableDaemon(setup, f"{restarter.name}-empty", 1).serving() as empty:
        unavoidable = Memory.of(empty.process.pid)
    restarter.server.kill()
    restarter.time_restart()
    return Memory.of(restarter.server.process.pid).beyond(unavoidable)


def tabulate(trials: list[Trial], first: list[Trial]) -> Table:
    """Lay out the medians, and the range of the trials."""

    def row(name: str, numbers: list[float], unit: str) -> list[str]:
        return [name, f"{rounded(statistics.median(numbers))} {unit}", f"{spread(numbers)} {unit}"]

    baselines = [trial.baseline for trial in trials]
    table = [
        ["", "median", "range"],
        row("journal", [baseline.file_bytes / 1e6 for baseline in baselines], "MB"),
        row("baseline", [baseline.elapsed_ns / 1e6 for baseline in baselines], "ms"),
        row("baseline: read and checksum", [baseline.read_ns / 1e6 for baseline in baselines], "ms"),
        row("baseline: first touch", [baseline.touch_ns / 1e6 for baseline in baselines], "ms"),
        row("agentgpud", [trial.restart_ns / 1e6 for trial in trials], "ms"),
        row("agentgpud / baseline", [trial.ratio for trial in trials], "times"),
    ]
    if first:
        table.append(row(f"{FIRST}: journal", [trial.baseline.file_bytes / 1e6 for trial in first], "MB"))
        table.append(row(FIRST, [trial.restart_ns / 1e6 for trial in first], "ms"))
    return table


def measure(stack: ExitStack, setup: Setup) -> Raw:
    """Run this part."""
    plan = setup.plan
    progress(f"  opening {plan.sessions:,} sessions")
    restarters = {OURS: Restarter(stack, setup, "restart")}
    tables = {OURS: table_memory(setup, restarters[OURS])}
    if first := setup.of_first_release():
        restarters[FIRST] = Restarter(stack, first, "restart-first")
        tables[FIRST] = table_memory(first, restarters[FIRST])
    for restarter in restarters.values():
        restarter.server.suspend()
    trials: dict[str, list[Raw]] = {OURS: [], FIRST: []}
    for _, name in alternating(list(restarters), plan.repeats):
        trials[name].append(asdict(restarters[name].run_trial(tables[name])))
    for restarter in restarters.values():
        restarter.server.resume()
        restarter.step_all()
    return {"table": asdict(tables[OURS]), "turns": trials[OURS], "first_release_turns": trials[FIRST]}


def present(raw: Raw) -> Outcome:
    """Make this part's table and goals."""
    table = Memory(**raw["table"])
    trials, first = (
        [
            Trial(trial["files"], Baseline(**trial["baseline"]), trial["restart_ns"])
            for trial in raw.get(key, ())
        ]
        for key in ("turns", "first_release_turns")
    )
    warnings = []
    if any(trial.baseline.huge_bytes < HUGE_SHARE_MIN * table.huge_bytes for trial in trials):
        warnings.append("The baseline got fewer huge pages than the daemon, so it is too slow.")
    # The CUDA engine's table is not in the daemon's memory, so the baseline has nothing to match.
    ratio = statistics.median(trial.ratio for trial in trials) if raw["engine"] == "cpu" else None
    restart_ms = statistics.median(trial.restart_ns for trial in trials) / 1e6
    to_first = restart_ms * 1e6 / statistics.median(trial.restart_ns for trial in first) if first else None
    huge, small = rounded(table.huge_bytes / 1e6), rounded(table.small_bytes / 1e6)
    return Outcome(
        f"Restart: a table of {huge} MB in huge pages and {small} MB in small ones",
        [tabulate(trials, first)],
        [
            Target("restart, to the first release's", to_first, at_most=1),
            Target("restart, to the baseline's", ratio, at_most=2),
        ],
        warnings=warnings,
        remark=f"A restart takes {rounded(restart_ms)} ms, with the journal in the page cache.",
    )
