"""Finds a class again by its stored name, among the subclasses of one that is known."""

import importlib
import sys
from contextlib import suppress
from itertools import chain
from typing import Any, TypeAlias

Path: TypeAlias = list[list[str]]
"""The module and the name of a class and of each of its bases, the class itself last."""


def path_of(kind: type) -> Path:
    return [[one.__module__, one.__qualname__] for one in reversed(kind.__mro__[:-1])]


def find(root: type, path: Path, exactly: bool = False) -> Any:
    """The class or, unless `exactly`, the nearest of its bases under `root` that is there."""
    if (module := path[-1][0]) not in sys.modules and module not in ("__main__", "__mp_main__"):
        with suppress(ImportError):  # Only the step imported it.
            importlib.import_module(module)
    names = {name for _, name in path}
    known: list[type] = [root]
    parents = [root]
    while parents:
        children: list[type] = [*chain.from_iterable(map(type.__subclasses__, parents))]
        parents = [one for one in children if one.__qualname__ in names]
        known += parents
    for module, name in path[-1:] if exactly else reversed(path):
        # A class that was defined again is the later one. A script's module has another name when imported.
        alike = [one for one in reversed(known) if one.__qualname__ == name]
        is_script = module in ("__main__", "__mp_main__")
        same = (one for one in alike if one.__module__ == module)
        moved = (one for one in alike if is_script or one.__module__ in ("__main__", "__mp_main__"))
        if found := next(same, None) or next(moved, None):
            return found
    return None
