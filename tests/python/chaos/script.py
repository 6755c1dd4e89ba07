"""The texts of the conversations. Each says whose it is, so that any message can be traced."""

import secrets
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from agentgpu import Message, Reply, ToolResult

TENANTS = ("ann", "bob", "cho", "dev")
ALL = "all"
"""The name of the budget and the rate that every tenant shares."""


class Prompt(NamedTuple):
    tenant: str
    conversation: str
    """Starts with `run`, `keyless`, `chat` or `sub`. That of a run or a chat is also its key."""
    turn: str
    """A sub-agent has its caller's."""

    def __str__(self) -> str:
        return " ".join(self)


def new_id() -> str:
    return secrets.token_hex(6)


def new_note() -> str:
    return f"note-{new_id()}"


def is_prompt(text: str) -> bool:
    return not text.startswith("note-")


def prompt_of_run(key: str) -> Prompt:
    """The same in every process, so that several can ask for one run."""
    return Prompt(TENANTS[zlib.crc32(key.encode()) % len(TENANTS)], key, key)


def summary(message: Message) -> tuple[str, ...]:
    if isinstance(message, Reply):
        return "reply", message.text, f"{zlib.crc32(repr(_contents(message)).encode()):x}"
    if isinstance(message, ToolResult):
        return "result", message.call.id, message.call.name, message.outcome, message.text
    return "user", message.text


def last_prompt(summaries: Iterable[tuple[str, ...]]) -> Prompt:
    texts = [text for kind, text, *_ in summaries if kind == "user" and is_prompt(text)]
    return Prompt(*texts[-1].split())


def _contents(reply: Reply) -> object:
    calls = [(call.id, call.name, sorted(call.arguments.items())) for call in reply.tool_calls]
    return calls, reply.input_tokens, reply.output_tokens
