#!/usr/bin/env python3
"""Replays τ²-bench result files through the Python high level, with the default limits.

Each simulation becomes a chat. The model gives the recorded replies, and the tools the recorded results.
Every request must hold the conversation as it was recorded, and the tools must get the recorded calls.
Exit code 0 means that they did, up to the end of each recording or to where a limit stopped it.
"""

import argparse
import gzip
import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from agentgpu import (
    Agent,
    Ending,
    Limits,
    Message,
    ModelError,
    Reply,
    Request,
    Runtime,
    ToolCall,
    ToolResult,
    UserMessage,
    tool,
)

RECORDING_ENDS = "the recording ends here"


def conversation(recorded: list[dict[str, Any]]) -> Iterator[Message]:
    """What the agent saw. In some domains the simulated user has tools of their own."""
    calls: dict[str, ToolCall] = {}
    for message in recorded:
        text, asked = message["content"] or "", message.get("tool_calls") or []
        if message["role"] == "assistant":
            calls = {one["id"]: ToolCall(one["name"], one["arguments"], one["id"]) for one in asked}
            usage = message.get("usage") or {}
            tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
            yield Reply(text, list(calls.values()), *tokens, cost=message.get("cost") or 0.0)
        elif message["role"] == "tool" and message["requestor"] == "assistant":
            yield ToolResult(calls[message["id"]], text)
        elif message["role"] == "user" and not asked:
            yield UserMessage(text)


class Replay:
    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.made = 0
        self._due: list[ToolResult] = []

    async def model(self, request: Request) -> Reply:
        place = len(request.messages)
        if place >= len(self.messages):
            raise ModelError(RECORDING_ENDS, retry=False)
        reply = self.messages[place]
        if list(request.messages) != self.messages[:place] or not isinstance(reply, Reply):
            raise ModelError(f"the request for message {place} differs from the recording", retry=False)
        after = self.messages[place + 1 : place + 1 + len(reply.tool_calls)]
        self._due = [one for one in after if isinstance(one, ToolResult)]
        return reply

    def tool(self, name: str) -> Callable[..., Any]:
        async def recorded(**arguments: Any) -> str:
            for result in self._due:
                if (result.call.name, result.call.arguments) == (name, arguments):
                    self._due.remove(result)
                    self.made += 1
                    return result.text
            raise LookupError(RECORDING_ENDS)

        return tool(recorded, name=name)

    def play(self, limits: Limits, runtime: Runtime) -> tuple[str, int]:
        """How it ended, and after how many of the recorded messages."""
        names = {call.name for one in self.messages if isinstance(one, Reply) for call in one.tool_calls}
        agent = Agent(self.model, map(self.tool, names), limits=limits, runtime=runtime)
        first = next(place for place, one in enumerate(self.messages) if isinstance(one, UserMessage))
        place = first
        with agent.chat(history=self.messages[:first]) as chat:
            while place < len(self.messages):
                result = chat.say(self.messages[place].text)
                place = len(result.messages)
                if not result.ok:
                    break
        if result.ending is Ending.FAILED and RECORDING_ENDS not in result.reason:
            return f"WRONG: {result.reason}", place
        is_whole = result.ending in (Ending.DONE, Ending.FAILED)
        expected = sum(isinstance(one, ToolResult) for one in self.messages[:place])
        stopped = sum(isinstance(one, ToolResult) and one.outcome == "not_run" for one in result.messages)
        if self.made + stopped != expected:
            return f"WRONG: {self.made} tool calls were made, of {expected}", place
        return "replayed whole" if is_whole else f"stopped: {result.ending}", place


def simulations(path: Path) -> list[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        found: list[dict[str, Any]] = json.load(file)["simulations"]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="RESULTS.json[.gz]")
    parser.add_argument("--no-limits", action="store_true", help="lift those on steps, tokens and repeats")
    options = parser.parse_args()
    limits = Limits(steps=None, tokens=None, repeats=None) if options.no_limits else Limits()
    logging.getLogger("agentgpu").setLevel(logging.ERROR)  # A recording that ends is a model that fails.
    endings: Counter[str] = Counter()
    made = 0
    with Runtime() as runtime:
        for path in options.files:
            for simulation in simulations(path):
                replay = Replay(list(conversation(simulation["messages"])))
                ending, place = replay.play(limits, runtime)
                endings[ending] += 1
                made += replay.made
                if place < len(replay.messages):
                    print(
                        f"{simulation['id']!r} {ending} at message {place} of {len(replay.messages)};"
                        f" the recording ended by {simulation['termination_reason']!r}"
                    )
    for ending, count in endings.most_common():
        print(f"{count:>5} {ending}")
    print(f"{made:>5} tool calls, each as recorded")
    return int(any(ending.startswith("WRONG") for ending in endings))


if __name__ == "__main__":
    sys.exit(main())
