"""A run's copies of the user's agents, and the way back from a copy to the agent."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from agents import Agent, Handoff, handoff

from agentgpu.integrations.openai_agents import _responses
from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep
from agentgpu.integrations.openai_agents._checks import check_agent, target_of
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
        twin.get_all_tools = partial(_all_tools, twin.get_all_tools)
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


async def _all_tools(usual: Any, context: Any) -> list[Any]:
    """Those of MCP servers are made anew for each turn."""
    return [durable_tool(one) for one in await usual(context)]


def _durable_handoff(given: Any, run: RunState) -> Handoff[Any, Any]:
    is_plain = isinstance(given, Agent)
    inner = handoff(given) if is_plain else given
    if isinstance(inner.on_invoke_handoff, _Transfer):
        return inner
    outer = copy.copy(inner)
    outer.on_invoke_handoff = _Transfer(inner, is_step=not is_plain or inner.tool_name in run.tools)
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

        async def invoke(edits: Mapping[str, Any]) -> Outcome:
            with own.anew().entered():
                chosen.append(await inner.on_invoke_handoff(context, text))
            return Outcome(chosen[-1].name, {})

        if self._is_step and (target := target_of(inner)) is not None:
            options: ToolOptions = {"safe_to_repeat": True, **scope.run.tools.get(inner.tool_name, {})}
            arguments = _responses.parse(text) or {}
            step = ToolStep(scope, inner.tool_name, "", arguments, options, invoke, context.context)
            if (await step.as_callback().run()).value == target.name and not chosen:
                chosen.append(target)
        if not chosen:  # Only its function knows the agent.
            await invoke({})
        return durable_agent(chosen[-1], scope.run)
