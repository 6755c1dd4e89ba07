"""Decides whether a call needs approval, by the SDK's rule and the adapter's options."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import Context
from typing import Any

import agents
from agents import FunctionTool, ModelResponse, ToolGuardrailFunctionOutput
from openai.types.responses import ResponseFunctionToolCall

from agentgpu._flows import functions, identity
from agentgpu.integrations.openai_agents._callbacks import once, resolved
from agentgpu.integrations.openai_agents._calls import ToolStep
from agentgpu.integrations.openai_agents._scope import current_scope
from agentgpu.tools import ToolOptions


async def ask_if(
    step: ToolStep, decide: Callable[[], Awaitable[bool]], arguments: Mapping[str, Any], sees_context: bool
) -> None:
    """A step decides only for a new call, so a function that may change the context is a step before it."""
    spec = step.spec
    spec.needs_approval = decide
    spec.arguments = identity.shown(identity.as_text(arguments), is_whole=True)
    if sees_context and current_scope().context is not None:
        answer = await once("needs_approval", spec.identity, decide)
        spec.needs_approval = lambda: answer


async def needs_approval(
    native: bool | Callable[..., Any],
    asked: tuple[Any, ...],
    options: ToolOptions,
    arguments: Mapping[str, Any],
) -> bool:
    """`native` is the tool's own setting. If it is a function, `asked` has its arguments."""
    if await resolved(native(*asked)) if callable(native) else native:
        return True
    own = options.get("needs_approval", False)
    answer = await resolved(functions.ask(own, dict(arguments))) if callable(own) else own
    return answer is None or bool(answer)


async def judged_arguments(tool: FunctionTool, text: str) -> dict[str, Any] | None:
    """Those that the SDK would give a `needs_approval` function, or None if it would ask in any case.

    It does so if validation could change them. It has that rule only inside a run, so this makes one, with
    no provider, which ends at the approval.
    """
    seen: list[dict[str, Any]] = []

    async def note(context: object, arguments: dict[str, Any], call_id: str) -> bool:
        seen.append(arguments)
        return True

    probe = copy.copy(tool)
    probe.needs_approval, probe.is_enabled, probe.defer_loading, probe.allowed_callers = (
        note,
        True,
        False,
        None,
    )
    probe.tool_input_guardrails = [
        agents.ToolInputGuardrail(lambda _: ToolGuardrailFunctionOutput.raise_exception())
    ]
    call = ResponseFunctionToolCall(type="function_call", call_id="probe", name=tool.name, arguments=text)
    call.namespace = tool.qualified_name.removesuffix(tool.name).removesuffix(".") or None
    agent = agents.Agent[None]("probe", model=_Calling(call), tools=[probe])
    run = agents.Runner.run(agent, "", max_turns=1, run_config=agents.RunConfig(tracing_disabled=True))
    with suppress(agents.AgentsException):
        await asyncio.create_task(run, context=Context())  # It is no part of the durable run.
    return seen[0] if seen else None


class _Calling(agents.Model):
    def __init__(self, call: ResponseFunctionToolCall) -> None:
        self._call = call

    async def get_response(self, *_: Any, **__: Any) -> ModelResponse:
        return ModelResponse([self._call], agents.Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        raise AssertionError("the run is not streamed")
