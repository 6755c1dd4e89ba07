"""Repairs to a history that every API needs. One message that it rejects would fail every later call.

A repair never depends on later messages, so each request starts with the one before it, as prompt caches
and signed reasoning require.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from agentgpu.messages import Message, Reply, Request, ToolCall, ToolResult, UserMessage
from agentgpu.models import _media

Json: TypeAlias = dict[str, Any]
_Input = TypeVar("_Input", UserMessage, ToolResult)

WRAP_UP = (
    "A limit has been reached, and no more tools can be called. "
    "Answer now with what you have, and say what is left undone."
)
_BLANK = "(empty)"
_ANY_ID = re.compile(r".+", re.DOTALL)


def repaired(
    request: Request,
    valid_id: re.Pattern[str],
    media_types: Container[str],
    is_own: Callable[[Reply], object] = lambda _: False,
) -> Iterator[Message]:
    """The messages, with unique and valid call ids, objects for arguments, and no blank user or tool text.

    A model gets the ids in its own replies back as it wrote them, since a signature may refer to one.
    """
    # Only the newest prompt, or one bad file would fail every later turn of a chat.
    if request.messages and isinstance(prompt := request.messages[-1], UserMessage):
        _media.check(prompt.attachments, media_types)
    used_ids: set[str] = set()
    unanswered: defaultdict[str, deque[ToolCall]] = defaultdict(deque)
    for message in request.messages:
        if isinstance(message, Reply):
            if message.extra and message.extra.get("wrap_up"):
                yield UserMessage(WRAP_UP)
            valid = _ANY_ID if is_own(message) else valid_id
            calls = [_repaired_call(call, valid, used_ids) for call in message.tool_calls]
            for original, call in zip(message.tool_calls, calls, strict=True):
                unanswered[original.id].append(call)
            yield replace(message, tool_calls=calls)
        elif isinstance(message, ToolResult):
            waiting = unanswered[message.call.id]
            call = waiting.popleft() if waiting else message.call
            yield _sendable(replace(message, call=call), media_types)
        else:
            yield _sendable(message, media_types)
    if request.wrap_up:
        yield UserMessage(WRAP_UP)


def encodable(fields: Json) -> Json:
    """Replaces lone surrogates, which a file name can hold and UTF-8 can't."""
    cleaned: Json = json.loads(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
    return cleaned


def at(value: Any, *path: str) -> Any:
    """A field of nested objects, or None. The libraries don't validate what a server sends."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _repaired_call(call: ToolCall, valid_id: re.Pattern[str], used_ids: set[str]) -> ToolCall:
    call_id, number = call.id, len(used_ids)
    while call_id in used_ids or not valid_id.fullmatch(call_id):
        call_id, number = f"call{number:05}", number + 1
    used_ids.add(call_id)
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.name)[:64] or "_"  # Models make names up.
    if isinstance(call.arguments, str):
        return ToolCall(name, {"invalid_json": call.arguments}, call_id)
    return ToolCall(name, dict(call.arguments), call_id)


def _sendable(message: _Input, media_types: Container[str]) -> _Input:
    """Its text is empty only if it has attachments, and those are all of `media_types`."""
    if not message.attachments:
        return message if message.text.strip() else replace(message, text=_BLANK)
    texts = [message.text] if message.text.strip() else []
    texts += [_media.as_text(one) for one in message.attachments if one.media_type not in media_types]
    attachments = [one for one in message.attachments if one.media_type in media_types]
    return replace(message, text="\n\n".join(texts), attachments=attachments)
