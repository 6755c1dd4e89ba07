"""A model's response: what it says and has used, and the form in which it is stored."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from agents import Model, ModelResponse
from agents.usage import deserialize_usage, serialize_usage
from openai.types import responses

from agentgpu._storage.records import Record
from agentgpu.messages import Reply, ToolCall
from agentgpu.models._price import Tokens

_OPTIONAL = "request_id", "raw_usage", "checkpoint_reason", "end_turn"
# The request's own, which may hold the headers of a hosted MCP server.
_ECHOED = {"instructions", "tools", "text", "prompt"}
_ASKING = {"custom_tool_call": "input", "shell_call": "action", "apply_patch_call": "operation"}
_FINAL = {
    "response.completed": responses.ResponseCompletedEvent,
    "response.incomplete": responses.ResponseIncompleteEvent,
}


def describe(response: Any) -> tuple[Reply, Tokens]:
    """Of a `ModelResponse`, or of the `Response` that ends a stream."""
    texts, calls = [], []
    for item in response.output:
        if item.type == "message":
            texts += _texts(item)
        elif item.type == "function_call":
            arguments = parse(item.arguments)
            calls.append(
                ToolCall(item.name, item.arguments if arguments is None else arguments, item.call_id)
            )
        elif field := _ASKING.get(item.type):
            name = getattr(item, "name", None) or item.type.removesuffix("_call")
            calls.append(ToolCall(name, {field: _json(item).get(field)}, item.call_id))
    kinds, usage = [item.type for item in response.output], response.usage
    details = getattr(usage, "input_tokens_details", None)
    tokens = Tokens(
        getattr(usage, "input_tokens", 0) or 0,
        getattr(usage, "output_tokens", 0) or 0,
        getattr(details, "cached_tokens", 0) or 0,
        getattr(details, "cache_write_tokens", 0) or 0,
        web_searches=kinds.count("web_search_call"),
        file_searches=kinds.count("file_search_call"),
        service_tier=getattr(response, "service_tier", None) or "",
    )
    return Reply("".join(texts), calls), tokens


def parse(arguments: str) -> dict[str, Any] | None:
    """None unless they are a JSON object."""
    try:
        parsed = json.loads(arguments or "{}", parse_constant=int)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def dump(response: ModelResponse) -> Record:
    stored = {name: one for name in _OPTIONAL if (one := getattr(response, name, None)) is not None}
    record = {"output": [*map(_json, response.output)], "usage": serialize_usage(response.usage)}
    return {"text": "", "response": record | {"id": response.response_id, "other": stored}}


def load(record: Record) -> ModelResponse:
    stored = record["response"]
    # As leniently as the provider's client built them.
    output = responses.Response.model_construct(output=stored["output"]).output
    return ModelResponse(output, deserialize_usage(stored["usage"]), stored["id"], **stored["other"])


def is_final(event: Any) -> bool:
    return event.type in _FINAL


def dump_final(event: Any) -> Record:
    control = getattr(event, "_agents_control", None)  # The SDK has a way to set it, and none to read it.
    decision = {
        name: one
        for name in ("end_turn", "checkpoint_reason")
        if (one := getattr(control, name, None)) is not None
    }
    stored = {"type": event.type, "response": _json(event.response, _ECHOED), "decision": decision}
    return {"text": "", "event": stored | {"request_id": getattr(event.response, "_request_id", None)}}


def load_events(record: Record) -> list[Any]:
    """A stream with the same content, in which each text comes in one piece."""
    stored = record["event"]
    response = responses.Response.model_construct(**stored["response"])
    response._request_id = stored["request_id"]
    begun = response.model_copy(update={"output": [], "usage": None, "status": "in_progress"})
    parts = [
        (responses.ResponseCreatedEvent, {"type": "response.created", "response": begun}),
        *_item_events(response.output),
        (_FINAL[stored["type"]], {"type": stored["type"], "response": response}),
    ]
    events = [kind.model_construct(sequence_number=n, **fields) for n, (kind, fields) in enumerate(parts)]
    if stored["decision"]:
        events[-1] = Model.with_turn_decision(events[-1], **stored["decision"])
    return events


def _item_events(items: Sequence[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    for index, item in enumerate(items):
        at = {"output_index": index}
        yield (
            responses.ResponseOutputItemAddedEvent,
            at | {"type": "response.output_item.added", "item": item},
        )
        for part, text in enumerate(_texts(item) if item.type == "message" else ()):
            delta = {"item_id": item.id, "content_index": part, "delta": text, "logprobs": []}
            yield responses.ResponseTextDeltaEvent, at | delta | {"type": "response.output_text.delta"}
        yield responses.ResponseOutputItemDoneEvent, at | {"type": "response.output_item.done", "item": item}


def _texts(message: Any) -> list[str]:
    return [part.text or "" for part in message.content or () if part.type == "output_text"]


def _json(value: Any, exclude: set[str] | None = None) -> dict[str, Any]:
    fields: dict[str, Any] = value.model_dump(
        mode="json", by_alias=True, exclude_unset=True, exclude=exclude, warnings=False
    )
    return fields
