"""The type of an agent's context, which is stored as JSON with each run or turn."""

import json
from typing import Any

import pydantic

from agentgpu import _schemas
from agentgpu.errors import InvalidError

_BYTES_MAX = 1 << 20


class ContextType:
    def __init__(self, kind: Any) -> None:
        self._name = getattr(kind, "__name__", repr(kind))
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
        except (NameError, TypeError, ValueError, pydantic.PydanticUserError):
            raise InvalidError(
                f"an agent's context is a type that pydantic can validate, unlike {kind!r:.80}. "
                "Give the value to run(), and keep connections and other handles in closures"
            ) from None

    def dump(self, given: Any) -> tuple[Any, Any]:
        """The run's own copy, and its JSON."""
        try:
            value = self._adapter.validate_python(given)
            data = self._adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error")
            copy = self._adapter.validate_json(data)
        except pydantic.ValidationError as error:
            raise InvalidError(f"the context is no valid {self._name}: {_schemas.described(error)}") from None
        except ValueError as error:
            raise InvalidError(f"the context can't be stored as JSON: {error}") from None
        if copy != value:
            raise InvalidError(
                "the context would be another after a crash, since it changes on its way through JSON. "
                "Keep secrets, private attributes and handles in closures"
            )
        if len(data) > _BYTES_MAX:
            raise InvalidError(f"a context has at most {_BYTES_MAX:,} bytes of JSON, not {len(data):,}")
        return copy, json.loads(data)

    def load(self, stored: Any) -> Any:
        try:
            return self._adapter.validate_json(json.dumps(stored))
        except pydantic.ValidationError as error:
            raise InvalidError(f"the context is no valid {self._name}: {_schemas.described(error)}") from None
