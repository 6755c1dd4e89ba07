"""The adapter itself: Pydantic AI's ways to run an agent, each as one run of ours."""

import inspect
import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from typing import Any, Generic, Self, TypeAlias, TypeVar, Unpack

from pydantic_ai import AgentRun, AgentRunResult
from pydantic_ai.agent import AbstractAgent, AgentRunEvents
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import UserContent
from pydantic_ai.models import Model
from pydantic_ai.result import StreamedRunResult, StreamedRunResultSync
from pydantic_core import to_json

from agentgpu._flows import identity
from agentgpu._flows.calls import UnfitError, here, in_flow
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations._adapter import Adapter, AdapterOptions, AdapterRunOptions, FrameworkRun
from agentgpu.integrations._authors import AuthoredChanges
from agentgpu.integrations._changes import stored_changes
from agentgpu.integrations.pydantic_ai import _delegation, _effects, _inputs, _others, _raw_requests
from agentgpu.integrations.pydantic_ai._capability import Outermost, Steps
from agentgpu.integrations.pydantic_ai._errors import error_of
from agentgpu.integrations.pydantic_ai._handlers import EndOfTurn, ReplayedChanges
from agentgpu.integrations.pydantic_ai._held import HeldRun, LeftError, result_unless_left
from agentgpu.integrations.pydantic_ai._models import check_priced
from agentgpu.integrations.pydantic_ai._steps import RunSteps

DepsT = TypeVar("DepsT")
OutputT = TypeVar("OutputT")
Prompt: TypeAlias = str | Sequence[UserContent] | None

_ARGUMENTS = frozenset(inspect.signature(AbstractAgent.run).parameters) - {"self"}


class Durable(Adapter, Generic[DepsT, OutputT]):
    """A Pydantic AI agent whose runs are stored, limited and served as agentgpu's own are.

    Its methods take the agent's own arguments, and `key`, `labels`, `limits` and `deltas`.

    Args:
        agent: The agent, which is not changed.
        deps: A function, plain or async, from a run's labels to its deps, for a run whose caller has gone.
            With it, deps are not stored.
        **options: Those of `AdapterOptions`. The default `name` is the agent's.
    """

    def __init__(
        self,
        agent: AbstractAgent[DepsT, OutputT],
        *,
        deps: Callable[[Mapping[str, str]], Any] | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        if not isinstance(agent, AbstractAgent):
            raise InvalidError(f"Durable takes a pydantic_ai.Agent, not {agent!r:.80}")
        if deps is not None and not callable(deps):
            raise InvalidError("`deps` must be a function from a run's labels to its deps")
        options["name"] = options.get("name") or agent.name
        super().__init__(**options)
        self.agent = agent
        """The agent that it was given. Its own methods are not durable."""
        self._build_deps = deps
        self._has_approver = options.get("approver") is not None
        _others.check(_others.leaves(agent.root_capability))
        _others.check_tool_names(agent, self._tools)
        _delegation.install()
        _raw_requests.install()
        if self._plan.limits_cost and isinstance(agent.model, Model):
            check_priced(agent.model, self._price)

    async def __aenter__(self) -> Self:
        """Keeps the agent's toolsets, such as MCP servers, open between runs."""
        await self.agent.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self.agent.__aexit__(*error)

    def override(self, **overrides: Any) -> Any:
        """As `Agent.override`."""
        return self.agent.override(**overrides)

    async def run(self, user_prompt: Prompt = None, **arguments: Any) -> AgentRunResult[OutputT]:
        """As `Agent.run`."""
        run = self._whole_run(user_prompt, arguments)
        while (result := await result_unless_left(run)) is None:
            pass
        if not result.ok:
            raise error_of(result, run.error)
        return await run.value(result)

    def run_sync(self, user_prompt: Prompt = None, **arguments: Any) -> AgentRunResult[OutputT]:
        """As `Agent.run_sync`."""
        run = self._whole_run(user_prompt, arguments)
        result = None
        while result is None:
            with suppress(LeftError):
                result = run.run()
        if not result.ok:
            raise error_of(result, run.error)
        return run.blocking_value(result)

    def run_stream(
        self, user_prompt: Prompt = None, **arguments: Any
    ) -> AbstractAsyncContextManager[StreamedRunResult[DepsT, OutputT]]:
        """As `Agent.run_stream`. Leaving the block early cancels the run, unless it has a key."""
        return self._held_run("run_stream", user_prompt, arguments)

    def run_stream_sync(
        self, user_prompt: Prompt = None, **arguments: Any
    ) -> StreamedRunResultSync[DepsT, OutputT]:
        """As `Agent.run_stream_sync`."""
        return StreamedRunResultSync(self.run_stream(user_prompt, **arguments))

    def run_stream_events(
        self, user_prompt: Prompt = None, **arguments: Any
    ) -> AbstractAsyncContextManager[AgentRunEvents[OutputT]]:
        """As `Agent.run_stream_events`. Leaving the block early cancels the run, unless it has a key."""
        return self._held_run("run_stream_events", user_prompt, arguments)

    def iter(
        self, user_prompt: Prompt = None, **arguments: Any
    ) -> AbstractAsyncContextManager[AgentRun[DepsT, OutputT]]:
        """As `Agent.iter`. Leaving the block before the last node cancels the run."""
        return self._held_run("iter", user_prompt, arguments)

    async def _carry_out(self, inputs: Any) -> Any:
        arguments = _inputs.load(inputs["arguments"], self.agent.deps_type)
        if "labels" in inputs:
            arguments["deps"] = await self._deps_for(inputs["labels"])
        steps = self._steps_here(limits_cost=False)
        with self._attached(steps, inputs, arguments, is_copy="labels" not in inputs) as (_, attached):
            if "streams" not in inputs:
                return _as_json((await self.agent.run(**attached)).output)
            async with self.agent.run_stream(**attached) as stream:
                return _as_json(await stream.get_output())

    async def _deps_for(self, labels: Mapping[str, str]) -> Any:
        if self._build_deps is None:
            raise UnfitError("the run's deps were not stored, and this Durable has no `deps` function")
        try:
            deps = self._build_deps(labels)
            return await deps if inspect.isawaitable(deps) else deps
        except Exception as error:
            raise UnfitError(f"the `deps` function has raised {error!r:.200}") from error

    def _whole_run(self, prompt: Prompt, arguments: dict[str, Any]) -> FrameworkRun[AgentRunResult[OutputT]]:
        options, inputs = self._split(prompt, arguments)

        async def body() -> AgentRunResult[OutputT]:
            with self._attached(self._steps_here(limits_cost), inputs, arguments) as (_, attached):
                return await self.agent.run(**attached)

        run = self._new_run(inputs, _inputs.text_of(prompt), body, lambda one: _as_json(one.output), options)
        limits_cost = run.start.plan.limits_cost
        return run

    @asynccontextmanager
    async def _held_run(self, method: str, prompt: Prompt, arguments: dict[str, Any]) -> AsyncIterator[Any]:
        options, inputs = self._split(prompt, arguments)
        if method == "run_stream":  # It ends at the first output, where the others may go on.
            inputs["streams"] = True
        held = HeldRun(self, lambda: self._steps_here(run.start.plan.limits_cost))
        run = self._new_run(inputs, _inputs.text_of(prompt), held.body, _as_json, options)
        steps, result = await held.begin(run), None
        try:
            with self._attached(steps, inputs, arguments, method=method) as (capability, attached):
                async with getattr(self.agent, method)(**attached) as driven:
                    with held.watching(driven, arguments.get("cancellation_token")):
                        yield driven
            result = next(iter(capability.results), None) if method == "run_stream" else driven.result
        except Exception as error:
            await (held.leave() if held.is_leaving else held.fail(error))
            raise
        except BaseException:
            await held.leave()
            raise
        if result is not None:
            await held.finish(result.output)
        else:
            await (held.leave() if held.is_leaving else held.cancel())

    def _split(self, prompt: Prompt, arguments: dict[str, Any]) -> tuple[AdapterRunOptions, Record]:
        """Takes our options out of `arguments`, and gives them with the run's inputs."""
        options: Any = {
            name: arguments.pop(name) for name in AdapterRunOptions.__annotations__ if name in arguments
        }
        if unknown := arguments.keys() - _ARGUMENTS:
            raise TypeError(f"a run takes no argument {min(unknown)!r}")
        arguments["user_prompt"] = prompt
        if options.get("key") is None and here() is not None:
            # Only a replay of its caller carries it out, and gives the arguments again.
            return options, {"prompt": _inputs.text_of(prompt)}
        if self._build_deps is None:
            return options, {"arguments": _inputs.dump(arguments, self.agent.deps_type)}
        stored = _inputs.dump(arguments | {"deps": None}, None)
        return options, {"arguments": stored, "labels": dict(sorted((options.get("labels") or {}).items()))}

    def _steps_here(self, limits_cost: bool) -> RunSteps:
        return RunSteps(in_flow("Durable"), self._tools, self._price, limits_cost, self._has_approver)

    @contextmanager
    def _attached(
        self,
        steps: RunSteps,
        inputs: Record,
        arguments: dict[str, Any],
        is_copy: bool = False,
        method: str = "",
    ) -> Iterator[tuple[Steps, dict[str, Any]]]:
        """Gives our capability, and the arguments with which the agent uses it.

        `is_copy` says that the deps were loaded from the store.
        """
        returns_requests = _others.returns_requests(arguments.get("output_type") or self.agent.output_type)
        given, others = (
            arguments.get("capabilities") or (),
            _others.leaves(self.agent.effective_root_capability),
        )
        has_hooks = bool(given) or _others.may_add_tools(others) or _others.may_have_tool_hooks(others)
        if stored := stored_changes(steps.place.steps):
            every = [*others, *(one for one in given if isinstance(one, AbstractCapability))]
            handler = arguments.get("event_stream_handler") or self.agent.event_stream_handler
            has_handlers = handler is not None or _others.have_handlers(every)
            is_detached = method == "run_stream_events" or _others.have_detached_handlers(every)
            changes: AuthoredChanges = ReplayedChanges(stored, is_copy, has_hooks, has_handlers, is_detached)
        else:
            changes = AuthoredChanges(stored, is_copy, has_hooks)
        capability = Steps(steps, changes, identity.digest(json.dumps(inputs)), returns_requests)
        capabilities: list[Any] = [Outermost(capability), *given, capability] if has_hooks else [capability]
        if isinstance(changes, ReplayedChanges):
            capabilities.append(EndOfTurn(changes))
        with _effects.own_usage(arguments.get("usage")) as usage, _delegation.run_of(steps):
            yield capability, arguments | {"capabilities": capabilities, "usage": usage, "infer_name": False}
        capability.toolsets.clear()  # They refer to it.


def _as_json(output: Any) -> Any:
    return output if type(output) is str else json.loads(to_json(output, bytes_mode="base64", fallback=repr))
