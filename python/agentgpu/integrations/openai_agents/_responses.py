"""A model's response: what it says and has used, and the form in which it is stored."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from agents import Model, ModelResponse
from agents.usage import deserialize_usage, serialize_usage
from openai.types import responses

from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.messages import Reply, ToolCall
from agentgpu.models._price import Tokens

_DECISION = "checkpoint_reason", "end_turn"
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
    """In the form of `dump_final`, since new code may stream what the old code did not."""
    stored = {"id": response.response_id, "output": [*map(_json, response.output)]}
    record = {"text": "", "response": stored, "usage": serialize_usage(response.usage)}
    return record | _those_set(response, "request_id", "raw_usage", *_DECISION)


def load(record: Record) -> ModelResponse:
    # As leniently as the provider's client built it.
    response = responses.Response.model_construct(**record["response"])
    usage = deserialize_usage(
        record.get("usage") or {"requests": 1, **(record["response"].get("usage") or {})}
    )
    others = {name: record[name] for name in ("request_id", "raw_usage", *_DECISION) if name in record}
    return ModelResponse(response.output, usage, response.id, **others)


def is_final(event: Any) -> bool:
    return event.type in _FINAL


def dump_final(event: Any) -> Record:
    record = {"text": "", "response": _json(event.response, _ECHOED), "event": event.type}
    record["request_id"] = getattr(event.response, "_request_id", None)
    return record | _decision_of(event)


def check_streams() -> None:
    if not hasattr(Model, "with_turn_decision"):  # An older version, whose models make none.
        return
    event = responses.ResponseCompletedEvent.model_construct(type="response.completed")
    if _decision_of(Model.with_turn_decision(event, end_turn=False)) != {"end_turn": False}:
        raise InvalidError(
            "this release of agentgpu can't store a stream of this version of the OpenAI Agents SDK, since "
            "it can't read whether the model ends its turn. Use `run`, or update agentgpu"
        )


def _decision_of(event: Any) -> dict[str, Any]:
    """The SDK has a way to attach it to an event, and none to read it."""
    attached = (one for name, one in vars(event).items() if name not in type(event).model_fields)
    return {name: one for part in attached for name, one in _those_set(part, *_DECISION).items()}


def load_events(record: Record) -> list[Any]:
    """A stream with the same content, in which each text comes in one piece."""
    response = responses.Response.model_construct(**record["response"])
    if "usage" in record:
        response.usage = responses.ResponseUsage.model_construct(**vars(deserialize_usage(record["usage"])))
    response._request_id, last = record.get("request_id"), record.get("event", "response.completed")
    begun = response.model_copy(update={"output": [], "usage": None, "status": "in_progress"})
    parts: list[tuple[Any, dict[str, Any]]] = [
        (responses.ResponseCreatedEvent, {"type": "response.created", "response": begun}),
        *_item_events(response.output),
        (_FINAL[last], {"type": last, "response": response}),
    ]
    events = [kind.model_construct(sequence_number=n, **fields) for n, (kind, fields) in enumerate(parts)]
    if decision := {name: record[name] for name in _DECISION if name in record}:
        events[-1] = Model.with_turn_decision(events[-1], **decision)
    return events


def _those_set(value: object, *names: str) -> dict[str, Any]:
    return {name: one for name in names if (one := getattr(value, name, None)) is not None}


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
