"""Carries out calls of users' functions: in a task if they are async, and else on a thread.

The daemon answers in about a microsecond, and a new task or a change of thread costs far more. So the task
or thread that ends a call reads the decision itself, and goes on with the run's next call if it can.
If the decision waits for a disk, the task waits for it.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from types import FunctionType
from typing import Any

from agentgpu._link.exits import is_ctrl_c, is_in_job, start_job_task
from agentgpu._link.link import UNWIND_S, Link, Report
from agentgpu._link.store_queue import Owner
from agentgpu._spend import Invocation, current_invocation
from agentgpu.messages import Reply

# So that functions which never wait still let the event loop turn.
_CALLS_IN_A_TASK = 32
# To look for an attribute that is missing is slow.
_NEVER_AWAITED = {Reply, str, int, float, dict, list, type(None)}


def is_async(function: Callable[..., Any]) -> bool:
    if type(function) is FunctionType and not function.__dict__:  # The usual case, quickly.
        return bool(function.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class _Anyone:
    """Owns the tidying up that is due even after a run or its link has failed."""

    is_broken = False

    def fail(self, error: BaseException) -> None:
        raise error


_ANYONE = _Anyone()


def end_spare_task(link: Link, owner: Owner) -> None:
    """Once the owner has left `link.owners`."""
    if spare := link.spare_tasks.pop(owner, None):
        link.on_loop(_ANYONE, _release, spare[1])


def _release(following: asyncio.Future[Any]) -> None:
    if not following.done():
        following.set_result(None)


class Job:
    """Calls `report(value, error)` under the link's lock, unless it is cancelled first."""

    __slots__ = (
        "_call", "_context", "_invocation", "_link", "_next", "_owner", "_report", "_setting",
        "_task", "awaits", "on_late",
    )  # fmt: skip

    def __init__(
        self,
        link: Link,
        owner: Owner,
        context: Context,
        call: Callable[[], Any],
        awaits: bool,
        report: Report,
        setting: tuple[ContextVar[Any], Any] | None = None,
    ) -> None:
        """Jobs with one `context` may share a task, so all or none of them must set one variable."""
        self._setting = setting
        self._link = link
        self._owner = owner
        self._context = context
        self._call = call
        self._invocation = Invocation()
        self.awaits = awaits
        self._report: Report | None = report
        self._task: asyncio.Task[None] | None = None
        self._next: Job | None = None
        self.on_late: Callable[[Any, Invocation], None] | None = None
        """Gets the value, if that comes after `cancel`."""
        ending = link.ending_job
        if ending is not None and ending._context is context and ending.awaits == awaits:
            link.ending_job = None
            ending._next, self._task = self, ending._task
        elif not awaits:
            link.threads.submit(self._call_in_turn)
        elif asyncio._get_running_loop() is not link.loop:
            link.post(owner, self._make_task)
        elif (spare := link.spare_tasks.get(owner)) and spare[2] is context and not spare[1].done():
            del link.spare_tasks[owner]
            self._task = spare[0]
            spare[1].set_result(self)
        else:
            self._make_task()

    @property
    def invocation(self) -> Invocation:
        return self._invocation

    def cancel(self) -> None:
        """A thread can't be stopped: a function that has started goes on, and its outcome is dropped."""
        self._report = None
        if self._task is not None:
            self._link.on_loop(_ANYONE, self._task.cancel)

    abandon = cancel

    def _enter(self) -> None:
        current_invocation.set(self._invocation)
        if (setting := self._setting) is not None:
            setting[0].set(setting[1])

    def _make_task(self) -> None:
        if self._report is not None:
            self._task = start_job_task(self._link.loop, self._await_in_turn(), self._context.copy())

    async def _await_in_turn(self) -> None:
        job: Job | None = self
        task, calls_left = self._task, _CALLS_IN_A_TASK
        assert task is not None
        is_in_job.set(True)
        while job is not None and job._report is not None:
            value = error = None
            job._enter()
            untouched = copy_context()
            try:
                value = await job._call()
            except BaseException as raised:
                job._invocation.has_returned = True
                if is_ctrl_c(raised) or (isinstance(raised, GeneratorExit) and not self._is_stepped_by(task)):
                    raise
                if isinstance(raised, asyncio.CancelledError) and task.cancelling():
                    job._unless_loop_ends(job._end, None, raised, False)
                    raise
                error = raised
            calls_left -= 1
            try:  # What one call has set must not reach the next. Only then does this compare values.
                may_go_on = calls_left > 0 and not task.cancelling() and copy_context() == untouched
            except Exception:
                may_go_on = False
            job = job._end(value, error, may_go_on)
            value = error = None
            if job is None and may_go_on and (following := self._offer_task(task)):
                try:
                    job, calls_left = await following, _CALLS_IN_A_TASK
                except asyncio.CancelledError:
                    if not following.cancelled() and (job := following.result()):
                        job._unless_loop_ends(job._make_task)
                    raise

    def _unless_loop_ends(self, action: Callable[..., object], *arguments: Any) -> None:
        """Another's cancel may be the loop's shutdown. Then the call has no outcome, as after a crash."""
        if self._report is not None:
            link, self._task = self._link, None
            link.loop.call_later(UNWIND_S, link.do, self._owner, action, *arguments)

    def _offer_task(self, task: asyncio.Task[None]) -> asyncio.Future["Job | None"] | None:
        link, owner = self._link, self._owner
        with link.lock:
            spare = link.spare_tasks.get(owner)
            if (spare is not None and not spare[1].done()) or owner not in link.owners:
                return None
            link.spare_tasks[owner] = spare = task, link.loop.create_future(), self._context
        return spare[1]

    def _is_stepped_by(self, task: asyncio.Task[None]) -> bool:
        """If not, the coroutine is being closed, as when its loop is dropped."""
        return asyncio.current_task(self._link.loop) is task

    def _call_in_turn(self) -> None:
        link = self._link
        job: Job | None = self
        while job is not None and job._report is not None:
            value = error = None
            context = job._context.copy()
            context.run(job._enter)
            try:
                value = context.run(job._call)
            except BaseException as raised:
                error = raised
            if type(value) not in _NEVER_AWAITED and hasattr(type(value), "__await__"):
                return link.post(_ANYONE, job._await_returned, value)
            if not link.lock.acquire(False):
                link.await_lock()
            try:
                job = job._end(value, error, may_go_on=link.loop.is_running())
            finally:
                link.lock.release()
        return None

    def _await_returned(self, awaitable: Any) -> None:
        self._invocation.has_returned = self._report is None
        if self._report is None and inspect.iscoroutine(awaitable):
            awaitable.close()
        self._call, self.awaits = lambda: awaitable, True
        self._make_task()

    def _end(self, value: Any, error: BaseException | None, may_go_on: bool) -> "Job | None":
        self._invocation.has_returned = True
        if self._invocation.possible_workers:
            for subtask in self._invocation.possible_workers:
                subtask.end()
        with self._link.lock:
            report, self._report = self._report, None
            if report is not None:
                self._link.report(self._owner, self if may_go_on else None, report, value, error)
            elif self.on_late is not None and error is None:
                self._link.do(_ANYONE, self.on_late, value, self._invocation)
            following, self._next, self._task = self._next, None, None
        return following
