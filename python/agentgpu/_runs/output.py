"""The type that a run's answer must have."""

import json
import re
from functools import lru_cache
from typing import Any

import pydantic

from agentgpu import _schemas
from agentgpu.errors import InvalidError

_WRAPPER = "value"
_FENCE = re.compile(r"```[a-zA-Z]*\s(.*)```", re.DOTALL)


class InvalidAnswerError(Exception):
    """Its message is for the model."""


class Output:
    """Providers take only the schema of an object, so any other type is wrapped in one."""

    def __init__(self, schema: dict[str, Any], adapter: pydantic.TypeAdapter[Any] | None = None) -> None:
        """Without an `adapter`, as for a recovered run whose type is not at hand, the answer stays JSON."""
        self.own_schema = schema
        self._adapter = adapter
        self._is_wrapped = schema.get("type") != "object"
        self.schema = _wrapped(schema) if self._is_wrapped else schema

    def parse(self, text: str, context: Any) -> Any:
        text = text.strip()
        if fenced := _FENCE.fullmatch(text):
            text = fenced[1]
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidAnswerError(f"it is not JSON: {error}") from None
        if self._is_wrapped and isinstance(value, dict) and value.keys() == {_WRAPPER}:
            value = value[_WRAPPER]
            text = json.dumps(value)
        if self._adapter is None:
            if problems := _schemas.problems(self.own_schema, value):
                raise InvalidAnswerError(problems)
            return value
        try:
            return self._adapter.validate_json(text, context=context)
        except pydantic.ValidationError as error:
            raise InvalidAnswerError(_schemas.described(error)) from None


def output_of(kind: Any) -> Output | None:
    if kind is None or kind is str:
        return None
    try:
        return _cached(kind, repr(kind)) if _is_hashable(kind) else _made(kind)
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        raise InvalidError(
            f"output must be a type that has a JSON Schema, unlike {kind!r:.80}: {error}"
        ) from None


def _is_hashable(kind: Any) -> bool:
    try:
        hash(kind)
    except TypeError:
        return False
    return True


@lru_cache(256)
def _cached(kind: Any, _spelling: str) -> Output:
    """Two unions are equal in any order, but don't validate alike."""
    return _made(kind)


def _made(kind: Any) -> Output:
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
    return Output(adapter.json_schema(), adapter)


def _wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    inner = dict(schema)
    definitions = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    properties = {"properties": {_WRAPPER: inner}, "required": [_WRAPPER], "additionalProperties": False}
    return {"type": "object", **properties, **definitions}
