"""Calls of tools and of output functions as steps, and their approvals."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext, ToolApproved, ToolDenied
from pydantic_ai.exceptions import (
    AgentRunError,
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    SkipToolExecution,
    ToolFailed,
    ToolRetryError,
    UserError,
)
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_ai.usage import RunUsage
from pydantic_core import to_jsonable_python

from agentgpu._flows.calls import Attempt, Spec
from agentgpu._storage.records import Record
from agentgpu.errors import DeniedError, InvalidError, StepError, ToolError
from agentgpu.integrations import _changes
from agentgpu.integrations._authors import AuthoredChanges
from agentgpu.integrations._steps import tool_spec
from agentgpu.integrations.pydantic_ai import _delegation, _values
from agentgpu.integrations.pydantic_ai._effects import Effects
from agentgpu.integrations.pydantic_ai._steps import CONVERSATION, RunSteps
from agentgpu.tools import ToolOptions

# These are meant for the framework, and another attempt would only raise them again.
_SIGNALS = (
    ModelRetry, ToolFailed, ApprovalRequired, CallDeferred, ValidationError, SkipToolExecution,
    ToolRetryError, AgentRunError, UserError, InvalidError,
)  # fmt: skip
_EFFECTS = "_agentgpu_effects"
"""In a step's result, or as an attribute of its exception."""


class ToolCalls:
    """Those of one run."""

    def __init__(self, steps: RunSteps, changes: AuthoredChanges) -> None:
        self._steps = steps
        self.changes = changes
        self._approved: set[tuple[int, str]] = set()
        self._added: list[RunUsage] = []

    async def call(
        self, toolset: Any, name: str, arguments: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        call_id, schema = ctx.tool_call_id or "", tool.tool_def.parameters_json_schema
        options = self._steps.tools.get(name, {})
        if (ctx.run_step, call_id) in self._approved:
            options = {**options, "needs_approval": False}
        effects = Effects(ctx, self.changes, self._added, has_own_context=True)

        async def run(attempt: Attempt) -> Any:
            edited = (
                await _edited(arguments, attempt.edits, effects.own, tool) if attempt.edits else arguments
            )
            return await toolset.call_tool(name, edited, effects.own, tool)

        spec = tool_spec(CONVERSATION, name, call_id, _by_name(arguments, schema), options, run)
        spec.dump, spec.load, spec.schema = _values.dump_tool_result, _values.load_tool_result, lambda: schema
        try:
            return await self._take(spec, effects, options)
        except StepError as error:
            if error.step != name:
                raise
            if isinstance(error, DeniedError):
                return ToolDenied(error.text)
            raise ToolFailed(error.text) from error

    async def call_output_function(
        self,
        ctx: RunContext[Any],
        context: OutputContext,
        output: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> Any:
        name = context.function_name or "output function"
        options = self._steps.tools.get(name, {})

        async def run(attempt: Attempt) -> Any:
            if attempt.edits:
                raise ModelRetry(f"The user wants these arguments instead: {json.dumps(dict(attempt.edits))}")
            return await handler(output)

        call_id = context.tool_call.tool_call_id if context.tool_call else ""
        arguments = output if isinstance(output, dict) else {"output": output}
        spec = tool_spec(CONVERSATION, name, call_id, arguments, options, run)
        spec.dump, spec.load = lambda value: _values.dump(f"the result of {name!r}", value), _values.load
        effects = Effects(ctx, self.changes, self._added, has_own_context=False)
        try:
            return await self._take(spec, effects, options)
        except StepError as error:
            if error.step != name:
                raise
            raise ModelRetry(error.text) from error

    async def ask(
        self, ctx: RunContext[Any], call: ToolCallPart, shown: Mapping[str, Any]
    ) -> ToolApproved | ToolDenied:
        """For a call that the framework has deferred. No hook may take it as approved before it is."""

        async def edits(attempt: Attempt) -> dict[str, Any]:
            return dict(attempt.edits)

        options: ToolOptions = {"needs_approval": True, "safe_to_repeat": True}
        if timeout := self._steps.tools.get(call.tool_name, {}).get("approval_timeout"):
            options["approval_timeout"] = timeout
        tool = ctx.tools.get(call.tool_name)
        schema = tool.parameters_json_schema if tool else {}
        call_id = f"{call.tool_call_id} approval"
        spec = tool_spec(CONVERSATION, call.tool_name, call_id, _by_name(shown, schema), options, edits)
        spec.schema = lambda: schema
        try:
            edited = await self._steps.take(spec)
        except DeniedError as error:
            return ToolDenied(error.text)
        self._approved.add((ctx.run_step, call.tool_call_id))
        return ToolApproved(override_args=call.args_as_dict() | edited if edited else None)

    async def _take(self, spec: Spec, effects: Effects, options: ToolOptions) -> Any:
        """In the process that ran the step, the framework gets the function's own value."""
        run, dump, load = spec.call, spec.dump, spec.load
        assert run is not None
        live: list[Any] = []
        raised: list[BaseException] = []

        async def call(attempt: Attempt) -> Any:
            caller, is_safe = _delegation.enter_step(self._steps), bool(options.get("safe_to_repeat"))
            try:
                return await effects.record(partial(run, attempt), is_safe, self._steps.is_leaving)
            except asyncio.CancelledError:
                caller.is_stopped = True
                raise
            except Exception as error:
                raised.append(error)
                _prepare_to_store(error, effects)
                raise
            finally:
                caller.leave()

        def dump_with_effects(value: Any) -> Record:
            live.append(value)
            record = dump(value)
            if effects.stored or effects.note:
                record |= {name: one for name, one in _fields_of(effects).items() if one}
            return record

        spec.call, spec.dump, spec.load, spec.translate = call, dump_with_effects, _same, _translate
        try:
            record = await self._steps.take(spec)
        except Exception as error:
            if not raised:
                await effects.replay(getattr(error, _EFFECTS, []))
            await effects.settle(getattr(error, _changes.FIELD, None))
            raise
        if not live:
            await effects.replay(record.get(_EFFECTS, []))
        self.changes.confirm(record.get(_changes.FIELD))
        await effects.settle(record.get(_changes.FIELD))
        return live[-1] if live else load(record)


@dataclass
class StepToolset(WrapperToolset[Any]):
    calls: ToolCalls
    inner: "StepToolset | None" = None
    """If given, this one is for the tools that other wrappers have added around that one."""
    names: set[str] = field(default_factory=set)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.names.update(tools)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if self.inner is not None and (name in self.inner.names or tool.tool_def.tool_kind in _OWN_KINDS):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        return await self.calls.call(self.wrapped, name, tool_args, ctx, tool)


_OWN_KINDS: Collection[str] = ("capability-load", "tool-search")
"""The framework's own tools only change the run, so a replay calls them again."""


def _same(record: Record) -> Record:
    return record


def _translate(error: BaseException) -> BaseException:
    return ToolError() if isinstance(error, _SIGNALS) else error


def _prepare_to_store(error: Exception, effects: Effects) -> None:
    """A stored exception keeps only the attributes that are JSON."""
    if isinstance(error, ApprovalRequired | CallDeferred):
        error.metadata = to_jsonable_python(error.metadata)
    _changes.attach(error, _fields_of(effects))


def _fields_of(effects: Effects) -> Record:
    return {_EFFECTS: effects.stored, _changes.FIELD: effects.note}


def _by_name(arguments: Mapping[str, Any], schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """As in the schema. That of a tool with one parameter, which is an object, has the object's fields."""
    if len(arguments) != 1 or arguments.keys() <= schema.get("properties", {}).keys():
        return arguments
    fields = to_jsonable_python(next(iter(arguments.values())), fallback=repr)
    return fields if isinstance(fields, dict) and "properties" in schema else arguments


async def _edited(
    arguments: dict[str, Any], edits: Mapping[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
) -> dict[str, Any]:
    named = _by_name(arguments, tool.tool_def.parameters_json_schema)
    text = json.dumps(to_jsonable_python(named) | dict(edits))
    edited: dict[str, Any] = tool.args_validator.validate_json(text, context=ctx.validation_context)
    if named is arguments:  # A validator must not convert the others a second time.
        edited |= {name: one for name, one in arguments.items() if name not in edits}
    if tool.args_validator_func and inspect.isawaitable(checked := tool.args_validator_func(ctx, **edited)):
        await checked
    return edited
