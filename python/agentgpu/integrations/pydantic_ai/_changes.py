"""What steps change in place in a run's objects, such as its `deps`, so that a replay can change it too.

A change has a digest of the value that it replaced, and is made only where it finds that value. So parallel
steps may be replayed in any order, and an object that others have changed since is left alone.
"""

import copy
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from agentgpu._flows import identity, values
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations.pydantic_ai import _values

_WHOLE = ""
"""The one field of a list or a set."""
_ABSENT: Record = {"text": "", "as": "absent"}
_HANDLE: Record = {"text": "", "as": "handle"}
"""Stands for what has no JSON form, such as a connection."""
_NONE = values.dump("", None)


class Changes:
    """Of one run. `objects` has the objects by a name that is the same in a replay."""

    def __init__(self) -> None:
        self._running = 0
        self._seen: dict[int, tuple[object, dict[str, Record]]] = {}
        self._dumped: dict[tuple[type, str], tuple[Any, Record]] = {}
        """A copy of each field. To compare with that is much quicker than to dump the field again."""
        self._unmade: list[Record] = []
        self._run_step = 0

    def begin(self, objects: Mapping[str, Any]) -> None:
        self._running += 1
        for one in objects.values():
            if id(one) not in self._seen:
                self._seen[id(one)] = one, self._snapshot(one)

    def end(self, objects: Mapping[str, Any]) -> list[Record]:
        """All changes since the last step ended, which may be those of steps that still run."""
        try:
            return [change for name, one in objects.items() for change in self._changes_in(name, one)]
        finally:
            self._running -= 1
            if not self._running:
                self._seen.clear()

    def replay(self, objects: Mapping[str, Any], changes: list[Record], run_step: int) -> None:
        unmade = [*(self._unmade if run_step == self._run_step else ()), *changes]
        while due := next((one for one in unmade if _is_due(objects, one)), None):
            unmade.remove(due)
            target = objects[due["object"]]
            _set(target, due["field"], due["value"])
            if id(target) in self._seen:
                self._seen[id(target)][1][due["field"]] = due["value"]
        self._unmade, self._run_step = unmade, run_step

    def _changes_in(self, name: str, target: Any) -> list[Record]:
        before = self._seen[id(target)][1]
        after = self._snapshot(target)
        self._seen[id(target)] = target, after
        # The private fields of what holds a connection may describe that connection.
        is_handle = not isinstance(target, dict) and _HANDLE in after.values()
        changes = []
        for field in before | after:
            if is_handle and field.startswith("_"):
                continue
            old, new = before.get(field, _ABSENT), after.get(field, _ABSENT)
            if new is _HANDLE and old not in (_HANDLE, _ABSENT, _NONE):
                raise InvalidError(
                    f"a tool has changed {f'{name}.{field}'.rstrip('.')} to a value that can't be stored, "
                    "so a replay would miss it. Give it an exact type hint that pydantic can validate"
                )
            if new is not _HANDLE and new != old:
                changes.append({"object": name, "field": field, "was": _digest(old), "value": new})
        return changes

    def _snapshot(self, target: Any) -> dict[str, Record]:
        fields = dict(_fields(target))  # A tool's thread may be adding to it.
        return {name: self._dump_if_new(target, name, one) for name, one in fields.items()}

    def _dump_if_new(self, target: Any, field: str, value: Any) -> Record:
        key = type(target), field
        if key in self._dumped:
            kept, record = self._dumped[key]
            if kept is value or (record is not _HANDLE and type(kept) is type(value) and _equal(kept, value)):
                return record
        record = _dump(target, field, value)
        self._dumped[key] = value if record is _HANDLE else copy.deepcopy(value), record
        return record


def _equal(one: Any, other: Any) -> bool:
    with suppress(Exception):  # Their classes are the user's.
        return bool(one == other)
    return False


def has_fields(target: object) -> bool:
    return isinstance(target, dict | list | set) or hasattr(target, "__dict__") or bool(_hints(target))


def _fields(target: Any) -> Mapping[str, Any]:
    if isinstance(target, list | set):
        return {_WHOLE: target}
    if isinstance(target, dict):
        return target if all(type(name) is str and name for name in target) else {_WHOLE: target}
    if hasattr(target, "__dict__"):
        return dict(vars(target))
    return {name: getattr(target, name) for name in _hints(target) if hasattr(target, name)}


def _dump(target: Any, field: str, value: Any) -> Record:
    if isinstance(value, Iterator):  # To dump it would use it up.
        return _HANDLE
    with suppress(InvalidError):
        return _values.dump_state(value, _hints(target).get(field))
    return _HANDLE


def _digest(record: Record) -> str:
    return identity.digest(record["text"], record.get("as", ""))


def _is_due(objects: Mapping[str, Any], change: Record) -> bool:
    if (target := objects.get(change["object"])) is None:
        return False
    fields, field = _fields(target), change["field"]
    return bool(change["was"] == _digest(_dump(target, field, fields[field]) if field in fields else _ABSENT))


def _set(target: Any, field: str, record: Record) -> None:
    if record == _ABSENT:
        return target.__delitem__(field) if isinstance(target, dict) else delattr(target, field)
    old, new = _fields(target).get(field), _values.load_state(record, _hints(target).get(field))
    # In place, since the caller may hold the container too.
    if isinstance(old, list) and isinstance(new, list):
        old[:] = new
    elif isinstance(old, dict | set) and isinstance(old, type(new)):
        old.clear()
        old.update(new)
    elif isinstance(target, dict):
        target[field] = new
    else:
        object.__setattr__(target, field, new)
    return None


def _hints(target: object) -> dict[str, Any]:
    kind: type = type(target)
    return _hints_of(kind)


@lru_cache(256)
def _hints_of(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except NameError:
        return {}
