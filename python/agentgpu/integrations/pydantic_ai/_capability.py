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

from agentgpu.integrations._authors import AuthoredChanges
from agentgpu.integrations.pydantic_ai import _delegation
from agentgpu.integrations.pydantic_ai._effects import objects_of
from agentgpu.integrations.pydantic_ai._models import StepModel, as_steps
from agentgpu.integrations.pydantic_ai._steps import RunSteps
from agentgpu.integrations.pydantic_ai._tools import StepToolset, ToolCalls

_Handler = Callable[[Any], Awaitable[Any]]
_IDS = uuid.UUID("6f1d3c52-8a47-4b0e-9d26-5c7e1b94a3f8")


class Steps(_delegation.ModelSteps):
    """It is innermost, so every other hook sees a stored result as it would a new one."""

    def __init__(
        self, steps: RunSteps, changes: AuthoredChanges, inputs_digest: str, returns_requests: bool
    ) -> None:
        super().__init__()
        self.tools = ToolCalls(steps, changes)
        self.toolsets: list[StepToolset] = []
        self.results: list[AgentRunResult[Any]] = []
        self._steps = steps
        self._run_id = str(uuid.uuid5(_IDS, f"{steps.place.steps.key!a} {inputs_digest}"))
        self._asks = steps.has_approver or not returns_requests
        self._wrapper: StepModel | None = None

    def get_default_run_id(self) -> str:
        return self._run_id

    def get_default_conversation_id(self, run_id: str) -> str:
        return str(uuid.uuid5(_IDS, run_id))

    async def before_run(self, ctx: RunContext[Any]) -> None:
        await super().before_run(ctx)
        if self._steps.why_stopped is not None:
            _delegation.note_block(ctx)
        if ctx.deps is not None:
            self.tools.changes.note_start("deps", ctx.deps)

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        self.results.append(result)
        return result

    def get_wrapper_model(self, model: Model) -> Model:
        if self._wrapper is not None and self._wrapper.wrapped is model:
            return self._wrapper
        wrap = partial(StepModel, steps=self._steps, estimates=self._estimates, is_retried=self._is_retried)
        wrapper = as_steps(model, wrap)
        self._wrapper = wrapper if isinstance(wrapper, StepModel) else None
        return wrapper

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        self.toolsets.append(StepToolset(toolset, self.tools))
        return self.toolsets[-1]

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: _Handler,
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


class Outermost(AbstractCapability[Any]):
    """For the tools that another capability's wrapper adds, and for the hooks around a call."""

    def __init__(self, inner: Steps) -> None:
        self._inner = inner

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return StepToolset(toolset, self._inner.tools, self._inner.toolsets[-1])

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, args: Any, handler: _Handler, **_: Any) -> Any:
        return await self._watched(ctx, partial(handler, args))

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: _Handler
    ) -> Any:
        if ctx.partial_output or not output_context.has_function:
            return await handler(output)
        return await self._watched(ctx, partial(handler, output))

    def _watched(self, ctx: RunContext[Any], hooks: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        if not (objects := objects_of(ctx)):
            return hooks()
        return self._inner.tools.changes.run_hooks(hooks, objects, ctx.run_step, ctx.tool_call_id or "")
