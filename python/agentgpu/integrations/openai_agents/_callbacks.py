"""Makes steps of the user's callbacks, so that a replay has their changes to the context exactly once.

Nothing tells whose a change is. One that a callback makes while a step runs is stored with that step, so a
replay must not make it again by calling the callback.
"""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from agentgpu._flows.rerun import Rerun
from agentgpu.errors import ChangedFlowError
from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep, dump_outcome, load_outcome
from agentgpu.integrations.openai_agents._scope import Scope, current_scope
from agentgpu.tools import ToolOptions

UNTIMED: ToolOptions = {"safe_to_repeat": True, "timeout": None}
"""The SDK gives a callback no time limit."""


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def once(
    name: str,
    about: str,
    call: Callable[[], Any],
    split: Callable[[Any], Sequence[Any]] = lambda value: [value],
    join: Callable[..., Any] = lambda value: value,
) -> Any:
    """A replay gets `join(*split(value))`, in which a part that can't be stored is its text."""
    scope = current_scope()
    inner, fresh = scope.child(name, about), []

    async def invoke(_: Mapping[str, Any]) -> Outcome:
        with inner.anew().entered():
            fresh.append(await resolved(call()))
        return Outcome(json.dumps([dump_outcome(Outcome(part, {})) for part in split(fresh[-1])]), {})

    try:
        stored = await ToolStep(scope, name, about, {}, UNTIMED, invoke, scope.context).as_callback().run()
    except ChangedFlowError:
        if not isinstance(scope.run.steps, Rerun):
            raise
        return await resolved(call())  # The run had ended before the agent gained this callback.
    return fresh[-1] if fresh else join(*(load_outcome(part).value for part in json.loads(stored.value)))


async def once_if(is_needed: bool, name: str, about: str, call: Callable[[], Any], *forms: Any) -> Any:
    return await (once(name, about, call, *forms) if is_needed else resolved(call()))


def durable_switch(is_enabled: Any, name: str) -> Any:
    """For the `is_enabled` of a tool or a handoff."""

    async def decide(context: Any, agent: Any) -> Any:
        call = partial(is_enabled, context, agent)
        return await once_if(
            current_scope().shares_context, "is_enabled", name, call, lambda one: [bool(one)]
        )

    return decide if callable(is_enabled) else is_enabled


def durable_extractor(extractor: Any) -> Any:
    """For the `custom_data_extractor` of a tool."""

    async def extract(about: Any) -> Any:
        has_context, call_id = current_scope().context is not None, about.raw_item.get("call_id", "")
        return await once_if(has_context, "custom_data_extractor", call_id, partial(extractor, about))

    return extractor and extract


class OpenStep:
    """A step around code that the SDK calls, or whose value can't be stored. It runs in the caller's task."""

    def __init__(self, make: Callable[[Callable[[Mapping[str, Any]], Awaitable[Outcome]]], ToolStep]) -> None:
        self._make = make
        self._task: asyncio.Task[Outcome] | None = None
        # The step's attempt may be on another thread's loop.
        self._has_begun: Future[None] = Future()
        self._outcome: Future[Outcome] = Future()

    async def begin(self) -> bool:
        """False if its result is stored. The context then has the changes already."""
        if self._task is None:
            self._task = asyncio.ensure_future(self._make(self._invoke).run())
        either: list[asyncio.Future[Any]] = [self._task, asyncio.wrap_future(self._has_begun)]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return self._has_begun.done()

    async def end(self, outcome: Outcome) -> Outcome:
        """Gives the stored outcome, if there is one."""
        self._outcome.set_result(outcome)
        return await (self._task or self._make(self._invoke).run())

    async def fail(self, error: Exception) -> None:
        """Stores the changes, if it has begun and not ended."""
        if self._has_begun.done() and not self._outcome.done():
            self._outcome.set_exception(error)
            assert self._task is not None
            await asyncio.wait([self._task])

    def cancel(self) -> None:
        """Unless it has ended."""
        if self._task is not None and not self._task.cancel() and not self._task.cancelled():
            self._task.exception()

    async def _invoke(self, _: Mapping[str, Any]) -> Outcome:
        if not self._has_begun.done():
            self._has_begun.set_result(None)
        return await asyncio.shield(asyncio.wrap_future(self._outcome))


@asynccontextmanager
async def recorded(scope: Scope, name: str, about: str) -> AsyncIterator[bool]:
    """For a callback that must run again. Gives False if its changes are stored: it then needs a copy."""
    step = OpenStep(
        lambda invoke: ToolStep(scope, name, about, {}, UNTIMED, invoke, scope.context).as_callback()
    )
    try:
        yield await step.begin()
        await step.end(Outcome("", {}))
    except Exception as error:
        await step.fail(error)
        raise
    finally:
        step.cancel()
