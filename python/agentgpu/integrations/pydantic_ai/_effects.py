"""What a step does to its run besides returning a value. It is stored with the result, and replayed."""

import copy
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai.capabilities import CapabilityState
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest, ModelResponse
from pydantic_ai.usage import RequestUsage, RunUsage
from pydantic_core import to_jsonable_python

from agentgpu._spend import Metered, Spend, current_invocation
from agentgpu._storage.records import Record
from agentgpu.integrations._authors import AuthoredChanges
from agentgpu.integrations.pydantic_ai._handlers import ReplayedChanges

_USAGE = TypeAdapter(RunUsage)
_current: ContextVar["Effects | None"] = ContextVar("agentgpu_effects", default=None)


class Effects:
    """Of one step, over all its attempts."""

    def __init__(
        self, ctx: RunContext[Any], changes: AuthoredChanges, added: list[RunUsage], has_own_context: bool
    ) -> None:
        """`added` has what the run's steps have added to its usage."""
        self.stored: list[Record] = []
        self.note: Record | None = None
        """Of the changes to the run's objects."""
        self.own = ctx
        """The context for the step's function. Its usage is a copy, which parallel steps don't add to."""
        self._ctx = ctx
        self._changes = changes
        self._has_own_context = has_own_context
        self._added, self._outer = added, _current.get()
        self._counted: list[RunUsage | RequestUsage] = []
        """Of the steps inside this attempt, which have paid for themselves."""
        self._objects = objects_of(ctx)
        if isinstance(changes, ReplayedChanges):
            changes.watch(ctx, self._objects)
        if self._objects:
            changes.leave_hooks(self._objects, ctx.tool_call_id or "")

    async def record(
        self, attempt: Callable[[], Awaitable[Any]], is_safe: bool, is_leaving: Callable[[], bool] | None
    ) -> Any:
        ctx = self._ctx
        before, messages = copy.copy(ctx.usage), len(ctx.messages)
        self._counted, added = [], len(self._added)
        if self._has_own_context:
            self.own = object.__new__(_StepContext)
            vars(self.own).update(vars(ctx), usage=copy.copy(before))
        token = _current.set(self)
        try:
            if self._objects:
                call = ctx.tool_call_id or ""
                value = await self._changes.run_step(
                    attempt, self._objects, ctx.run_step, call, is_safe, self._keep
                )
            else:
                value = await attempt()
        finally:
            _current.reset(token)
            if vars(self.own.usage) != vars(before):
                used = self.own.usage - before
                for other in () if self._has_own_context else self._added[added:]:
                    used -= other
                await self._add_usage(used)
        # The framework adds a message itself as its caller leaves.
        if len(ctx.messages) != messages and not (is_leaving and is_leaving()):
            raise UserError("a replay would miss a tool's change to `ctx.messages`; use `ctx.enqueue`")
        return value

    async def settle(self, note: Record | None) -> None:
        """The step has its result, new or stored, and the framework's hooks come next."""
        if self._objects:
            self._changes.note_turn(self._ctx.run_step)
            await self._changes.replay(self._objects, note)
            await self._changes.enter_hooks(self._objects, self._ctx.run_step, self._ctx.tool_call_id or "")

    async def replay(self, stored: list[Record]) -> None:
        ctx = self._ctx
        for effect in stored:
            if "usage" in effect:
                ctx.usage.incr(used := _USAGE.validate_python(effect["usage"]))
                self._note_added(used)
            elif "messages" in effect:
                messages = ModelMessagesTypeAdapter.validate_json(effect["messages"])
                content: Any = messages if effect["is_whole"] else messages[0].parts
                ctx.enqueue(*content, **effect["named"])
            elif effect["method"] == "submit_output":
                await ctx.submit_output(*effect["given"])
            else:
                getattr(ctx, effect["method"])(*effect["given"], **effect["named"])

    def _keep(self, note: Record | None) -> None:
        self.note = note

    async def _add_usage(self, used: RunUsage) -> None:
        self.stored.append({"usage": json.loads(_USAGE.dump_json(used))})
        if self._has_own_context:
            self._ctx.usage.incr(used)
        self._note_added(used)
        if (unpaid := _unpaid(used, self._counted)) is not None:
            async with Metered(unpaid):
                pass

    def _note_added(self, used: RunUsage) -> None:
        self._added.append(used)
        if self._outer is not None:
            self._outer._counted.append(used)


def is_in_step() -> bool:
    return _current.get() is not None


def note_request(response: ModelResponse) -> None:
    """It has been counted, so the tool that it is in must not pay for it again."""
    if (effects := _current.get()) is not None:
        effects._counted.append(response.usage)


def _unpaid(used: RunUsage, counted: list[RunUsage | RequestUsage]) -> Spend | None:
    """What a tool has added to its usage by hand, as for a provider's own client."""
    steps = sum(counted, RunUsage())
    ours = invocation.spent if (invocation := current_invocation.get()) else Spend()
    # Both have a `Durable` that the tool has run.
    input_tokens = max(used.input_tokens - max(steps.input_tokens, ours.input_tokens), 0)
    output_tokens = max(used.output_tokens - max(steps.output_tokens, ours.output_tokens), 0)
    cost = max(float((used.cost or 0) - (steps.cost or 0)), 0.0)
    if not (input_tokens or output_tokens or (cost and not counted and not ours.cost)):
        return None
    return Spend(input_tokens, output_tokens, cost, unpriced="" if cost else "whose usage a tool has added")


@contextmanager
def own_usage(usage: RunUsage | None) -> Iterator[RunUsage | None]:
    """Gives a copy to a run inside a step, so that its own steps don't store what a parallel run has used."""
    effects = _current.get()
    if effects is None or usage is None or usage is not effects.own.usage:
        yield usage
        return
    before, own = copy.copy(usage), copy.copy(usage)
    try:
        yield own
    finally:
        usage.incr(own - before)


def objects_of(ctx: RunContext[Any]) -> dict[str, Any]:
    objects = {"deps": ctx.deps, "metadata": ctx.metadata}
    for capability in ctx.capabilities.values():
        for name in _states(type(capability)):
            if not capability.defer_loading or capability.id in ctx.active_capability_ids:
                label = capability.id or type(capability).__name__
                objects[f"{label}.{name}"] = getattr(capability, name)(ctx)
    return {name: one for name, one in objects.items() if one is not None}


@lru_cache(256)
def _states(kind: type) -> list[str]:
    if kind.__module__.startswith("pydantic_ai."):  # Only their hooks have state.
        return []
    members = {name: one for base in kind.__mro__ for name, one in vars(base).items()}
    return [name for name, one in members.items() if isinstance(one, CapabilityState)]


def _store(effect: Record) -> None:
    if (effects := _current.get()) is not None:
        effects.stored.append(effect)


def _store_call(method: str, *given: Any, **named: Any) -> None:
    _store({"method": method, "given": to_jsonable_python(given), "named": named})


def _id_of(capability: Any) -> str:
    if not isinstance(name := getattr(capability, "id", capability), str):
        raise UserError("a replay could not find this capability again; give it an `id`")
    return name


class _StepContext(RunContext[Any]):
    """It notes the calls that change the run. A class of its own survives the copies that toolsets make."""

    def enqueue(self, *content: Any, **named: Any) -> str | None:
        enqueue_id = super().enqueue(*content, **named)
        if all(isinstance(one, str) for one in content):
            _store_call("enqueue", *content, **named)
        else:
            for pending in (one for one in self.pending_messages or () if one.enqueue_id == enqueue_id):
                messages = ModelMessagesTypeAdapter.dump_json(pending.messages).decode()
                is_whole = any(isinstance(one, ModelRequest | ModelResponse) for one in content)
                _store({"messages": messages, "is_whole": is_whole, "named": named})
        return enqueue_id

    def load_capability(self, capability: Any) -> bool:
        name, is_loaded = _id_of(capability), super().load_capability(capability)
        _store_call("load_capability", name)
        return is_loaded

    def unload_capability(self, capability: Any, **named: Any) -> bool:
        name, is_unloaded = _id_of(capability), super().unload_capability(capability, **named)
        _store_call("unload_capability", name, **named)
        return is_unloaded

    def request_compaction(self, *, capability: Any = None, **named: Any) -> None:
        if capability is not None:
            raise UserError("a replay of a tool can't repeat `request_compaction` with a `capability`")
        super().request_compaction(**named)
        _store_call("request_compaction", **named)

    async def submit_output(self, tool_name: str, args: dict[str, Any]) -> None:
        await super().submit_output(tool_name, args)
        _store_call("submit_output", tool_name, args)

    def dequeue(self, enqueue_id: str) -> bool:
        raise UserError("a replay of a tool can't repeat `dequeue`, since ids differ; call it from a hook")

    def set_enqueue_priority(self, enqueue_id: str, priority: Any) -> bool:
        raise UserError(
            "a replay of a tool can't repeat `set_enqueue_priority`, since ids differ; call it from a hook"
        )
