"""Flows and the adapter for Pydantic AI beside DBOS, what a replay takes, and what sleeping flows hold.

Alone: `./dev bench-python --only flows`
"""

import asyncio
import gc
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.metadata import version
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, gettempdir

from agentgpu import Client, Flow, Runtime, receive, sleep, step
from harness.outcome import Outcome, Table, Target, progress, rounded
from parts.workflows.servers import start_postgres_in

from python_package.chats import resident_mb
from python_package.flow_load import async_fetch, check

REPLAYED = 100, 1000, 10_000
SLEEPING = 100_000
_AT_ONCE = 2000
_numbers = count()


def rate(*arguments: object) -> float:
    command = [sys.executable, "-P", "-m", "python_package.flow_load", json.dumps(arguments)]
    return float(
        subprocess.check_output(command, env={"PYTHONPATH": ":".join(sys.path), "PYDANTIC_AI_NO_BANNER": "1"})
    )


def run_trial(folder: Path, postgres: str, seconds: float) -> dict[str, float]:
    def new_path() -> str:
        return str(folder / str(next(_numbers)))

    trial = {}
    for kind in "async", "plain":
        trial[f"flow, {kind}"] = rate("flows", kind == "async", new_path(), seconds)
        trial[f"DBOS on PostgreSQL, {kind}"] = rate("workflows", kind == "async", postgres, seconds)
    trial["DBOS on SQLite, async"] = rate("workflows", True, f"sqlite:///{new_path()}", seconds)
    for layer, place in ("nothing", ""), ("agentgpu", new_path()), ("DBOS", postgres):
        trial[f"Pydantic AI with {layer}"] = rate("pydantic_ai", layer, place, seconds)
    return trial


def replay_ms(folder: Path, steps: int) -> float:
    """From asking for a run that another runtime has left after so many steps, to its result."""

    async def long() -> int:
        page = 0
        for _ in range(steps):
            page = (await step(async_fetch, "tides", page))["page"]
        await receive("go")
        return page

    key = f"replay-{next(_numbers)}"
    with Runtime(folder) as runtime:
        with Runtime(folder) as first:
            Flow(long, runtime=first).start(key=key)
            while first.store.read(key, f"step {2 * steps + 1}") is None:
                time.sleep(0.01)
        runtime.signal(key, "go")
        began = time.perf_counter()
        check(Flow(long, runtime=runtime).run(key=key).output, steps)
        return 1000 * (time.perf_counter() - began)


async def sleeping(folder: Path) -> tuple[float, int]:
    """The megabytes and the objects that they add to a process which has already put others to sleep."""

    async def reminder(number: int) -> None:
        await sleep(86_400)

    async def put_to_sleep(numbers: range) -> tuple[float, int]:
        for first in numbers[::_AT_ONCE]:
            await asyncio.gather(*(flow.astart(n, key=f"sleeps-{n}") for n in range(first, first + _AT_ONCE)))
            while runtime._executor.queues:  # A listing of the sessions would itself take memory.
                await asyncio.sleep(0.1)
        gc.collect()
        return resident_mb(), len(gc.get_objects())

    async with Runtime(folder) as runtime, runtime.serve([flow := Flow(reminder, runtime=runtime)]):
        before = await put_to_sleep(range(SLEEPING // 5))
        after = await put_to_sleep(range(SLEEPING // 5, SLEEPING // 5 + SLEEPING))
        with Client(runtime.socket) as client:
            check(
                sum(one.state == "sleeping" and not one.owned for one in client.sessions()),
                SLEEPING // 5 + SLEEPING,
            )
    return after[0] - before[0], after[1] - before[1]


def added_share(trial: dict[str, float]) -> float:
    bare, ours, theirs = (1 / trial[f"Pydantic AI with {one}"] for one in ("nothing", "agentgpu", "DBOS"))
    return (ours - bare) / (theirs - bare)


def outcome(state_dir: Path, repeats: int, seconds: float) -> Outcome:
    """Medians over the trials. A flow's ratio is to the best of DBOS's rates in the same trial."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir)))
        progress("flows: sleeping")
        megabytes, objects = asyncio.run(sleeping(folder / "sleeping"))
        progress("flows: replays")
        replays = {n: median(replay_ms(folder / "replays", n) for _ in range(3)) for n in REPLAYED}
        progress("flows: beside DBOS")
        postgres = start_postgres_in(stack, Path(gettempdir()), state_dir)
        trials = [run_trial(folder, postgres.address, seconds) for _ in range(repeats)]

    def ratio(trial: dict[str, float], kind: str) -> float:
        return trial[f"flow, {kind}"] / max(one for name, one in trial.items() if name.startswith("DBOS"))

    rates: Table = [[name, rounded(median(trial[name] for trial in trials))] for name in trials[0]]
    times: Table = [[f"{n:,}", rounded(ms), rounded(1000 * ms / n)] for n, ms in replays.items()]
    growth = replays[REPLAYED[-1]] / REPLAYED[-1] / (replays[REPLAYED[-2]] / REPLAYED[-2])
    targets = [
        *(
            Target(f"{kind} flows, to DBOS", median(ratio(trial, kind) for trial in trials), at_least=10)
            for kind in ("async", "plain")
        ),
        Target("added to Pydantic AI, to what DBOS adds", median(map(added_share, trials)), at_most=0.25),
        Target("a replayed step, of 10,000 to one of 1,000", growth, at_most=1.5),
        Target(f"what {SLEEPING:,} further sleeping flows add", megabytes, at_most=10, unit="MB"),
        Target("the same in objects", objects, at_most=SLEEPING // 100, unit="objects"),
    ]
    versions = {name: version(name) for name in ("dbos", "pydantic-ai-slim")} | {"postgres": postgres.version}
    tables = [
        [["100 runs on disk", "steps a second"], *rates],
        [["steps replayed", "ms", "µs a step"], *times],
    ]
    return Outcome("Flows", tables, targets, versions | {"trials": trials, "replays_ms": replays})
