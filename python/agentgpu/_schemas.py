"""What is wrong with a value, in words for a model or a person."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import pydantic

_PROBLEMS_MAX = 20
_PROBLEM_CHARS_MAX = 300


def described(error: pydantic.ValidationError) -> str:
    return _joined((one["loc"], one["msg"]) for one in error.errors())


def problems(schema: Mapping[str, Any], value: Any) -> str:
    """Empty if the value matches the JSON Schema."""
    import jsonschema  # It takes long to import, and few programs need it.
    import referencing

    # The default registry would fetch any URL that a schema refers to.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    return _joined((one.absolute_path, one.message) for one in validator.iter_errors(value))


def _joined(found: Iterable[tuple[Iterable[object], str]]) -> str:
    lines = (f"{'.'.join(map(str, place))}: {words}".removeprefix(": ") for place, words in found)
    return "; ".join(line[:_PROBLEM_CHARS_MAX] for line in islice(lines, _PROBLEMS_MAX))
