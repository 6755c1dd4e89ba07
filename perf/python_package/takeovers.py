"""How soon `serve` continues the runs of a worker that is killed, and what it costs while nothing happens.

Alone: `PYTHONPATH=python:perf python -m python_package.takeovers`
"""

import asyncio
import logging
import multiprocessing
import random
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Event
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from tempfile import TemporaryDirectory

from agentgpu import Agent, Client, Reply, Request, Runtime, ToolCall, tool
from harness.outcome import Outcome, Target, progress, rounded

from python_package.chats import resident_mb

OTHER_SESSIONS = 500_000
STRANDED = WAITING = 5000
PATIENCE_S = 60
PROCESSES = multiprocessing.get_context("forkserver")


def hold_runs(folder: Path, name: str, runs: int, is_ready: Event) -> None:
    async def model(_: Request) -> str:
        return await asyncio.Future[str]()

    async def start() -> None:
        agent = Agent(model, name=name, runtime=Runtime(folder))
        await asyncio.gather(*(agent.astart("?") for _ in range(runs)))
        is_ready.set()
        await asyncio.sleep(PATIENCE_S)

    asyncio.run(start())


def doomed_worker(folder: Path, runs: int, name: str = "served") -> BaseProcess:
    is_ready = PROCESSES.Event()
    process = PROCESSES.Process(target=hold_runs, args=[folder, name, runs, is_ready], daemon=True)
    process.start()
    if not is_ready.wait(PATIENCE_S):
        raise TimeoutError("a worker did not start")
    return process


class Survivor:
    def __init__(self, folder: Path) -> None:
        self.runtime = Runtime(folder)
        self._calls: SimpleQueue[float] = SimpleQueue()

        async def note(_: object = None) -> str:
            self._calls.put(time.perf_counter())
            return "done"

        async def ask(request: Request) -> Reply:
            return Reply("done") if len(request.messages) > 1 else Reply(tool_calls=[ToolCall("note", {})])

        self.asking = Agent(ask, [tool(needs_approval=True)(note)], name="asking", runtime=self.runtime)
        self.agents = [Agent(note, name="served", runtime=self.runtime), self.asking]

    def after_kill_ms(self, worker: BaseProcess, runs: int = 1) -> float:
        """Until the last of its runs has called the model here."""
        time.sleep(random.uniform(0.1, 0.2))  # At any point between two looks.
        began = time.perf_counter()
        worker.kill()
        return 1000 * (max(self._calls.get(timeout=PATIENCE_S) for _ in range(runs)) - began)

    def after_approval_ms(self, key: str) -> float:
        time.sleep(random.uniform(0.1, 0.2))
        began = time.perf_counter()
        self.runtime.approvals(key)[0].approve()
        return 1000 * (self._calls.get(timeout=PATIENCE_S) - began)

    def start_waiting_runs(self, first: int, count: int) -> None:
        """A hundred at a time, as requests would come."""
        for number in range(first, first + count):
            self.asking.start("?", key=f"waits-{number}")
            while number % 100 == 99 and not self.runtime.approvals(f"waits-{number}"):
                time.sleep(0.01)
        time.sleep(2)

    def idle_percent(self, seconds: float) -> float:
        """Of a core, in this process and its daemon."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self.runtime.socket)
            daemon = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]

        def used_s() -> float:
            threads = Path(f"/proc/{daemon}/task").glob("*/schedstat")
            return time.process_time() + sum(int(one.read_text().split()[0]) for one in threads) / 1e9

        time.sleep(1)
        before = used_s()
        time.sleep(seconds)
        return 100 * (used_s() - before) / seconds


@contextmanager
def serving(folder: Path) -> Iterator[Survivor]:
    survivor = Survivor(folder)
    with survivor.runtime, survivor.runtime.serve(survivor.agents):
        yield survivor


def with_its_daemon_ms(folder: Path) -> float:
    worker = doomed_worker(folder, 1)
    with serving(folder) as survivor:
        return survivor.after_kill_ms(worker)


def fill_table(client: Client) -> None:
    for first in range(0, OTHER_SESSIONS, 50_000):
        client.open_many([str(first + n) for n in range(50_000)], "tool_loop")
        while client.unanswered:
            client.wait()


def outcome(state_dir: Path) -> Outcome:
    progress("takeovers")
    logging.getLogger("agentgpu").setLevel(logging.ERROR)
    PROCESSES.set_forkserver_preload(["agentgpu"])
    times: dict[str, list[float]] = {}
    with TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir) as name:
        folder = Path(name, "state")
        times["1 run, killed with its private daemon"] = [with_its_daemon_ms(folder) for _ in range(5)]
        with serving(folder) as survivor, Client(survivor.runtime.socket) as client:
            times["1 run"] = [survivor.after_kill_ms(doomed_worker(folder, 1)) for _ in range(10)]
            survivor.start_waiting_runs(0, WAITING)  # So that memory which is only reused is not counted.
            before_mb = resident_mb()
            survivor.start_waiting_runs(WAITING, WAITING)
            waiting_mb = resident_mb() - before_mb
            times["1 run, after its approval"] = [survivor.after_approval_ms(f"waits-{n}") for n in range(10)]
            times["1,000 runs"] = [
                survivor.after_kill_ms(doomed_worker(folder, 1000), 1000) for _ in range(3)
            ]
            doomed_worker(folder, STRANDED, "renamed").kill()
            fill_table(client)
            survivor.idle_percent(1)  # Meanwhile it reads the stranded runs, once.
            times["1 run, in a crowded table"] = [
                survivor.after_kill_ms(doomed_worker(folder, 1)) for _ in range(5)
            ]
            idle = survivor.idle_percent(3)
    rows = ([case, rounded(median(ms)), rounded(max(ms))] for case, ms in times.items())
    targets = [
        Target("until an orphan goes on", max(map(max, times.values())), at_most=1000, unit="ms"),
        Target("idle in a crowded table, with the daemon", idle, at_most=1, unit="%"),
        Target(f"what {WAITING:,} further runs that wait add", waiting_mb, at_most=5, unit="MB"),
    ]
    details = {"ms": times, "idle_percent": idle, "waiting_mb": waiting_mb}
    return Outcome("Takeovers", [[["until the next call, in ms", "median", "most"], *rows]], targets, details)


if __name__ == "__main__":
    outcome(Path("/var/tmp")).show()
