"""The schema of an answer, in the forms that models take."""

import json
from collections.abc import Container, Mapping
from typing import Any

from agentgpu.models._history import Json

_PLAIN = ("type", "enum", "const", "title", "description")
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_NEVER_STRICT = {"allOf", "not", "if", "prefixItems", "patternProperties", "dependentSchemas"}
_SAYS_WHAT_IT_IS = {"type", "enum", "const", "$ref", "anyOf", "oneOf"}


class _NotStrictError(Exception):
    pass


def instructions_with(instructions: str, schema: Mapping[str, Any]) -> str:
    demand = "Give your final answer as one JSON object and nothing else. It must match this JSON Schema:"
    return f"{instructions}\n\n{demand}\n{json.dumps(dict(schema), ensure_ascii=False)}".lstrip()


def strict(schema: Mapping[str, Any], constraints: Container[str] = ()) -> Json | None:
    """The schema with closed objects whose fields are all required, or None if that would rule answers out.

    Keywords other than `constraints` move into descriptions, where the model still reads them.
    """
    root = dict(schema)
    if name := root.pop("$ref", "").removeprefix("#/$defs/"):  # A recursive type. The root must be an object.
        root |= root.get("$defs", {}).get(name, {})
    try:
        return _strict(root, constraints)
    except _NotStrictError:
        return None


def _strict(schema: Any, constraints: Container[str]) -> Json:
    if not isinstance(schema, Mapping) or _is_open(schema):
        raise _NotStrictError
    made: Json = {}
    remarks: Json = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs"):
            made[keyword] = {name: _strict(part, constraints) for name, part in value.items()}
        elif keyword in ("anyOf", "oneOf"):
            made["anyOf"] = [_strict(part, constraints) for part in value]
        elif keyword == "items":
            made[keyword] = _strict(value, constraints)
        elif keyword == "$ref":  # It may have no other keyword beside it.
            made |= {keyword: value} if len(schema) == 1 else {"anyOf": [{keyword: value}]}
        elif keyword in _PLAIN or keyword in constraints or (keyword == "format" and value in _FORMATS):
            made[keyword] = value
        elif keyword not in ("required", "additionalProperties", "discriminator"):
            remarks[keyword] = value
    if "properties" in made:
        made |= {"required": list(made["properties"]), "additionalProperties": False}
    if remarks:
        made["description"] = f"{made.get('description', '')} {json.dumps(remarks)}".lstrip()
    return made


def _is_open(schema: Mapping[str, Any]) -> bool:
    """Whether it allows values of any type, or fields of any name."""
    if schema.keys() & _NEVER_STRICT or not schema.keys() & _SAYS_WHAT_IT_IS:
        return True
    kind = schema.get("type", ())
    if "object" in kind:
        return "properties" not in schema or schema.get("additionalProperties", False) is not False
    return "array" in kind and "items" not in schema
