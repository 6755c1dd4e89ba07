"""Repairs to a history that both providers need. One message that they reject would fail every later call.

A repair never depends on later messages, so each request starts with the one before it, as prompt caches
and signed reasoning require.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from agentgpu.messages import Message, Reply, Request, ToolCall, ToolResult, UserMessage

Json: TypeAlias = dict[str, Any]

WRAP_UP = (
    "A limit has been reached, and no more tools can be called. "
    "Answer now with what you have, and say what is left undone."
)
_BLANK = "(empty)"


def repaired(request: Request, valid_id: re.Pattern[str]) -> Iterator[Message]:
    """The messages, with unique and valid call ids, objects for arguments, and no blank user or tool text."""
    used_ids: set[str] = set()
    unanswered: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
    for message in request.messages:
        if isinstance(message, Reply):
            if message.extra and message.extra.get("wrap_up"):
                yield UserMessage(WRAP_UP)
            calls = [_repaired_call(call, valid_id, used_ids) for call in message.tool_calls]
            for original, call in zip(message.tool_calls, calls, strict=True):
                unanswered[original.id].append(call)
            yield replace(message, tool_calls=calls)
        elif isinstance(message, ToolResult):
            waiting = unanswered[message.call.id]
            call = waiting.popleft() if waiting else message.call
            yield ToolResult(call, _not_blank(message.text), message.outcome)
        else:
            yield UserMessage(_not_blank(message.text))
    if request.wrap_up:
        yield UserMessage(WRAP_UP)


def encodable(fields: Json) -> Json:
    """Replaces lone surrogates, which a file name can hold and UTF-8 can't."""
    cleaned: Json = json.loads(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
    return cleaned


def _repaired_call(call: ToolCall, valid_id: re.Pattern[str], used_ids: set[str]) -> ToolCall:
    call_id, number = call.id, len(used_ids)
    while call_id in used_ids or not valid_id.fullmatch(call_id):
        call_id, number = f"call{number:05}", number + 1
    used_ids.add(call_id)
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "_"  # Models make names up.
    if isinstance(call.arguments, str):
        return ToolCall(name, {"invalid_json": call.arguments}, call_id)
    return ToolCall(name, dict(call.arguments), call_id)


def _not_blank(text: str) -> str:
    return text if text.strip() else _BLANK
