"""Decodes lists and objects that arrive as JSON text, as some servers' parsers send every argument."""

import json
from collections.abc import Mapping
from typing import Any

_DEPTH_MAX = 32


def decode(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """A text stays as it is wherever the schema allows that text."""
    decoded: dict[str, Any] = _decode(dict(arguments), [schema], schema, _DEPTH_MAX)
    return decoded


def _decode(value: Any, schemas: list[Any], root: Mapping[str, Any], depth: int) -> Any:
    """The value may match any of the `schemas`."""
    choices = [choice for schema in schemas for choice in _choices(schema, root, set())]
    if not depth or not choices:
        return value
    if isinstance(value, str) and not any(_allows_text(choice, value) for choice in choices):
        value = _parse(value, choices)
    if isinstance(value, dict):
        objects = [choice for choice in choices if _allows(choice, "object")]
        return {
            name: _decode(one, [_property(choice, name) for choice in objects], root, depth - 1)
            for name, one in value.items()
        }
    if isinstance(value, list):
        arrays = [choice for choice in choices if _allows(choice, "array")]
        return [
            _decode(one, [_item(choice, index) for choice in arrays], root, depth - 1)
            for index, one in enumerate(value)
        ]
    return value


def _parse(text: str, choices: list[Mapping[str, Any]]) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    kind = {list: "array", dict: "object", type(None): "null"}.get(type(value))
    return value if kind and any(_allows(choice, kind) for choice in choices) else text


def _choices(schema: Any, root: Mapping[str, Any], followed: set[str]) -> list[Mapping[str, Any]]:
    """With unions and references resolved. What isn't understood allows anything."""
    if not isinstance(schema, Mapping):
        return [] if schema is False else [{}]
    if isinstance(reference := schema.get("$ref"), str):
        if reference in followed:
            return []
        followed.add(reference)
        return _choices(_target(reference, root), root, followed)
    if "type" not in schema and (union := schema.get("anyOf") or schema.get("oneOf")):
        return [choice for one in union for choice in _choices(one, root, followed)]
    return [schema]


def _target(reference: str, root: Mapping[str, Any]) -> Any:
    document, *path = reference.split("/")
    target: Any = root if document == "#" else None
    for name in path:
        target = target.get(name) if isinstance(target, Mapping) else None
    return target


def _allows(schema: Mapping[str, Any], kind: str) -> bool:
    allowed = schema.get("type", kind)
    return kind in allowed if isinstance(allowed, list) else bool(kind == allowed)


def _allows_text(schema: Mapping[str, Any], text: str) -> bool:
    return _allows(schema, "string") and text in schema.get("enum", [schema.get("const", text)])


def _property(schema: Mapping[str, Any], name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties"))


def _item(schema: Mapping[str, Any], index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")
