"""Prepares JSON Schemas for providers."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def walk(schema: Any) -> Iterator[dict[str, Any]]:
    """It, and the schemas in it. The inner ones come first."""
    if isinstance(schema, list):
        for one in schema:
            yield from walk(one)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
                yield from walk(list(value.values()))
            elif keyword in _SCHEMAS:
                yield from walk(value)
        yield schema


def portable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with no infinite numbers, which JSON lacks, and with `items` for each array."""
    copy: dict[str, Any] = json.loads(json.dumps(schema))
    copy.setdefault("properties", {})
    for one in walk(copy):
        for keyword in [keyword for keyword, value in one.items() if not _is_finite(value)]:
            del one[keyword]
        if one.get("type") == "array" and "items" not in one:
            kinds = list({json.dumps(kind): kind for kind in one.get("prefixItems") or [{}]}.values())
            one["items"] = kinds[0] if len(kinds) == 1 else {"anyOf": kinds}
    return copy


def without(schema: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """The schema of an object, less some of its properties."""
    if not any(name in schema.get("properties", ()) for name in names):
        return schema
    return {
        **schema,
        "properties": {name: one for name, one in schema["properties"].items() if name not in names},
        "required": [name for name in schema.get("required", ()) if name not in names],
    }


def _is_finite(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True
