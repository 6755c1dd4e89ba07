"""A run that its caller drives, in a block of its own. The flow's function only waits for the block."""

import asyncio
import copy
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pydantic_ai import AgentRun, CancellationToken
from pydantic_ai.agent import AgentRunEvents

from agentgpu._flows import launch
from agentgpu._flows.calls import UnfitError, here
from agentgpu.integrations._adapter import Adapter, FrameworkRun
from agentgpu.integrations.pydantic_ai._errors import CancelledRunError, error_of
from agentgpu.integrations.pydantic_ai._steps import RunSteps
from agentgpu.result import Result


class LeftError(UnfitError):
    """Lets go of the run, which stays unfinished. Others in this process that wait for it get this too."""


async def result_unless_left(run: FrameworkRun[Any]) -> Result | None:
    with suppress(LeftError):
        return await run.arun()
    return None


class HeldRun:
    """The framework's task groups must stay in the task that uses them, which is the caller's."""

    _run: FrameworkRun[Any]
    _flow: asyncio.Task[BaseException | None]
    """Gives the exception for a run that is not done."""
    _stopped_by: BaseException | None = None
    _is_cancelled = False
    is_leaving = False
    """The caller is leaving its block, and the run is to go on without it."""

    def __init__(self, adapter: Adapter, steps_here: Callable[[], RunSteps]) -> None:
        loop, caller = asyncio.get_running_loop(), asyncio.current_task()
        assert caller is not None
        self._adapter, self._caller, self._is_nested = adapter, caller, here() is not None
        self._steps_here = steps_here
        self._steps: asyncio.Future[RunSteps] = loop.create_future()
        self._output: asyncio.Future[Any] = loop.create_future()

    async def body(self) -> Any:
        steps = self._steps_here()
        steps.why_stopped = self._why_stopped
        if self._run.key is not None:
            steps.is_leaving = lambda: self.is_leaving or self._caller.cancelling() > 0
        self._steps.set_result(steps)
        try:
            return await self._output
        except LeftError:
            while steps.running:  # Or their outcome would be unknown.
                await asyncio.wait(steps.running)
            raise

    async def begin(self, run: FrameworkRun[Any]) -> RunSteps:
        self._run, self._flow = run, asyncio.ensure_future(self._follow(run))
        try:
            either: list[asyncio.Future[Any]] = [self._steps, self._flow]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await self.leave()
            raise
        if not self._steps.done():
            raise await self._why_stopped()
        return self._steps.result()

    @contextmanager
    def watching(self, driven: Any, token: CancellationToken | None) -> Iterator[None]:
        """Sets `is_leaving` as the block ends, before the framework cancels what it has begun."""
        if isinstance(driven, AgentRunEvents):  # It doesn't tell whether it was cancelled.
            vars(driven)["cancel"] = partial(self._note_cancel, driven.cancel)
        # The caller of `iter` drives the run, and may stop it on purpose. That of a stream only reads.
        may_leave, is_interrupted = not isinstance(driven, AgentRun), False
        try:
            yield
        except Exception as error:
            may_leave &= not _is_from_run(error)
            raise
        except BaseException:
            is_interrupted = True
            raise
        finally:
            self._is_cancelled |= any(getattr(one, "cancelled", False) is True for one in (driven, token))
            can_go_on = self._run.key is not None and not self._is_cancelled
            self.is_leaving = can_go_on and (may_leave or is_interrupted)

    def _note_cancel(self, cancel: Callable[[], None]) -> None:
        self._is_cancelled = True
        cancel()

    async def finish(self, output: Any) -> None:
        if not self._output.done():
            self._output.set_result(output)
        if error := await self._flow:
            raise error

    async def fail(self, error: Exception) -> None:
        if not self._output.done():
            self._output.set_exception(error)
        await self._wait_for_end()
        if isinstance(error.__cause__, CancelledRunError) and error.__cause__ is self._stopped_by:
            raise error.__cause__ from None  # The framework has taken it for that of a nested run.

    async def leave(self) -> None:
        """A run with a key can be found again, so it goes on without its caller."""
        if self._run.key is None or self._is_cancelled:
            return await self.cancel()
        self.is_leaving = True
        if not self._output.done():
            self._output.set_exception(LeftError(f"the caller of the run {self._run.key!r} has left it"))
            self._output.exception()  # The flow may have stopped.
        if self._is_nested:  # A replay of the flow around it asks for it again.
            self._flow.cancel()
        _left.add(self._flow)
        self._flow.add_done_callback(_forget)
        return None

    async def cancel(self) -> None:
        if (
            self._run.key is None
            or not self._steps.done()
            or self._steps.result().place.steps.runtime is None
        ):
            self._flow.cancel()
        elif not self._flow.done():
            await asyncio.to_thread(self._steps.result().place.steps.runtime.cancel, self._run.key)
        await self._wait_for_end()
        self._output.cancel()

    async def _follow(self, run: FrameworkRun[Any]) -> BaseException | None:
        while (result := await result_unless_left(run)) is None:
            if self._steps.done():
                plan: Any = copy.copy(run.start.plan)
                plan.body = None  # It runs on the stored arguments, as after a crash.
                start = dataclasses.replace(run.start, plan=plan)
                launch.begin(self._adapter, start, run.key, blocking=False)
                return None
        if not result.ok:
            return error_of(result, run.error)
        await run.value(result)
        return None

    async def _wait_for_end(self) -> None:
        await asyncio.wait([self._flow])
        if not self._flow.cancelled():
            self._flow.exception()  # The caller has an exception of its own.

    async def _why_stopped(self) -> BaseException:
        self._stopped_by = await asyncio.shield(self._flow) or asyncio.CancelledError()
        return self._stopped_by


_left: set[asyncio.Task[Any]] = set()
"""An event loop keeps no task alive."""


def _is_from_run(error: Exception) -> bool:
    """Or else it is the block's own, such as that of a web client which has gone."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith("pydantic_ai.") for frame in frames)


def _forget(flow: asyncio.Task[Any]) -> None:
    _left.discard(flow)
    if not flow.cancelled():
        flow.exception()  # Nobody waits for it.
