"""Chat Completions: OpenAI, and the servers that speak its protocol."""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from agentgpu.messages import Message, Reply, Request, Stop, ToolCall, ToolResult, ToolSchema
from agentgpu.models._history import Json, encodable, repaired
from agentgpu.models._price import Tokens
from agentgpu.models._provider import Provider, count

_VALID_ID = re.compile(r".{1,40}")
_STOPS: dict[str, Stop] = {"length": "cut_off", "model_length": "cut_off", "content_filter": "refused"}
_INTERRUPTED = ("abort", "error", "insufficient_system_resource")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_FILTERED = ("content_filter", "content_policy_violation")
_OUT_OF_CREDIT = (
    "insufficient_quota",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "project_spend_limit_exceeded",
)


class OpenAI(Provider):
    """A model of OpenAI's, or with `base_url` one served by vLLM, llama.cpp, Ollama and the like.

    `options`, such as `temperature`, go to each `client.chat.completions.create`.
    """

    _PACKAGE = "openai"

    def _connect(self, **settings: Any) -> Any:
        try:
            return self._library.AsyncOpenAI(**settings)
        except self._library.OpenAIError:
            return None

    @staticmethod
    def _endpoint(client: Any) -> Any:
        return client.chat.completions.create

    def _encode(self, request: Request) -> tuple[Json, str]:
        messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
        messages += _messages(repaired(request, _VALID_ID), self.name)
        fields = self._options | encodable({"messages": messages})
        if tools := [*map(_tool, request.tools), *fields.pop("tools", ())]:
            fields["tools"] = tools
            if request.wrap_up:
                fields["tool_choice"] = "none"
        else:  # Both are errors without tools.
            fields.pop("tool_choice", None)
            fields.pop("parallel_tool_calls", None)
        return fields, self.name

    def _decode(self, body: Json, context: str) -> Reply:
        choice = body["choices"][0]
        message, reason = choice["message"], choice.get("finish_reason")
        if reason in _INTERRUPTED:
            raise self._error(f"the server broke the reply off, with finish_reason {reason!r}")
        return Reply(
            text=_text(message.get("refusal") or message.get("content") or ""),
            tool_calls=[_tool_call(call) for call in message.get("tool_calls") or ()],
            stop="refused" if message.get("refusal") else _STOPS.get(reason, "finished"),
            extra=_extra(message, context),
        )

    def _tokens(self, usage: Json) -> Tokens:
        details = usage.get("prompt_tokens_details") or {}
        return Tokens(
            input=count(usage, "prompt_tokens"),
            output=count(usage, "completion_tokens"),
            cache_read=count(details, "cached_tokens"),
            cache_write=count(details, "cache_write_tokens"),
        )

    def _is_out_of_credit(self, error: Any) -> bool:
        return error.code in _OUT_OF_CREDIT or error.type in _OUT_OF_CREDIT

    def _is_filtered(self, error: Any) -> bool:
        return error.code in _FILTERED


def _tool(tool: ToolSchema) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": dict(tool.parameters)}
    return {"type": "function", "function": function}


def _messages(history: Iterable[Message], model: str) -> list[Json]:
    messages: list[Json] = []
    for message in history:
        if isinstance(message, Reply):
            messages.append(_assistant(message, model))
        elif isinstance(message, ToolResult):
            # The protocol has no flag for a failure.
            label = "" if message.outcome == "succeeded" else f"[{message.outcome}] "
            messages.append(
                {"role": "tool", "tool_call_id": message.call.id, "content": label + message.text}
            )
        elif messages and messages[-1]["role"] == "user":  # Many chat templates insist that roles alternate.
            messages[-1]["content"] += "\n\n" + message.text
        else:
            messages.append({"role": "user", "content": message.text})
    return messages


def _assistant(reply: Reply, model: str) -> Json:
    kept = (reply.extra or {}).get("openai", {})
    if kept.get("model") != model:  # Another server may reject fields that it doesn't know.
        kept = {}
    message = {"role": "assistant", "content": reply.text, **kept.get("reasoning", {})}
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [_function_call(call) for call in reply.tool_calls]
        for call, signature in zip(message["tool_calls"], kept.get("signatures", ()), strict=False):
            if signature:
                call["extra_content"] = signature
    return message


def _function_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _extra(message: Json, model: str) -> Json | None:
    """Reasoning models want their reasoning back, and Gemini the signature that it puts on a call."""
    reasoning = {field: message[field] for field in _REASONING_FIELDS if message.get(field) is not None}
    signatures = [call.get("extra_content") for call in message.get("tool_calls") or ()]
    if not reasoning and not any(signatures):
        return None
    return {"openai": {"model": model, "reasoning": reasoning, "signatures": signatures}}


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def _tool_call(call: Json) -> ToolCall:
    function = call["function"]
    arguments = _arguments(function.get("arguments"))
    return ToolCall(str(function.get("name") or ""), arguments, str(call.get("id") or ""))


def _arguments(written: Any) -> Json | str:
    """Some servers send nothing for a tool without parameters, and some an object in place of its text."""
    text = written if isinstance(written, str) else json.dumps({} if written is None else written)
    try:
        arguments = from_json(text.strip() or "{}")
        json.dumps(arguments, allow_nan=False)  # NaN and 1e999 parse, but can't be sent back.
    except (TypeError, ValueError):
        return text
    return arguments if isinstance(arguments, dict) else text
