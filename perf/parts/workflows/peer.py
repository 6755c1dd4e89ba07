"""Runs one peer's server and workers, and measures them; peers/workflows/worker.py is the other side."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from harness.outcome import Raw
from harness.processes import Driver, MeasurementError, output_of, wait_until
from harness.servers import Setup
from harness.trials import PERCENTILES
from peers.workflows.worker import AGENTS_MAX

from parts.workflows import syncs
from parts.workflows.servers import ROOT, NotInstalledError, Service, isolated
from parts.workflows.usage import Processes

PYTHON = ROOT / "build/bench-venv/bin/python"
LAUNCH = [*isolated(signal.SIGKILL, PYTHONPATH=f"{ROOT}/perf:{ROOT}/python"), str(PYTHON)]

WORKERS_MAX = 8  # With the most sessions in each, they still fit PostgreSQL's connections.
SESSIONS_A_WORKER = (2, 8, 24)
GAIN_MIN = 1.15
WARM_UP_SHARE = 0.1  # Of a trial's time.
SLOWED_STEPS = 6


@dataclass(frozen=True)
class Variant:
    """One way to run a product."""

    product: str
    name: str
    package: str  # Its SDK. The worker is the module `on_PRODUCT`.
    start_server: Callable[[ExitStack, Setup], Service]
    loses: str | None = None  # In a power cut, if anything that was acted on.
    arguments: tuple[str, ...] = ()


def version_of(package: str) -> str:
    """Give the version of an SDK. Ours is in the tree, and has none."""
    is_ours = package == "agentgpu"
    code = "import agentgpu" if is_ours else f"import importlib.metadata as m; print(m.version({package!r}))"
    try:
        return f"{package} {output_of(*LAUNCH, '-c', code)}".strip()
    except MeasurementError:
        raise NotInstalledError(f"the Python package {package}") from None


class Peer:
    """A running variant. Between its trials it has no session open."""

    def __init__(self, stack: ExitStack, setup: Setup, variant: Variant, scripts: Path) -> None:
        """Start its server and its workers."""
        self._variant = variant
        sdk, server = version_of(variant.package), variant.start_server(stack, setup)
        self._versions = ", ".join(filter(None, [sdk, server.version]))
        module = f"peers.workflows.on_{variant.product.lower()}"
        command = [*LAUNCH[1:], "-m", module, scripts, server.address, *variant.arguments]
        count = min(WORKERS_MAX, len(os.sched_getaffinity(0)))
        with self._naming_errors():
            self._workers = [Driver(stack, None, Path(LAUNCH[0]), *command) for _ in range(count)]
        self._processes = Processes(server.pid, [worker.pid for worker in self._workers])
        self._rate_by_load: dict[int, float] = {}
        self._trials: list[dict[str, float]] = []
        self._lone_steps_ns: list[int] = []
        self._verified: dict[str, int] = {}

    def choose_load(self, seconds: float) -> None:
        """Try more and more sessions at once. That also fills its pools and caches."""

        def attempt(sessions: int) -> float:
            trial = self._measure(sessions, seconds)
            self._rate_by_load[sessions] = round(trial["steps"] / trial["seconds"], 1)
            return self._rate_by_load[sessions]

        *earlier, last = map(attempt, SESSIONS_A_WORKER)
        if last > GAIN_MIN * max(earlier):
            attempt(AGENTS_MAX)  # Only after such a gain, since a slow peer takes long to open so many.

    def run_trial(self, seconds: float) -> None:
        """Run it at its best load."""
        self._trials.append(self._measure(self._best_load(), seconds))

    def time_lone_steps(self, seconds: float) -> None:
        """Run one session alone."""
        with self._running(self._workers[:1], 1) as steps_ns:
            time.sleep(seconds)
            self._await_steps(1)
        self._lone_steps_ns += steps_ns

    def verify_durability(self) -> None:
        """See how many slowed syncs the quickest of a few lone steps has waited for."""
        # strace can't see into io_uring, so daemon.py counts agentgpud's syncs.
        if self._variant.product == "agentgpu":
            return
        with syncs.slowed(self._processes.servers()), self._running(self._workers[:1], 1) as steps_ns:
            self._await_steps(SLOWED_STEPS)
        self._verified["syncs_awaited"] = awaited = min(steps_ns) // syncs.DELAY_NS
        if awaited == 0 and not self._variant.loses:
            raise MeasurementError(
                f"{self._variant.name} is set up to be durable, but a step waited for no sync"
            )

    def raw(self) -> Raw:
        """Give all that was measured."""
        pool = sorted(self._lone_steps_ns)
        percentiles = {name: pool[int(len(pool) * share)] for name, share in PERCENTILES.items()}
        return {
            "product": self._variant.product,
            "versions": self._versions,
            "loses": self._variant.loses,
            **self._verified,
            "workers": len(self._workers),
            "sessions": len(self._workers) * self._best_load(),
            "steps_per_second_by_sessions_a_worker": self._rate_by_load,
            "turns": self._trials,
            "lone_spells": [{"samples": len(pool), **percentiles}],
        }

    def _best_load(self) -> int:
        return max(self._rate_by_load, key=self._rate_by_load.__getitem__)

    def _measure(self, sessions: int, seconds: float) -> dict[str, float]:
        """Count the steps in a window that begins once all sessions are under way."""

        def watch() -> tuple[int, float]:
            steps_before, start = self._count()
            time.sleep(seconds)
            wait_until(lambda: self._count()[0] > steps_before, "a step")
            steps, end = self._count()
            return steps - steps_before, end - start

        with self._running(self._workers, sessions):
            time.sleep(seconds * WARM_UP_SHARE)
            return self._processes.measure_trial(watch)

    @contextmanager
    def _running(self, workers: list[Driver], sessions: int) -> Iterator[list[int]]:
        """Keep sessions going. Afterwards, the list holds the time of each of their steps."""
        steps_ns: list[int] = []
        with self._naming_errors():
            for worker in workers:
                worker.ask("open", sessions)
            yield steps_ns
            for worker in workers:
                steps_ns += cast(list[int], worker.ask("close")["steps_ns"])
        self._processes.settle()

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except MeasurementError as error:
            raise MeasurementError(f"{self._variant.name}: {error}") from None

    def _await_steps(self, count: int) -> None:
        wait_until(lambda: self._workers[0].ask("count")["steps"] >= count, f"{count} lone steps")

    def _count(self) -> tuple[int, float]:
        """Give the steps so far, and the mean of the times at which the workers counted them."""
        counts = [worker.ask("count") for worker in self._workers]
        return sum(count["steps"] for count in counts), sum(c["now_ns"] for c in counts) / len(counts) / 1e9
