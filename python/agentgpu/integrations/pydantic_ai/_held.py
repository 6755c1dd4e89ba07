"""A run that its caller drives, in a block of its own. The flow's function only waits for the block."""

import asyncio
from collections.abc import Callable
from typing import Any

from agentgpu.integrations._adapter import FrameworkRun
from agentgpu.integrations.pydantic_ai._errors import CancelledRunError, error_of
from agentgpu.integrations.pydantic_ai._steps import RunSteps


class HeldRun:
    """The framework's task groups must stay in the task that uses them, which is the caller's."""

    _run: FrameworkRun[Any]
    _flow: asyncio.Task[BaseException | None]
    """Gives the exception for a run that is not done."""
    _stopped_by: BaseException | None = None

    def __init__(self, steps_here: Callable[[], RunSteps]) -> None:
        loop = asyncio.get_running_loop()
        self._steps_here = steps_here
        self._steps: asyncio.Future[RunSteps] = loop.create_future()
        self._output: asyncio.Future[Any] = loop.create_future()

    async def body(self) -> Any:
        steps = self._steps_here()
        steps.why_stopped = self._why_stopped
        self._steps.set_result(steps)
        return await self._output

    async def begin(self, run: FrameworkRun[Any]) -> RunSteps:
        self._run, self._flow = run, asyncio.ensure_future(self._follow(run))
        try:
            either: list[asyncio.Future[Any]] = [self._steps, self._flow]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            await self.cancel()
            raise
        if not self._steps.done():
            raise await self._why_stopped()
        return self._steps.result()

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

    async def cancel(self) -> None:
        """Nobody drives the run any longer, so even one with a key can't go on."""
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
        if not (result := await run.arun()).ok:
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
