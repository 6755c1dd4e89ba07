"""The names and the JSON of stored payloads. This is a stored format: see docs/reference/store-format.md."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import pydantic_core

from agentgpu.attachments import Attachment, File, Image
from agentgpu.errors import InvalidError
from agentgpu.messages import Message, Prompt, Reply, ToolCall, ToolResult, UserMessage

Record: TypeAlias = dict[str, Any]

FORMAT = 2
BYTES_MAX = 256 << 20
START = "start"
END = "end"
APPROVAL = "approval"
ATTEMPTS = "attempts"
CHECKED = "checked"
VERDICT = "verdict"
RUN = "run"
ENTRY = "spend "
TRACE = "trace"
WAITING = "waiting"
OPEN = "open"
OUTPUT = "output"
VOID = b'{"void":true}'
"""The end of a turn that never got a session, and is no part of its chat."""


def new_token() -> str:
    return os.urandom(10).hex()


def message_name(number: int) -> str:
    return f"message {number}"


@lru_cache(1024)
def reply_name(step: int) -> str:
    return f"reply {step}"


@lru_cache(1024)
def losses_name(step: int, index: int) -> str:
    return f"losses {step} {index}"


def result_name(step: int, index: int) -> str:
    return f"result {step} {index}"


@lru_cache(1024)
def step_name(number: int) -> str:
    return f"step {number}"


def failure_name(number: int) -> str:
    return f"failure {number}"


def taken_name(message: int) -> str:
    return f"taken {message}"


def turn_name(turn: int) -> str:
    return f"turn {turn}" if turn else START


def turn_end_name(turn: int) -> str:
    return f"end {turn}"


def cancel_name(turn: int) -> str:
    return f"cancel {turn}"


def rejection_name(step: int) -> str:
    return f"rejected {step}"


def entry_name(entry: str) -> str:
    return ENTRY + entry


def receipt_name(entry: str, place: int) -> str:
    """`place` is the budget's among those of the entry."""
    return f"charge {entry} {place}" if place else f"charge {entry}"


def reply_id(reply: Record, run: int) -> str:
    """What the ids of its tool calls start with. In format 1 they were numbered by the daemon."""
    return reply.get("id") or f"{run}-{reply['call'] + 1}"


def denial_name(note: int) -> str:
    return f"denial {note}"


def _plain(value: object) -> Record:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


def encode(record: Mapping[str, Any]) -> bytes:
    try:
        data = pydantic_core.to_json(record)
    except pydantic_core.PydanticSerializationError:
        # A model can write half of a surrogate pair. Only this slower encoder escapes that.
        data = json.dumps(record, default=_plain).encode()
    if len(data) > BYTES_MAX:
        raise InvalidError(f"it takes {len(data):,} bytes to store, and the limit is {BYTES_MAX:,}")
    return data


def decode(data: bytes) -> Record:
    record: Record = json.loads(data.decode())
    return record


def from_text(what: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise InvalidError(f"{what} must be a str, not {type(text).__name__}")
    return encode({"text": text})


_from_call = attrgetter("name", "arguments", "id")


def from_reply(reply: Reply) -> Record:
    record: Record = {
        "text": reply.text,
        "tool_calls": [*map(_from_call, reply.tool_calls)],
        "use": (reply.input_tokens, reply.output_tokens, reply.cost),
        "stop": reply.stop,
        "extra": reply.extra,
    }
    if reply.estimated or not reply.priced:
        record |= {"estimated": bool(reply.estimated), "priced": bool(reply.priced)}
    return record


def to_reply(record: Record) -> Reply:
    calls = [ToolCall(*call) for call in record["tool_calls"]]
    input_tokens, output_tokens, cost = record["use"]
    reply = Reply(
        record["text"], calls or (), input_tokens, output_tokens, cost, record["stop"], record["extra"]
    )
    if "priced" in record:
        reply.estimated, reply.priced = record["estimated"], record["priced"]
    return reply


def to_result(call: ToolCall, record: Record) -> ToolResult:
    if "attachments" not in record and "answered_by" not in record:
        return ToolResult(call, record["text"], record["outcome"])
    return ToolResult(
        call, record["text"], record["outcome"], _attachments(record), record.get("answered_by")
    )


def with_attachments(record: Record, attachments: Sequence[Attachment]) -> Record:
    for one in attachments:
        if not isinstance(one, Image | File):
            raise InvalidError(f"an attachment is an Image or a File, not a {type(one).__name__}")
        stored = {"data": base64.b64encode(one.data).decode()}
        if isinstance(one, File):
            stored |= {"name": one.name, "type": one.media_type}
        record.setdefault("attachments", []).append(stored)
    return record


def _attachments(record: Record) -> tuple[Attachment, ...]:
    found = ((base64.b64decode(one["data"]), one) for one in record.get("attachments", ()))
    return tuple(
        File(data, name=one["name"], media_type=one["type"]) if "name" in one else Image(data)
        for data, one in found
    )


def prompt_messages(prompt: Prompt) -> list[UserMessage]:
    """Each text starts a message, so that texts and attachments keep their order."""
    if isinstance(prompt, str):
        return [UserMessage(prompt)]
    messages: list[UserMessage] = []
    for part in prompt if isinstance(prompt, list | tuple) else [prompt]:
        if isinstance(part, str):
            messages.append(UserMessage(part))
        elif isinstance(part, Image | File):
            messages = messages or [UserMessage("")]
            messages[-1].attachments = (*messages[-1].attachments, part)
        else:
            kind = type(part).__name__
            raise InvalidError(f"a prompt must be a str, or a list of str, Image and File, not {kind}")
    if not messages:
        raise InvalidError("a prompt must not be an empty list")
    return messages


def from_messages(messages: Sequence[Message]) -> list[Record]:
    """Refuses a history that a provider would: each tool call needs its result, right after the reply."""
    records: list[Record] = []
    awaited: list[ToolCall] = []
    for place, message in enumerate(messages):
        if not isinstance(message, UserMessage | Reply | ToolResult):
            kind = type(message).__name__
            raise InvalidError(f"message {place} is a {kind}, not a UserMessage, a Reply or a ToolResult")
        if isinstance(message, ToolResult):
            if message.call not in awaited:
                raise InvalidError(f"message {place} is the result of no tool call in the reply before it")
            awaited.remove(message.call)
            record = {"text": message.text, "outcome": message.outcome, "of": _from_call(message.call)}
            if message.answered_by is not None:
                record["answered_by"] = message.answered_by
            records.append(with_attachments(record, message.attachments))
        elif awaited:
            break
        elif isinstance(message, Reply):
            awaited = list(message.tool_calls)
            records.append(from_reply(message))
        elif isinstance(message.text, str):
            record = {"text": message.text}
            records.append(with_attachments(record, message.attachments) if message.attachments else record)
        else:
            raise InvalidError(f"a user's message must be a str, not {type(message.text).__name__}")
    if awaited:
        raise InvalidError(f"the history has no result for the call {awaited[0].id!r} of {awaited[0].name!r}")
    return records


def to_message(record: Record) -> Message:
    if "of" in record:
        return to_result(ToolCall(*record["of"]), record)
    return to_reply(record) if "tool_calls" in record else UserMessage(record["text"], _attachments(record))
