"""Whose edits a stored change has, so that a replay makes each once, or else fails with the cause.

A change has all that was edited since the one before, but a replay runs some of its authors again: the hooks
around a call, and a tool that a crash has cut short. So they are run slice by slice. What changes during a
slice is its author's. What changes in between is a thread's or a task's, and may be anyone's.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations._changes import Changes
from agentgpu.integrations._slices import in_slices
from agentgpu.integrations._snapshots import Difference, Path, Snapshot, field_of, may_add_up, place_of

_PATIENCE_S = 5.0
"""For a call that changed code may no longer come to."""
_GRACE_S = 0.05
"""For a hook's thread to end, before a change is stored that may or may not have its edits."""
Objects = Mapping[str, Any]


@dataclass
class _Call:
    is_watched: bool = False
    """Its hooks are being run in slices."""
    phase: int = 0
    """Odd while its hooks run, and even during its step and at the end."""
    slices: int = 0
    """Those of this phase that have changed something."""
    unsure: defaultdict[int, list[Record]] = field(default_factory=lambda: defaultdict(list))
    """By phase, the stored edits that a thread of its hooks may have made."""
    repeated: Record | None = None
    """One of those that has now been made again."""
    earlier: list[tuple[Record, bool]] = field(default_factory=list)
    """The stored edits in which its step may have had a part, and whether that is certain."""

    @property
    def progress(self) -> list[int]:
        return [self.phase, self.slices]


class AuthoredChanges(Changes):
    """A change names how far the hooks of each call had come, and a replay keeps to that order."""

    def __init__(
        self,
        stored: list[Record],
        is_copy: bool,
        has_hooks: bool,
        *,
        name: str = "",
        may_connect: bool = True,
        remedy: str = "Give such a tool `sequential=True`, or don't mark it as safe_to_repeat",
    ) -> None:
        """`remedy` is for a tool whose change may have been made twice."""
        super().__init__(name, stored, may_connect, is_copy)
        self._remedy = remedy
        self._has_hooks = has_hooks
        self._turn = 0
        self._calls: dict[str, _Call] = {}
        self._in_hooks: dict[str, _Call] = {}
        self._watched = 0
        self._edited: set[tuple[str, Path]] = set()
        """The fields that others than hooks may have edited since the last step ended."""
        self._waiting: list[asyncio.Future[None]] = []
        self._probed: dict[str, Snapshot] = {}
        self._repeatable: dict[str, list[Record]] = {}
        """The running steps that are safe to repeat, each with the edits since it began."""
        self._progress: dict[str, list[int]] = {}
        """Of the calls whose hooks have moved on since the last change."""
        self._steps: dict[str, bool] = {}
        """The repeatable steps that may have a part in the next change, and whether that is certain."""
        self._unsure: dict[str, int] = {}
        """The phases of the hooks that were suspended while a thread or a task changed something."""

    async def run_step(
        self,
        attempt: Callable[[], Awaitable[Any]],
        objects: Objects,
        turn: int,
        call: str,
        is_safe: bool,
        keep: Callable[[Record | None], None],
    ) -> Any:
        """`keep` gets the note for the step's result, even if it fails."""
        state = self._call(turn, call)
        edits: list[Record] = []
        await self.begin(objects, turn)
        try:
            if self._running > 1 or self._watched:
                self._probe(objects)
            else:
                self._probed = dict(self._seen)
            if is_safe:
                self._repeatable[call] = edits
            resume, suspend = partial(self._resume_step, objects), partial(self._suspend_step, objects, call)
            value = await in_slices(attempt(), resume, suspend)
            if self._unsure:
                await self._until(lambda: not self._unsure, _GRACE_S)
        finally:
            if self._watched:
                self._probe(objects)
            self._steps.pop(call, None)
            try:
                keep(self.end(objects, turn))
            finally:
                self._repeatable.pop(call, None)
                self._edited.clear()
        for old, is_certain in state.earlier if is_safe else ():
            if any(may_add_up(old, new, is_certain) for new in edits):
                raise InvalidError(
                    f"a tool that a crash cut short has run again and changed {place_of(old)}, but its first "
                    f"attempt's change may be stored with a parallel tool's. {self._remedy}"
                )
        return value

    async def run_hooks(
        self, hooks: Callable[[], Awaitable[Any]], objects: Objects, turn: int, call: str
    ) -> Any:
        """`hooks` are all those around a call, with its step in their midst."""
        if (state := self._call(turn, call)).is_watched:
            return await hooks()
        state.is_watched, self._watched = True, self._watched + 1
        if self._watched > 1:  # A replay may run their hooks in another order, so a change has them all.
            self._is_held = True
            self._open(objects)
        try:
            await self.enter_hooks(objects, turn, call)
            resume = partial(self._resume_hooks, objects, call)
            value = await in_slices(hooks(), resume, partial(self._suspend_hooks, objects, call))
        finally:
            self.leave_hooks(objects, call)
            state.is_watched, self._watched = False, self._watched - 1
            self._is_held &= self._watched > 0
            self._close()
        if state.repeated is not None:
            raise InvalidError(
                f"a hook has changed {place_of(state.repeated)}, but threads were at work, so a parallel "
                "tool's stored result may have that change already. Make the hook and the tools `async def`"
            )
        return value

    async def enter_hooks(self, objects: Objects, turn: int, call: str) -> None:
        state = self._call(turn, call)
        if state.is_watched and call not in self._in_hooks:
            await self._catch_up(objects, call, [state.phase + 1, 0])
            self._probe(objects)
            self._in_hooks[call] = state
            state.phase += 1

    def leave_hooks(self, objects: Objects, call: str) -> None:
        if (state := self._in_hooks.pop(call, None)) is not None:
            self._probe(objects, call)
            self._unsure.pop(call, None)
            state.phase, state.slices = state.phase + 1, 0
            self._note_progress(call, state)

    def note_turn(self, turn: int) -> None:
        if turn > self._turn:
            self._turn, self._calls, self._progress = turn, {}, {}

    def _call(self, turn: int, call: str) -> _Call:
        self.note_turn(turn)
        return self._calls.setdefault(call, _Call())

    @property
    def _are_steps_probed(self) -> bool:
        return bool(self._in_hooks or (self._repeatable and self._running > 1))

    async def _resume_step(self, objects: Objects) -> None:
        if self._are_steps_probed:
            self._probe(objects)

    def _suspend_step(self, objects: Objects, call: str) -> None:
        if self._are_steps_probed and self._probe(objects, call, is_step=True) and call in self._repeatable:
            self._steps[call] = True

    async def _resume_hooks(self, objects: Objects, call: str) -> None:
        if (state := self._in_hooks.get(call)) is not None:
            await self._catch_up(objects, call, state.progress)
            self._probe(objects)

    def _suspend_hooks(self, objects: Objects, call: str) -> None:
        if (state := self._in_hooks.get(call)) is not None and self._probe(objects, call):
            state.slices += 1
            self._note_progress(call, state)

    def _probe(self, objects: Objects, call: str | None = None, is_step: bool = False) -> bool:
        """Whether anything has changed since the last probe. If there is a `call`, that has done it."""
        has_changed = False
        for name, one in objects.items():
            before, after = self._probed.get(name), self._snapshot(name, one)
            self._probed[name] = after
            if before is not None and before is not after and before.value is one:
                has_changed = True
                if call is None:
                    self._steps = dict.fromkeys(self._repeatable, False) | self._steps
                    self._unsure |= {other: state.phase for other, state in self._in_hooks.items()}
                if self._has_hooks:
                    self._note_edits(name, Difference(before, after, may_connect=True), call, is_step)
        return has_changed

    def _note_edits(self, name: str, difference: Difference, call: str | None, is_step: bool) -> None:
        if call is None or is_step:
            root = self._probed[name].value
            self._edited |= {(name, field_of(edit, root)) for edit in difference.edits}
            self._edited |= {(name, one.path[:1]) for one in difference.lost}
        edits = [edit | {"in": name} for edit in difference.edits]
        for state in self._calls.values():  # Its thread may have run during another's slice.
            stored = state.unsure.get(state.phase, ())
            again = (old for old in stored if any(may_add_up(old, new, True) for new in edits))
            state.repeated = next(again, state.repeated)

    def _is_missed(self, name: str, path: Path) -> bool:
        return not self._watched or not self._edited.isdisjoint({(name, ()), (name, path[:1])})

    def _note_progress(self, call: str, state: _Call) -> None:
        self._progress[call] = state.progress
        while self._waiting:
            if not (waiting := self._waiting.pop()).done():
                waiting.set_result(None)

    async def _until(self, condition: Callable[[], bool], patience_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while not condition():
                    self._waiting.append(waiting := asyncio.get_running_loop().create_future())
                    await waiting

    def _change(self, edits: list[Record]) -> Record:
        for own in self._repeatable.values():
            own.extend(edits)
        authors = {"after": self._progress, "steps": self._steps, "unsure": dict(self._unsure)}
        self._progress, self._steps = {}, {}
        return super()._change(edits) | {name: one for name, one in authors.items() if one}

    async def _catch_up(self, objects: Objects, call: str, progress: list[int]) -> None:
        """Makes the changes that were stored before the call's hooks had come any further."""
        while self._stored and self._stored[0]["at"][0] <= self._turn:
            change = self._stored[0]
            if change["at"][0] == self._turn and change.get("after", {}).get(call, progress) > progress:
                return
            await self._make_next(objects)

    async def _make_next(self, objects: Objects) -> None:
        change = self._stored[0]
        if change["at"][0] != self._turn:
            return await super()._make_next(objects)
        await self._wait_for_hooks(change)
        if not self._stored or self._stored[0] is not change:  # Another task has made it meanwhile.
            return None
        for call, is_certain in change.get("steps", {}).items():
            self._call(self._turn, call).earlier += ((edit, is_certain) for edit in change["edits"])
        for call, phase in change.get("unsure", {}).items():
            self._call(self._turn, call).unsure[phase] += change["edits"]
        if self._watched:
            self._probe(objects)
        await super()._make_next(objects)
        if self._watched:
            self._probed = {name: self._snapshot(name, one) for name, one in objects.items()}
            self._seen = dict(self._probed) if self._is_held else {}
        return None

    async def _wait_for_hooks(self, change: Record) -> None:
        def behind() -> list[str]:
            after = change["after"].items() if self._stored and self._stored[0] is change else ()
            return [call for call, progress in after if self._call(self._turn, call).progress < progress]

        if "after" in change and self._has_hooks and behind():
            await self._until(lambda: not behind(), _PATIENCE_S)
            if any(call in self._in_hooks for call in behind()):
                raise InvalidError(
                    f"a replay can't change {place_of(change['edits'][0])} in the first order: a hook around "
                    f"a parallel call has not come as far in {_PATIENCE_S:g} s as it had at first"
                )
