"""Agents with a model and a tool that take no time. As a program, it measures whichever package it imports.

A step is one call of the model or of the tool.
"""

import asyncio
import json
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from agentgpu import Agent, Reply, Request, Runtime, ToolCall
from harness.processes import MeasurementError

TOOL_CALLS = 10
STEPS = 2 * TOOL_CALLS + 1
ANSWER = str(TOOL_CALLS)


@dataclass(frozen=True)
class Case:
    name: str
    agents: int
    is_durable: bool


def add_one(n: int) -> int:
    return n + 1


def next_move(messages: int, last_text: str) -> int | None:
    """The tool's next argument, or None when it is time to answer."""
    return None if messages == STEPS else 0 if messages == 1 else int(last_text)


def model(request: Request) -> Reply:
    last = request.messages[-1].text
    n = next_move(len(request.messages), last)
    return Reply(last) if n is None else Reply(tool_calls=[ToolCall("add_one", {"n": n}, f"call_{n}")])


async def async_model(request: Request) -> Reply:
    return model(request)


async def async_add_one(n: int) -> int:
    return n + 1


async_add_one.__name__ = "add_one"


def check(messages: int, answer: str) -> None:
    if (messages, answer) != (STEPS + 1, ANSWER):
        raise MeasurementError(f"a run ended with {messages} messages and the answer {answer!r}")


async def rate_of_tasks(run: Callable[[], Awaitable[None]], agents: int, seconds: float) -> float:
    async def agent() -> int:
        runs = 0
        while runs == 0 or time.perf_counter() < start + seconds:
            await run()
            runs += 1
        return runs

    await run()
    start = time.perf_counter()
    runs = sum(await asyncio.gather(*(agent() for _ in range(agents))))
    return runs * STEPS / (time.perf_counter() - start)


def rate_of_threads(run: Callable[[], None], agents: int, seconds: float) -> float:
    def agent(_: int) -> int:
        runs = 0
        while runs == 0 or time.perf_counter() < start + seconds:
            run()
            runs += 1
        return runs

    run()
    start = time.perf_counter()
    with ThreadPoolExecutor(agents) as pool:
        runs = sum(pool.map(agent, range(agents)))
    return runs * STEPS / (time.perf_counter() - start)


async def ours(case: Case, folder: Path, seconds: float, is_async: bool) -> float:
    with Runtime(folder / str(is_async) if case.is_durable else None) as runtime:
        if not runtime.socket.startswith((str(folder), gettempdir())):
            raise MeasurementError(f"another daemon would be measured: the one at {runtime.socket}")
        agent = (
            Agent(async_model, [async_add_one], runtime=runtime)
            if is_async
            else Agent(model, [add_one], runtime=runtime)
        )

        async def run() -> None:
            # With a key, the conversation is kept, as a checkpointer keeps it.
            result = await agent.arun("count", key=uuid.uuid4().hex)
            check(len(result.messages), result.text)

        return await rate_of_tasks(run, case.agents, seconds)


if __name__ == "__main__":
    agents, is_durable, is_async, seconds, state_dir = json.loads(sys.argv[1])
    with TemporaryDirectory(prefix="agentgpu-perf-", dir=state_dir) as name:
        print(asyncio.run(ours(Case("", agents, is_durable), Path(name), seconds, is_async)))
