"""A graph's values as JSON. What has no JSON form of its own goes through LangGraph's serializer."""

import base64
import json
from contextvars import Context
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.pregel import Pregel
from langgraph.types import Command, Send
from pydantic import BaseModel

from agentgpu.errors import InvalidError

_TAG = "$"
_SCALARS = frozenset({str, int, float, bool, type(None)})
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}
_MESSAGES: dict[str, Any] = {
    one.__name__: one for one in (AIMessage, HumanMessage, SystemMessage, ToolMessage)
}
_MESSAGE_NAMES = {kind: name for name, kind in _MESSAGES.items()}

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dump(value: Any, serde: SerializerProtocol) -> Any:
    """It shares no container with `value`."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list:
        return [dump(one, serde) for one in value]
    if kind is dict and _TAG not in value and all(type(name) is str for name in value):
        return {name: dump(one, serde) for name, one in value.items()}
    if kind in (dict, tuple, set, frozenset):
        items = [dump(one, serde) for one in (map(list, value.items()) if kind is dict else value)]
        # The order of a set differs between processes.
        return {_TAG: kind.__name__, "items": items if kind in (dict, tuple) else sorted(items, key=to_json)}
    if kind in _MESSAGE_NAMES and not value.model_extra:
        return {_TAG: _MESSAGE_NAMES[kind], "fields": dump(vars(value), serde)}
    return _dump_object(value, serde)


def load(stored: Any, serde: SerializerProtocol) -> Any:
    """It shares no container with `stored`."""
    if type(stored) is list:
        return [load(one, serde) for one in stored]
    if type(stored) is not dict:
        return stored
    if (tag := stored.get(_TAG)) is None:
        return {name: load(one, serde) for name, one in stored.items()}
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](load(stored["items"], serde))
    if "fields" in stored:
        return (_MESSAGES.get(tag) or {"Command": Command, "Send": Send}[tag])(
            **load(stored["fields"], serde)
        )
    value = serde.loads_typed((tag, base64.b64decode(stored["data"])))
    if "given" in stored and isinstance(value, BaseModel):
        value.__pydantic_fields_set__ = set(stored["given"])
    return value


def is_same(value: Any, stored: Any, serde: SerializerProtocol) -> bool:
    """By content, since nodes change messages in place. A message needs no encoding for this."""
    if (name := _MESSAGE_NAMES.get(type(value))) is not None and type(stored) is dict:
        try:
            if stored.get(_TAG) == name and vars(value) == stored["fields"] and not value.model_extra:
                return True
        except (TypeError, ValueError):  # An array's comparison gives no bool.
            pass
    return type(dumped := dump(value, serde)) is type(stored) and bool(dumped == stored)


def serializer_of(graph: Pregel[Any, Any, Any, Any]) -> SerializerProtocol:
    """In its strict mode, LangGraph tells a checkpointer which of the graph's classes it may load."""
    used: list[SerializerProtocol] = []

    class Probe(BaseCheckpointSaver[int]):
        def get_tuple(self, config: RunnableConfig) -> None:
            used.append(self.serde)

    own = getattr(graph.checkpointer, "serde", None)
    probe = Probe(serde=own if isinstance(own, JsonPlusSerializer) and not own.pickle_fallback else None)
    Context().run(graph.copy({"checkpointer": probe}).get_state, {"configurable": {"thread_id": "probe"}})
    return used[0]


def _dump_object(value: Any, serde: SerializerProtocol) -> Any:
    fields: dict[str, Any] | None = None
    if type(value) is Command:
        fields = {"graph": value.graph, "update": value.update, "resume": value.resume, "goto": value.goto}
    elif type(value) is Send and getattr(value, "timeout", None) is None:
        fields = {"node": value.node, "arg": value.arg}
    if fields is not None:
        return {_TAG: type(value).__name__, "fields": dump(fields, serde)}
    try:
        tag, data = serde.dumps_typed(value)
    except TypeError as error:
        raise InvalidError(f"a {type(value).__name__} can't be stored: {error}") from None
    assert tag != "pickle"
    stored: dict[str, Any] = {_TAG: tag, "data": base64.b64encode(data).decode()}
    if isinstance(value, BaseModel):  # As a node's result, it updates only the fields that were given.
        stored["given"] = sorted(value.model_fields_set)
    return stored
