"""A tool whose parameters come from a server's JSON Schema."""

import itertools
import json
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from jsonschema import validators
from referencing import Registry

from agentgpu._storage import records
from agentgpu._tools import json_text, schemas
from agentgpu._tools.signature import Signature
from agentgpu.errors import ToolError
from agentgpu.tools import Tool, ToolOptions

_PROBLEMS_MAX = 10
_PROBLEM_CHARACTERS_MAX = 300


class RemoteTool(Tool[..., Any]):
    def __init__(
        self, function: Callable[..., Any], schema: Mapping[str, Any], /, **options: Unpack[ToolOptions]
    ) -> None:
        self._servers_schema = schemas.portable(schema)
        super().__init__(function, **options)

    def _derive_signature(self) -> Signature:
        schema = self._servers_schema
        properties = schema["properties"]
        defaults = {
            name: one["default"]
            for name, one in properties.items()
            if isinstance(one, dict) and "default" in one
        }
        return Signature(_validator(schema), schema, "", tuple(properties), defaults=defaults)


def portable_name(name: str) -> str:
    """One that providers accept. It depends on no other tool's, so it is the same after a crash."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if plain == name and 0 < len(name) <= 64:
        return name
    return f"{plain[:55]}_{zlib.crc32(ascii(name).encode()):08x}"


def _validator(schema: dict[str, Any]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    # Regular expressions are left to the server: they are in another dialect, and can take very long.
    is_cheap = not any("patternProperties" in one for one in schemas.walk(schema))
    dialect = validators.validator_for(schema, default=validators.Draft202012Validator)
    without_patterns = validators.extend(dialect, {"pattern": lambda *_: None})  # type: ignore[no-untyped-call]
    # With a registry of its own, it fetches no `$ref`.
    checker = without_patterns({**schema, "$schema": ""} if is_cheap else {}, registry=Registry())

    def validate(arguments: Mapping[str, Any]) -> dict[str, Any]:
        copy: dict[str, Any] = json.loads(records.encode(arguments))
        try:
            copy = json_text.decode(copy, schema)
            errors = list(itertools.islice(checker.iter_errors(copy), _PROBLEMS_MAX))
        except Exception:  # The schema is faulty or not self-contained, so the server has to judge.
            return copy
        if errors:
            problems = (
                f"{'.'.join(map(str, one.path))}: {one.message[:_PROBLEM_CHARACTERS_MAX]}".removeprefix(": ")
                for one in errors
            )
            raise ToolError(f"invalid arguments: {'; '.join(problems)}")
        return copy

    return validate
