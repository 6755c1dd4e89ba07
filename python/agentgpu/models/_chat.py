"""Chat Completions, which most other servers speak too."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from agentgpu.attachments import Attachment
from agentgpu.messages import Message, Reply, Request, ToolCall, ToolResult, ToolSchema
from agentgpu.models import _media
from agentgpu.models._api import Api, count, parsed_arguments, stop_of
from agentgpu.models._errors import ReportedError
from agentgpu.models._history import Json, at, encodable, repaired
from agentgpu.models._openai_shared import named_schema, result_text, with_tools
from agentgpu.models._price import Tokens
from agentgpu.models._readers import REASONING_FIELDS, ChatReader, chat_text

_VALID_ID = re.compile(r".{1,40}")


class ChatCompletions(Api):
    READER = ChatReader
    WRITTEN = "choices"

    @staticmethod
    def endpoint(client: Any) -> Any:
        return client.chat.completions.create

    def output_format(self, schema: Mapping[str, Any]) -> Json:
        return {"type": "json_schema", "json_schema": named_schema(schema)}

    def encode(self, request: Request, output_format: Json | None) -> tuple[Json, str]:
        fields = with_tools(self._options, [*map(_tool, request.tools)], request)
        if output_format:
            fields["response_format"] = output_format
        if request.emit:
            fields.setdefault("stream_options", {"include_usage": True})
        else:
            fields.pop("stream_options", None)
        messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
        messages += self._messages(repaired(request, _VALID_ID, _media.IMAGES_AND_PDF, self._kept))
        return fields | encodable({"messages": messages}), self._model

    def decode(self, body: Json, context: str) -> Reply:
        choice = body["choices"][0]
        if choice.get("error"):  # OpenRouter's, when the provider behind it fails.
            raise ReportedError(choice)
        message = choice.get("message") or {}
        text = chat_text(message.get("refusal") or message.get("content"))
        calls = [_tool_call(call) for call in message.get("tool_calls") or ()]
        reason = "refusal" if message.get("refusal") else choice.get("finish_reason")
        return Reply(
            text, calls, stop=stop_of(reason, text, bool(calls)), extra=_extra(message, calls, context)
        )

    def tokens(self, body: Any) -> Tokens:
        usage = at(body, "usage")
        read = count(at(usage, "prompt_tokens"))
        return Tokens(
            input=read,
            # Gemini and xAI count thinking only in the total.
            output=max(count(at(usage, "completion_tokens")), count(at(usage, "total_tokens")) - read),
            cache_read=count(at(usage, "prompt_tokens_details", "cached_tokens")),
            cache_write=count(at(usage, "prompt_tokens_details", "cache_write_tokens")),
            web_searches=count(at(usage, "server_tool_use", "web_search_requests")),
            service_tier=str(at(body, "service_tier") or ""),
        )

    def _kept(self, reply: Reply) -> Json:
        """Empty for another model's reply: a server may reject fields that it doesn't know."""
        kept: Json = (reply.extra or {}).get("openai", {})
        return kept if kept.get("model") == self._model else {}

    def _messages(self, history: Iterable[Message]) -> list[Json]:
        messages: list[Json] = []
        shown: list[Json] = []  # A tool message holds only text, so a user message follows with the rest.
        for message in history:
            if isinstance(message, ToolResult):
                messages.append(_tool_result(message))
                if message.attachments:
                    shown += _parts(f"From the tool call {message.call.id}:", message.attachments)
                continue
            _add_user(messages, shown)
            shown = []
            if isinstance(message, Reply):
                messages.append(_assistant(message, self._kept(message)))
            else:
                _add_user(messages, _parts(message.text, message.attachments))
        _add_user(messages, shown)
        return [_simplified(message) if message["role"] == "user" else message for message in messages]


def _tool(tool: ToolSchema) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": dict(tool.parameters)}
    return {"type": "function", "function": function}


def _tool_result(result: ToolResult) -> Json:
    text = result_text(result) or "The result is in the next message."
    return {"role": "tool", "tool_call_id": result.call.id, "content": text}


def _parts(text: str, attachments: Iterable[Attachment]) -> list[Json]:
    parts: list[Json] = [{"type": "text", "text": text}] if text else []
    for one in attachments:
        if one.media_type in _media.IMAGES:
            parts.append({"type": "image_url", "image_url": {"url": _media.data_url(one)}})
        else:
            parts.append({"type": "file", "file": {"filename": one.name, "file_data": _media.data_url(one)}})
    return parts


def _add_user(messages: list[Json], parts: list[Json]) -> None:
    if messages and messages[-1]["role"] == "user":  # Many chat templates insist that roles alternate.
        messages[-1]["content"] += parts
    elif parts:
        messages.append({"role": "user", "content": parts})


def _simplified(user: Json) -> Json:
    """Neighbouring texts are joined, and a lone text is a string, which every server takes."""
    parts: list[Json] = []
    for part in user["content"]:
        if parts and parts[-1]["type"] == part["type"] == "text":
            parts[-1]["text"] += "\n\n" + part["text"]
        else:
            parts.append(part)
    return {"role": "user", "content": parts[0].get("text", parts) if len(parts) == 1 else parts}


def _assistant(reply: Reply, kept: Json) -> Json:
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


def _extra(message: Json, calls: list[ToolCall], model: str) -> Json | None:
    """Reasoning models want their reasoning back, and Gemini the signature that it puts on a call."""
    reasoning = {field: message[field] for field in REASONING_FIELDS if message.get(field) is not None}
    signatures = [call.get("extra_content") for call in message.get("tool_calls") or ()]
    has_long_ids = any(call.id and not _VALID_ID.fullmatch(call.id) for call in calls)
    if not (reasoning or any(signatures) or has_long_ids):
        return None
    return {"openai": {"model": model, "reasoning": reasoning, "signatures": signatures}}


def _tool_call(call: Json) -> ToolCall:
    function = call["function"]
    arguments = parsed_arguments(function.get("arguments"))
    return ToolCall(str(function.get("name") or ""), arguments, str(call.get("id") or ""))
