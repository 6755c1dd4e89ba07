"""The arguments of one call of a graph, and the JSON from which another process can make the same call."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command
from pydantic import BaseModel

from agentgpu._flows import identity
from agentgpu.errors import InvalidError
from agentgpu.integrations.langgraph import _values

_STORED_SETTINGS = "configurable", "recursion_limit", "max_concurrency"
_STORED_OPTIONS = "output_keys", "interrupt_before", "interrupt_after"
_ADVICE = "Put it in the context that Durable(context=...) gives, which is not stored"


@dataclasses.dataclass(frozen=True, slots=True)
class GraphCall:
    input: Any
    config: dict[str, Any]
    context: Any
    options: dict[str, Any]
    """The other keyword arguments of the graph's method."""
    is_async: bool
    has_caller: bool = True

    @staticmethod
    def load(stored: Any, is_async: bool, serde: SerializerProtocol) -> "GraphCall":
        return GraphCall(**_values.load(stored, serde), is_async=is_async, has_caller=False)

    def dump(self, serde: SerializerProtocol) -> Any:
        """Tags and metadata are left out: they may differ in a second call with the same key."""
        parts = {
            "input": self.input,
            "config": {name: self.config[name] for name in _STORED_SETTINGS if name in self.config},
            "context": self.context,
            "options": {name: one for name in _STORED_OPTIONS if (one := self.options.get(name)) is not None},
        }
        for name in self.config.get("configurable", ()):
            if name.startswith("__") or name.endswith("api_key"):  # LangChain keeps these out of traces.
                raise InvalidError(f"the run's config is stored, and {name!r} names a secret. {_ADVICE}")
        stored = {}
        for name, part in parts.items():
            try:
                stored[name] = _values.dump(part, serde)
            except (InvalidError, RecursionError) as error:
                raise InvalidError(f"the run's {name} is stored, but {error}. {_ADVICE}") from None
            if _has_secret(part):
                raise InvalidError(f"the run's {name} is stored, and holds a secret. {_ADVICE}")
        return stored

    def prompt(self) -> str:
        given = self.input.resume if isinstance(self.input, Command) else self.input
        if isinstance(given, Mapping) and given.get("messages"):
            given = given["messages"][-1] if isinstance(given["messages"], list) else given["messages"]
            if isinstance(given, BaseMessage):
                return str(given.text)
            if isinstance(given, Mapping | tuple):
                given = given.get("content") if isinstance(given, Mapping) else given[-1]
        return given if isinstance(given, str) else identity.as_text({"input": given})


def with_own_messages(value: Any) -> Any:
    """LangGraph gives messages their ids in place, after which a second call with them would differ."""
    if isinstance(value, BaseMessage):
        return value.model_copy()
    if type(value) is dict:
        return {name: with_own_messages(one) for name, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(with_own_messages, value))
    return (
        dataclasses.replace(value, update=with_own_messages(value.update))
        if type(value) is Command
        else value
    )


def _has_secret(value: Any) -> bool:
    if hasattr(value, "get_secret_value"):
        return True
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, one.name, None) for one in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list | tuple | set | frozenset) and any(map(_has_secret, value))
