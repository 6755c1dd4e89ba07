"""Makes steps of the requests of plain agents and of `pydantic_ai.direct` inside a durable run.

The framework has no hook for all the runs in a context. So two of its public functions are wrapped, and
outside a durable run each only calls the original.
"""

import asyncio
import dataclasses
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from pydantic_ai import Agent, RunContext, _run_context
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse, instrumented
from pydantic_core import to_json

from agentgpu._flows import identity
from agentgpu._flows.calls import Attempt, Spec, current_place
from agentgpu.integrations.pydantic_ai import _others
from agentgpu.integrations.pydantic_ai._estimates import Estimates
from agentgpu.integrations.pydantic_ai._models import StepModel, as_steps
from agentgpu.integrations.pydantic_ai._steps import RunSteps

# It is not public. Without it, what a caller runs in its own block of a stream counts for the run as well.
_block: ContextVar[Any] = getattr(_run_context, "CALLER_BLOCK_RUN_VAR", ContextVar("block", default=None))


class Caller:
    """A durable run's hooks, or one attempt of one of its tools."""

    __slots__ = ("_token", "has_returned", "is_stopped", "is_tool", "outer", "place", "steps")

    def __init__(self, steps: RunSteps, is_tool: bool) -> None:
        self.steps, self.is_tool = steps, is_tool
        self.place = (is_tool and current_place.get()) or steps.place
        self.outer = None if is_tool else find_caller()
        self.is_stopped = False
        """It was cancelled. A thread of it that goes on must make no more requests."""
        self.has_returned = False
        """A task that goes on after that may serve any run, so its requests are no longer this one's."""
        self._token = _current.set((self, None))

    def leave(self) -> None:
        self.has_returned = not self.is_stopped
        with suppress(ValueError):  # A generator is being closed in another context.
            _current.reset(self._token)

    def steps_here(self) -> RunSteps:
        """They are inside the step, if any, that the run's code is in."""
        place = current_place.get()
        place = place if place is not None and place.steps is self.place.steps else self.place
        if place.inside is None:
            return self.steps
        return dataclasses.replace(self.steps, place=place, why_stopped=None, is_leaving=None)


_current: ContextVar[tuple[Caller | None, str | None]] = ContextVar("agentgpu_caller", default=(None, None))
"""With the id of the run, if its own caller holds it in a block."""


def enter_step(steps: RunSteps) -> Caller:
    return Caller(steps, is_tool=True)


@contextmanager
def run_of(steps: RunSteps) -> Iterator[None]:
    caller = Caller(steps, is_tool=False)
    try:
        yield
    finally:
        caller.leave()


def note_block(ctx: RunContext[Any]) -> None:
    """From `before_run`, whose variables the framework restores if one task drives several runs."""
    _current.set((_current.get()[0], ctx.run_id))


def find_caller() -> Caller | None:
    caller, run_id = _current.get()
    if caller is not None and run_id is not None and getattr(_block.get(), "run_id", None) == run_id:
        caller = caller.outer
    return None if caller is None or caller.has_returned else caller


class ModelSteps(AbstractCapability[Any]):
    """What the capabilities of a durable run and of a plain agent inside it have in common."""

    def __init__(self) -> None:
        self._estimates = Estimates()
        self._is_retried = True

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    async def before_run(self, ctx: RunContext[Any]) -> None:
        others = [one for one in _others.leaves(ctx.root_capability) if one is not self]
        _others.check(others)
        self._is_retried = not _others.retry_models(others)


class _Rounds:
    """The flow sees a plain agent's calls but not their results, so it would take progress for a loop."""

    def __init__(self) -> None:
        self._name = uuid.uuid4().hex
        self._results: dict[str, str] = {}

    def conversation(self, messages: Sequence[ModelMessage]) -> str:
        """A new one whenever a repeated call has had another result."""
        results: dict[str, Any] = {}
        for message in reversed(messages):
            if isinstance(message, ModelResponse):
                for call in message.tool_calls:
                    asked = _text_digest([call.tool_name, call.args])
                    got = _text_digest(results.get(call.tool_call_id))
                    if self._results.get(asked, got) != got:
                        self._name = uuid.uuid4().hex
                    self._results[asked] = got
                break
            for part in message.parts:
                results[getattr(part, "tool_call_id", "")] = getattr(part, "content", None)
        return self._name


class _Delegate(ModelSteps):
    def __init__(self, caller: Caller) -> None:
        super().__init__()
        self._caller, self._rounds = caller, _Rounds()

    def get_wrapper_model(self, model: Model) -> Model | None:
        if self._caller.has_returned:
            return None
        return as_steps(
            model,
            lambda one: _DelegateModel(one, self._caller, self._rounds, self._estimates, self._is_retried),
        )


class _DelegateModel(StepModel):
    """A request that its caller's return cuts short is sent again, as one outside the run."""

    def __init__(
        self, wrapped: Model, caller: Caller, rounds: _Rounds, estimates: Estimates, is_retried: bool
    ) -> None:
        super().__init__(wrapped, caller.steps_here(), estimates, is_retried)
        self._caller, self._rounds = caller, rounds

    async def request(self, *given: Any, **named: Any) -> ModelResponse:
        with self._unless_returned():
            return await super().request(*given, **named)
        return await self.wrapped.request(*given, **named)

    @asynccontextmanager
    async def request_stream(self, *given: Any, **named: Any) -> AsyncGenerator[StreamedResponse]:
        async with AsyncExitStack() as stack:
            stream = None
            with self._unless_returned():
                stream = await stack.enter_async_context(super().request_stream(*given, **named))
            yield stream or await stack.enter_async_context(self.wrapped.request_stream(*given, **named))

    @contextmanager
    def _unless_returned(self) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not self._caller.has_returned or task is None or task.cancelling():
                raise

    def _spec(
        self,
        request: Callable[[Attempt], Awaitable[ModelResponse]],
        messages: Sequence[ModelMessage],
        parameters: ModelRequestParameters,
        position: str = "",
    ) -> Spec:
        """Such agents run in any order, and their tools run again. So a reply is found by its request."""
        if (loop := asyncio.get_running_loop()) is not self._steps.place.steps.loop:
            request = partial(_on_loop, loop, request)
        position += _digest(self.model_name, messages, parameters)
        spec = super()._spec(request, messages, parameters, position)
        spec.conversation = self._rounds.conversation(messages)
        return spec


async def _on_loop(
    loop: asyncio.AbstractEventLoop, request: Callable[[Attempt], Awaitable[ModelResponse]], attempt: Attempt
) -> ModelResponse:
    """A plain tool has a loop of its own, to which its client and its stream belong."""

    async def send() -> ModelResponse:
        return await request(attempt)

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(send(), loop))


def _digest(model: str, messages: Sequence[ModelMessage], parameters: ModelRequestParameters) -> str:
    """Without the times and the ids, which differ in a replay."""
    said = [
        [getattr(one, "instructions", None)]
        + [[getattr(part, name, None) for name in ("part_kind", "content", "args")] for part in one.parts]
        for one in messages
    ]
    tools = [one.name for one in (*parameters.function_tools, *parameters.output_tools)]
    instructions = [one.content for one in parameters.instruction_parts or ()]
    text = to_json([said, tools, instructions], bytes_mode="base64", fallback=repr)
    return identity.digest(model, text.decode())


def _text_digest(value: Any) -> str:
    return identity.digest(to_json(value, bytes_mode="base64", fallback=repr).decode())


@cache
def install() -> None:
    usual_iter, usual_instrument = Agent.iter, instrumented.instrument_model

    @wraps(usual_iter)
    def iterate(*given: Any, **named: Any) -> Any:
        """Every way to run an agent comes here."""
        if _current.get()[0] is None:
            return usual_iter(*given, **named)
        capabilities = named.get("capabilities") or ()
        if any(isinstance(one, ModelSteps) for one in capabilities):
            return usual_iter(*given, **named)
        if (caller := find_caller()) is not None:
            named["capabilities"] = [*capabilities, _Delegate(caller)]
        return _called_by(caller, usual_iter(*given, **named))

    @wraps(usual_instrument)
    def instrument_model(model: Model, *given: Any, **named: Any) -> Model:
        """Every direct request comes here."""
        if (caller := find_caller()) is not None:
            model = _Delegate(caller).get_wrapper_model(model) or model
        return usual_instrument(model, *given, **named)

    Agent.iter = iterate  # type: ignore[method-assign]
    instrumented.instrument_model = instrument_model


@asynccontextmanager
async def _called_by(caller: Caller | None, run: Any) -> AsyncIterator[Any]:
    """So are the agents that this one runs."""
    before = _current.get()
    _current.set((caller, None))
    try:
        async with run as driven:
            yield driven
    finally:
        _current.set(before)
