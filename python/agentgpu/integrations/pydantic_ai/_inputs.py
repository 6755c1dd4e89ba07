"""A run's arguments as JSON, from which another process can carry the run out."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic_ai import Conversation, DeferredToolResults, UsageLimits
from pydantic_ai.messages import ModelMessage, UserContent

from agentgpu._flows import classes, values
from agentgpu._flows.calls import UnfitError
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations.pydantic_ai import _values

_LOCAL = frozenset({"usage", "event_stream_handler", "cancellation_token", "infer_name"})
"""These serve the caller, and a run that is carried out without them makes the same calls."""
_TYPES: Mapping[str, Any] = {
    "user_prompt": str | Sequence[UserContent],
    "message_history": Sequence[ModelMessage],
    "conversation": Conversation,
    "deferred_tool_results": DeferredToolResults,
    "usage_limits": UsageLimits,
}
_TIMES = ("timestamp", "request_timestamp", "duration")
_SIMPLE_TYPES: Mapping[str, type] = {one.__name__: one for one in (str, int, float, bool)}


def dump(arguments: Mapping[str, Any], deps_type: Any) -> Record:
    given = {name: one for name, one in arguments.items() if one is not None and name not in _LOCAL}
    return {name: _dump(name, given[name], deps_type) for name in sorted(given)}


def load(stored: Record, deps_type: Any) -> dict[str, Any]:
    try:
        return {name: _load(name, one, deps_type) for name, one in stored.items()}
    except ValueError as error:
        raise UnfitError(f"this agent can't take the run's stored arguments: {error}") from error


def text_of(prompt: str | Sequence[UserContent] | None) -> str:
    if prompt is None or isinstance(prompt, str):
        return prompt or ""
    return "\n".join(one if isinstance(one, str) else f"<{type(one).__name__}>" for one in prompt)


def _dump(name: str, value: Any, deps_type: Any) -> Any:
    if name == "user_prompt" and type(value) is str:
        return value
    if name in _TYPES:
        dumped = _adapter(name).dump_python(value, mode="json", by_alias=True)
        if name in ("message_history", "conversation"):
            _drop_times(dumped if name == "message_history" else dumped["messages"])
        return dumped
    if name == "deps":
        return _dump_deps(value, deps_type)
    if name == "output_type" and isinstance(value, type):
        if issubclass(value, BaseModel):
            return classes.path_of(value)
        if value in _SIMPLE_TYPES.values():
            return value.__name__
    if name == "model_settings" and isinstance(value, Mapping) and value.get("extra_headers"):
        raise InvalidError(
            "a run's `extra_headers` would be stored, and may be secret; give them to the model"
        )
    if values._is_plain(value, (list, tuple)):
        return json.loads(json.dumps(value))
    raise InvalidError(
        f"this `{name}` can't be stored, so no other process could finish the run. Give it to the Agent"
    )


def _load(name: str, stored: Any, deps_type: Any) -> Any:
    if name in _TYPES:
        return _adapter(name).validate_json(json.dumps(stored))
    if name == "deps":
        return _values.load_state(stored, deps_type)
    if name != "output_type":
        return stored
    kind = _SIMPLE_TYPES[stored] if isinstance(stored, str) else classes.find(BaseModel, stored, exactly=True)
    if kind is None:
        raise ValueError(f"the output_type {stored[-1][1]} is not imported")
    return kind


def _dump_deps(deps: Any, deps_type: Any) -> Record:
    try:
        return _values.dump_state(deps, deps_type)
    except InvalidError:
        raise InvalidError(
            f"these deps can't be stored, since a {type(deps).__name__} would not come back from JSON "
            "as it is. Give a function that builds them after a crash: Durable(agent, deps=function)"
        ) from None


def _drop_times(messages: list[Record]) -> None:
    """A history that is built again has other times, and must still be the same arguments."""
    for message in messages:
        for one in message, *message["parts"]:
            for name in _TIMES:
                one.pop(name, None)


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(
        _TYPES[name] | None, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    )
