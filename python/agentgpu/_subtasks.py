"""The asyncio tasks that a model, hook or tool starts, and whether what they spend is for its run.

Such a task may be a worker that other runs hand their calls to, and nothing shows whose call it is making.
But a worker is awaited by nobody, makes call after call, and outlives the function that started it. So the
later calls of a task that nobody awaits are held back until it is known whether the task does that too.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar


class Subtask:
    """Only its task's event loop creates and ends it."""

    _task: asyncio.Task[object] | None = None
    """From its start to its end. Its context refers to this, so any longer would make a cycle."""

    def __init__(self) -> None:
        self._parent: Subtask | None = None
        self._invocation: object = None
        self._calls = 0
        self._held: list[Callable[[], None]] = []
        self._counts: bool | None = None

    def enter(self, invocation: object) -> None:
        """In the task's own context."""
        task, parent = asyncio.current_task(), current_subtask.get()
        assert task is not None
        self._task = task
        # So that tasks which each start the next make no chain.
        while parent is not None and (parent._task is None or parent._task.done()):
            parent = parent._parent
        self._parent = parent if parent is not None and parent._invocation is invocation else None
        self._invocation = invocation
        current_subtask.set(self)

    def note_call(self, invocation: object) -> "Subtask | None":
        """Gives the outermost task, from this one up, that may be a worker."""
        found, subtask = None, self if self._invocation is invocation else None
        while subtask is not None:
            subtask._calls += 1
            if subtask._calls > 1 and subtask._counts is None and not subtask._is_awaited():
                found = subtask
            subtask = subtask._parent
        return found

    def hold(self, count: Callable[[], None]) -> None:
        """From any thread."""
        if self._counts is not False:
            self._held.append(count)
        if self._counts:
            self._release()

    def end(self) -> None:
        """When its task or its function ends, whichever is first."""
        if (task := self._task) is not None:
            if self._counts is None:
                self._counts = task.done() or task.cancelling() > 0
            self._task = None if task.done() else task
        if self._counts:
            self._release()
        else:
            self._held.clear()

    def _is_awaited(self) -> bool:
        """Each way to await a task adds a callback to our own. Where those can't be seen, it is assumed."""
        return len(getattr(self._task, "_callbacks", (0, 0)) or ()) > 1

    def _release(self) -> None:
        with suppress(IndexError):  # Two threads may be at it.
            while True:
                self._held.pop()()


current_subtask: ContextVar[Subtask | None] = ContextVar("agentgpu_subtask", default=None)
