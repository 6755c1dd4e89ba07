"""In asyncio, SystemExit or KeyboardInterrupt in any task ends the loop. In a tool's subtask, it must not."""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from contextvars import Context, ContextVar
from typing import Any

from agentgpu._link import task_order
from agentgpu._spend import current_invocation
from agentgpu._subtasks import Subtask

is_in_job = ContextVar("agentgpu_is_in_job", default=False)


class SubtaskExitError(Exception):
    """Takes the place of such an exception."""


def is_ctrl_c(error: BaseException) -> bool:
    """Whether it may be the user's wish, and so is not the failure of whatever code it met."""
    return (
        isinstance(error, KeyboardInterrupt)
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


def contain_exits(loop: asyncio.AbstractEventLoop) -> None:
    if not isinstance(usual := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(usual))


def start_job_task(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, None], context: Context
) -> asyncio.Task[None]:
    """A job catches exits itself, so its own task needs no wrapper."""
    factory = loop.get_task_factory()
    if isinstance(factory, _TaskFactory):
        if factory.usual is None:
            return asyncio.Task(coroutine, loop=loop, context=context)
        task: asyncio.Task[None] = factory.usual(loop, coroutine, context=context)
        return task
    return loop.create_task(coroutine, context=context)


class _TaskFactory:
    """Tasks that no model, tool or approver has started are made as before."""

    def __init__(self, usual: Any) -> None:
        self.usual = usual

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        if not (is_in_job.get() and asyncio.iscoroutine(coroutine)):
            return self._make(loop, coroutine, options)
        subtask = Subtask()

        def end(_: object) -> None:
            coroutine.close()  # It may be cancelled before it starts.
            subtask.end()

        task = self._make(loop, _contained(coroutine, subtask), options)
        task.add_done_callback(end)
        return task

    def _make(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> Any:
        if self.usual is not None:
            return self.usual(loop, coroutine, **options)
        return task_order.new_task(coroutine, loop, options)


async def _contained(coroutine: Coroutine[Any, Any, Any], subtask: Subtask) -> Any:
    subtask.enter(current_invocation.get())
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        if is_ctrl_c(error):
            raise
        raise SubtaskExitError(repr(error)) from error
