"""The runs and turns of this process, by key. Two scopes of one key would take each other's decisions."""

import threading
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from agentgpu._runs.scope import Scope, Then
from agentgpu._runs.start import Start
from agentgpu._spend import Invocation
from agentgpu.errors import RunError

Opening: TypeAlias = Callable[[Scope], Coroutine[Any, Any, None]]


@dataclass(slots=True, eq=False)
class Entry:
    scope: Scope
    opening: Opening
    is_turn: bool
    first: bytes | None
    """The run's first record."""
    started_by: Invocation | None = None
    """The model, hook or tool call of another run that started this one."""
    is_leaving: bool = False
    """Nobody holds its handle, and it is too late to get one."""
    is_aside: bool = False
    resume: Then | None = None
    """Once it has stood aside, this takes the place of its opening."""

    @property
    def is_nested(self) -> bool:
        return self.started_by is not None and not self.started_by.has_returned

    def begin(self) -> None:
        scope, link = self.scope, self.scope.link
        if link.awaiting_connection is not None:
            link.awaiting_connection.append((scope, self.begin))
        elif self.resume is None:
            scope.client = link.client
            scope.drive(self.opening(scope))
        else:
            self.resume(None)


class RunQueues:
    """Only the first entry of a key is under way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Nothing else is taken under it.
        self._queues: dict[str, deque[Entry]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._queues

    def __len__(self) -> int:
        return len(self._queues)

    def entries(self) -> list[Entry]:
        with self._lock:
            return [entry for queue in self._queues.values() for entry in queue]

    def entries_of(self, key: str) -> list[Entry]:
        with self._lock:
            return [*self._queues.get(key, ())]

    def add(self, entry: Entry, start: Start | None) -> tuple[Scope, bool]:
        """Returns the entry's scope, or that of the run which it joins, and whether it is to begin now."""
        scope = entry.scope
        with self._lock:
            queue = self._queues.get(scope.key)
            if queue is None:
                self._queues[scope.key] = deque((entry,))
            elif entry.is_turn or queue[-1].is_leaving:
                queue.append(entry)
            else:
                joined = next(one for one in queue if not one.is_leaving)
                _check_join(joined, scope, start)
                joined.scope.handles += 1
                return joined.scope, False
            scope.handles = 1
            scope.feed.on_end.append(partial(self._ended, entry))
        return scope, queue is None

    def cut_in(self, entry: Entry) -> bool:
        """For an orphan, which nobody holds. False if the key is busy."""
        with self._lock:
            queue = self._queues.setdefault(entry.scope.key, deque())
            if queue and not queue[0].is_aside:
                return False
            queue.appendleft(entry)
            entry.scope.feed.on_end.append(partial(self._ended, entry))
        return True

    def is_busy(self, key: str) -> bool:
        with self._lock:
            return key in self._queues and not self._queues[key][0].is_aside

    def let_go(self, scope: Scope) -> bool:
        """True if nobody waits for the scope. From then on, nobody can."""
        with self._lock:
            queue = self._queues.get(scope.key)
            if queue is None or queue[0].scope is not scope or scope.handles or scope.feed.follower:
                return False
            queue[0].is_leaving = True
        return True

    def stand_aside(self, scope: Scope, seconds: float, then: Then) -> None:
        """A turn sleeps, and meanwhile the turn that it waits for may be taken over here."""
        with self._lock:
            queue = self._queues[scope.key]
            entry = queue[0]
            entry.is_aside, entry.resume = True, then

        def step_back() -> None:
            with self._lock:
                entry.is_aside, is_first = False, queue[0] is entry
            if is_first:
                entry.begin()

        link = scope.link
        link.on_loop(scope, link.loop.call_later, seconds, link.do, scope, step_back)

    def _ended(self, entry: Entry) -> None:
        key = entry.scope.key
        with self._lock:
            queue = self._queues[key]
            was_first = queue[0] is entry
            queue.remove(entry)
            if not queue:
                del self._queues[key]
            elif was_first and not queue[0].is_aside:
                queue[0].scope.link.post(queue[0].scope, queue[0].begin)


def _check_join(entry: Entry, joiner: Scope, start: Start | None) -> None:
    key, ours, theirs = joiner.key, joiner.plan, entry.scope.plan
    if entry.is_turn:
        raise RunError(f"the key {key!r} names a chat, and so a run with another prompt")
    if start is not None and entry.first is not None:
        start.check_against(key, entry.first)
    if (ours.name, ours.agents_budget_key) != (theirs.name, theirs.agents_budget_key):
        raise RunError(f"another agent, or one with another shared budget, is carrying out {key!r}")
    if start is not None and ours.context != theirs.context and "context" in theirs.options:
        raise RunError(f"the key {key!r} names a run with another context; use a new key")
