"""Anthropic's Messages."""

import hashlib
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar

from agentgpu.messages import Message, Reply, Request, ToolCall, ToolResult, ToolSchema, UserMessage
from agentgpu.models import _media, _output
from agentgpu.models._api import Api, count, parsed_arguments, starts_turn, stop_of
from agentgpu.models._history import Json, at, encodable, repaired
from agentgpu.models._price import Tokens
from agentgpu.models._readers import MessagesReader

DEFAULT_MAX_TOKENS = 16_384

_VALID_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_THINKING = ("thinking", "redacted_thinking")


class Messages(Api):
    READER = MessagesReader
    WRITTEN = "content"
    REFUSED_OPTIONS: ClassVar = {"system": "use the agent's instructions"}

    @staticmethod
    def endpoint(client: Any) -> Any:
        return client.messages.create

    def output_format(self, schema: Mapping[str, Any]) -> Json | None:
        strict = _output.strict(schema)
        return strict and {"type": "json_schema", "schema": strict}

    def encode(self, request: Request, output_format: Json | None) -> tuple[Json, str]:
        fields = {"max_tokens": DEFAULT_MAX_TOKENS, **self._options}
        if tools := [*map(_tool, request.tools), *fields.pop("tools", ())]:
            fields["tools"] = tools
            if request.wrap_up:
                fields["tool_choice"] = {"type": "none"}
            elif at(fields, "tool_choice", "type") in ("any", "tool") and not starts_turn(request):
                fields["tool_choice"] = fields["tool_choice"] | {"type": "auto"}
                fields["tool_choice"].pop("name", None)
        else:
            fields.pop("tool_choice", None)
        if output_format:
            fields["output_config"] = {**fields.get("output_config", {}), "format": output_format}
        if container := self._container(request):
            given = fields.get("container")
            fields["container"] = (
                {"id": container, **given} if isinstance(given, dict) else given or container
            )
        transcript = _Transcript(request.instructions, tools)
        transcript.extend(list(repaired(request, _VALID_ID, _media.IMAGES_AND_PDF, self._is_own)))
        system = {"system": request.instructions} if request.instructions.strip() else {}
        return fields | encodable({**system, "messages": transcript.messages}), transcript.digest()

    def decode(self, body: Json, context: str) -> Reply:
        content = body["content"]
        calls = [
            ToolCall(use["name"], parsed_arguments(use["input"]), use["id"]) for use in _tool_uses(content)
        ]
        stop = stop_of(body.get("stop_reason"), _text(content), bool(calls))
        text = _text(content) or at(body, "stop_details", "explanation") or ""
        kept = {"model": self._model, "content": content, "context": context}
        if container := body.get("container"):
            kept["container"] = {"id": container["id"], "expires": _seconds(container.get("expires_at"))}
        is_plain = (
            all(block["type"] in ("text", "tool_use") for block in content)
            and all(_VALID_ID.fullmatch(call.id) for call in calls)
            and not container
        )
        if is_plain or stop in ("cut_off", "refused"):  # Unfinished blocks can't be sent back.
            return Reply(text, calls, stop=stop)
        return Reply(text, calls, stop=stop, extra={"anthropic": kept})

    def tokens(self, body: Any) -> Tokens:
        usage = at(body, "usage")
        read = count(at(usage, "cache_read_input_tokens"))
        written = count(at(usage, "cache_creation_input_tokens"))
        return Tokens(
            input=count(at(usage, "input_tokens")) + read + written,
            output=count(at(usage, "output_tokens")),
            cache_read=read,
            cache_write=written,
            cache_write_1h=min(written, count(at(usage, "cache_creation", "ephemeral_1h_input_tokens"))),
            web_searches=count(at(usage, "server_tool_use", "web_search_requests")),
            speed=str(at(usage, "speed") or ""),
        )

    def _is_own(self, reply: Reply) -> bool:
        return bool(at(reply.extra, "anthropic", "model") == self._model)

    def _container(self, request: Request) -> str | None:
        """Where the model's code last ran. A turn can't go on without it, but a new one can start afresh."""
        is_this_turn = True
        for message in reversed(request.messages):
            is_this_turn &= not isinstance(message, UserMessage)
            if not (isinstance(message, Reply) and self._is_own(message)):
                continue
            if container := at(message.extra, "anthropic", "container"):
                return container["id"] if is_this_turn or time.time() < container["expires"] else None
        return None


class _Transcript:
    """A request's messages.

    The API rejects a thinking block if the instructions, the tools or a message before it have changed since
    it was written. So a reply keeps a digest of those, and its thinking is sent only while that matches.
    """

    def __init__(self, instructions: str, tools: list[Json]) -> None:
        self.messages: list[Json] = []
        self._hash = hashlib.sha256(json.dumps([instructions, tools]).encode())

    def digest(self) -> str:
        return self._hash.hexdigest()

    def extend(self, history: Sequence[Message]) -> None:
        abandoned = _abandoned_server_calls(history)
        for message in history:
            if isinstance(message, Reply):
                blocks = [block for block in _content(message) if block.get("id") not in abandoned]
                self._add("assistant", self._sendable(blocks, _kept(message).get("context")))
            elif isinstance(message, ToolResult):
                self._add("user", [_tool_result(message)])
            else:
                self._add("user", _blocks(message))

    def _sendable(self, blocks: list[Json], context: str | None) -> list[Json]:
        blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
        if context != self.digest():
            return [block for block in blocks if block["type"] not in _THINKING]
        while blocks and blocks[-1]["type"] in _THINKING:  # A message may not end with one.
            blocks.pop()
        return blocks

    def _add(self, role: str, blocks: Iterable[Json]) -> None:
        for block in blocks:
            if not self.messages or self.messages[-1]["role"] != role:
                self.messages.append({"role": role, "content": []})
            self.messages[-1]["content"].append(block)
            self._hash.update(json.dumps([role, block]).encode())


def _kept(reply: Reply) -> Json:
    """What the API sent, unless the reply has been edited since."""
    kept: Json = (reply.extra or {}).get("anthropic", {})
    content = kept.get("content", ())
    return kept if _text(content) == reply.text and len(_tool_uses(content)) == len(reply.tool_calls) else {}


def _content(reply: Reply) -> list[Json]:
    uses = (
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in reply.tool_calls
    )
    if content := _kept(reply).get("content"):
        return [block | next(uses) if block["type"] == "tool_use" else block for block in content]
    return [{"type": "text", "text": reply.text}, *uses]


def _abandoned_server_calls(history: Sequence[Message]) -> set[str]:
    """Calls of the API's own tools that a pause left open, and a user's message then cut short."""
    abandoned: set[str] = set()
    unanswered: set[str] = set()
    for message in history:
        if isinstance(message, UserMessage):
            abandoned |= unanswered
        elif isinstance(message, Reply):
            content = _kept(message).get("content", ())
            unanswered |= {block["id"] for block in content if block["type"] == "server_tool_use"}
            unanswered -= {block.get("tool_use_id") for block in content}
    return abandoned


def _tool(tool: ToolSchema) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": dict(tool.parameters)}


def _tool_result(result: ToolResult) -> Json:
    content = _blocks(result) if result.attachments else result.text
    failed = result.outcome != "succeeded"
    return {"type": "tool_result", "tool_use_id": result.call.id, "content": content, "is_error": failed}


def _blocks(message: UserMessage | ToolResult) -> list[Json]:
    blocks: list[Json] = [{"type": "text", "text": message.text}] if message.text else []
    for one in message.attachments:
        source = {"type": "base64", "media_type": one.media_type, "data": _media.in_base64(one)}
        if one.media_type in _media.IMAGES:
            blocks.append({"type": "image", "source": source})
        else:
            blocks.append({"type": "document", "source": source, "title": one.name})
    return blocks


def _text(content: Iterable[Json]) -> str:
    return "".join(block["text"] for block in content if block["type"] == "text")


def _tool_uses(content: Iterable[Json]) -> list[Json]:
    return [block for block in content if block["type"] == "tool_use"]


def _seconds(moment: object) -> float:
    """The library leaves a time that it can't parse as it came."""
    return moment.timestamp() if isinstance(moment, datetime) else 0.0
