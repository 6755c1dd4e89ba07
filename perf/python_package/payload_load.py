"""Prints the replies and tool results a second of `Agent`s whose model and tool take no time.

The replies are priced, and the payloads are as long as the mean ones of tau2-bench.
Usage: SOCKET AGENTS SECONDS
"""

import asyncio
import sys
import uuid

from agentgpu import Agent, Limits, Reply, Request, Runtime, ToolCall
from harness.processes import MeasurementError

from python_package.agent_load import STEPS, TOOL_CALLS, rate_of_tasks

REPLY_BYTES, RESULT_BYTES = 200, 600
INPUT_TOKENS, OUTPUT_TOKENS, COST = 7000, 60, 0.014


async def look_up(n: int) -> str:
    """Find a record."""
    return f"{n:<{RESULT_BYTES}}"


async def model(request: Request) -> Reply:
    n = len(request.messages)
    calls = [ToolCall("look_up", {"n": n}, f"call_{n}")] if n < STEPS else []
    return Reply(f"{n:<{REPLY_BYTES}}", calls, INPUT_TOKENS, OUTPUT_TOKENS, COST)


async def rate(socket: str, agents: int, seconds: float) -> float:
    replies = TOOL_CALLS + 1
    expected = (True, STEPS + 1, RESULT_BYTES, replies * INPUT_TOKENS, round(replies * COST, 9))
    with Runtime(socket=socket) as runtime:
        agent = Agent(model, [look_up], limits=Limits(cost=5), runtime=runtime)

        async def run() -> None:
            result = await agent.arun("Look it up.", key=uuid.uuid4().hex)  # With a key, all is kept.
            messages, usage = result.messages, result.usage
            found = result.ok, len(messages), len(messages[-2].text), usage.input_tokens, round(usage.cost, 9)
            if found != expected:
                raise MeasurementError(f"a run ended with {found}, not {expected}")

        return await rate_of_tasks(run, agents, seconds)


if __name__ == "__main__":
    print(asyncio.run(rate(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))))
