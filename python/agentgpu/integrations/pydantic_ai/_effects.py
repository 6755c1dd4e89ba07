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
from pydantic_ai.usage import RunUsage
from pydantic_core import to_jsonable_python

from agentgpu._storage.records import Record
from agentgpu.integrations._authors import AuthoredChanges

_USAGE = TypeAdapter(RunUsage)
_current: ContextVar["Effects | None"] = ContextVar("agentgpu_effects", default=None)


class Effects:
    """Of one step, over all its attempts."""

    def __init__(self, ctx: RunContext[Any], changes: AuthoredChanges, has_own_context: bool) -> None:
        self.stored: list[Record] = []
        self.note: Record | None = None
        """Of the changes to the run's objects."""
        self.own = ctx
        """The context for the step's function. Its usage is a copy, which parallel steps don't add to."""
        self._ctx = ctx
        self._changes = changes
        self._has_own_context = has_own_context
        self._objects = objects_of(ctx)
        if self._objects:
            changes.leave_hooks(self._objects, ctx.tool_call_id or "")

    async def record(
        self, attempt: Callable[[], Awaitable[Any]], is_safe: bool, is_leaving: Callable[[], bool] | None
    ) -> Any:
        ctx = self._ctx
        before, messages = copy.copy(ctx.usage), len(ctx.messages)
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
                self._add_usage(self.own.usage - before)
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
                ctx.usage.incr(_USAGE.validate_python(effect["usage"]))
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

    def _add_usage(self, used: RunUsage) -> None:
        self.stored.append({"usage": json.loads(_USAGE.dump_json(used))})
        if self._has_own_context:
            self._ctx.usage.incr(used)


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
