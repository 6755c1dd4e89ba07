"""A graph's values as JSON. What has no JSON form of its own goes through LangGraph's serializer."""

import base64
import json
from collections.abc import Collection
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

from agentgpu._flows import classes
from agentgpu._flows.calls import UnfitError
from agentgpu.errors import InvalidError
from agentgpu.integrations.langgraph import _objects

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
    if tag == "object":
        kind = _objects.find(stored["class"], serde)
        return _with_given(
            _objects.build(kind, load(stored["fields"], _objects.for_fields(kind, serde))), stored
        )
    if "fields" in stored:
        return (_MESSAGES.get(tag) or {"Command": Command, "Send": Send}[tag])(
            **load(stored["fields"], serde)
        )
    value = serde.loads_typed((tag, base64.b64decode(stored["data"])))
    if stored.get("name") not in (None, type(value).__name__):
        raise UnfitError(
            f"a stored {stored['name']} would be loaded as a {type(value).__name__}; define that class "
            "at the top of a module and, under LangGraph's strict MessagePack, list it in Durable's `classes`"
        )
    return _with_given(value, stored)


def is_same(value: Any, stored: Any, serde: SerializerProtocol) -> bool:
    """By content, since nodes change messages in place. A message needs no encoding for this."""
    if (name := _MESSAGE_NAMES.get(type(value))) is not None and type(stored) is dict:
        try:
            if stored.get(_TAG) == name and vars(value) == stored["fields"] and not value.model_extra:
                return True
        except (TypeError, ValueError):  # An array's comparison gives no bool.
            pass
    return to_json(dump(value, serde)) == to_json(stored)  # As text, since 1 equals True and 1.0.


def serializer_of(graph: Pregel[Any, Any, Any, Any], allowed: Collection[type]) -> SerializerProtocol:
    """In its strict mode, LangGraph tells a checkpointer which of the graph's classes it may load."""
    if not isinstance(allowed, Collection) or not all(isinstance(one, type) for one in allowed):
        raise InvalidError(f"classes is a list of classes, not {allowed!r:.80}")
    used: list[Any] = []

    class Probe(BaseCheckpointSaver[int]):
        def get_tuple(self, config: RunnableConfig) -> None:
            used.append(self.serde)

    own = getattr(graph.checkpointer, "serde", None)
    if own is not None and not isinstance(own, JsonPlusSerializer):
        raise InvalidError(
            f"the checkpointer's {type(own).__name__} would not be used: states and steps are stored as "
            "plain JSON. To encrypt them, encrypt the disk or give the runtime a store that does"
        )
    probe = Probe(serde=own if own is not None and not own.pickle_fallback else None)
    Context().run(graph.copy({"checkpointer": probe}).get_state, {"configurable": {"thread_id": "probe"}})
    serde: SerializerProtocol = used[0].with_msgpack_allowlist(allowed)
    return serde


def _dump_object(value: Any, serde: SerializerProtocol) -> Any:
    fields: dict[str, Any] | None = None
    if type(value) is Command:
        fields = {"graph": value.graph, "update": value.update, "resume": value.resume, "goto": value.goto}
    elif type(value) is Send and getattr(value, "timeout", None) is None:
        fields = {"node": value.node, "arg": value.arg}
    if fields is not None:
        return {_TAG: type(value).__name__, "fields": dump(fields, serde)}
    # As a node's result, a model updates only the fields that were given.
    stored: dict[str, Any] = {"given": sorted(value.model_fields_set)} if isinstance(value, BaseModel) else {}
    if _objects.is_the_users(kind := type(value)):
        try:
            fields = dump(_objects.fields_of(value), serde)
            return {_TAG: "object", "class": classes.path_of(kind), "fields": fields} | stored
        except InvalidError:
            if not isinstance(value, BaseModel):  # A model may have serializers for such fields.
                raise
    try:
        tag, data = serde.dumps_typed(value)
    except TypeError as error:
        raise InvalidError(f"a {kind.__name__} can't be stored: {error}") from None
    assert tag != "pickle"
    stored |= {"name": kind.__name__} if _objects.is_typed(kind) else {}
    return {_TAG: tag, "data": base64.b64encode(data).decode()} | stored


def _with_given(value: Any, stored: dict[str, Any]) -> Any:
    if "given" in stored and isinstance(value, BaseModel):
        value.__pydantic_fields_set__ = set(stored["given"])
    return value
