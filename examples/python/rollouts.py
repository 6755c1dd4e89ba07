"""10,000 agents at once, each guessing a number. The progress bar needs `pip install tqdm`."""

import asyncio
import random
import sys
from collections import Counter

from agentgpu import Agent, Limits, ModelError, Reply, Request, ToolCall, ToolResult, UserMessage
from tqdm.asyncio import tqdm

ROLLOUTS = int(sys.argv[1]) if sys.argv[1:] else 10_000


async def guess(game: int, number: int) -> str:
    """Says whether a game's secret is higher or lower than the number, or that it is right."""
    secret = game * 37 % 100
    return "right" if number == secret else "higher" if secret > number else "lower"


async def model(request: Request) -> Reply:
    """Stands in for a model server: slow, not very clever, and now and then overloaded."""
    await asyncio.sleep(random.uniform(0.05, 0.5))
    if random.random() < 0.02:
        raise ModelError("overloaded")
    game, low, high = 0, 0, 99
    for message in request.messages:
        match message:
            case UserMessage(text):
                game = int(text.split()[-1])
            case ToolResult(ToolCall(arguments={"number": number}), "right"):
                return Reply(f"It is {number}.")
            case ToolResult(ToolCall(arguments={"number": int(number)}), hint):
                low, high = (number + 1, high) if hint == "higher" else (low, number - 1)
    return Reply(tool_calls=[ToolCall("guess", {"game": game, "number": random.randint(low, high)})])


async def main() -> None:
    agent = Agent(model, [guess], limits=Limits(steps=10))
    results = await tqdm.gather(*(agent.arun(f"Play game {game}") for game in range(ROLLOUTS)))
    for ending, count in Counter(result.ending for result in results).most_common():
        print(f"{count:>7,} {ending}")


asyncio.run(main())
