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
_HANDLE_METHODS = "__enter__", "__aenter__", "aclose", "fileno", "get_secret_value"
_DOUBTFUL_METHODS = "acquire", "connect"
_LIBRARY_METHODS = "close", "disconnect", "dispose", "shutdown", "refresh", "__call__"
"""A user's ticket or order may have these, too."""
_HANDLE_NAME = re.compile(
    r"(Auth|Cache|Client|Connection|Cookie|Credential|Database|Engine|Header|Key|Limiter|Lock|Pool|Secret"
    r"|Semaphore|Session|Signer|Token|Transport|URL|Url)s?(?![a-z])"
)
"""Of a class whose objects may hold nothing but data, and yet are no part of a run's."""
_STATE_NAME = re.compile(
    r"(^|_)((dis)?connected|open(ed)?|closed|initiali[sz]ed|ready|started|loaded|authenticated|logged_in"
    r"|expir(es|y|ation)|refreshed)(_at|_in|_time)?$"
)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_SECRET_NAME = re.compile(
    r"(^|[_-])(api[_-]?key|password|passwd|secret|credentials?|authorization|cookies"
    r"|(access|private)_key|(access|api|auth|bearer|refresh|session)_token)($|_key$)|^_*token$",
    re.IGNORECASE,
)
_SECRET_WORD = re.compile(
    r"(?<![a-z])(auth|bearer|cookies?|creds|jwts?|logins?|passwords|secrets|api_?keys)(?![a-z])|token$"
)
_URL_WITH_PASSWORD = re.compile(r"[\w+]+://[^/@:]*:[^/@]+@")
_own_packages: set[str] = set()


def note_own_package() -> None:
    """The package that calls agentgpu is the user's, even if it is installed as a library is."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and (package := _package_of(frame.f_globals.get("__name__", ""))) == "agentgpu":
        frame = frame.f_back
    if package not in _own_packages:
        _own_packages.add(package)
        origin_of.cache_clear()


@lru_cache(1024)
def origin_of(kind: type) -> Literal["own", "installed", "doubtful"] | None:
    """None for a class whose objects are handles, or have state that is not in their fields.

    A doubtful one has a method that handles often have.
    """
    bases = [one for one in kind.__mro__[:-1] if one.__module__ not in _NEUTRAL_MODULES]
    if not bases or any(hasattr(kind, name) for name in _HANDLE_METHODS):
        return None
    bases = [one for one in bases if one not in _DATA_CLASSES and one.__name__ != "_AttributeHolder"]
    if not all(map(_is_written_in_python, bases)):
        return None
    is_own = all(map(_is_own_class, bases))
    if any(hasattr(kind, name) for name in _DOUBTFUL_METHODS) or (
        not is_own and any(name in vars(one) for one in bases for name in _LIBRARY_METHODS)
    ):
        return None if is_named_as_handle(kind) else "doubtful"
    return "own" if is_own else "installed"


def _is_own_class(kind: type) -> bool:
    package = _package_of(kind.__module__)
    is_installed = package not in _own_packages and _INSTALLED.search(_file_of(kind))
    return not is_installed and package not in sys.stdlib_module_names


@lru_cache(1024)
def is_named_as_handle(kind: type) -> bool:
    return any(_HANDLE_NAME.search(one.__name__) for one in kind.__mro__)


def names_state(name: object) -> bool:
    """That of a connection or a secret, such as `is_connected` or `expires_at`."""
    return isinstance(name, str) and _STATE_NAME.search(name) is not None


@lru_cache(4096)
def names_secret(name: object) -> bool:
    return isinstance(name, str) and _SECRET_NAME.search(name) is not None


@lru_cache(4096)
def may_name_secret(name: object) -> bool:
    """For a private field and what is in it, where doubt counts against storing."""
    if not isinstance(name, str):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return names_secret(words) or _SECRET_WORD.search(words) is not None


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
    if _package_of(kind.__module__) in sys.stdlib_module_names:
        return False
    has_fields = kind.__dictoffset__ != 0 or "__slots__" in vars(kind)
    return has_fields and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
