"""Runs a flow's function: in a task if it is async, and else on a thread of its own."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from agentgpu._flows import loop_timers
from agentgpu._flows.calls import Call, Place, Steps, current_place
from agentgpu._link import task_order
from agentgpu._link.jobs import Job
from agentgpu._link.link import Report
from agentgpu._runs.scope import Scope
from agentgpu._spend import Invocation, current_invocation
from agentgpu.errors import FullError, InvalidError


class FunctionRun:
    """It calls `report` under the link's lock, unless it is cancelled first."""

    _job: Job | None = None
    _outer: asyncio.Task[Any] | None = None

    def __init__(self, scope: Scope, flow: Steps, report: Report) -> None:
        self._scope = scope
        self._flow = flow
        self._report: Report | None = report

    @property
    def is_unwinding(self) -> bool:
        """The event loop is cancelling all its tasks. So a cancelled step is not the code's wish."""
        return self._outer is not None and self._outer.cancelling() > 0

    def start(self, function: Callable[[], Any], is_async: bool, is_ordered: bool) -> None:
        context = self._scope.context.copy()
        context.run(current_place.set, Place(self._flow))
        if is_async:
            self._job = self._scope.start_job(
                partial(self._await, function, is_ordered), True, self._end, context
            )
            return
        # Not one of the pool's: if flows had all of those, none would be left for their steps.
        thread = threading.Thread(
            target=context.run, args=(self._call, function), name="agentgpu-flow", daemon=True
        )
        self._flow.main = thread
        try:
            thread.start()
        except RuntimeError as error:
            raise FullError(f"the flow {self._scope.key!r} can't have a thread: {error}") from None

    def cancel(self) -> None:
        """A thread goes on until its next call."""
        self._report = None
        if self._job is not None:
            self._job.cancel()

    def is_blocked(self, waiting: Iterable[Call]) -> bool:
        """A thread may be at work unless it waits for a call. Tasks only run between the loop's callbacks."""
        return self._job is not None or any(call.is_main for call in waiting)

    async def _await(self, function: Callable[[], Any], is_ordered: bool) -> Any:
        """The code may cancel its own task, as `asyncio.timeout` does, but never the one around it."""
        self._outer = asyncio.current_task()
        loop_timers.watch(asyncio.get_running_loop())
        if is_ordered:
            task_order.number_tasks(self._scope.key)
        self._flow.main = task = asyncio.ensure_future(function())
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    def _call(self, function: Callable[[], Any]) -> None:
        current_invocation.set(invocation := Invocation())
        value = error = None
        try:
            if inspect.iscoroutine(value := function()):
                value.close()
                raise InvalidError("a plain function has returned a coroutine; make the flow `async def`")
        except BaseException as raised:
            error = raised
        invocation.has_returned = True
        self._scope.link.do(self._scope, self._end, value, error)

    def _end(self, value: Any, error: BaseException | None) -> None:
        report, self._report, self._job = self._report, None, None
        if report is not None:
            report(value, error)
