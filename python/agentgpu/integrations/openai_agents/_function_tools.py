"""Makes each call of a `FunctionTool` a step. The SDK's MCP tools and agent tools are of that class too."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import agents.tool as sdk
from agents import FunctionTool, ToolErrorFormatterArgs, ToolInputGuardrail, ToolOutputGuardrail
from agents.tool_context import ToolContext

from agentgpu.errors import DeniedError, StepError
from agentgpu.integrations.openai_agents import _responses
from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep, asks
from agentgpu.integrations.openai_agents._scope import Scope, current_scope
from agentgpu.tools import ToolOptions

_APPROVAL_OPTIONS = "needs_approval", "approval_timeout"


def durable_function_tool(tool: FunctionTool) -> FunctionTool:
    if isinstance(getattr(tool.on_invoke_tool, "__self__", None), _Invoker):
        return tool
    outer = copy.copy(tool)
    # The step asks, and its wait for an answer must not count as the tool's time.
    outer.on_invoke_tool, outer.needs_approval, outer.timeout_seconds = _Invoker(tool).invoke, False, None
    outer.tool_input_guardrails = [*map(_remembered, tool.tool_input_guardrails or ())] or None
    outer.tool_output_guardrails = [*map(_remembered, tool.tool_output_guardrails or ())] or None
    return outer


def is_agent_tool(tool: object) -> bool:
    return _origin(tool) is sdk.ToolOriginType.AGENT_AS_TOOL


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class _Invoker:
    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool
        self._raising: FunctionTool | None = None
        self._sees_context: bool | None = None

    async def invoke(self, context: Any, text: str) -> Any:
        scope, tool = current_scope(), self._tool
        options = scope.run.tools.get(tool.qualified_name) or scope.run.tools.get(tool.name) or {}
        try:
            if is_agent_tool(tool):
                outcome = await self._run_agent(scope, context, text, options)
            else:
                outcome = await self._run_function(scope, context, text, options)
        except StepError as error:
            if error.step != tool.name:
                raise
            outcome = Outcome(await _explained(context, error), {}, is_failure=True)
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

        async def invoke(edits: Mapping[str, Any]) -> Outcome:
            with inner.anew().entered():
                return await self._call(context, _edited(context, text, edits), edits)

        seen = context.context if self._may_see_context() else None
        return await self._step(scope, context, text, options, invoke, seen).run()

    async def _run_agent(self, scope: Scope, context: Any, text: str, options: ToolOptions) -> Outcome:
        """It is no step itself, so a crash loses none of the agent's own. One asks first, and one reports."""
        tool, edits = self._tool, {}
        inner = scope.child(tool.name, context.tool_call_id, has_one_child=True)
        if tool.needs_approval or options.get("needs_approval"):
            own: Any = {name: one for name, one in options.items() if name in _APPROVAL_OPTIONS}
            step = self._step(scope, context, text, own | {"safe_to_repeat": True}, _approve, None)
            step.spec.identity += " approval"
            edits = dict((await step.as_callback().run()).edits)
        with inner.entered():
            edited = _edited(context, text, edits)
            value = await sdk.invoke_function_tool(function_tool=tool, context=context, arguments=edited)

        async def report(_: Mapping[str, Any]) -> Outcome:
            return Outcome(value, edits)

        reported: ToolOptions = {"safe_to_repeat": True, "polling": options.get("polling", False)}
        return await ToolStep(
            scope, tool.name, context.tool_call_id, _arguments(text), reported, report, None
        ).run()

    def _step(self, scope: Scope, context: Any, text: str, options: ToolOptions, *rest: Any) -> ToolStep:
        tool, arguments = self._tool, _arguments(text)
        own = options.get("needs_approval")
        if tool.needs_approval is True:
            options = {**options, "needs_approval": True}
        step = ToolStep(scope, tool.name, context.tool_call_id, arguments, options, *rest)
        if not step.spec.settings.get("needs_approval") and (own or tool.needs_approval):
            step.ask_if(partial(self._needs_approval, context, text, options), arguments)
        step.spec.schema = lambda: tool.params_json_schema
        return step

    async def _needs_approval(self, context: Any, text: str, options: ToolOptions) -> bool:
        """The SDK's rule also asks when validation would change the arguments that a function has judged."""
        native: Any = self._tool.needs_approval

        async def decide(context: Any, arguments: dict[str, Any], call_id: str) -> bool:
            if await resolved(native(context, arguments, call_id)) if callable(native) else native:
                return True
            answer = await resolved(asks(options, arguments)())
            return answer is None or bool(answer)

        tool = copy.copy(self._tool)
        tool.needs_approval = decide
        try:
            from agents.util._approvals import evaluate_function_tool_approval

            judging = evaluate_function_tool_approval(tool, context, text, context.tool_call_id)
        except (ImportError, TypeError):  # It is not public. If it has gone or changed, every call asks.
            return True
        return getattr(await judging, "outcome", None) != "invoke"

    async def _call(self, context: Any, text: str, edits: Mapping[str, Any]) -> Outcome:
        """The SDK turns a tool's exception into a text. The daemon must hear of it, to decide on a retry."""
        if self._raising is None:
            self._raising = sdk.set_function_tool_failure_error_function(copy.copy(self._tool), _pass_up)
        try:
            value = await sdk.invoke_function_tool(
                function_tool=self._raising, context=context, arguments=text
            )
        except _HandledError as handled:
            error = handled.args[0]
        else:
            # The SDK's text for its own timeout can't be told from a value.
            return Outcome(
                value, edits, is_failure=self._tool.timeout_seconds is not None and type(value) is str
            )
        message = await sdk.maybe_invoke_function_tool_failure_error_function(
            function_tool=self._tool, context=context, error=error
        )
        if message is None:
            raise error
        return Outcome(message, edits, error, is_failure=True)

    def _may_see_context(self) -> bool:
        """If not, nothing is spent on looking for changes."""
        if self._sees_context is None:
            self._sees_context = _origin(self._tool) is not sdk.ToolOriginType.MCP
            with suppress(AttributeError, TypeError, ValueError):
                first = next(iter(inspect.signature(self._tool.__wrapped__).parameters), None)
                self._sees_context = first not in (None, *self._tool.params_json_schema.get("properties", ()))
        return self._sees_context


class _HandledError(Exception):
    """Its argument is one that the SDK would have given to the tool's `failure_error_function`."""


def _pass_up(context: object, error: Exception) -> str:
    raise _HandledError(error)


async def _approve(edits: Mapping[str, Any]) -> Outcome:
    return Outcome("", edits)


def _origin(tool: object) -> object:
    origin = sdk.get_function_tool_origin(tool) if isinstance(tool, FunctionTool) else None
    return origin and origin.type


def _arguments(text: str) -> dict[str, Any]:
    arguments = _responses.parse(text)
    return {"unreadable": text} if arguments is None else arguments


def _edited(context: Any, text: str, edits: Mapping[str, Any]) -> str:
    if edits:
        context.tool_arguments = text = json.dumps((_responses.parse(text) or {}) | dict(edits))
    return text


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


def _remembered(guardrail: Any) -> Any:
    """A replay must not run a call that was refused, or show the model what was held back."""
    kind = ToolInputGuardrail if isinstance(guardrail, ToolInputGuardrail) else ToolOutputGuardrail

    async def judge(data: Any) -> Any:
        output = await guardrail.run(data)
        about = f"{kind.__name__} {data.context.tool_name} {data.context.tool_call_id}"
        behavior = await current_scope().first(guardrail.get_name(), about, dict(output.behavior))
        return dataclasses.replace(output, behavior=behavior)

    return kind(judge, guardrail.get_name())


_WITH_DEFAULT_HANDLER = FunctionTool("unused", "", {}, lambda *_: _approve({}))
