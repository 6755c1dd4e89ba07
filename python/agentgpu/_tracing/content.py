"""Messages as the JSON of the GenAI conventions. Spans hold none of it unless the environment asks for it."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agentgpu._tracing.span import encodable
from agentgpu.messages import Message, Reply, ToolCall, ToolResult, ToolSchema

# Collectors refuse large batches, and every call of a run repeats the messages so far.
_TEXT_CHARS_MAX = 16_384
_LIST_CHARS_MAX = 131_072
_FINISH_REASONS = {"finished": "stop", "cut_off": "length", "refused": "content_filter"}


def is_wanted() -> bool:
    mode = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return mode.strip().lower() in ("span_only", "span_and_event", "true")


def finish_reason(reply: Reply) -> str:
    is_call = reply.tool_calls and reply.stop == "finished"
    return "tool_call" if is_call else _FINISH_REASONS.get(reply.stop, reply.stop)


def text(whole: str) -> str:
    cut = len(whole) - _TEXT_CHARS_MAX
    return encodable(whole if cut <= 0 else f"{whole[:_TEXT_CHARS_MAX]}… [{cut:,} more characters]")


def instructions(words: str) -> str | None:
    return _json([{"type": "text", "content": text(words)}]) if words else None


def input_messages(messages: Sequence[Message]) -> str:
    """The latest that fit."""
    return f"[{','.join(reversed(_fitting(map(_message, reversed(messages)))))}]"


def output_messages(reply: Reply) -> str:
    return _json([_message(reply) | {"finish_reason": finish_reason(reply)}])


def tool_definitions(tools: Sequence[ToolSchema]) -> str | None:
    definitions = (
        {"type": "function", "name": one.name, "description": one.description, "parameters": one.parameters}
        for one in tools
    )
    return f"[{','.join(_fitting(definitions))}]" if tools else None


def arguments(call: ToolCall) -> str:
    return text(call.arguments if isinstance(call.arguments, str) else _json(call.arguments))


def _message(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [{"type": "text", "content": text(message.text)}] if message.text else []
    if isinstance(message, Reply):
        calls = map(json.loads, _fitting(map(_call, message.tool_calls)))
        return {"role": "assistant", "parts": [*parts, *calls]}
    if isinstance(message, ToolResult):
        parts = [{"type": "tool_call_response", "id": message.call.id, "response": text(message.text)}]
    parts += ({"type": "attachment", "mime_type": one.media_type} for one in message.attachments)
    return {"role": "tool" if isinstance(message, ToolResult) else "user", "parts": parts}


def _call(call: ToolCall) -> dict[str, Any]:
    written = arguments(call)
    shown = call.arguments if len(written) <= _TEXT_CHARS_MAX else written
    return {"type": "tool_call", "id": text(call.id), "name": text(call.name), "arguments": shown}


def _fitting(items: Iterable[object]) -> list[str]:
    """The JSON of the first, and of as many more as there is room for."""
    fitting: list[str] = []
    room = _LIST_CHARS_MAX
    for item in map(_json, items):
        if (room := room - len(item)) < 0 and fitting:
            break
        fitting.append(item)
    return fitting


def _json(value: object) -> str:
    def plain(other: object) -> object:
        return dict(other) if isinstance(other, Mapping) else str(other)

    return encodable(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=plain))
