"""What steps change in place in a run's objects, such as its deps or its context, so a replay can do so too.

Steps that run side by side share those objects, and nothing tells whose a change is. So a run has one series
of changes. Each has all that was edited since the one before, and is stored with the step that ends next.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from agentgpu._flows import values
from agentgpu._flows.calls import Steps
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations import _snapshots
from agentgpu.integrations._snapshots import Difference, Path, Snapshot

FIELD = "_agentgpu_changes"
"""In a step's result, or as an attribute of its exception."""
_PATIENCE_S = 5.0
"""For hooks that changed code may no longer come to."""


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
    """

    def __init__(self, name: str, stored: list[Record], may_connect: bool = False) -> None:
        self._name = name
        self._may_connect = may_connect
        self._stored = deque(one for one in stored if one["of"] == name)
        """Those that this replay has yet to make."""
        self._number = max((one["at"][1] for one in self._stored), default=0)
        self._last: list[int] | None = None
        self._unstored: dict[int, Record] = {}
        self._running = 0
        self._seen: dict[str, Snapshot] = {}
        self._starts: dict[str, Snapshot] = {}
        self._digests: dict[tuple[str, Path], str] = {}
        self._hooks = _Hooks(0)

    def note_start(self, name: str, value: Any) -> None:
        """Of an object that the caller gives, which may be another in a replay, or shared with other runs."""
        self._starts[name] = Snapshot(value)

    async def begin(self, objects: Mapping[str, Any], turn: int) -> None:
        """The step first gets what its siblings have stored, even if the replay has not come to them yet."""
        while self._stored and self._stored[0]["at"][0] <= turn:
            await self._make_next(objects)
        for name, one in objects.items():
            if name not in self._seen or self._seen[name].value is not one:
                self._seen[name] = Snapshot(one)
        self._running += 1

    def end(self, objects: Mapping[str, Any], turn: int) -> Record | None:
        """Gives the note for the step's result. Raises `InvalidError` for a change that can't be stored."""
        try:
            self._look(objects, turn)
        finally:
            self._running -= 1
            if not self._running:  # What code outside the steps changes now, it will change in a replay too.
                self._seen.clear()
        # A step that timed out has no result, and another's may be stored after this one's.
        return {"last": self._last, "new": [*self._unstored.values()]} if self._last else None

    def confirm(self, note: Record | None) -> None:
        """The step with this note has succeeded. A failed one's result is set aside if the run is retried."""
        for change in note["new"] if note else ():
            self._unstored.pop(change["at"][1], None)

    async def replay(self, objects: Mapping[str, Any], note: Record | None) -> None:
        while note and self._stored and self._stored[0]["at"] <= note["last"]:
            await self._make_next(objects)

    def leave_hooks(self, turn: int, call: str) -> None:
        """This task has run the hooks before a call, as it will again in a replay."""
        self._hooks_of(turn).note_end(f"before {call}")

    async def enter_hooks(self, objects: Mapping[str, Any], turn: int, call: str) -> None:
        """This task now runs the hooks after a call, on what had been changed until then."""
        name = f"after {call}"
        while self._stored and self._stored[0]["at"][0] <= turn and name not in self._stored[0]["after"]:
            await self._make_next(objects)
        self._hooks_of(turn).note_start(name)

    def _hooks_of(self, turn: int) -> "_Hooks":
        if turn > self._hooks.turn:
            self._hooks = _Hooks(turn)
        return self._hooks

    def _look(self, objects: Mapping[str, Any], turn: int) -> None:
        edits, lost = [], []
        for name, one in objects.items():
            before, after = self._seen[name], Snapshot(one)
            self._seen[name] = after
            difference = Difference(before, after, self._may_connect)
            edits += [edit | {"in": name, "start": self._start_of(name, edit)} for edit in difference.edits]
            lost += [(name, *one) for one in difference.lost]
        if edits:
            ended = self._hooks_of(turn).take_ended()
            self._number += 1
            self._last = [turn, self._number]
            self._unstored[self._number] = {
                "of": self._name,
                "at": self._last,
                "after": ended,
                "edits": edits,
            }
        for name, path, value in lost:
            where = f"the {name}'s {path[0]!r}" if path else f"the {name}"
            raise InvalidError(
                f"a tool has put a {type(value).__name__} in {where}, which can't be stored, so a replay "
                "would miss it. Use JSON, dataclasses or pydantic models, or begin the field's name with _ "
                "if it is only a cache"
            )

    async def _make_next(self, objects: Mapping[str, Any]) -> None:
        change = self._stored[0]
        if change["at"][0] == self._hooks.turn:
            await self._hooks.wait_for(change["after"])
        if not self._stored or self._stored[0] is not change:  # Another task has made it meanwhile.
            return
        self._last = self._stored.popleft()["at"]
        for name, one in objects.items():
            edits = (edit for edit in change["edits"] if edit["in"] == name)
            _snapshots.apply(one, [(edit, edit["start"] == self._start_of(name, edit)) for edit in edits])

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

    async def replay(self, objects: Mapping[str, Any], note: Record | None) -> None:
        self._early |= {
            one["at"][1]: one for one in (note["new"] if note else ()) if one["at"][1] > self._number
        }
        while change := self._early.pop(self._number + 1, None):
            self._number += 1
            for name, one in objects.items():
                _snapshots.apply(one, [(edit, False) for edit in change["edits"] if edit["in"] == name])


class _Hooks:
    """Those of one turn that a replay runs again.

    A change may include their edits. So it names the hooks that had ended, and a replay keeps to that order.
    """

    def __init__(self, turn: int) -> None:
        self.turn = turn
        self._running: dict[asyncio.Task[Any], str] = {}
        self._ended: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._unnamed: list[str] = []

    def note_start(self, name: str) -> None:
        """They end with this task, or when it comes to its next call."""
        task = asyncio.current_task()
        assert task is not None
        self._running[task] = name
        task.add_done_callback(self._end_in)

    def note_end(self, name: str) -> None:
        if (task := asyncio.current_task()) in self._running:
            self._end_in(task)
        self._end(name)

    def take_ended(self) -> list[str]:
        for task in [one for one in self._running if one.done()]:
            self._end_in(task)
        ended, self._unnamed = self._unnamed, []
        return ended

    async def wait_for(self, names: list[str]) -> None:
        for name in (one for one in names if not self._ended[one].is_set()):
            try:
                await asyncio.wait_for(self._ended[name].wait(), _PATIENCE_S)
            except TimeoutError:
                return

    def _end_in(self, task: asyncio.Task[Any]) -> None:
        task.remove_done_callback(self._end_in)
        if task in self._running:
            self._end(self._running.pop(task))

    def _end(self, name: str) -> None:
        self._ended[name].set()
        self._unnamed.append(name)
