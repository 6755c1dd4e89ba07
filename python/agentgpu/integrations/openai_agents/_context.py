"""What a step changes in the run's context. It is stored with the step's result, and a replay applies it."""

from collections import deque
from collections.abc import MutableMapping
from typing import Any

from agentgpu.integrations.openai_agents import _trees

_WHOLE = ""
"""Stands for a context that is itself a list or a set."""
_COLLECTIONS = list, set, deque


class Changes:
    """Those of one run. Each has a field's whole value, so the latest counts in whatever order they come."""

    def __init__(self) -> None:
        self._version = 0
        self._applied: dict[tuple[int, Any], int] = {}

    def since(self, before: "Snapshot") -> dict[str, Any] | None:
        """Raises `TypeError` for a change that can't be stored."""
        if not (fields := before.changed_fields()):
            return None
        self._version += 1
        for field in fields:
            self._applied[id(before.context), _trees.read(field["name"])] = self._version
        return {"version": self._version, "fields": fields}

    def apply(self, change: dict[str, Any] | None, context: Any) -> None:
        if change is None:
            return
        self._version = max(self._version, version := change["version"])
        for field in change["fields"]:
            name = _trees.read(field["name"])
            if self._applied.get((id(context), name), 0) < version:
                self._applied[id(context), name] = version
                _apply(context, name, field)


class Snapshot:
    def __init__(self, context: Any) -> None:
        self.context = context
        self._fields = {}
        for name, value in _fields_of(context).items():
            writer = _trees.Writer()
            self._fields[name] = value, writer, writer.write(value)

    def changed_fields(self) -> list[dict[str, Any]]:
        now = _fields_of(self.context)
        changed = [{"name": _trees.Writer().write(name)} for name in self._fields if name not in now]
        for name, value in now.items():
            old, writer, old_tree = self._fields.get(name) or (None, _trees.Writer(), NotImplemented)
            known = len(writer.handles)
            if (tree := writer.write(value)) == old_tree:
                continue
            if len(writer.handles) == known:
                changed.append({"name": _trees.Writer().write(name), "to": tree, "in_place": value is old})
            elif not str(name).startswith("_"):
                raise TypeError(
                    f"it has put a {type(writer.handles[known]).__name__} in the context's {name!r}, which "
                    "can't be stored, so a crash would lose it. Use JSON, dataclasses or pydantic models, "
                    "or begin the field's name with _ if it is only a cache"
                )
        return changed


def _fields_of(context: Any) -> dict[Any, Any]:
    if isinstance(context, MutableMapping):
        return dict(context)
    return {_WHOLE: context} if isinstance(context, _COLLECTIONS) else _trees.fields_of(context)


def _apply(context: Any, name: Any, field: dict[str, Any]) -> None:
    is_mapping, fields = isinstance(context, MutableMapping), _fields_of(context)
    if "to" not in field:
        if name in fields:
            context.pop(name) if is_mapping else delattr(context, name)
        return
    old, writer = fields.get(name), _trees.Writer()
    writer.write(old)
    new = _trees.read(field["to"], writer.handles)
    if field["in_place"] and type(new) is type(old) and _fill(old, new):
        return
    if is_mapping:
        context[name] = new
    else:
        _trees.set_field(context, name, new)


def _fill(old: Any, new: Any) -> bool:
    """The caller may have the same list, dict or object under another name."""
    if isinstance(old, dict | set | list | deque):
        old.clear()
        old.update(new) if isinstance(old, dict | set) else old.extend(new)
        return True
    if is_record := _trees.is_record(old):
        for name, one in _trees.fields_of(new).items():
            _trees.set_field(old, name, one)
    return is_record
