"""OpenAI's Responses. Nothing is stored on the server, so each request carries the reasoning so far."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from agentgpu.errors import ModelError
from agentgpu.messages import Message, Reply, Request, ToolCall, ToolResult, ToolSchema, UserMessage
from agentgpu.models import _media
from agentgpu.models._api import Api, count, parsed_arguments, stop_of
from agentgpu.models._history import Json, at, encodable, repaired
from agentgpu.models._openai_shared import named_schema, result_text, with_tools
from agentgpu.models._price import Tokens
from agentgpu.models._readers import ResponsesReader

_VALID_ID = re.compile(r".{1,64}")
_WITHOUT_REASONING = re.compile(r"(ft:)?(chat)?gpt-[34]")  # These reject a request for encrypted reasoning.
_MEDIA_TYPES = _media.IMAGES_AND_PDF | {
    "application/msword",
    "application/rtf",
    "application/vnd.ms-excel",
    "application/vnd.ms-powerpoint",
    "application/vnd.oasis.opendocument.text",
    "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
}
_UNANSWERABLE = (
    "apply_patch_call",
    "computer_call",
    "custom_tool_call",
    "local_shell_call",
    "mcp_approval_request",
)
_STORAGE = ("store", "background", "background_options", "conversation", "previous_response_id")


class Responses(Api):
    READER = ResponsesReader
    WRITTEN = "output"
    REFUSED_OPTIONS: ClassVar = {
        "input": "it comes from the run",
        "instructions": "use the agent's",
        **dict.fromkeys(_STORAGE, "the run keeps the conversation, and the server stores nothing"),
    }

    @staticmethod
    def endpoint(client: Any) -> Any:
        return client.responses.create

    def output_format(self, schema: Mapping[str, Any]) -> Json:
        return {"type": "json_schema", **named_schema(schema)}

    def encode(self, request: Request, output_format: Json | None) -> tuple[Json, str]:
        fields = with_tools(self._options, [*map(_tool, request.tools)], request)
        fields["store"] = False
        if not _WITHOUT_REASONING.match(self._model):
            fields["include"] = sorted({"reasoning.encrypted_content", *(fields.get("include") or ())})
        if output_format:
            fields["text"] = {**(fields.get("text") or {}), "format": output_format}
        if not request.emit:
            fields.pop("stream_options", None)
        instructions = {"instructions": request.instructions} if request.instructions else {}
        items = self._items(repaired(request, _VALID_ID, _MEDIA_TYPES, self._kept))
        return fields | encodable({**instructions, "input": items}), self._author

    def decode(self, body: Json, context: str) -> Reply:
        output = body["output"]
        if kind := next((item["type"] for item in output if item["type"] in _UNANSWERABLE), None):
            raise ModelError(f"the reply asks for a {kind}, which an agent can't answer", retry=False)
        text, calls = _text(output), [_tool_call(item) for item in _of_type("function_call", output)]
        messages = _of_type("message", output)
        reason = at(body, "incomplete_details", "reason") or body.get("status")
        if any(_of_type("refusal", message["content"]) for message in messages):
            reason = "refusal"
        stop = stop_of(reason, text, bool(calls))
        if stop != "finished":  # Unfinished items can't be sent back.
            return Reply(text, calls, stop=stop)
        if not calls and all(message.get("phase") == "commentary" for message in messages):
            stop = "paused"  # It has only said what it is about to do.
        is_plain = all(
            item["type"] in ("message", "function_call") and not item.get("phase") for item in output
        ) and all(_VALID_ID.fullmatch(call.id) for call in calls)
        extra = None if is_plain else {"openai_responses": {"author": context, "output": output}}
        return Reply(text, calls, stop=stop, extra=extra)

    def tokens(self, body: Any) -> Tokens:
        usage, output = at(body, "usage"), at(body, "output")
        read = count(at(usage, "input_tokens"))
        items = output if isinstance(output, list) else []
        # Opening a page, and finding in one, are free.
        actions = [at(item, "action", "type") for item in _of_type("web_search_call", items)]
        return Tokens(
            input=read,
            output=max(count(at(usage, "output_tokens")), count(at(usage, "total_tokens")) - read),
            cache_read=count(at(usage, "input_tokens_details", "cached_tokens")),
            cache_write=count(at(usage, "input_tokens_details", "cache_write_tokens")),
            web_searches=sum(action in ("search", None) for action in actions),
            file_searches=len(_of_type("file_search_call", items)),
            service_tier=str(at(body, "service_tier") or ""),
        )

    @property
    def _author(self) -> str:
        """Another host can't decrypt the reasoning, even for a model of the same name."""
        return f"{self._model}@{self._host}"

    def _kept(self, reply: Reply) -> list[Json]:
        """The reply's items, if this model wrote it and it has not been edited since."""
        kept = (reply.extra or {}).get("openai_responses", {})
        output: list[Json] = kept["output"] if kept.get("author") == self._author else []
        is_same = _text(output) == reply.text and len(_of_type("function_call", output)) == len(
            reply.tool_calls
        )
        return output if is_same else []

    def _items(self, history: Iterable[Message]) -> list[Json]:
        items: list[Json] = []
        for message in history:
            if isinstance(message, Reply):
                items += _reply_items(message, self._kept(message))
            elif isinstance(message, ToolResult):
                text = result_text(message)
                output = _parts(text, message) if message.attachments else text
                items.append({"type": "function_call_output", "call_id": message.call.id, "output": output})
            elif items and items[-1].get("role") == "user":
                items[-1]["content"] += _parts(message.text, message)
            else:
                items.append({"type": "message", "role": "user", "content": _parts(message.text, message)})
        return items


def _tool(tool: ToolSchema) -> Json:
    # By default the server makes the schema strict, and with that every optional parameter required.
    function = {"name": tool.name, "description": tool.description, "parameters": dict(tool.parameters)}
    return {"type": "function", **function, "strict": False}


def _parts(text: str, message: UserMessage | ToolResult) -> list[Json]:
    parts = [{"type": "input_text", "text": text}] if text else []
    for one in message.attachments:
        if one.media_type in _media.IMAGES:
            parts.append({"type": "input_image", "image_url": _media.data_url(one), "detail": "auto"})
        else:
            parts.append({"type": "input_file", "filename": one.name, "file_data": _media.data_url(one)})
    return parts


def _reply_items(reply: Reply, kept: list[Json]) -> list[Json]:
    calls = map(_function_call, reply.tool_calls)
    if not kept:
        said = [{"type": "message", "role": "assistant", "content": reply.text}] if reply.text else []
        return [*said, *calls]
    items = [item | next(calls) if item["type"] == "function_call" else item for item in kept]
    while items and items[-1]["type"] == "reasoning":  # It needs the item that it led to.
        items.pop()
    if all(item.get("encrypted_content") or item.get("content") for item in _of_type("reasoning", items)):
        return items
    # The server would look such reasoning up by its id, or by that of the next item, and fail.
    return [
        {name: value for name, value in item.items() if name != "id"}
        for item in items
        if item["type"] in ("message", "function_call")
    ]


def _function_call(call: ToolCall) -> Json:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


def _tool_call(item: Json) -> ToolCall:
    arguments = parsed_arguments(item.get("arguments"))
    return ToolCall(str(item.get("name") or ""), arguments, str(item.get("call_id") or ""))


def _text(output: list[Json]) -> str:
    """A final answer leaves out the commentary before it, which would spoil a typed one."""
    messages = _of_type("message", output)
    final = [message for message in messages if message.get("phase") == "final_answer"]
    parts = (part for message in final or messages for part in message["content"])
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


def _of_type(kind: str, items: Iterable[Any]) -> list[Json]:
    return [item for item in items if at(item, "type") == kind]
