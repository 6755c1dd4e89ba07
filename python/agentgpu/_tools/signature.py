"""A tool's parameters: what the model is shown of them, and how its arguments are checked."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, to_json
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from agentgpu._storage import records
from agentgpu._tools import callables, docstrings, hints, json_text, schemas
from agentgpu.errors import InvalidError, ToolError

KEY_PARAMETER = "idempotency_key"


@dataclass(frozen=True, slots=True)
class Signature:
    validate: Callable[[Mapping[str, Any]], dict[str, Any]]
    """Gives a converted copy of the model's arguments, or raises ToolError in words for the model."""
    schema: dict[str, Any]
    description: str
    visible: tuple[str, ...]
    """The parameters that the model fills."""
    contexts: tuple[str, ...] = ()
    """Those that get the run's context."""
    wants_key: bool = False
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """What a partial or a bound method has set. The model can neither see nor change it."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Those that `validate` leaves for a server to fill in."""


def of(name: str, function: Callable[..., Any]) -> Signature:
    try:
        return _derive(name, function)
    except Exception as error:  # Hints are the user's code.
        raise InvalidError(f"tool {name!r} has no schema: {error}") from error


def _derive(name: str, function: Callable[..., Any]) -> Signature:
    free, fixed = callables.parameters(function)
    description, documented = docstrings.split(callables.docstring(function), free.keys() | fixed.keys())
    wants_key = free.pop(KEY_PARAMETER, None) is not None
    named = [one for one in free.values() if one.kind is not one.VAR_KEYWORD]
    namespace = hints.Namespace(callables.global_names(function))
    types = {one.name: _type(one, namespace) for one in named}
    contexts = tuple(parameter for parameter, hint in types.items() if hints.is_context(hint))
    fields = {
        one.name: _field(types[one.name], one.default, documented.get(one.name))
        for one in named
        if one.name not in contexts
    }
    takes_more = len(named) < len(free)
    config = pydantic.ConfigDict(extra="allow" if takes_more else "forbid", coerce_numbers_to_str=True)
    adapter: Any = pydantic.TypeAdapter(pydantic.with_config(config)(TypedDict(name, fields)))  # type: ignore[operator]
    schema = schemas.portable(adapter.json_schema(schema_generator=_SchemaGenerator))
    schema.pop("title", None)
    hidden = {*fixed, *contexts, *[KEY_PARAMETER] * wants_key} if takes_more else set()
    validate = _validator(adapter.validator.validate_json, schema, hidden)
    return Signature(validate, schema, description, tuple(fields), contexts, wants_key, fixed)


class _SchemaGenerator(GenerateJsonSchema):
    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}


def _type(parameter: inspect.Parameter, namespace: hints.Namespace) -> Any:
    if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
        raise TypeError(f"a model passes arguments by name, so it can't fill {parameter.name!r}")
    return Any if parameter.annotation is parameter.empty else namespace.evaluate(parameter.annotation)


def _field(hint: Any, default: Any, documented: str | None) -> Any:
    if description := hints.description(hint) or documented:
        # It comes first, so that the description of a `Field` overrides it.
        base, *notes = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)
        hint = Annotated[base, pydantic.Field(description=description), *notes]
    if default is inspect.Parameter.empty:
        return hint
    if isinstance(default, FieldInfo):
        return Annotated[hint, default]
    return NotRequired[Annotated[hint, pydantic.Field(default=default)]]


def _validator(
    validate_json: Callable[[bytes], dict[str, Any]], schema: Mapping[str, Any], hidden: set[str]
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    def validate_decoded(arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return validate_json(records.encode(json_text.decode(arguments, schema)))
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            raise ToolError(f"invalid arguments: {'; '.join(problems)}") from None

    def validate(arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            # Through JSON, so that the tool gets a copy, and a strict type the form that JSON has for it.
            valid = validate_json(to_json(arguments))
        except (pydantic.ValidationError, PydanticSerializationError):
            valid = validate_decoded(arguments)
        if hidden and not hidden.isdisjoint(valid):
            raise ToolError(f"invalid arguments: there is no {min(hidden & valid.keys())}")
        return valid

    return validate
