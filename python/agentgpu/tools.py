"""Python functions as tools."""

import functools
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, NotRequired, ParamSpec, TypeVar, Unpack, overload

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict  # Before Python 3.12, pydantic takes no other.

from agentgpu._link.jobs import is_async
from agentgpu._storage import records
from agentgpu._units import count, milliseconds
from agentgpu.errors import InvalidError, ToolError
from agentgpu.messages import ToolSchema

_P = ParamSpec("_P")
_R = TypeVar("_R")
_KEY_PARAMETER = "idempotency_key"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What the providers accept.


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON Schema to show the model, in place of the one made from the type hints."""
    safe_to_repeat: bool
    """It may run again after an error, a timeout or a crash."""
    needs_approval: bool
    polling: bool
    """Calling it again and again with the same arguments is no loop."""
    timeout: float | None
    attempts: int
    approval_timeout: float | None


class Tool(Generic[_P, _R]):
    """A function, and how the daemon is to treat its calls. It can still be called directly."""

    def __init__(self, function: Callable[_P, _R], **options: Unpack[ToolOptions]) -> None:
        if not callable(function):
            raise InvalidError(f"a tool is a function or an agent, not {function!r}")
        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            known = ", ".join(ToolOptions.__annotations__)
            raise InvalidError(f"a tool has no option {unknown.pop()!r}; there are {known}")
        inner = function.func if isinstance(function, functools.partial) else function
        name = options.get("name") or getattr(inner, "__name__", type(inner).__name__)
        if not _NAME.fullmatch(name):
            raise InvalidError(
                f"the tool name {name!r} is not 1 to 64 of A-Z a-z 0-9 _ -; use tool(name=...)"
            )
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise InvalidError(f"the tool {name!r} is a generator; a tool returns its whole result")
        signature = _Signature.of(name, function)
        description = options.get("description", inspect.getdoc(inner) or "")
        self.function = function
        self.schema = ToolSchema(name, description, options.get("parameters", signature.schema))
        self._options = options
        self._signature = signature
        self._is_async = is_async(function)
        self._is_polling = options.get("polling", False)
        self._sub_agent: object = None  # The plan of the agent that it stands for.
        self._vars = {
            "safe_to_repeat": int(bool(options.get("safe_to_repeat"))),
            "needs_approval": int(bool(options.get("needs_approval"))),
            "timeout_ms": milliseconds("timeout", options.get("timeout", 300)),
            "max_attempts": count("attempts", options.get("attempts", 3), least=1),
            "approval_timeout_ms": milliseconds("approval_timeout", options.get("approval_timeout")),
        }

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., _R]":
        """A decorated method is a tool of its object."""
        return self if instance is None else Tool(self.function.__get__(instance), **self._options)

    def __repr__(self) -> str:
        return f"<Tool {self.schema.name}>"

    def _bind(self, arguments: Mapping[str, Any] | str, idempotency_key: Callable[[], str]) -> dict[str, Any]:
        """Raises ToolError, in words for the model."""
        if isinstance(arguments, str):
            raise ToolError("the arguments are not a JSON object")
        try:
            # Through JSON, so that the tool gets a copy, and a strict type the form that JSON has for it.
            bound: dict[str, Any] = self._signature.validator.validate_json(records.encode(arguments))
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            raise ToolError(f"invalid arguments: {'; '.join(problems)}") from None
        if taken := self._signature.fixed and self._signature.fixed & bound.keys():
            raise ToolError(f"invalid arguments: there is no {min(taken)}")
        if self._signature.wants_key:
            bound[_KEY_PARAMETER] = idempotency_key()
        return bound

    def _shown(self, bound: Mapping[str, Any]) -> dict[str, Any]:
        """For an approver. It uses up any iterator among them."""
        wanted = {name: value for name, value in bound.items() if name != _KEY_PARAMETER}
        shown: dict[str, Any] = pydantic_core.to_jsonable_python(
            wanted, fallback=lambda value: f"<{type(value).__name__}>"
        )
        return shown


class Toolset(ABC):
    """Tools that are known only when a run asks for them, such as those of a server."""

    @abstractmethod
    async def _list(self) -> Sequence[Tool[..., Any]]:
        """Each run calls it once, on its own event loop. A `ModelError` is retried as a model's would be."""


@overload
def tool(function: Callable[_P, _R], /, **options: Unpack[ToolOptions]) -> Tool[_P, _R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[_P, _R]], Tool[_P, _R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Gives a function options, as `@tool(safe_to_repeat=True)` or `tool(function, needs_approval=True)`."""
    if function is None:
        return functools.partial(tool, **options)
    if not isinstance(function, Tool):
        return Tool(function, **options)
    changed = Tool(function.function, **(function._options | options))
    changed._sub_agent = function._sub_agent
    return changed


@dataclass(frozen=True, slots=True)
class _Signature:
    validator: pydantic_core.SchemaValidator
    schema: dict[str, Any]
    wants_key: bool
    fixed: set[str]
    """What a partial has set. The model can neither see nor change it."""

    @staticmethod
    def of(name: str, function: Callable[..., Any]) -> "_Signature":
        try:
            parameters = dict(inspect.signature(function, eval_str=True).parameters)
            wants_key = parameters.pop(_KEY_PARAMETER, None) is not None
            fixed = set(function.keywords) if isinstance(function, functools.partial) else set()
            parameters = {one.name: one for one in parameters.values() if one.name not in fixed}
            named = [one for one in parameters.values() if one.kind is not one.VAR_KEYWORD]
            arguments = TypedDict(name, {one.name: _field(one) for one in named})  # type: ignore[misc]
            config = pydantic.ConfigDict(
                extra="forbid" if len(named) == len(parameters) else "allow", coerce_numbers_to_str=True
            )
            adapter: Any = pydantic.TypeAdapter(pydantic.with_config(config)(arguments))
            schema = adapter.json_schema()
        except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
            raise InvalidError(f"tool {name!r} has no schema: {error}") from error
        schema.pop("title", None)
        return _Signature(adapter.validator, schema, wants_key and _KEY_PARAMETER not in fixed, fixed)


def _field(parameter: inspect.Parameter) -> Any:
    if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
        raise TypeError(f"a model passes arguments by name, so it can't fill {parameter.name!r}")
    hint: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
    if parameter.default is parameter.empty:
        return hint
    if isinstance(parameter.default, FieldInfo):
        return Annotated[hint, parameter.default]
    return NotRequired[Annotated[hint, pydantic.Field(default=parameter.default)]]
