"""Finds what has changed in place in an object since its snapshot, and makes those edits in another."""

import operator
from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from agentgpu._flows import identity
from agentgpu._storage.records import Record
from agentgpu.integrations import _trees

_ABSENT: Any = object()
_SEQUENCES = list, deque, tuple
_CONTAINERS = *_SEQUENCES, dict, set
Path = tuple[Any, ...]


class Snapshot:
    """A shallow copy of an object, and a snapshot of each part that can change in place."""

    __slots__ = ("children", "hides_private", "parts", "value")

    def __init__(self, value: Any, around: Path = ()) -> None:
        self.value = value
        self.parts = parts = _parts_of(value)
        self.children: dict[Any, Snapshot] = {}
        self.hides_private = False
        """The private fields of what holds a connection may describe that connection."""
        if type(parts) is set or _trees.SCALARS.issuperset(map(type, _values(parts))):
            return
        if type(parts) is dict and not isinstance(value, MutableMapping):
            self.hides_private = any(map(_is_handle, parts.values()))
        around = *around, id(value)
        for key, part in _items(parts):
            if _is_open(part) and id(part) not in around and not (self.hides_private and _is_private(key)):
                self.children[key] = Snapshot(part, around)

    def digest(self, field: Path) -> str:
        """Of one field or, for an empty path, of the whole. It is the same in every process."""
        return identity.digest(repr(self._part_outline(*field) if field else self._outline()))

    def _outline(self) -> object:
        if type(self.parts) is set:
            return sorted(map(_mark, self.parts))
        keys = (key for key, _ in _items(self.parts) if not (self.hides_private and _is_private(key)))
        return [(_mark(key), self._part_outline(key)) for key in keys]

    def _part_outline(self, key: Any) -> object:
        return self.children[key]._outline() if key in self.children else _mark(_part(self.parts, key))

    def _walk(self, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        for key, part in () if type(self.parts) is set else _items(self.parts):
            yield (*path, key), part
            if key in self.children:
                yield from self.children[key]._walk((*path, key))


class Difference:
    """An edit has only what is new: a list that grows is not stored again."""

    def __init__(self, before: Snapshot, after: Snapshot, may_connect: bool) -> None:
        self.edits: list[Record] = []
        self.lost: list[tuple[Path, object]] = []
        """The new objects that have no JSON form."""
        self._before = before
        self._may_connect = may_connect
        self._compare(before, after, ())

    def _compare(self, old: Snapshot, new: Snapshot, path: Path) -> None:
        if type(new.parts) is dict:
            self._compare_fields(old, new, path)
        elif type(new.parts) is list:
            self._compare_items(old, new, path)
        elif old.parts != new.parts:
            added, dropped = [*new.parts - old.parts], [*old.parts - new.parts]
            self._add(path, {"was": len(old.parts)}, add=added, drop=dropped)

    def _compare_fields(self, old: Snapshot, new: Snapshot, path: Path) -> None:
        hides_private = old.hides_private or new.hides_private
        for key in old.parts | new.parts:
            was, now = old.parts.get(key, _ABSENT), new.parts.get(key, _ABSENT)
            if was is now:
                self._compare_child(old, new, key, key, path)
            elif not _is_same(was, now) and not (hides_private and _is_private(key)):
                is_field = not path or not isinstance(new.value, dict)
                is_unset = was is None or was is _ABSENT or _is_handle(was)
                to = {} if now is _ABSENT else {"to": now}
                is_optional = self._may_connect and is_field and is_unset
                self._add(path, {"was": _mark(was)}, is_optional, key=key, **to)
        if isinstance(new.value, dict):
            usual = [key for key in old.parts | new.parts if key in new.parts]
            if usual != list(new.parts):
                self._add(path, {"was": len(old.parts)}, order=list(new.parts))

    def _compare_items(self, old: Snapshot, new: Snapshot, path: Path) -> None:
        head = _common(old.parts, new.parts)
        tail = _common(old.parts[head:][::-1], new.parts[head:][::-1])
        for index in old.children:
            if index < head or index >= len(old.parts) - tail:
                moved = index if index < head else index + len(new.parts) - len(old.parts)
                self._compare_child(old, new, index, moved, path)
        if not head == len(old.parts) == len(new.parts):
            added = new.parts[head : len(new.parts) - tail]
            self._add(path, {"was": len(old.parts), "head": head, "tail": tail}, add=added)

    def _compare_child(self, old: Snapshot, new: Snapshot, key: Any, new_key: Any, path: Path) -> None:
        if key in old.children and new_key in new.children:
            self._compare(old.children[key], new.children[new_key], (*path, key))

    def _add(self, path: Path, edit: Record, is_optional: bool = False, **parts: Any) -> None:
        try:
            edit["at"] = _trees.write(list(path))
            self.edits.append(edit | {name: _trees.write(one, self._place_of) for name, one in parts.items()})
        except _trees.UnstorableError as error:
            path += (parts["key"],) if "key" in parts else ()
            if not is_optional and not any(map(_is_private, path)):
                self.lost.append((path, error.value))

    def _place_of(self, handle: object) -> Any:
        """One that was there before has only moved, and a replay has its own in that place."""
        if id(handle) not in self._places:
            raise _trees.UnstorableError(handle)
        return _trees.write(list(self._places[id(handle)]))

    @cached_property
    def _places(self) -> dict[int, Path]:
        return {id(part): path for path, part in self._before._walk()}


def field_of(edit: Record, root: object) -> Path:
    """The field of `root` that it changes. A list or a set has none."""
    if isinstance(root, (*_SEQUENCES, set)):
        return ()
    return tuple(map(_trees.read, edit["at"][:1] or ([edit["key"]] if "key" in edit else [])))


def apply(root: Any, edits: list[tuple[Record, bool]]) -> None:
    """An edit that is not trusted is made only where it finds what it replaced."""
    find, due = partial(_find, root), []
    for edit, is_trusted in edits:  # Their paths are those from before any of them.
        with suppress(LookupError):  # This object has no such part.
            target = find(_trees.read(edit["at"]))
            read = {name: _trees.read(edit[name], find) for name in edit.keys() & _VALUES}
            now = _mark(_part(_parts_of(target), read["key"])) if "key" in edit else len(_parts_of(target))
            if _is_open(target) or target is root:
                due += [(target, edit | read)] if is_trusted or now == edit["was"] else []
    for target, edit in due:
        _make(target, edit)


_VALUES = {"key", "to", "add", "drop", "order"}


def _make(target: Any, edit: Record) -> None:
    if "head" in edit:
        items = list(target)
        items[edit["head"] : len(items) - edit["tail"]] = edit["add"]
        target.clear()
        target.extend(items)
    elif "drop" in edit:
        target.difference_update(edit["drop"])
        target.update(edit["add"])
    elif "order" in edit:
        for key in filter(target.__contains__, edit["order"]):
            target[key] = target.pop(key)
    elif isinstance(target, MutableMapping):
        target.__setitem__(edit["key"], edit["to"]) if "to" in edit else target.pop(edit["key"], None)
    elif "to" in edit:
        _trees.set_field(target, edit["key"], edit["to"])
    elif hasattr(target, edit["key"]):
        delattr(target, edit["key"])


def _find(value: Any, path: list[Any]) -> Any:
    for key in path:
        if (value := _part(value if type(value) in (dict, list) else _parts_of(value), key)) is _ABSENT:
            raise LookupError(key)
    return value


def _parts_of(value: Any) -> Any:
    if isinstance(value, _SEQUENCES):
        return list(value)
    if isinstance(value, set):
        return set(value)
    return dict(value) if isinstance(value, dict | MutableMapping) else _trees.fields_of(value)


def _part(parts: Any, key: Any) -> Any:
    try:
        return parts[key]
    except (LookupError, TypeError):
        return _ABSENT


def _items(parts: Any) -> Any:
    return parts.items() if type(parts) is dict else enumerate(parts)


def _values(parts: Any) -> Any:
    return parts.values() if type(parts) is dict else parts


def _common(one: list[Any], other: list[Any]) -> int:
    """How many items at their start are the same."""
    return [*map(operator.is_, one, other), False].index(False)


def _is_same(one: object, other: object) -> bool:
    return type(one) is type(other) and type(one) in _trees.SCALARS and one == other


def _is_open(value: object) -> bool:
    """Its parts are looked at."""
    return type(value) not in _trees.SCALARS and (isinstance(value, _CONTAINERS) or _trees.is_record(value))


def _is_handle(value: object) -> bool:
    return not _is_open(value) and _trees.whole(value) is None


def _is_private(key: object) -> bool:
    return isinstance(key, str) and key.startswith("_")


def _mark(value: object) -> str:
    """Of a simple value, a digest. Of any other, its kind."""
    tree = None if _is_open(value) and not isinstance(value, tuple) else _trees.whole(value)
    return identity.digest(repr(tree)) if tree else type(value).__name__
