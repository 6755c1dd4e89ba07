"""A user's functions that a run calls beside its model and its tools."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from agentgpu._link.jobs import is_async
from agentgpu.errors import InvalidError


class Hook:
    """It takes one argument, and also the run's context if it has a parameter of that name."""

    def __init__(self, name: str, function: Callable[..., Any], awaits: bool | None = None) -> None:
        self._function = function
        self._awaits = is_async(function) if awaits is None else awaits
        self._wants_context = _takes(function, None, context=None) and _names(function, "context")
        if not self._wants_context and not _takes(function, None):
            raise InvalidError(f"{name} must be a function of one argument, not {function!r:.80}")

    @staticmethod
    def of_context(name: str, function: Callable[..., Any]) -> "Hook":
        """Its argument is the context, which it need not take."""
        if _takes(function) and not _takes(function, None):
            return Hook(name, lambda _: function(), is_async(function))
        return Hook(name, function)

    def call(self, argument: Any, context: Any) -> tuple[Callable[[], Any], bool]:
        """For a `JobChain`."""
        named = {"context": context} if self._wants_context else {}
        return partial(self._function, argument, **named), self._awaits


def _takes(function: Callable[..., Any], *arguments: object, **named: object) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **named)
    except (TypeError, ValueError):
        return False
    return True


def _names(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters
