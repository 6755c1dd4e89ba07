"""One run's way to its flow, which its models and tools share."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentgpu._flows.calls import Place, Spec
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
    _account: Any = field(default_factory=current_account.get)

    async def take(self, spec: Spec) -> Any:
        """If the step has raised in this process, this raises that very exception."""
        token = current_account.set(self._account)
        try:
            return await self.place.await_for(spec)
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
