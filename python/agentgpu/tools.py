"""Python functions as tools."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from agentgpu._link.jobs import is_async
from agentgpu._tools import approval_check, callables, schemas, signature
from agentgpu._tools.approval_json import as_json
from agentgpu._tools.hints import Context
from agentgpu._tools.signature import KEY_PARAMETER, Signature
from agentgpu._units import count, milliseconds
from agentgpu.errors import InvalidError, ToolError
from agentgpu.messages import ToolSchema

__all__ = ["Context", "Tool", "ToolOptions", "Toolset", "tool"]

DEFAULT_TIMEOUT_S = 300

_P = ParamSpec("_P")
_R = TypeVar("_R")
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # What the providers accept.


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of `tool`, `Tool`, `Agent.as_tool` and `MCP`."""

    name: str
    """The name that the model sees. The default is the function's name."""
    description: str
    """The description that the model sees. The default is the function's docstring."""
    parameters: Mapping[str, Any]
    """A JSON Schema to show the model, in place of the one made from the type hints."""
    safe_to_repeat: bool
    """Whether the tool may run again after an exception, a timeout or a crash. The default is False."""
    needs_approval: bool | Callable[..., bool | Awaitable[bool]]
    """Whether a call waits for approval. The default is False.

    A function decides for each call. It takes any of the tool's parameters by name, as in `lambda euros:
    euros > 100`.
    """
    polling: bool
    """If True, repeated calls with the same arguments do not count towards `Limits.repeats`."""
    timeout: float | None
    """The seconds allowed for each attempt. The default is 300, and None means no limit."""
    attempts: int
    """How many times a call is tried, if it may be tried again. The default is 3."""
    approval_timeout: float | None
    """The seconds to wait for approval. By default there is no limit."""


def _settings(options: ToolOptions) -> dict[str, int]:
    """The variables of the `tool_call` preset that these options set."""
    settings = {}
    if "safe_to_repeat" in options:
        settings["safe_to_repeat"] = int(bool(options["safe_to_repeat"]))
    if "needs_approval" in options:
        approval = options["needs_approval"]
        settings["needs_approval"] = int(bool(approval) and not callable(approval))
    if "timeout" in options:
        settings["timeout_ms"] = milliseconds("timeout", options["timeout"])
    if "attempts" in options:
        settings["max_attempts"] = count("attempts", options["attempts"], least=1)
    if "approval_timeout" in options:
        settings["approval_timeout_ms"] = milliseconds("approval_timeout", options["approval_timeout"])
    return settings


_DEFAULT_SETTINGS = _settings(
    ToolOptions(
        safe_to_repeat=False,
        needs_approval=False,
        timeout=DEFAULT_TIMEOUT_S,
        attempts=3,
        approval_timeout=None,
    )
)


class Tool(Generic[_P, _R]):
    """A function together with its options as a tool. It can still be called like the function."""

    def __init__(self, function: Callable[_P, _R], **options: Unpack[ToolOptions]) -> None:
        if not callable(function):
            raise InvalidError(f"a tool is a function or an agent, not {function!r}")
        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            known = ", ".join(ToolOptions.__annotations__)
            raise InvalidError(f"a tool has no option {unknown.pop()!r}; there are {known}")
        if wrapped := next((one for one in callables.layers(function) if isinstance(one, Tool)), None):
            # Behind a wrapper, an agent starts a new run each time, and would repeat its own tools.
            unsafe = ToolOptions(safe_to_repeat=False) if wrapped._sub_agent else ToolOptions()
            options = wrapped._options | unsafe | options
        name = options.get("name") or callables.name(function)
        if not _NAME.fullmatch(name):
            raise InvalidError(
                f"the tool name {name!r} is not 1 to 64 of A-Z a-z 0-9 _ -; use tool(name=...)"
            )
        if callables.is_generator(function):
            raise InvalidError(f"the tool {name!r} is a generator; a tool returns its whole result")
        # For `inspect`, and for `functools.wraps` to copy.
        self.__wrapped__, self.__name__, self.__doc__ = function, name, callables.docstring(function)
        self.function = function
        """The function that the tool runs."""
        self._options: ToolOptions = options
        self._signature = derived = self._derive_signature()
        if "parameters" in options:
            description, parameters = self.__doc__, schemas.without(options["parameters"], derived.fixed)
        else:
            description, parameters = derived.description, derived.schema
        self.schema = ToolSchema(name, options.get("description", description), parameters)
        """What the model is told about the tool."""
        self._schema_of_hints = derived.schema
        self._has_sets = any(one.get("uniqueItems") for one in schemas.walk(derived.schema))
        self._wants_context = bool(derived.contexts)
        self._is_async = is_async(function)
        self._is_polling = options.get("polling", False)
        self._sub_agent: object = None  # The plan of the agent that it stands for.
        approval = options.get("needs_approval")
        self._approval_check = approval_check.make(name, approval, derived) if callable(approval) else None
        self._approval_check_is_async = callable(approval) and is_async(approval)
        self._vars = _DEFAULT_SETTINGS | _settings(options)

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., _R]":
        """A decorated method is a tool of its object."""
        if instance is None or not hasattr(self.function, "__get__"):
            return self
        return self._with(self.function.__get__(instance, owner), {})

    def __repr__(self) -> str:
        return f"<Tool {self.schema.name}>"

    def _derive_signature(self) -> Signature:
        return signature.of(self.__name__, self.function)

    def _with(self, function: Callable[..., _R], options: ToolOptions) -> "Tool[..., _R]":
        changed: Tool[..., _R] = Tool(function, **(self._options | options))
        changed._sub_agent = self._sub_agent
        return changed

    def _bind(
        self, arguments: Mapping[str, Any] | str, idempotency_key: Callable[[], str], context: Any = None
    ) -> dict[str, Any]:
        """Raises ToolError, in words for the model."""
        if isinstance(arguments, str):
            raise ToolError("the arguments are not a JSON object")
        bound = self._signature.validate(arguments)
        if self._signature.wants_key:
            bound[KEY_PARAMETER] = idempotency_key()
        if self._wants_context:
            bound |= dict.fromkeys(self._signature.contexts, context)
        return bound

    def _visible(self, bound: Mapping[str, Any]) -> dict[str, Any]:
        """Without the context and the idempotency key."""
        visible = {name: value for name, value in bound.items() if name not in self._signature.contexts}
        if self._signature.wants_key:
            visible.pop(KEY_PARAMETER, None)
        return visible

    def _shown(self, bound: Mapping[str, Any]) -> dict[str, Any]:
        """For an approver. It uses up any iterator among them."""
        shown: dict[str, Any] = as_json({**self._signature.defaults, **self._visible(bound)})
        return shown


class Toolset(ABC):
    """The base class of `MCP`. It stands for tools that are known only when a run starts."""

    @abstractmethod
    async def _list(self) -> Sequence[Tool[..., Any]]:
        """Each run calls it once, on its own event loop. A `ModelError` is retried as a model's would be."""


@overload
def tool(function: Callable[_P, _R], /, **options: Unpack[ToolOptions]) -> Tool[_P, _R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[_P, _R]], Tool[_P, _R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Makes a tool with options from a function.

    Use it as a decorator, `@tool(safe_to_repeat=True)`, or call it, `tool(function, needs_approval=True)`. A
    function that needs no options can be given to an agent as it is.
    """
    if function is None:
        return functools.partial(tool, **options)
    return (
        function._with(function.function, options)
        if isinstance(function, Tool)
        else Tool(function, **options)
    )
