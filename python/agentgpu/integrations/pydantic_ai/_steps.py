"""One run's way to its flow, which its models and tools share."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentgpu._flows.calls import Attempt, Place, Spec
from agentgpu._spend import current_account
from agentgpu.models._price import Price
from agentgpu.tools import ToolOptions

CONVERSATION = ""
"""A flow has one agent. Each agent that it delegates to has a flow of its own."""


@dataclass
class RunSteps:
    """It is made inside the flow, and may be used from the task of the run's caller."""

    place: Place
    tools: Mapping[str, ToolOptions]
    price: Price | Mapping[str, Price] | None
    limits_cost: bool
    has_approver: bool
    why_stopped: Callable[[], Awaitable[BaseException]] | None = None
    """Given if the framework runs in its caller's task, which the flow's end does not cancel."""
    is_leaving: Callable[[], bool] | None = None
    """Given if the run outlasts its caller. Once that leaves, the framework's cancellations reach no step."""
    running: set[asyncio.Future[Any]] = field(default_factory=set)
    """Of such a run: the steps that have begun, and have no result yet."""
    account: Any = field(default_factory=current_account.get)

    async def take(self, spec: Spec, needs_caller: bool = False) -> Any:
        """If the step has raised in this process, this raises that very exception."""
        token = current_account.set(self.account)
        try:
            if self.is_leaving is None or needs_caller:
                return await self.place.await_for(spec)
            return await self._outlast(spec, self.is_leaving)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self.why_stopped is None or (task is not None and task.cancelling()):
                raise
            error = await self.why_stopped()
        except Exception as copy:
            if not isinstance(copy.__cause__, Exception):
                raise
            error = copy.__cause__
        finally:
            current_account.reset(token)
        raise error

    async def _outlast(self, spec: Spec, is_leaving: Callable[[], bool]) -> Any:
        call = spec.call
        assert call is not None

        async def attempt(given: Attempt) -> Any:
            self.running.add(step)
            return await call(given)

        def forget(_: object) -> None:
            self.running.discard(step)
            if not step.cancelled():
                step.exception()  # Nobody may be waiting for it.

        spec.call = attempt
        step = asyncio.ensure_future(self.place.await_for(spec))
        step.add_done_callback(forget)
        try:
            return await asyncio.shield(step)
        finally:
            if not is_leaving():
                step.cancel()
