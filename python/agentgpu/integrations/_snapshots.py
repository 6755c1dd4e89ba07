"""Finds what has changed in place in an object since its snapshot, and makes those edits in another."""

import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, dropwhile
from typing import Any, NamedTuple

from agentgpu._flows import identity
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations import _plain, _trees

_ABSENT: Any = object()
_NOTHING = "object"
"""The mark of what is absent."""
_SEQUENCES = list, deque, tuple
_CONTAINERS = *_SEQUENCES, dict, set
_CHILDREN_WALKED_MAX = 8
_DEPTH_MAX = 100
_VISITS_FREE, _VISITS_PER_OBJECT_MAX = 10_000, 50
Path = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class _Member:
    """Names the snapshot of a set's member or a dict's key. No path leads there in another process."""

    identity: int


class Loss(NamedTuple):
    """A change that can't be stored."""

    path: Path
    value: object
    cause: str = (
        "a {kind} was put in {where}, and can't be stored, so a replay would miss it. Use JSON, dataclasses "
        "or pydantic models, or begin the field's name with _ if it is only a cache"
    )

    def explain(self, name: str) -> str:
        where = f"the {name}'s {self.path[0]!r}" if self.path else f"the {name}"
        return self.cause.format(kind=type(self.value).__name__, where=where, name=name)


_IN_MEMBER = (
    "a {kind} that is a set's member or a dict's key in {where} was changed in place, and a replay could not "
    "find it. Keep such objects in a list, or as a dict's values"
)
_BY_IDENTITY = (
    "a change to {where} goes by a {kind}, which is equal only to itself, so a replay could not find it. "
    "Use its id as the key or the member, or make it a frozen dataclass"
)


class _Walk:
    """Where a snapshot is being taken. An object is visited once for each way that leads to it."""

    def __init__(self) -> None:
        self.around: list[int] = []
        self.field: object = None
        self._visits = 0
        self._visited: set[int] = set()

    def enter(self, value: object) -> None:
        self.around.append(id(value))
        self._visited.add(id(value))
        self._visits += 1
        is_tangled = self._visits > _VISITS_FREE + _VISITS_PER_OBJECT_MAX * len(self._visited)
        if is_tangled or len(self.around) > _DEPTH_MAX:
            raise InvalidError(
                f"the objects in {self.field!r} are linked too deeply or in too many ways to find their "
                "changes. If the run only reads them, begin that field's name with _"
            )


class Snapshot:
    """A shallow copy of an object, and a snapshot of each part that can change in place."""

    __slots__ = ("_index", "children", "hidden", "parts", "value")

    def __init__(self, value: Any, walk: _Walk | None = None, earlier: "Snapshot | None" = None) -> None:
        self.value = value
        self.parts = parts = _parts_of(value)
        self.children: dict[Any, Snapshot] = {}
        self.hidden = _hidden_in(value, parts, is_root=walk is None)
        self._index: _Index | None = None
        members = () if type(parts) is list or _are_scalars(parts) else _members_of(parts)
        if not members and (type(parts) is set or _are_scalars(_values(parts))):
            return
        walk = walk or _Walk()
        walk.enter(value)
        known = {id(one.value): one for one in earlier.children.values()} if earlier else {}
        are_current = earlier is not None and earlier._index is not None and earlier._index.is_current()
        for key, part in members if type(parts) is set else chain(_items(parts), members):
            if key in self.hidden:
                continue
            if len(walk.around) == 1 and type(key) is not _Member:
                walk.field = key
            if (child := known.get(id(part))) is not None:
                self.children[key] = child if are_current else child.renewed(walk)
            elif _is_open(part) and id(part) not in walk.around:
                self.children[key] = Snapshot(part, walk)
        walk.around.pop()
        if len(self.children) > _CHILDREN_WALKED_MAX:
            self._index = _Index(self.children.values())

    def renewed(self, walk: _Walk | None = None) -> "Snapshot":
        """This very one if nothing has changed. Else it shares the snapshots of the parts that have not."""
        return self if self._is_current() else Snapshot(self.value, walk, self)

    def _is_current(self) -> bool:
        if not self._has_same_parts():
            return False
        if self._index is not None:
            return self._index.is_current()
        return not self.children or all(map(Snapshot._is_current, self.children.values()))

    def _has_same_parts(self) -> bool:
        old, new = self.parts, _parts_of(self.value)
        if type(old) is set:
            return bool(old == new)
        is_same = len(old) == len(new) and all(map(operator.is_, old, new))
        return is_same and (type(old) is list or all(map(operator.is_, old.values(), new.values())))

    def digest(self, field: Path) -> str:
        """Of one field or, for an empty path, of the whole. It is the same in every process."""
        return identity.digest(repr(self._part_outline(*field) if field else self._outline()))

    def _outline(self) -> object:
        members = sorted(repr(one._outline()) for key, one in self.children.items() if type(key) is _Member)
        if type(self.parts) is set:
            return sorted(map(_mark, self.parts)) + members
        keys = (key for key, _ in _items(self.parts) if key not in self.hidden)
        return [*((_mark(key), self._part_outline(key)) for key in keys), *members]

    def _part_outline(self, key: Any) -> object:
        return self.children[key]._outline() if key in self.children else _mark(_part(self.parts, key))

    def _at(self, path: Path) -> "Snapshot":
        return self.children[path[0]]._at(path[1:]) if path else self

    def _walk(self, path: Path = ()) -> Iterator[tuple[Path, Any, "Snapshot | None"]]:
        for key, part in () if type(self.parts) is set else _items(self.parts):
            if key in self.hidden and _is_open(part):  # A replay has other data in that place.
                continue
            yield (*path, key), part, self.children.get(key)
            if key in self.children:
                yield from self.children[key]._walk((*path, key))


class _Index:
    """All that is below a snapshot with many children, laid flat, so that no Python code runs for each."""

    def __init__(self, snapshots: Iterable[Snapshot]) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._records: list[object] = []
        self._sequences: list[Any] = []
        self._others: list[Snapshot] = []
        dicts, records, sequences, below = [], [], [], list(snapshots)
        for one in below:
            kind = type(one.value)
            if one._index is not None:
                self._others.append(one)
            elif kind is dict:
                self._dicts.append(one.value)
                dicts.append(one.parts)
            elif kind in _SEQUENCES:
                self._sequences.append(one.value)
                sequences.append(one.parts)
            elif _trees.has_only_dict(one.value):
                self._records.append(one.value)
                records.append(one.parts)
            else:
                self._others.append(one)
                continue
            if one.children and one._index is None:
                below += one.children.values()
        self._lengths = list(map(len, chain(dicts, records, sequences)))
        self._parts = list(_flat(dicts + records, sequences))

    def is_current(self) -> bool:
        dicts = [*self._dicts, *map(vars, self._records)]
        try:
            is_same = self._lengths == list(map(len, chain(dicts, self._sequences)))
            is_same = is_same and all(map(operator.is_, self._parts, _flat(dicts, self._sequences)))
        except RuntimeError:  # A tool's thread is changing it.
            return False
        return is_same and all(map(Snapshot._is_current, self._others))


def _flat(dicts: list[dict[Any, Any]], sequences: list[Any]) -> Iterator[Any]:
    return chain.from_iterable(chain(dicts, map(dict.values, dicts), sequences))


class Difference:
    """An edit has only what is new: a list that grows is not stored again."""

    def __init__(self, before: Snapshot, after: Snapshot, may_connect: bool) -> None:
        self.edits: list[Record] = []
        self.lost: list[Loss] = []
        self._left_out = 0
        """How many new handles and secrets a replay will go without."""
        self._before = before
        self._may_connect = may_connect
        self._compared: set[int] = set()
        self._compare(before, after, ())

    def _compare(self, old: Snapshot, new: Snapshot, path: Path) -> None:
        if old is new:
            return
        self._compared.add(id(old))
        if type(new.parts) is dict:
            self._compare_fields(old, new, path)
        elif type(new.parts) is list:
            self._compare_items(old, new, path)
        elif old.parts != new.parts:
            added, dropped = [*new.parts - old.parts], [*old.parts - new.parts]
            self._add(path, {"was": len(old.parts)}, add=added, drop=dropped)
        for key, member in old.children.items():
            if type(key) is _Member and key in new.children and self._is_missed(member, new.children[key]):
                self.lost.append(Loss(path, member.value, _IN_MEMBER))

    def _is_missed(self, old: Snapshot, new: Snapshot) -> bool:
        """Of a member. A plain object with a place gets its edits there. A record may be a copy by then."""
        if old is new:
            return False
        if _trees.is_plain(old.value) and not _trees.is_record(old.value):
            with suppress(_trees.UnstorableError):
                self._place_of(old.value)
                return False
        if type(old.parts) is set:
            has_changed = old.parts != new.parts
        else:
            was, now = dict(_items(old.parts)), dict(_items(new.parts))
            keys = (key for key in was | now if key not in old.hidden and key not in new.hidden)
            pairs = ((was.get(key, _ABSENT), now.get(key, _ABSENT)) for key in keys)
            has_changed = not all(one is other or _is_same(one, other) for one, other in pairs)
        shared = old.children.keys() & new.children.keys()
        return has_changed or any(self._is_missed(old.children[key], new.children[key]) for key in shared)

    def _compare_fields(self, old: Snapshot, new: Snapshot, path: Path) -> None:
        may_connect = self._may_connect or bool(
            path and _trees.is_plain(new.value) and not _trees.is_record(new.value)
        )
        left_out, first = self._left_out, len(self.edits)
        for key in old.parts | new.parts:
            was, now = old.parts.get(key, _ABSENT), new.parts.get(key, _ABSENT)
            if was is now:
                self._compare_child(old, new, key, key, path)
            elif _is_same(was, now):
                continue
            elif key in old.hidden or key in new.hidden:
                self._left_out += _plain.has_secret({key: now}) or _is_handle(now)
            else:
                is_field = not path or not isinstance(new.value, dict)
                is_unset = was is None or was is _ABSENT or _is_handle(was)
                to = {} if now is _ABSENT else {"to": now}
                is_optional = may_connect and is_field and is_unset
                self._add(path, {"was": _mark(was)}, is_optional, key=key, **to)
        if self._left_out > left_out:  # A replay must not take itself for connected or logged in.
            self.edits[first:] = (edit for edit in self.edits[first:] if not _is_state(new.value, path, edit))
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
        sought = [*path, *parts.get("drop", ()), *parts.get("order", ())]
        sought += [parts["key"]] if "key" in parts and edit["was"] != _NOTHING else []
        if not _are_scalars(sought) and (key := _equal_only_to_itself(sought)) is not None:
            self.lost.append(Loss(path, key, _BY_IDENTITY))
            return
        names = [*path, parts["key"]] if "key" in parts else path
        private = [*dropwhile(lambda name: not _trees.is_private(name), names)]
        if private and _trees.may_be_secret(private, parts):
            self._left_out += 1
            return
        try:
            edit["at"] = _trees.write(list(path))
            # A key or a set's member is found by its identity, which a copy lacks.
            copied = "add" if "head" in edit else "to"
            trees = {name: _trees.write(one, self._place_of, name == copied) for name, one in parts.items()}
            self.edits.append(edit | trees)
        except _trees.UnstorableError as error:
            path += (parts["key"],) if "key" in parts else ()
            items = (*parts.get("add", ()), *parts.get("drop", ()))
            has_data = _is_data(error.value) or any(map(_trees.whole, items))
            if (is_optional or any(map(_trees.is_private, path))) and not has_data:
                self._left_out += 1
            else:
                self.lost.append(Loss(path, error.value))

    def _place_of(self, handle: object) -> Any:
        """One that was there before has only moved, and a replay has its own in that place."""
        if id(handle) not in self._places:
            raise _trees.UnstorableError(handle)
        path, old = self._places[id(handle)]
        if path and old is not None and id(old) not in self._compared:  # It may have changed as it moved.
            walk = _Walk()
            walk.around += (id(self._before._at(path[:end]).value) for end in range(len(path)))
            self._compare(old, old.renewed(walk), path)
        return _trees.write(list(path))

    @cached_property
    def _places(self) -> dict[int, tuple[Path, Snapshot | None]]:
        places: dict[int, tuple[Path, Snapshot | None]] = {id(self._before.value): ((), self._before)}
        for path, part, snapshot in self._before._walk():
            if id(part) not in places or places[id(part)][1] is None:
                places[id(part)] = path, snapshot
        return places


def field_of(edit: Record, root: object) -> Path:
    """The field of `root` that it changes. A list or a set has none."""
    if isinstance(root, (*_SEQUENCES, set)):
        return ()
    return tuple(map(_trees.read, edit["at"][:1] or ([edit["key"]] if "key" in edit else [])))


def place_of(edit: Record) -> str:
    """For people."""
    path = [*edit["at"][:1], *([edit["key"]] if "key" in edit else [])]
    return f"the {edit['in']}'s {path[0]!r}" if path else f"the {edit['in']}"


def builds_on(edit: Record) -> bool:
    """Whether it may depend on what was there, so that its order among others matters."""
    return "head" in edit or (edit["was"] != _NOTHING and not isinstance(edit.get("to"), bool | None))


def may_add_up(old: Record, new: Record, is_certain: bool) -> bool:
    """Whether `new` may be `old` done a second time. `is_certain` says that they have one author."""
    if any(old.get(name) != new.get(name) for name in ("in", "at", "key")) or not builds_on(new):
        return False
    if "head" in new:
        return is_certain or not new["add"] or any(one in old.get("add", ()) for one in new["add"])
    return not isinstance(new["to"], str) or new["to"].startswith(str(old.get("to")))


def apply(root: Any, edits: list[tuple[Record, bool]]) -> None:
    """An edit that is not trusted is made only where it finds what it replaced."""
    for target, edit in due_in(root, edits):
        _make(target, edit)


def due_in(root: Any, edits: list[tuple[Record, bool]]) -> list[tuple[Any, Record]]:
    """Those that `apply` would make, each with the part that it changes."""
    find, due = partial(_find, root), []
    for edit, is_trusted in edits:  # Their paths are those from before any of them.
        with suppress(LookupError):  # This object has no such part.
            target = find(_trees.read(edit["at"]))
            read = {name: _trees.read(edit[name], find) for name in edit.keys() & _VALUES}
            now = _mark(_part(_parts_of(target), read["key"])) if "key" in edit else len(_parts_of(target))
            if _is_open(target) or target is root:
                due += [(target, edit | read)] if is_trusted or now == edit["was"] else []
    return due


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
    if type(value) is dict:
        return value.copy()
    if isinstance(value, _SEQUENCES):
        return list(value)
    if isinstance(value, set | frozenset):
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


def _are_scalars(values: Iterable[Any]) -> bool:
    return _trees.SCALARS.issuperset(map(type, values))


def _members_of(parts: Iterable[Any]) -> list[tuple[_Member, Any]]:
    """Those of a set, or the keys of a dict, that may change in place."""
    found = (one for one in parts if not (type(one) is tuple and _are_scalars(one)) and _is_open(one))
    return [(_Member(id(one)), one) for one in found]


def _equal_only_to_itself(keys: Iterable[Any]) -> object:
    """A record among them, if there is one, that its stored copy would not be equal to."""
    for key in keys:
        kind: Any = type(key)
        if _trees.is_record(key) and kind.__eq__ is object.__eq__:
            return key
        if isinstance(key, tuple | frozenset) and (inner := _equal_only_to_itself(key)) is not None:
            return inner
    return None


def _common(one: list[Any], other: list[Any]) -> int:
    """How many items at their start are the same."""
    return [*map(operator.is_, one, other), False].index(False)


def _is_same(one: object, other: object) -> bool:
    return type(one) is type(other) and type(one) in _trees.SCALARS and one == other


def _is_open(value: object) -> bool:
    """Its parts are looked at."""
    if type(value) in _trees.SCALARS:
        return False
    if isinstance(value, _CONTAINERS) or _trees.is_record(value) or _trees.is_plain(value):
        return True
    return isinstance(value, frozenset) and not _are_scalars(value)


def _hidden_in(value: object, parts: Any, is_root: bool) -> Collection[Any]:
    """The fields that are not looked at. Private ones beside a connection may describe that connection."""
    if type(parts) is not dict or (not is_root and isinstance(value, dict | MutableMapping)):
        return ()
    private = {*filter(_trees.is_private, parts)}
    if is_root:
        return private
    handles = filter(_is_handle, parts.values() if private else ())
    if _trees.is_record(value):
        return private if any(True for _ in handles) else ()
    secret = {*filter(_plain.names_secret, parts)}
    return secret if all(map(_plain.is_utility, handles)) else secret | private


def _is_handle(value: object) -> bool:
    return not _is_open(value) and _trees.whole(value) is None


def _is_data(value: object) -> bool:
    """It can't be stored, and yet is no handle."""
    return isinstance(value, (*_CONTAINERS, bytearray)) or hasattr(type(value), "__array__")


def _is_state(owner: object, path: Path, edit: Record) -> bool:
    """Whether it sets a field of that object which says how its connection or its secret stands."""
    kind: type = type(owner)
    is_state = _plain.origin_of(kind) == "doubtful" and _plain.names_state(edit.get("key"))
    return is_state and len(edit["at"]) == len(path)


def _mark(value: object) -> str:
    """Of a simple value, a digest. Of any other, its kind."""
    is_simple = not _is_open(value) or isinstance(value, tuple | frozenset)
    tree = _trees.whole(value, takes_private=False) if is_simple else None
    return identity.digest(repr(tree)) if tree else type(value).__name__
