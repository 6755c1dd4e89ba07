"""The capabilities that one run is given, which make its model calls and tool calls steps."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset

from agentgpu.integrations.pydantic_ai import _others
from agentgpu.integrations.pydantic_ai._estimates import Estimates
from agentgpu.integrations.pydantic_ai._models import StepModel, as_steps
from agentgpu.integrations.pydantic_ai._steps import RunSteps
from agentgpu.integrations.pydantic_ai._tools import StepToolset, ToolCalls

_IDS = uuid.UUID("6f1d3c52-8a47-4b0e-9d26-5c7e1b94a3f8")


class Steps(AbstractCapability[Any]):
    """It is innermost, so every other hook sees a stored result as it would a new one."""

    def __init__(self, steps: RunSteps, inputs_digest: str, returns_requests: bool) -> None:
        self.tools = ToolCalls(steps)
        self.toolsets: list[StepToolset] = []
        self.results: list[AgentRunResult[Any]] = []
        self._steps = steps
        self._run_id = str(uuid.uuid5(_IDS, f"{steps.place.steps.key!a} {inputs_digest}"))
        self._asks = steps.has_approver or not returns_requests
        self._estimates = Estimates()
        self._others: list[AbstractCapability[Any]] = []

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_default_run_id(self) -> str:
        return self._run_id

    def get_default_conversation_id(self, run_id: str) -> str:
        return str(uuid.uuid5(_IDS, run_id))

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self._others += (one for one in _others.leaves(ctx.root_capability) if one is not self)
        _others.check(self._others)
        if ctx.deps is not None:
            self.tools.changes.note_start("deps", ctx.deps)

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        self.results.append(result)
        return result

    def get_wrapper_model(self, model: Model) -> Model:
        is_retried = not _others.retry_models(self._others)
        wrap = partial(StepModel, steps=self._steps, estimates=self._estimates, is_retried=is_retried)
        return as_steps(model, wrap)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        self.toolsets.append(StepToolset(toolset, self.tools))
        return self.toolsets[-1]

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        if ctx.partial_output or not output_context.has_function:
            return await handler(output)
        return await self.tools.call_output_function(ctx, output_context, output, handler)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        calls = [one for one in requests.approvals if self._asks or self._is_gated(one.tool_name)]
        if not calls:
            return None
        shown = (requests.validated_args.get(one.tool_call_id) or one.args_as_dict() for one in calls)
        answers = await asyncio.gather(*map(partial(self.tools.ask, ctx), calls, shown))
        ids = (one.tool_call_id for one in calls)
        return DeferredToolResults(approvals=dict(zip(ids, answers, strict=True)))

    def _is_gated(self, name: str) -> bool:
        return bool(self._steps.tools.get(name, {}).get("needs_approval"))


class AddedTools(AbstractCapability[Any]):
    """It is outermost, for the tools that another capability's wrapper adds."""

    def __init__(self, inner: Steps) -> None:
        self._inner = inner

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return StepToolset(toolset, self._inner.tools, self._inner.toolsets[-1])
