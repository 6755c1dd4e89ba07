"""A run's copies of the user's agents, and the way back from a copy to the agent."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from agents import Agent, Handoff, ToolsToFinalOutputResult, handoff

from agentgpu.integrations.openai_agents import _responses
from agentgpu.integrations.openai_agents._callbacks import durable_switch, once_if, recorded
from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep
from agentgpu.integrations.openai_agents._checks import check_agent, target_of
from agentgpu.integrations.openai_agents._copies import with_copy
from agentgpu.integrations.openai_agents._filters import HandoffFilter
from agentgpu.integrations.openai_agents._guardrails import durable_guardrails
from agentgpu.integrations.openai_agents._hooks import durable_hooks
from agentgpu.integrations.openai_agents._models import durable_model
from agentgpu.integrations.openai_agents._scope import RunState, current_scope
from agentgpu.integrations.openai_agents._tools import durable_tool
from agentgpu.tools import ToolOptions

_ORIGINAL = "_agentgpu_original"


def durable_agent(agent: Agent[Any], run: RunState) -> Agent[Any]:
    """The agents that it hands off to are copied when their turn comes."""
    if hasattr(agent, _ORIGINAL):
        return agent
    if id(agent) not in run.copies:
        check_agent(agent)
        twin: Any = copy.copy(agent)  # Its class may have a constructor of its own.
        setattr(twin, _ORIGINAL, agent)
        twin.model, twin.hooks = durable_model(agent.model), durable_hooks(agent.hooks)
        twin.tools = [durable_tool(one) for one in agent.tools]
        twin.handoffs = [_durable_handoff(one, run) for one in agent.handoffs]
        twin.input_guardrails = durable_guardrails(agent.input_guardrails) or []
        twin.output_guardrails = durable_guardrails(agent.output_guardrails) or []
        if callable(agent.tool_use_behavior):
            twin.tool_use_behavior = partial(_decide_on_end, agent.tool_use_behavior)
        twin.get_all_tools = partial(_all_tools, twin, twin.get_all_tools)
        twin.get_system_prompt = partial(_prompt, twin, twin.get_system_prompt, "instructions")
        twin.get_prompt = partial(_prompt, twin, twin.get_prompt, "prompt")
        run.copies[id(agent)] = twin
    return run.copies[id(agent)]


def original_of(value: Any) -> Any:
    return getattr(value, _ORIGINAL, value) if isinstance(value, Agent) else value


def with_originals(value: Any) -> Any:
    """An event or an item, or a copy of it that names the user's own agents. The run goes on with its own."""
    if (item := getattr(value, "item", None)) is None and not _copies_in(value):
        return value
    value = copy.copy(value)
    if item is not None:
        value.item = with_originals(item)
    vars(value).update(_copies_in(value))
    return value


def restore_originals(result: Any) -> None:
    """In a result, or in an exception's `run_data`, once the SDK has done with it."""
    for one in result, *result.new_items, *result.output_guardrail_results:
        vars(one).update(_copies_in(one))


def _copies_in(value: Any) -> dict[str, Agent[Any]]:
    return {name: original_of(one) for name, one in vars(value).items() if isinstance(one, Agent)}


async def _all_tools(agent: Agent[Any], usual: Any, context: Any) -> list[Any]:
    """Those of MCP servers are made anew for each turn."""
    scope = current_scope()
    has_filter = any(callable(getattr(one, "tool_filter", None)) for one in agent.mcp_servers)
    if not (scope.shares_context and (has_filter or _is_overridden(usual))):
        return [durable_tool(one) for one in await usual(context)]
    async with recorded(scope, "get_all_tools", "") as is_new:
        return [durable_tool(one) for one in await usual(context if is_new else with_copy(context))]


async def _prompt(agent: Agent[Any], usual: Any, field: str, context: Any) -> Any:
    is_dynamic = callable(getattr(agent, field)) or _is_overridden(usual)
    return await once_if(is_dynamic and current_scope().shares_context, field, "", partial(usual, context))


def _is_overridden(method: Any) -> bool:
    return getattr(method, "__func__", None) not in (
        Agent.get_all_tools,
        Agent.get_system_prompt,
        Agent.get_prompt,
    )


async def _decide_on_end(behavior: Any, context: Any, results: Any) -> Any:
    return await once_if(
        current_scope().shares_context,
        "tool_use_behavior",
        "",
        partial(behavior, context, results),
        lambda decision: (decision.is_final_output, decision.final_output),
        ToolsToFinalOutputResult,
    )


async def _explain_failure(explain: Any, context: Any, error: Exception) -> Any:
    call = partial(explain, context, error)
    return await once_if(current_scope().shares_context, "failure_error_function", "", call)


def _durable_handoff(given: Any, run: RunState) -> Handoff[Any, Any]:
    is_plain = isinstance(given, Agent)
    inner = handoff(given) if is_plain else given
    if isinstance(inner.on_invoke_handoff, _Transfer):
        return inner
    outer = copy.copy(inner)
    outer.on_invoke_handoff = _Transfer(inner, is_step=not is_plain or inner.tool_name in run.tools)
    outer.is_enabled = durable_switch(inner.is_enabled, inner.tool_name)
    outer.input_filter = HandoffFilter.of(inner.input_filter)
    if (explain := getattr(inner, "failure_error_function", None)) is not None:
        outer.failure_error_function = partial(_explain_failure, explain)
    return outer


class _Transfer:
    """It is a step if it may have an `on_handoff`, which a replay must not call again."""

    def __init__(self, inner: Handoff[Any, Any], is_step: bool) -> None:
        self._inner = inner
        self._is_step = is_step

    async def __call__(self, context: Any, text: str) -> Agent[Any]:
        scope, inner = current_scope(), self._inner
        chosen: list[Agent[Any]] = []
        own = scope.child(inner.tool_name)

        async def invoke(edits: Mapping[str, Any], context: Any = context) -> Outcome:
            with own.anew().entered():
                chosen.append(await inner.on_invoke_handoff(context, text))
            return Outcome(chosen[-1].name, {})

        if self._is_step and (target := target_of(inner)) is not None:
            options: ToolOptions = {"safe_to_repeat": True, **scope.run.tools.get(inner.tool_name, {})}
            arguments = _responses.parse(text) or {}
            step = ToolStep(scope, inner.tool_name, "", arguments, options, invoke, context.context)
            if (await step.as_callback().run()).value == target.name and not chosen:
                chosen.append(target)
        elif self._is_step and scope.shares_context:
            async with recorded(scope, inner.tool_name, "") as is_new:
                await invoke({}, context if is_new else with_copy(context))
        if not chosen:  # Only its function knows the agent.
            await invoke({})
        return durable_agent(chosen[-1], scope.run)
