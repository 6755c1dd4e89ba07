"""Copies of a run's context, for code whose changes to it must not count."""

import copy
from collections import deque
from collections.abc import MutableMapping
from typing import Any, TypeVar

from agents import RunContextWrapper

from agentgpu.integrations import _trees
from agentgpu.integrations._snapshots import Snapshot

W = TypeVar("W", bound=RunContextWrapper[Any])


def copy_of(context: Any) -> Any:
    """It shares what is not data, such as a connection, with the original."""
    shared: dict[int, Any] = {}
    due, seen = [context], {id(context)}
    for value in due:
        shared.pop(id(value), None)  # It is in a cache, and in the data too.
        if isinstance(value, dict):
            parts = [*value, *value.values()]
        elif isinstance(value, list | tuple | deque | set | frozenset):
            parts = [*value]
        elif value is context and not isinstance(value, MutableMapping):  # A replay leaves its caches alone.
            fields = _trees.fields_of(value)
            shared |= {id(one): one for name, one in fields.items() if _trees.is_private(name)}
            parts = [one for name, one in fields.items() if not _trees.is_private(name)]
        elif _trees.is_record(value) or _trees.is_plain(value) or value is context:
            parts = [*_trees.fields_of(value).values()]
        else:
            shared[id(value)], parts = value, []
        new = {id(one): one for one in parts if id(one) not in seen}
        seen.update(new)
        due += new.values()
    return copy.deepcopy(context, shared)


def with_copy(wrapper: W) -> W:
    wrapper = copy.copy(wrapper)
    wrapper.context = copy_of(wrapper.context)
    return wrapper


def state_of(context: Any) -> str:
    """Equal until its data changes."""
    return Snapshot(context).digest(())
