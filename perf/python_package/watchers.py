"""What thousands of idle watchers cost, and how soon they hear of a run in another process."""

import asyncio
import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from agentgpu import Agent, Request, Result, Runtime, TextDelta
from harness.outcome import Outcome, Target, microseconds, progress
from harness.processes import MeasurementError

WATCHERS = 5000
TURNS = 200
IDLE_S = 2.0
GAP_S = 0.005


async def model(request: Request) -> str:
    """Its reply is the time of its delta, and the time at which it returns."""
    if request.emit is None:
        return "hello"
    await asyncio.sleep(GAP_S)
    request.emit(first := f"{time.monotonic_ns()} ")
    await asyncio.sleep(GAP_S)
    return f"{first}{time.monotonic_ns()}"


async def watch_all(folder: str, pipe: Connection) -> None:
    delays: dict[str, list[int]] = {"a delta": [], "the end of a turn": []}
    caught_up, heard = asyncio.Semaphore(0), asyncio.Semaphore(0)

    async def watch(key: str) -> None:
        async for _, step in runtime.awatch(key, deltas=True):
            if isinstance(step, TextDelta) and " " in step.text:
                delays["a delta"].append(time.monotonic_ns() - int(step.text.split()[0]))
            elif isinstance(step, Result) and step.text == "hello":
                caught_up.release()
            elif isinstance(step, Result):
                delays["the end of a turn"].append(time.monotonic_ns() - int(step.text.split()[1]))
                heard.release()

    with Runtime(folder) as runtime:
        began = time.monotonic()
        tasks = [asyncio.create_task(watch(str(number))) for number in range(WATCHERS)]
        for _ in tasks:
            await caught_up.acquire()
        joining_s, used_s = time.monotonic() - began, time.process_time()
        await asyncio.sleep(IDLE_S)
        idle_share = (time.process_time() - used_s) / IDLE_S
        pipe.send("ready")
        for _ in range(TURNS):
            await heard.acquire()
        pipe.send((joining_s, idle_share, delays))
        for task in tasks:
            task.cancel()


def watcher(folder: str, pipe: Connection) -> None:
    asyncio.run(watch_all(folder, pipe))


async def measure(folder: str, agent: Agent) -> tuple[float, float, dict[str, list[int]]]:
    await asyncio.gather(*(agent.chat(key=str(number)).asay("hi") for number in range(WATCHERS)))
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=watcher, args=[folder, theirs], daemon=True)
    process.start()
    theirs.close()
    await asyncio.to_thread(ours.recv)
    for number in range(TURNS):
        await agent.chat(key=str(number)).asay("go", deltas=True)
    figures: tuple[float, float, dict[str, list[int]]] = await asyncio.to_thread(ours.recv)
    process.join()
    return figures


def outcome(state_dir: Path) -> Outcome:
    progress("watchers")
    with TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir) as folder, Runtime(folder) as runtime:
        joining_s, idle_share, delays = asyncio.run(measure(folder, Agent(model, runtime=runtime)))
    if any(len(some) != TURNS for some in delays.values()):
        raise MeasurementError("a watcher has missed a delta")
    figures = {name: (median(some), quantiles(some, n=100)[-1]) for name, some in delays.items()}
    rows = [[name, *map(microseconds, both)] for name, both in figures.items()]
    tables = [
        [["from the model to a watcher", "p50", "p99"], *rows],
        [["watchers", "until all have caught up"], [f"{WATCHERS:,}", f"{joining_s:.2f} s"]],
    ]
    target = Target(f"the CPU time of {WATCHERS:,} idle watchers", 100 * idle_share, at_most=1, unit="%")
    return Outcome("Watchers", tables, [target], {"ns": figures, "joining_s": joining_s})
