"""What steps change in place in a run's objects, such as its `deps`, so that a replay can change it too.

A change has a digest of the value that it replaced, and is made only where it finds that value. So parallel
steps may be replayed in any order, and an object that others have changed since is left alone.
"""

import typing
from collections.abc import Mapping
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
        self._unmade: list[Record] = []
        self._run_step = 0

    def begin(self, objects: Mapping[str, Any]) -> None:
        self._running += 1
        for one in objects.values():
            if id(one) not in self._seen:
                self._seen[id(one)] = one, _snapshot(one, {})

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
        after = _snapshot(target, before)
        self._seen[id(target)] = target, after
        changes = []
        for field in before | after:
            old, new = before.get(field, _ABSENT), after.get(field, _ABSENT)
            if new is _HANDLE and old not in (_HANDLE, _ABSENT, _NONE):
                raise InvalidError(
                    f"a tool has changed {f'{name}.{field}'.rstrip('.')} to a value that can't be stored, "
                    "so a replay would miss it. Give it an exact type hint that pydantic can validate"
                )
            if new is not _HANDLE and new != old:
                changes.append({"object": name, "field": field, "was": _digest(old), "value": new})
        return changes


def has_fields(target: object) -> bool:
    return isinstance(target, dict | list | set) or hasattr(target, "__dict__") or bool(_hints(type(target)))


def _fields(target: Any) -> Mapping[str, Any]:
    if isinstance(target, list | set):
        return {_WHOLE: target}
    if isinstance(target, dict):
        return target if all(type(name) is str and name for name in target) else {_WHOLE: target}
    if hasattr(target, "__dict__"):
        return vars(target)
    return {name: getattr(target, name) for name in _hints(type(target)) if hasattr(target, name)}


def _snapshot(target: Any, before: Mapping[str, Record]) -> dict[str, Record]:
    fields = dict(_fields(target))  # A tool's thread may be adding to it.
    return {
        name: _HANDLE if before.get(name) is _HANDLE else _dump(target, name, one)
        for name, one in fields.items()
    }


def _dump(target: Any, field: str, value: Any) -> Record:
    if isinstance(value, set | frozenset) and all(type(one) in (str, int) for one in value):
        # A set's order differs between processes.
        return values.dump("", sorted(value, key=repr)) | {"set": type(value).__name__}
    with suppress(InvalidError):
        return values.dump("", value, lambda: _hints(type(target)).get(field))
    with suppress(InvalidError):
        return _values.dump("", value)
    return _HANDLE


def _load(target: Any, field: str, record: Record) -> Any:
    if "set" in record:
        return (set if record["set"] == "set" else frozenset)(values.load(record))
    if "shape" in record:
        return _values.load(record)
    return values.load(record, lambda: _hints(type(target)).get(field))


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
    old, new = _fields(target).get(field), _load(target, field, record)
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


@lru_cache(256)
def _hints(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except NameError:
        return {}
