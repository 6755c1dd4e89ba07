"""Makes each call of a `FunctionTool` a step. The SDK's MCP tools and agent tools are of that class too."""

import copy
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import agents.tool as sdk
from agents import FunctionTool, ToolErrorFormatterArgs
from agents.tool_context import ToolContext

from agentgpu.errors import DeniedError, StepError
from agentgpu.integrations.openai_agents import _responses
from agentgpu.integrations.openai_agents._approvals import ask_if, judged_arguments, needs_approval
from agentgpu.integrations.openai_agents._callbacks import (
    UNTIMED,
    OpenStep,
    durable_extractor,
    durable_switch,
    resolved,
)
from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep
from agentgpu.integrations.openai_agents._copies import copy_of
from agentgpu.integrations.openai_agents._guardrails import durable_guardrails, refusal_of
from agentgpu.integrations.openai_agents._hooks import ASKS, call_of, run_held
from agentgpu.integrations.openai_agents._scope import Scope, current_scope
from agentgpu.tools import ToolOptions

_APPROVAL_OPTIONS = "needs_approval", "approval_timeout"


def durable_function_tool(tool: FunctionTool) -> FunctionTool:
    if isinstance(getattr(tool.on_invoke_tool, "__self__", None), _Invoker):
        return tool
    outer = copy.copy(tool)
    # The step asks, and its wait for an answer must not count as the tool's time.
    outer.on_invoke_tool, outer.needs_approval, outer.timeout_seconds = _Invoker(tool).invoke, False, None
    setattr(outer, ASKS, bool(tool.needs_approval))
    outer.tool_input_guardrails = durable_guardrails(tool.tool_input_guardrails)
    outer.tool_output_guardrails = durable_guardrails(tool.tool_output_guardrails)
    outer.is_enabled = durable_switch(tool.is_enabled, tool.qualified_name)
    outer.custom_data_extractor = durable_extractor(tool.custom_data_extractor)
    return outer


def is_agent_tool(tool: object) -> bool:
    return _origin(tool) is sdk.ToolOriginType.AGENT_AS_TOOL


class _Invoker:
    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool
        self._raising: FunctionTool | None = None
        self._sees_context: bool | None = None

    async def invoke(self, context: Any, text: str) -> Any:
        scope, tool = current_scope(), self._tool
        options = scope.run.options_of(tool)
        try:
            if is_agent_tool(tool):
                outcome = await self._run_agent(scope, context, text, options)
            else:
                outcome = await self._run_function(scope, context, text, options)
        except StepError as error:
            if error.step != tool.name:
                raise
            if isinstance(error, DeniedError):
                scope.denied.add(call_of(tool, context))
            outcome = Outcome(await _explained(context, error), {}, is_failure=True)
        _edit(context, text, outcome.edits)  # For the output guardrails and hooks of a replay.
        if tool.output_json_schema is not None:
            if outcome.is_failure:
                await _exempt_from_schema(context)
            return outcome.value
        is_for_model = getattr(context.agent, "tool_use_behavior", None) == "run_llm_again"
        return outcome.with_edits() if is_for_model and _is_shown_as_text(outcome.value) else outcome.value

    async def _run_function(self, scope: Scope, context: Any, text: str, options: ToolOptions) -> Outcome:
        if self._tool.timeout_seconds is not None:
            options = {"timeout": None, **options}
        inner = scope.child(self._tool.name, context.tool_call_id)
        hooks = scope.held_hooks.pop(call_of(self._tool, context), [])

        async def invoke(edits: Mapping[str, Any]) -> Outcome:
            with inner.anew().entered():
                return await self._start(context, text, edits, hooks) or await self._call(context, edits)

        seen = context.context if hooks or self._may_see_context() else None
        return await (await self._step(scope, context, text, options, invoke, seen)).run()

    async def _run_agent(self, scope: Scope, context: Any, text: str, options: ToolOptions) -> Outcome:
        """It is no step itself, so a crash loses none of the agent's own. One asks first, and one reports."""
        tool, call_id = self._tool, context.tool_call_id
        inner = scope.child(tool.name, call_id, has_one_child=True)
        approved = await self._approve_agent(scope, context, text, options)
        edits = approved.edits
        _edit(context, text, edits)
        reported: ToolOptions = {**UNTIMED, "polling": options.get("polling", False)}
        step = partial(ToolStep, scope, tool.name, call_id, _arguments(text), reported)
        report = OpenStep(lambda invoke: step(invoke, context.context).without_retries())

        async def hear_result(result: Any) -> None:
            """A `custom_output_extractor` comes next. The wrapper is the agent's own."""
            if context.context is not None and not await report.begin():
                result.context_wrapper.context = copy_of(context.context)

        inner.on_result = hear_result
        try:
            if approved.is_failure:
                return await report.end(approved)
            with inner.entered():
                value, error = await self._invoke(context)
            if error is not None and await report.begin():
                value = await self._message_of(context, error)
            return await report.end(Outcome(value, edits))
        except Exception as error:
            await report.fail(error)
            raise
        finally:
            report.cancel()

    async def _approve_agent(self, scope: Scope, context: Any, text: str, options: ToolOptions) -> Outcome:
        if not (self._tool.needs_approval or options.get("needs_approval")):
            return Outcome("", {})
        inner = scope.child(self._tool.name, context.tool_call_id, "approval")
        hooks = scope.held_hooks.pop(call_of(self._tool, context), [])

        async def invoke(edits: Mapping[str, Any]) -> Outcome:
            with inner.anew().entered():
                return await self._start(context, text, edits, hooks) or Outcome("", edits)

        own: Any = {name: one for name, one in options.items() if name in _APPROVAL_OPTIONS}
        seen = context.context if hooks or self._tool.tool_input_guardrails else None
        step = await self._step(scope, context, text, own | {"safe_to_repeat": True}, invoke, seen)
        step.spec.identity += " approval"
        return await step.as_callback().run()

    async def _start(
        self, context: Any, text: str, edits: Mapping[str, Any], hooks: list[Any]
    ) -> Outcome | None:
        """Of a call that has its approval. Gives an outcome if an input guardrail refuses the edits."""
        _edit(context, text, edits)
        if edits and (message := await refusal_of(self._tool.tool_input_guardrails, context)) is not None:
            return Outcome(message, edits, is_failure=True)
        await run_held(hooks)
        return None

    async def _step(
        self, scope: Scope, context: Any, text: str, options: ToolOptions, *rest: Any
    ) -> ToolStep:
        tool, arguments = self._tool, _arguments(text)
        own = options.get("needs_approval")
        if tool.needs_approval is True:
            options = {**options, "needs_approval": True}
        step = ToolStep(scope, tool.name, context.tool_call_id, arguments, options, *rest)
        if not step.spec.settings.get("needs_approval") and (own or tool.needs_approval):
            decide = partial(self._needs_approval, context, text, options)
            await ask_if(step, decide, arguments, sees_context=callable(tool.needs_approval))
        step.spec.schema = lambda: tool.params_json_schema
        return step

    async def _needs_approval(self, context: Any, text: str, options: ToolOptions) -> bool:
        if (judged := await judged_arguments(self._tool, text)) is None:
            return True
        asked = context, judged, context.tool_call_id
        return await needs_approval(self._tool.needs_approval, asked, options, judged)

    async def _call(self, context: Any, edits: Mapping[str, Any]) -> Outcome:
        value, error = await self._invoke(context)
        if error is not None:
            return Outcome(await self._message_of(context, error), edits, error, is_failure=True)
        # The SDK's text for its own timeout can't be told from a value.
        return Outcome(value, edits, is_failure=self._tool.timeout_seconds is not None and type(value) is str)

    async def _invoke(self, context: Any) -> tuple[Any, Exception | None]:
        """The SDK turns a tool's exception into a text. The daemon must hear of it, to decide on a retry."""
        if self._raising is None:
            self._raising = sdk.set_function_tool_failure_error_function(copy.copy(self._tool), _pass_up)
        text = context.tool_arguments
        try:
            return await sdk.invoke_function_tool(
                function_tool=self._raising, context=context, arguments=text
            ), None
        except _HandledError as handled:
            return None, handled.args[0]

    async def _message_of(self, context: Any, error: Exception) -> str:
        message = await sdk.maybe_invoke_function_tool_failure_error_function(
            function_tool=self._tool, context=context, error=error
        )
        if message is None:
            raise error
        return message

    def _may_see_context(self) -> bool:
        """If not, nothing is spent on looking for changes."""
        if self._sees_context is None:
            tool, self._sees_context = self._tool, True
            on_failure = sdk.resolve_function_tool_failure_error_function(tool)
            is_usual = on_failure in (None, sdk.default_tool_error_function)
            if is_usual and not (tool.timeout_error_function or tool.tool_input_guardrails):
                with suppress(AttributeError, TypeError, ValueError):
                    first = next(iter(inspect.signature(tool.__wrapped__).parameters), None)
                    self._sees_context = first not in (None, *tool.params_json_schema.get("properties", ()))
        return self._sees_context


class _HandledError(Exception):
    """Its argument is one that the SDK would have given to the tool's `failure_error_function`."""


def _pass_up(context: object, error: Exception) -> str:
    raise _HandledError(error)


def _origin(tool: object) -> object:
    origin = sdk.get_function_tool_origin(tool) if isinstance(tool, FunctionTool) else None
    return origin and origin.type


def _arguments(text: str) -> dict[str, Any]:
    arguments = _responses.parse(text)
    return {"unreadable": text} if arguments is None else arguments


def _edit(context: Any, text: str, edits: Mapping[str, Any]) -> None:
    context.tool_arguments = json.dumps((_responses.parse(text) or {}) | dict(edits)) if edits else text


def _is_shown_as_text(value: object) -> bool:
    """Unlike an image or a file."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    is_typed = isinstance(first, dict) and first.get("type") in ("text", "image", "file")
    return not is_typed and not isinstance(first, sdk.ValidToolOutputPydanticModels)


async def _explained(context: Any, error: StepError) -> str:
    formatter = context.run_config and context.run_config.tool_error_formatter
    if formatter is None or not isinstance(error, DeniedError):
        return error.text
    asked = ToolErrorFormatterArgs(
        "approval_rejected",
        "function",
        context.qualified_tool_name,
        context.tool_call_id,
        error.text,
        context,
    )
    message = await resolved(formatter(asked))
    return message if isinstance(message, str) else error.text


async def _exempt_from_schema(context: ToolContext[Any]) -> None:
    """The SDK checks a tool's text against its output schema, unless its default error handler has run."""
    config, context.run_config = context.run_config, None
    try:
        await sdk.maybe_invoke_function_tool_failure_error_function(
            function_tool=_WITH_DEFAULT_HANDLER, context=context, error=Exception()
        )
    finally:
        context.run_config = config


_WITH_DEFAULT_HANDLER = FunctionTool("unused", "", {}, lambda *_: resolved(""))
