"""agentgpud with all of its sessions, as in the part `durable`, taking turns with the peers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness.outcome import Raw
from harness.processes import Driver, MeasurementError
from harness.servers import DurableDaemon, Setup

from parts.workflows.usage import Processes


class Daemon:
    """It is frozen outside its turns, so it compacts on its own time."""

    def __init__(self, stack: ExitStack, setup: Setup) -> None:
        """Start it, and open the sessions."""
        self._sessions = setup.plan.sessions
        self._place = DurableDaemon(setup, "many", self._sessions)
        self._server = stack.enter_context(self._place.serving())
        program = setup.program("perf_agentgpud")
        self._driver = Driver(stack, None, program, self._sessions, self._place.socket, "disk")
        self._processes = Processes(self._server.process.pid, [self._driver.pid])
        self._turns: list[dict[str, float]] = []
        self._lone_spells: list[dict[str, int]] = []
        self._server.freeze()

    def take_turn(self, seconds: float) -> None:
        """Load it fully."""

        def load() -> tuple[int, float]:
            rate = self._driver.ask("rate", seconds)
            return rate["events"], rate["elapsed_ns"] / 1e9

        with self._thawed():
            before = self._place.compactions()
            turn = self._processes.measure_turn(load)
            self._turns.append({**turn, "compactions": self._place.compactions() - before})

    def time_lone_steps(self, seconds: float) -> None:
        """Send one event at a time. Fail unless each had a sync of its own."""
        with self._thawed():
            self._place.settle()
            before = self._place.journal("commits")
            spell = self._driver.ask("round_trip", seconds)
            events = spell.pop("events")
            if (commits := self._place.journal("commits") - before) < events:
                raise MeasurementError(f"agentgpud answered {events} lone events with {commits} syncs")
        self._lone_spells.append({"samples": events, **spell})

    def raw(self) -> Raw:
        """Give all that was measured."""
        return {
            "product": "agentgpu",
            "loses": None,
            "sessions": self._sessions,
            "turns": self._turns,
            "lone_spells": self._lone_spells,
        }

    @contextmanager
    def _thawed(self) -> Iterator[None]:
        self._server.thaw()
        yield
        self._server.freeze()
