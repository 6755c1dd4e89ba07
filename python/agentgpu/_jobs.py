"""Carries out one call of a user's function: as a task if it is async, and else on a thread."""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from agentgpu._link import Link

Report: TypeAlias = Callable[[Any, BaseException | None], None]


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Threads:
    """Unlike an executor's, these don't keep the program alive while a tool that timed out still hangs."""

    def __init__(self, most: int) -> None:
        self._unborn = deque(range(most))
        self._idle: deque[None] = deque()
        self._work: SimpleQueue[Callable[[], Callable[[], None]] | None] = SimpleQueue()
        self._most = most

    def submit(self, work: Callable[[], Callable[[], None]]) -> None:
        """`work` returns what announces its end. By then its thread counts as idle, and so is used again."""
        self._work.put(work)
        try:
            self._idle.pop()
        except IndexError:
            self._grow()

    def close(self) -> None:
        for _ in range(self._most - len(self._unborn)):
            self._work.put(None)

    def _grow(self) -> None:
        try:
            number = self._unborn.popleft()
        except IndexError:
            return
        threading.Thread(target=self._serve, name=f"agentgpu-{number}", daemon=True).start()

    def _serve(self) -> None:
        while work := self._work.get():
            announce = work()
            if len(self._idle) < self._most:
                self._idle.append(None)
            announce()
            del work, announce  # They hold a run's messages.


class Job:
    """Calls `report(value, error)` on the link's loop, unless it is cancelled first."""

    __slots__ = ("_context", "_link", "_report", "_task")

    def __init__(
        self, link: "Link", context: Context, call: Callable[[], Any], awaits: bool, report: Report
    ) -> None:
        self._link = link
        self._context = context.copy()
        self._report: Report | None = report
        self._task: asyncio.Task[None] | None = None
        if awaits:
            self._task = link.loop.create_task(self._await(call), context=self._context)
        else:
            link.threads.submit(partial(self._call, call))

    def cancel(self) -> None:
        """A thread can't be stopped: a function that has started goes on, and its outcome is dropped."""
        self._report = None
        if self._task is not None and not self._link.loop.is_closed():
            self._task.cancel()

    abandon = cancel

    async def _await(self, call: Callable[[], Awaitable[Any]]) -> None:
        try:
            value = await call()
        except asyncio.CancelledError as error:
            # If the loop is shutting down, the call has no outcome, just as after a crash.
            if self._task is not None and self._task.cancelling():
                raise
            self._finish(None, error)
        except (Exception, SystemExit) as error:
            self._finish(None, error)
        else:
            self._finish(value, None)

    def _call(self, call: Callable[[], Any]) -> Callable[[], None]:
        try:
            value = None if self._report is None else self._context.run(call)
        except BaseException as error:
            return partial(self._link.post, self._finish, None, error)
        return partial(self._link.post, self._returned, value)

    def _returned(self, value: Any) -> None:
        if not hasattr(value, "__await__"):
            self._finish(value, None)
        elif self._report is not None:
            self._task = self._link.loop.create_task(self._await(lambda: value), context=self._context.copy())
        elif inspect.iscoroutine(value):
            value.close()

    def _finish(self, value: Any, error: BaseException | None) -> None:
        report, self._report, self._task = self._report, None, None
        if report is not None:
            try:
                report(value, error)
            except Exception as failure:
                self._link.fail(failure)
