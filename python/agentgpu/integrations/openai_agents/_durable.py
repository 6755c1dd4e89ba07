"""`Durable`, which starts the SDK's runs as flows and gives their results."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Unpack

import pydantic_core
from agents import (
    Agent,
    AgentsException,
    Model,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
)
from agents import TResponseInputItem as InputItem
from agents.memory import Session

from agentgpu._flows.calls import UnfitError, in_flow
from agentgpu._runs.plan import no_price
from agentgpu.errors import InvalidError, RunError
from agentgpu.integrations._adapter import Adapter, AdapterOptions, AdapterRunOptions, FrameworkRun
from agentgpu.integrations._changes import stored_changes
from agentgpu.integrations._steps import ModelCalls
from agentgpu.integrations.openai_agents import _checks, _inputs, _responses, _runner
from agentgpu.integrations.openai_agents._agents import restore_originals
from agentgpu.integrations.openai_agents._errors import error_of
from agentgpu.integrations.openai_agents._models import name_and_url
from agentgpu.integrations.openai_agents._scope import CONTEXT, RunState, Scope
from agentgpu.integrations.openai_agents._stream import Stream
from agentgpu.result import Result


class RunnerOptions(AdapterRunOptions, total=False):
    """The keyword arguments of a run: those of the SDK's `Runner`, and `AdapterRunOptions`."""

    starting_agent: Agent[Any] | None
    """One that the first agent can hand off to, such as a result's `last_agent`."""
    context: Any
    max_turns: int | None
    hooks: RunHooks[Any] | None
    run_config: RunConfig | dict[str, Any] | None
    error_handlers: Any
    previous_response_id: str | None
    auto_previous_response_id: bool
    conversation_id: str | None
    session: Session | None


_OWN = AdapterRunOptions.__annotations__.keys()


class Durable(Adapter):
    """An agent of the OpenAI Agents SDK, with those that it hands off to or uses as tools.

    Args:
        agent: The first agent. No agent, tool or client of yours is changed.
        restore: For a run whose caller has gone, builds the arguments that can't be stored: `session`,
            `hooks`, `run_config`, `error_handlers`, or a `context` that is not plain data. It takes the run's
            key and its session's id, may be async, and returns a dict.
        **options: See `AdapterOptions`. The default `name` is the agent's.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        restore: Callable[[str, str | None], Any] | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        if not isinstance(agent, Agent):
            raise InvalidError(f"Durable takes an Agent of the OpenAI Agents SDK, not {agent!r:.80}")
        if restore is not None and not callable(restore):
            raise InvalidError(f"restore is a function of a key and a session's id, not {restore!r:.80}")
        options["name"] = options.get("name") or agent.name
        super().__init__(**options)
        self.agent = agent
        """The first agent."""
        self._restore = restore
        agents = _checks.reachable(agent)
        for one in agents:
            _checks.check_agent(one)
            if isinstance(one.model, Model):
                self._calls_of(self._plan.limits_cost, one.model)
        _checks.check_options(agents, self._tools)

    async def run(self, input: str | list[InputItem], **options: Unpack[RunnerOptions]) -> RunResult:
        """As `Runner.run`. It returns only at the end, so it waits while a tool needs approval."""
        run = self._framework_run(input, options, None)
        result: RunResult = await _value(run, await run.arun())
        return result

    def run_sync(self, input: str | list[InputItem], **options: Unpack[RunnerOptions]) -> RunResult:
        """As `Runner.run_sync`."""
        if asyncio._get_running_loop() is not None:
            raise InvalidError("run_sync would block this thread's event loop; await `run`")
        run = self._framework_run(input, options, None)
        if not (ended := run.run()).ok:
            raise error_of(ended, run.error)
        result: RunResult = run.blocking_value(ended)
        return result

    def run_streamed(
        self, input: str | list[InputItem], **options: Unpack[RunnerOptions]
    ) -> RunResultStreaming:
        """As `Runner.run_streamed`. A reply that was stored before comes in one piece."""
        _responses.check_streams()
        stream: Any = Stream(options.get("starting_agent") or self.agent, input)
        run = self._framework_run(input, options, stream)
        stream._start(self, run, partial(_value, run))
        result: RunResultStreaming = stream
        return result

    def _framework_run(
        self, given: Any, options: Mapping[str, Any], stream: Stream | None
    ) -> FrameworkRun[Any]:
        if unknown := options.keys() - RunnerOptions.__annotations__.keys():
            known = ", ".join(RunnerOptions.__annotations__)
            raise InvalidError(f"a run has no option {min(unknown)!r}; there are {known}")
        own: Any = {name: one for name, one in options.items() if name in _OWN}
        theirs = {name: one for name, one in options.items() if name not in _OWN}
        agent: Any = theirs.pop("starting_agent", None) or self.agent
        if agent is not self.agent and not self._can_start_with(agent):
            raise InvalidError(
                f"starting_agent must be an agent that {self.agent.name!r} can hand off to, with a name of "
                "its own, by which another process finds it"
            )
        inputs = _inputs.dump("" if agent is self.agent else agent.name, given, stream is not None, theirs)

        def body() -> Awaitable[Any]:
            return self._run_sdk(agent, given, theirs, stream, run.start.plan.limits_cost)

        run = self._new_run(inputs, _inputs.prompt_of(inputs["input"]), body, _output, own)
        return run

    async def _carry_out(self, inputs: Any) -> Any:
        key = in_flow("recover").steps.key
        try:
            if inputs["is_streamed"]:
                _responses.check_streams()
            options = await _inputs.load_options(key, inputs, self._restore)
            agent = self._agent_named(inputs["agent"]) if inputs["agent"] else self.agent
            if agent is None:
                raise RunError(f"it began with the agent {inputs['agent']!r}, which is gone")
        except Exception as error:  # `restore` is the user's code.
            raise UnfitError(f"the run {key!r} can't go on in this process: {error}") from error
        stream = Stream(agent, inputs["input"]) if inputs["is_streamed"] else None
        return _output(
            await self._run_sdk(
                agent,
                inputs["input"],
                options,
                stream,
                limits_cost=False,
                has_stored_context="context" in inputs,
            )
        )

    async def _run_sdk(
        self,
        agent: Agent[Any],
        given: Any,
        options: dict[str, Any],
        stream: Stream | None,
        limits_cost: bool,
        has_stored_context: bool = False,
    ) -> Any:
        _runner.install()
        steps, context = in_flow("run").steps, options.get("context")
        calls_of = partial(self._calls_of, limits_cost)
        state = RunState(steps, self._tools, calls_of, stored_changes(steps), self._price, limits_cost)
        scope = Scope(state, has_one_child=True)
        if (context := context.context if isinstance(context, RunContextWrapper) else context) is not None:
            scope.changes_in(context, has_stored_context).note_start(CONTEXT, context)
        config = _runner.config_of(options.get("run_config"))
        configured: dict[str, Any] = options | {"run_config": config}
        try:
            with scope.entered():
                if stream is None:
                    result: Any = await Runner.run(agent, given, **configured)
                else:
                    result = Runner.run_streamed(agent, given, **configured)
            if stream is not None:
                await stream._relay(result)
            if state.refusal is not None:
                raise state.refusal
            return result
        except AgentsException as error:
            if getattr(error, "run_data", None) is not None:
                restore_originals(error.run_data)
            raise
        finally:
            if _has_own_provider(options.get("run_config")):
                await config.model_provider.aclose()

    def _calls_of(self, limits_cost: bool, model: Model) -> ModelCalls:
        calls = ModelCalls(*name_and_url(model), self._price)
        if limits_cost and not calls.is_priced:
            raise InvalidError(no_price(calls.name))
        return calls

    def _can_start_with(self, agent: object) -> bool:
        return isinstance(agent, Agent) and self._agent_named(agent.name) is agent

    def _agent_named(self, name: str) -> Agent[Any] | None:
        found = [one for one in _checks.reachable(self.agent, through_tools=False) if one.name == name]
        return found[0] if len(found) == 1 else None


def _has_own_provider(config: object) -> bool:
    """The SDK closes a provider that it has made for one run."""
    return config is None or (isinstance(config, dict) and "model_provider" not in config)


async def _value(run: FrameworkRun[Any], result: Result) -> Any:
    if not result.ok:
        raise error_of(result, run.error)
    return await run.value(result)


def _output(result: Any) -> Any:
    return pydantic_core.to_jsonable_python(result.final_output, fallback=str, bytes_mode="base64")
