"""agentgpud with all of its sessions, as in the part `durable`, for comparison with the peers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness.outcome import Raw
from harness.processes import Driver, MeasurementError
from harness.servers import DurableDaemon, Setup
from peers import TOOL_LOOP

from parts.workflows.usage import Processes


class Daemon:
    """It is suspended outside its trials, so its compactions count against it."""

    def __init__(self, stack: ExitStack, setup: Setup) -> None:
        """Start it, and open the sessions."""
        self._sessions = setup.plan.sessions
        self._daemon = DurableDaemon(setup, "many", self._sessions)
        self._server = stack.enter_context(self._daemon.serving())
        program = setup.program("perf_agentgpud")
        self._driver = Driver(stack, None, program, self._sessions, self._daemon.socket, "disk", TOOL_LOOP)
        self._processes = Processes(self._server.process.pid, [self._driver.pid])
        self._trials: list[dict[str, float]] = []
        self._lone_trials: list[dict[str, int]] = []
        self._server.suspend()

    def run_trial(self, seconds: float) -> None:
        """Load it fully."""

        def load() -> tuple[int, float]:
            rate = self._driver.ask("rate", seconds)
            return rate["events"], rate["elapsed_ns"] / 1e9

        with self._resumed():
            before = self._daemon.compactions()
            trial = self._processes.measure_trial(load)
            self._trials.append({**trial, "compactions": self._daemon.compactions() - before})

    def time_lone_steps(self, seconds: float) -> None:
        """Send one event at a time. Fail unless each had a sync of its own."""
        with self._resumed():
            self._daemon.settle()
            before = self._daemon.journal("commits")
            trial = self._driver.ask("round_trip", seconds)
            events = trial.pop("events")
            if (commits := self._daemon.journal("commits") - before) < events:
                raise MeasurementError(f"agentgpud answered {events} lone events with {commits} syncs")
        self._lone_trials.append({"samples": events, **trial})

    def raw(self) -> Raw:
        """Give all that was measured."""
        return {
            "product": "agentgpu",
            "loses": None,
            "sessions": self._sessions,
            "turns": self._trials,
            "lone_spells": self._lone_trials,
        }

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        self._server.resume()
        yield
        self._server.suspend()
