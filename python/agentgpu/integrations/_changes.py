"""What steps change in place in a run's objects, such as its deps or its context, so a replay can do so too.

Steps that run side by side share those objects, and nothing tells whose a change is. So a run has one series
of changes. Each has all that was edited since the one before, and is stored with the step that ends next.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

from agentgpu._flows import values
from agentgpu._flows.calls import Steps
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations import _snapshots
from agentgpu.integrations._sharing import Sharing
from agentgpu.integrations._snapshots import Difference, Path, Snapshot

FIELD = "_agentgpu_changes"
"""In a step's result, or as an attribute of its exception."""


def attach(error: BaseException, fields: Mapping[str, Any]) -> None:
    """A stored exception keeps its attributes. It may have these already, from a step of another run."""
    for name, one in fields.items():
        vars(error).update({name: one}) if one else vars(error).pop(name, None)


def stored_changes(steps: Steps) -> list[Record]:
    """All that earlier processes have stored. Call it before the run's first step."""
    found: dict[tuple[Any, ...], Record] = {}
    for result in steps.stored_results():
        field = result.get("error", {}).get("fields", {}).get(FIELD)
        if note := values.load(field) if field else result.get(FIELD):
            found |= {(one["of"], *one["at"]): one for one in note["new"]}
    return [found[key] for key in sorted(found)]


class Changes:
    """`objects` has the objects by a name that is the same in a replay, and so has a run's `turn` a number.

    With `may_connect`, a field that was unset may get an object with no JSON form, which a replay leaves out.
    `is_copy` says that the objects were loaded from the store, so that no other run has them.
    """

    def __init__(
        self, name: str, stored: list[Record], may_connect: bool = False, is_copy: bool = False
    ) -> None:
        self._name = name
        self._may_connect = may_connect
        self._is_copy = is_copy
        self._sharing: Sharing | None = None
        """Of the first object that the caller gives."""
        self._stored = deque(one for one in stored if one["of"] == name)
        """Those that this replay has yet to make."""
        self._number = max((one["at"][1] for one in self._stored), default=0)
        self._last: list[int] | None = None
        self._unstored: dict[int, Record] = {}
        self._running = 0
        self._is_held = False
        """The next change goes on from the last, although no step is running."""
        self._seen: dict[str, Snapshot] = {}
        """What the next change starts from."""
        self._latest: dict[str, Snapshot] = {}
        self._starts: dict[str, Snapshot] = {}
        self._digests: dict[tuple[str, Path], str] = {}

    def note_start(self, name: str, value: Any) -> None:
        """Of an object that the caller gives, which may be another in a replay, or shared with other runs."""
        self._starts[name] = self._snapshot(name, value)
        self._sharing = self._sharing or Sharing(value)

    async def begin(self, objects: Mapping[str, Any], turn: int) -> None:
        """The step first gets what its siblings have stored, even if the replay has not come to them yet."""
        while self._stored and self._stored[0]["at"][0] <= turn:
            await self._make_next(objects)
        self._open(objects)
        self._running += 1
        if self._sharing is not None:
            self._sharing.enter()

    def end(self, objects: Mapping[str, Any], turn: int) -> Record | None:
        """Gives the note for the step's result. Raises `InvalidError` for a change that can't be stored."""
        try:
            self._look(objects, turn)
        finally:
            self._running -= 1
            if self._sharing is not None:
                self._sharing.leave()
            self._close()
        # A step that timed out has no result, and another's may be stored after this one's.
        return {"last": self._last, "new": [*self._unstored.values()]} if self._last else None

    def confirm(self, note: Record | None) -> None:
        """The step with this note has succeeded. A failed one's result is set aside if the run is retried."""
        for change in note["new"] if note else ():
            self._unstored.pop(change["at"][1], None)

    async def replay(self, objects: Mapping[str, Any], note: Record | None) -> None:
        while note and self._stored and self._stored[0]["at"] <= note["last"]:
            await self._make_next(objects)

    def _open(self, objects: Mapping[str, Any]) -> None:
        for name, one in objects.items():
            if name not in self._seen or self._seen[name].value is not one:
                self._seen[name] = self._snapshot(name, one)

    def _close(self) -> None:
        """What code outside the steps changes from now on, it will change in a replay too."""
        if not self._running and not self._is_held:
            self._seen.clear()

    def _is_missed(self, name: str, path: Path) -> bool:
        """Whether a replay would miss an edit that is not stored."""
        return True

    def _snapshot(self, name: str, value: Any) -> Snapshot:
        latest = self._latest.get(name)
        self._latest[name] = latest.renewed() if latest and latest.value is value else Snapshot(value)
        return self._latest[name]

    def _look(self, objects: Mapping[str, Any], turn: int) -> None:
        edits, lost = [], []
        for name, one in objects.items():
            before, after = self._seen[name], self._snapshot(name, one)
            self._seen[name] = after
            difference = Difference(before, after, self._may_connect)
            edits += [edit | {"in": name, "start": self._start_of(name, edit)} for edit in difference.edits]
            lost += [one.explain(name) for one in difference.lost if self._is_missed(name, one.path)]
        if edits:
            self._number += 1
            self._last = [turn, self._number]
            self._unstored[self._number] = self._change(edits)
        if lost:
            raise InvalidError(lost[0])

    def _change(self, edits: list[Record]) -> Record:
        change = {"of": self._name, "at": self._last, "edits": edits}
        if self._sharing is not None and self._sharing.take():
            change["shared"] = self._sharing.outer[0].token if self._sharing.outer else ""
        return change

    async def _make_next(self, objects: Mapping[str, Any]) -> None:
        change = self._stored[0]
        if "shared" in change and self._sharing is not None and not self._is_copy:
            for name in (name for name, one in objects.items() if one is self._sharing.value):
                for _, edit in _snapshots.due_in(objects[name], self._edits_in(name, change)):
                    if _snapshots.builds_on(edit):
                        raise _shared_error(edit)
        self._last = self._stored.popleft()["at"]
        self._apply(objects, change)

    def _apply(self, objects: Mapping[str, Any], change: Record) -> None:
        for name, one in objects.items():
            _snapshots.apply(one, self._edits_in(name, change))

    def _edits_in(self, name: str, change: Record) -> list[tuple[Record, bool]]:
        edits = (edit for edit in change["edits"] if edit["in"] == name)
        return [(edit, edit["start"] == self._start_of(name, edit)) for edit in edits]

    def _start_of(self, name: str, edit: Record) -> str:
        """A digest of what the edited field was at the start. If that differs, others have changed it."""
        if (start := self._starts.get(name)) is None:
            return ""
        key = name, _snapshots.field_of(edit, start.value)
        if key not in self._digests:
            self._digests[key] = start.digest(key[1])
        return self._digests[key]


class InnerChanges(Changes):
    """Of the steps inside one attempt of a step. Their results come back only in another attempt of it.

    The objects may still have those changes then, so each edit is made only where it finds what it replaced.
    """

    def __init__(self) -> None:
        super().__init__("inner", [])
        self._early: dict[int, Record] = {}

    async def begin(self, objects: Mapping[str, Any], turn: int) -> None:
        self._sharing = self._sharing or Sharing(next(iter(objects.values())))
        await super().begin(objects, turn)

    async def replay(self, objects: Mapping[str, Any], note: Record | None) -> None:
        self._early |= {
            one["at"][1]: one for one in (note["new"] if note else ()) if one["at"][1] > self._number
        }
        while change := self._early.pop(self._number + 1, None):
            self._number += 1
            for name, one in objects.items():
                edits = [(edit, False) for edit in change["edits"] if edit["in"] == name]
                if "shared" in change and change["shared"] not in (run.token for run in Sharing(one).outer):
                    for edit, _ in edits:  # They were made in another object, which others changed too.
                        if _snapshots.builds_on(edit) and not _snapshots.due_in(one, [(edit, False)]):
                            raise _shared_error(edit)
                _snapshots.apply(one, edits)


def _shared_error(edit: Record) -> InvalidError:
    return InvalidError(
        f"a replay can't repeat a change to {_snapshots.place_of(edit)}: runs used that object at the same "
        f"time, so the change may be another's. Give each run its own {edit['in']}"
    )
