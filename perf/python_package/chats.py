"""What idle chats keep in a process, and what a turn of a long chat costs when it moves between runtimes."""

import asyncio
import gc
import os
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from agentgpu import Agent, Request, Runtime
from harness.outcome import Outcome, Target, progress, rounded
from harness.processes import MeasurementError

IDLE_CHATS = 100_000
AT_ONCE = 100
IDLE_MB_MAX = 20
LONG_TURNS = 1000
TEXT = "words " * 170


async def model(_: Request) -> str:
    return TEXT


def resident_mb() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


async def idle_mb(folder: Path) -> float:
    with Runtime(folder) as runtime:
        agent = Agent(model, runtime=runtime)
        await agent.chat(key="first").asay(TEXT)
        before = resident_mb()
        for first in range(0, IDLE_CHATS, AT_ONCE):
            await asyncio.gather(*(agent.chat(key=str(first + n)).asay(TEXT) for n in range(AT_ONCE)))
        return resident_mb() - before


async def turn_ms(folder: Path, repeats: int) -> dict[str, float]:
    """Two runtimes share nothing but the daemon, as two processes do."""
    times: dict[str, list[float]] = {"a turn that stays": [], "a turn that moves": [], "reading the chat": []}
    with Runtime(folder) as one, Runtime(folder) as other, Runtime(folder) as reader:
        here, there, reading = (Agent(model, runtime=on).chat(key="long") for on in (one, other, reader))
        for _ in range(LONG_TURNS):
            await here.asay(TEXT)
        for _ in range(repeats):
            for taken, work in zip(
                times.values(), (here.asay(TEXT), there.asay(TEXT), reading.aresume()), strict=True
            ):
                start = time.perf_counter()
                result = await work
                taken.append(1000 * (time.perf_counter() - start))
                if result is None or len(result.messages) <= 2 * LONG_TURNS:
                    raise MeasurementError("a turn of the long chat lacks messages")
            here, there = there, here
    return {name: median(taken) for name, taken in times.items()}


def outcome(state_dir: Path) -> Outcome:
    progress("chats")
    with TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir) as name:
        kept_mb = asyncio.run(idle_mb(Path(name, "idle")))
        times = asyncio.run(turn_ms(Path(name, "long"), repeats=40))
    stays, moves, reads = times.values()
    table = [[f"after {LONG_TURNS:,} turns", "ms"], *([name, rounded(ms)] for name, ms in times.items())]
    targets = [
        Target(f"what {IDLE_CHATS:,} idle chats add", kept_mb, at_most=IDLE_MB_MAX, unit="MB"),
        Target("what moving adds to a turn, to reading the chat", (moves - stays) / reads, at_most=1),
    ]
    return Outcome("Chats", [table], targets, {"idle_mb": kept_mb, "ms": times})
