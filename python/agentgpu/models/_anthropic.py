"""Anthropic's Messages."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from agentgpu.messages import Message, Reply, Request, Stop, ToolCall, ToolResult, ToolSchema, UserMessage
from agentgpu.models._history import Json, encodable, repaired
from agentgpu.models._price import Tokens
from agentgpu.models._provider import Provider, count

DEFAULT_MAX_TOKENS = 16_384

_VALID_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_THINKING = ("thinking", "redacted_thinking")
_STOPS: dict[str, Stop] = {
    "max_tokens": "cut_off",
    "model_context_window_exceeded": "cut_off",
    "refusal": "refused",
    "pause_turn": "paused",
}


class Anthropic(Provider):
    """A model of Anthropic's. `options`, such as `max_tokens`, go to each `client.messages.create`."""

    _PACKAGE = "anthropic"

    def _connect(self, **settings: Any) -> Any:
        client = self._library.AsyncAnthropic(**settings)
        return client if client.api_key or client.auth_token or client.credentials else None

    @staticmethod
    def _endpoint(client: Any) -> Any:
        return client.messages.create

    def _encode(self, request: Request) -> tuple[Json, str]:
        fields = {"max_tokens": DEFAULT_MAX_TOKENS, **self._options}
        if tools := [*map(_tool, request.tools), *fields.pop("tools", ())]:
            fields["tools"] = tools
            if request.wrap_up:
                fields["tool_choice"] = {"type": "none"}
        else:
            fields.pop("tool_choice", None)
        transcript = _Transcript(request.instructions, tools)
        transcript.extend(list(repaired(request, _VALID_ID)))
        system = {"system": request.instructions} if request.instructions.strip() else {}
        return fields | encodable({**system, "messages": transcript.messages}), transcript.digest()

    def _decode(self, body: Json, context: str) -> Reply:
        content, reason = body["content"], body.get("stop_reason")
        if reason == "schema_enforcement_failed":
            raise self._error("the reply does not match its schema")
        stop = _STOPS.get(reason or "", "finished")
        calls = [ToolCall(use["name"], _arguments(use["input"]), use["id"]) for use in _tool_uses(content)]
        text = _text(content) or (body.get("stop_details") or {}).get("explanation") or ""
        is_plain = all(block["type"] in ("text", "tool_use") for block in content)
        if is_plain or stop in ("cut_off", "refused"):  # Unfinished blocks can't be sent back.
            return Reply(text, calls, stop=stop)
        return Reply(text, calls, stop=stop, extra={"anthropic": {"content": content, "context": context}})

    def _tokens(self, usage: Json) -> Tokens:
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        return Tokens(
            count(usage, "input_tokens") + read + written, count(usage, "output_tokens"), read, written
        )

    def _is_out_of_credit(self, error: Any) -> bool:
        return error.type == "billing_error" or (error.error_code or "").endswith("spend_limit_reached")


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
                self._add("user", [{"type": "text", "text": message.text}])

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
    failed = result.outcome != "succeeded"
    return {"type": "tool_result", "tool_use_id": result.call.id, "content": result.text, "is_error": failed}


def _text(content: Iterable[Json]) -> str:
    return "".join(block["text"] for block in content if block["type"] == "text")


def _tool_uses(content: Iterable[Json]) -> list[Json]:
    return [block for block in content if block["type"] == "tool_use"]


def _arguments(written: Any) -> Json | str:
    return written if isinstance(written, dict | str) else json.dumps(written)
