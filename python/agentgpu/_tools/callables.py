"""Looks through partials, bound methods, wrappers and callable objects to the function inside."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

_LAYERS_MAX = 100
_PYTHONS_OWN_DOCSTRINGS = inspect.getdoc(partial), inspect.getdoc(type.__call__)

if sys.version_info >= (3, 14):
    from annotationlib import Format

    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = inspect.signature


def layers(function: Any) -> Iterator[Any]:
    """From the outside in."""
    for _ in range(_LAYERS_MAX):
        yield function
        if isinstance(function, partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif _is_object(function):
            function = function.__call__
        else:
            return
    raise TypeError(f"it has more than {_LAYERS_MAX} wrappers")


def name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def docstring(function: Callable[..., Any]) -> str:
    """That of the outermost layer which has one of its own."""
    for layer in layers(function):
        is_bare_object = _is_object(layer) and "__doc__" not in getattr(layer, "__dict__", ())
        if is_bare_object and type(layer).__call__.__doc__:
            continue
        text = inspect.getdoc(layer) or ""
        is_made_up = text.startswith(f"{type(layer).__name__}(")  # As for a dataclass.
        if text and not is_made_up and text not in _PYTHONS_OWN_DOCSTRINGS:
            return text
    return ""


def is_generator(function: Callable[..., Any]) -> bool:
    """A wrapper of a generator is none, since it may collect what is yielded."""
    called = next((one for one in layers(function) if inspect.isfunction(one)), None)
    return inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called)


def global_names(function: Callable[..., Any]) -> dict[str, Any]:
    """Those that its type hints were written among."""
    *_, inner = layers(function)
    module = sys.modules.get(getattr(inner, "__module__", ""))
    names: dict[str, Any] = getattr(inner, "__globals__", vars(module) if module else {})
    return names


def parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], dict[str, Any]]:
    """Those that a caller has to fill, and the values that partials and methods have fixed."""
    outer = []
    for inner in layers(function):
        if not isinstance(inner, MethodType) and getattr(inner, "__signature__", None):
            break
        outer.append(inner)
    free = dict(signature(inner).parameters)
    fixed: dict[str, Any] = {}
    for layer in reversed(outer):
        if isinstance(layer, MethodType | partial):
            values = (layer.__self__,) if isinstance(layer, MethodType) else layer.args
            places = (one.name for one in free.values() if one.kind < one.VAR_POSITIONAL)
            fixed |= dict(zip(places, values, strict=False))
            fixed |= layer.keywords if isinstance(layer, partial) else {}
            free = {name: one for name, one in free.items() if name not in fixed}
    return free, fixed


def _is_object(function: Any) -> bool:
    """Whether it is called through a `__call__` that was written in Python."""
    call = type(function).__call__
    return not isinstance(function, type) and (inspect.isfunction(call) or hasattr(call, "__wrapped__"))
