"""Tells an object of a plain class, which holds a run's data, from a handle such as a client or a pool."""

import argparse
import logging
import re
import sys
import types
from collections import UserDict, UserList
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

_NEUTRAL_MODULES = "abc", "collections.abc", "typing", "typing_extensions"
_DATA_CLASSES = UserDict, UserList, argparse.Namespace
_HANDLE_METHODS = "__enter__", "__aenter__", "acquire", "aclose", "connect", "get_secret_value"
_LIBRARY_METHODS = "close", "disconnect", "dispose", "shutdown", "refresh", "__call__"
"""A user's ticket or order may have these, too."""
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_SECRET_NAME = re.compile(
    r"(^|[_-])(api[_-]?key|password|passwd|secret|credentials?|authorization|cookies"
    r"|(access|private)_key|(access|api|auth|bearer|refresh|session)_token)($|_key$)|^_*token$",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"[\w+]+://[^/@:]*:[^/@]+@")


@lru_cache(1024)
def origin_of(kind: type) -> Literal["own", "installed"] | None:
    """None for a class whose objects are handles, or have state that is not in their fields."""
    bases = [one for one in kind.__mro__[:-1] if one.__module__ not in _NEUTRAL_MODULES]
    if not bases or any(hasattr(kind, name) for name in _HANDLE_METHODS):
        return None
    bases = [one for one in bases if one not in _DATA_CLASSES and one.__name__ != "_AttributeHolder"]
    if not all(map(_is_written_in_python, bases)):
        return None
    if not any(_INSTALLED.search(_file_of(one)) for one in bases):
        return "own"
    return None if any(name in vars(one) for one in bases for name in _LIBRARY_METHODS) else "installed"


@lru_cache(4096)
def names_secret(name: object) -> bool:
    return isinstance(name, str) and _SECRET_NAME.search(name) is not None


def has_secret(fields: Mapping[str, Any]) -> bool:
    """In a field, in a dict of headers or in an address."""
    return any(
        names_secret(name)
        or (type(one) is dict and any(map(names_secret, list(one))))
        or (type(one) is str and _URL_WITH_PASSWORD.match(one))
        for name, one in fields.items()
    )


def is_utility(handle: object) -> bool:
    """A lock, a logger or a function, which says nothing about the fields beside it."""
    is_lock = type(handle).__module__ in ("_thread", "threading", "asyncio.locks")
    return is_lock or isinstance(handle, logging.Logger | types.FunctionType | types.MethodType | type)


def _is_written_in_python(kind: type) -> bool:
    """And not for the standard library, whose classes are locks, queues, loggers and the like."""
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    has_fields = kind.__dictoffset__ != 0 or "__slots__" in vars(kind)
    return has_fields and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
