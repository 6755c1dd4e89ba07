"""Takes the place of the SDK's runner, and makes its calls inside a durable run a part of that run.

An agent tool or a guardrail calls `Runner` itself, on an agent that nobody else can reach. Only the runner
sees those calls. Any call from outside a durable run passes through as it is.
"""

import dataclasses
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

from agents import ModelRetrySettings, ModelSettings, RunConfig, RunContextWrapper, RunState
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from agentgpu._flows import identity
from agentgpu._flows.calls import in_flow
from agentgpu.errors import InvalidError
from agentgpu.integrations.openai_agents import _raw_requests
from agentgpu.integrations.openai_agents._agents import durable_agent, restore_originals
from agentgpu.integrations.openai_agents._checks import check_config
from agentgpu.integrations.openai_agents._copies import state_of
from agentgpu.integrations.openai_agents._filters import (
    BlockedMessage,
    ErrorFormatter,
    HandoffFilter,
    ModelFilter,
)
from agentgpu.integrations.openai_agents._guardrails import durable_guardrails
from agentgpu.integrations.openai_agents._hooks import durable_hooks
from agentgpu.integrations.openai_agents._models import DurableProvider, durable_model
from agentgpu.integrations.openai_agents._scope import Scope, find_scope
from agentgpu.integrations.openai_agents._sessions import durable_session

# This also turns off the retries of the provider's client, for one request at a time.
_NO_RETRIES = ModelSettings(retry=ModelRetrySettings(max_retries=0))
_SIDE_BY_SIDE = (
    "a callback such as dynamic instructions runs agents side by side that change one context, and a replay "
    "could not keep their order. Run them in a tool, a hook or a guardrail, or in turn"
)
_lock = threading.Lock()


def install() -> None:
    with _lock:
        if not isinstance(usual := get_default_agent_runner(), _Runner):
            set_default_agent_runner(_Runner(usual))
            _raw_requests.install()


def config_of(given: Any) -> RunConfig:
    config = given if isinstance(given, RunConfig) else RunConfig(**(given or {}))
    check_config(config)
    return config


def check_input(given: object) -> None:
    if isinstance(given, RunState):
        raise InvalidError(
            "a durable run can't start from a RunState. It waits for its approvals by itself, and a second "
            "call with its key continues it"
        )


class _Runner(AgentRunner):
    def __init__(self, usual: AgentRunner) -> None:
        self._usual = usual

    async def run(self, starting_agent: Any, input: Any, **kwargs: Any) -> Any:
        if (outer := find_scope()) is None:
            return await self._usual.run(starting_agent, input, **kwargs)
        scope, agent, kwargs = _prepare(outer, starting_agent, input, kwargs)
        with _apart(outer, scope), scope.entered():
            result = await self._usual.run(agent, input, **kwargs)
        restore_originals(result)
        await _hand_over(outer, result)
        return result

    def run_sync(self, starting_agent: Any, input: Any, **kwargs: Any) -> Any:
        if (outer := find_scope()) is None:
            return self._usual.run_sync(starting_agent, input, **kwargs)
        scope, agent, kwargs = _prepare(outer, starting_agent, input, kwargs)
        with scope.entered():
            result = self._usual.run_sync(agent, input, **kwargs)
        restore_originals(result)
        return result

    def run_streamed(self, starting_agent: Any, input: Any, **kwargs: Any) -> Any:
        if (outer := find_scope()) is None:
            return self._usual.run_streamed(starting_agent, input, **kwargs)
        scope, agent, kwargs = _prepare(outer, starting_agent, input, kwargs)
        with scope.entered():  # The run's task takes it along.
            result: Any = self._usual.run_streamed(agent, input, **kwargs)
        if not scope.is_main:
            result.stream_events = partial(_events, outer, scope, result, result.stream_events)
        return result


async def _events(outer: Scope, scope: Scope, result: Any, usual: Any) -> AsyncIterator[Any]:
    with _apart(outer, scope):
        async with aclosing(usual()) as events:
            async for event in events:
                yield event
    await _hand_over(outer, result)


async def _hand_over(outer: Scope, result: Any) -> None:
    hear, outer.on_result = outer.on_result, None
    if hear is not None:
        await hear(result)


@contextmanager
def _apart(outer: Scope, scope: Scope) -> Iterator[None]:
    """Refuses runs that one callback makes side by side, if it is no step and their context changes."""
    run, context = scope.run, scope.context
    if context is None or outer.has_one_child or in_flow("a run").inside:
        yield
        return
    key = id(context)
    if run.unstepped[key]:
        run.before_overlap.setdefault(key, state_of(context))
    run.unstepped[key] += 1
    try:
        yield
    finally:
        run.unstepped[key] -= 1
        before = run.before_overlap.get(key) if run.unstepped[key] else run.before_overlap.pop(key, None)
    if before is not None and state_of(context) != before:
        raise run.refuse(InvalidError(_SIDE_BY_SIDE))


def _prepare(
    outer: Scope, agent: Any, given: Any, kwargs: dict[str, Any]
) -> tuple[Scope, Any, dict[str, Any]]:
    check_input(given)
    # Runs that start side by side may do so in another order next time, so their inputs name them.
    scope = outer.child() if outer.has_one_child else outer.child(agent.name, identity.as_text({"": given}))
    config = config_of(kwargs.get("run_config"))
    context = kwargs.get("context")
    scope.context = context.context if isinstance(context, RunContextWrapper) else context
    guardrails = *agent.input_guardrails, *(config.input_guardrails or ())
    scope.has_parallel_guardrails = any(one.run_in_parallel for one in guardrails)
    changes: dict[str, Any] = {
        "input_guardrails": durable_guardrails(config.input_guardrails),
        "output_guardrails": durable_guardrails(config.output_guardrails),
        "call_model_input_filter": ModelFilter.of(config.call_model_input_filter),
        "handoff_input_filter": HandoffFilter.of(config.handoff_input_filter),
        "output_guardrail_blocked_message": BlockedMessage.of(config.output_guardrail_blocked_message),
        "tool_error_formatter": ErrorFormatter.of(config.tool_error_formatter),
        "model": durable_model(config.model),
        "model_settings": (config.model_settings or ModelSettings()).resolve(_NO_RETRIES),
    }
    if not isinstance(config.model_provider, DurableProvider):
        changes["model_provider"] = DurableProvider(config.model_provider)
    own = {
        "run_config": dataclasses.replace(config, **changes),
        "hooks": durable_hooks(kwargs.get("hooks")),
        "session": durable_session(kwargs.get("session"), scope),
    }
    return scope, durable_agent(agent, scope.run), kwargs | own
