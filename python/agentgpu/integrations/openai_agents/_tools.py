"""Makes a step of each kind of tool that runs in this process, and refuses those that can't be one."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import agents
from agents import ApplyPatchTool, CustomTool, FunctionTool, HostedMCPTool, ShellTool

from agentgpu.errors import DeniedError, InvalidError, StepError, ToolError
from agentgpu.integrations.openai_agents import _responses
from agentgpu.integrations.openai_agents._approvals import ask_if, needs_approval
from agentgpu.integrations.openai_agents._callbacks import durable_extractor, resolved
from agentgpu.integrations.openai_agents._calls import Outcome, ToolStep
from agentgpu.integrations.openai_agents._function_tools import durable_function_tool
from agentgpu.integrations.openai_agents._hooks import ASKS, call_of, run_held
from agentgpu.integrations.openai_agents._scope import current_scope
from agentgpu.tools import ToolOptions

_HOSTED = (
    agents.CodeInterpreterTool, agents.FileSearchTool, agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool, agents.ToolSearchTool, agents.WebSearchTool,
)  # fmt: skip
_MARK = "_agentgpu_is_durable"


def is_hosted(tool: Any) -> bool:
    """The provider runs it, as a part of the model call."""
    return isinstance(tool, _HOSTED) or (isinstance(tool, ShellTool) and tool.executor is None)


def check_tool(tool: Any) -> None:
    if isinstance(tool, agents.ComputerTool):
        reason = "a crash loses the state of its screen. Give the agent function tools for the computer"
    elif isinstance(tool, agents.LocalShellTool):
        reason = "it has no way to ask for approval or to report a lost call. Use ShellTool"
    elif getattr(tool, "on_approval", None) is not None:
        reason = "a replay would ask its `on_approval` again. Pass that function to Durable as `approver`"
    elif is_hosted(tool) or isinstance(
        tool, FunctionTool | CustomTool | ShellTool | ApplyPatchTool | HostedMCPTool
    ):
        return
    else:
        reason = f"a {type(tool).__name__} is unknown to this release of agentgpu"
    raise InvalidError(f"the tool {getattr(tool, 'name', tool)!r} can't be durable: {reason}")


def durable_tool(tool: Any) -> Any:
    if isinstance(tool, FunctionTool):
        return durable_function_tool(tool)
    if is_hosted(tool) or hasattr(tool, _MARK):
        return tool
    check_tool(tool)
    outer = copy.copy(tool)
    setattr(outer, _MARK, True)
    if isinstance(tool, HostedMCPTool):
        outer.on_approval_request = partial(_answer_hosted, tool)
        return outer
    outer.needs_approval = False
    setattr(outer, ASKS, bool(tool.needs_approval))
    if not isinstance(tool, ShellTool):
        outer.custom_data_extractor = durable_extractor(tool.custom_data_extractor)
    if isinstance(tool, CustomTool):
        outer.on_invoke_tool = partial(_run_custom, tool)
    elif isinstance(tool, ShellTool):
        outer.executor = partial(_run_shell, tool)
    else:
        outer.editor = _Editor(tool)
    return outer


async def _run_custom(tool: Any, context: Any, text: str) -> Any:
    def invoke(edits: Mapping[str, Any]) -> Any:
        return tool.on_invoke_tool(context, edits.get("input", text))

    return await _run(tool, context, context.tool_call_id, text, {"input": text}, invoke)


async def _run_shell(tool: Any, request: Any) -> Any:
    data = request.data

    def invoke(edits: Mapping[str, Any]) -> Any:
        edited = dataclasses.replace(data, action=dataclasses.replace(data.action, **edits))
        return tool.executor(dataclasses.replace(request, data=edited))

    return await _run(
        tool, request.ctx_wrapper, data.call_id, data.action, {"commands": data.action.commands}, invoke
    )


class _Editor:
    def __init__(self, tool: Any) -> None:
        self._tool = tool

    async def create_file(self, operation: Any) -> Any:
        def invoke(edits: Mapping[str, Any]) -> Any:
            edited = dataclasses.replace(operation, **edits)
            return getattr(self._tool.editor, edited.type)(edited)

        shown = {name: getattr(operation, name) for name in ("type", "path", "diff", "move_to")}
        return await _run(
            self._tool, operation.ctx_wrapper, operation.call_id or "", operation, shown, invoke
        )

    update_file = delete_file = create_file


async def _run(
    tool: Any,
    context: Any,
    call_id: str,
    subject: object,
    arguments: Mapping[str, Any],
    invoke: Callable[[Mapping[str, Any]], Any],
) -> Any:
    """`subject` is what the tool's own `needs_approval` judges. The SDK shows the model what this raises."""
    scope, native = current_scope(), tool.needs_approval
    options, inner = scope.run.tools.get(tool.name, {}), scope.child(tool.name, call_id)
    hooks = scope.held_hooks.pop(call_of(tool, context), [])

    async def call(edits: Mapping[str, Any]) -> Outcome:
        with inner.anew().entered():
            await run_held(hooks)
            return Outcome(await resolved(invoke(edits)), edits)

    step = ToolStep(scope, tool.name, call_id, arguments, options, call, context.context)
    if native:
        decide = partial(needs_approval, native, (context, subject, call_id), options, arguments)
        await ask_if(step, decide, arguments, sees_context=callable(native))
    try:
        outcome = await step.run()
    except StepError as error:
        if isinstance(error, DeniedError):
            scope.denied.add(call_of(tool, context))
        if isinstance(tool, CustomTool):
            return error.text
        raise ToolError(error.text) from None
    return outcome.with_edits() if isinstance(outcome.value, str) else outcome.value


async def _answer_hosted(tool: Any, request: Any) -> Any:
    """The provider asks before it calls a tool of the server, and takes only a yes or a no."""
    data, own = request.data, tool.on_approval_request

    async def answer(edits: Mapping[str, Any]) -> Outcome:
        if edits:
            return Outcome({"approve": False, "reason": f"Call it again with these arguments: {edits}"}, {})
        return Outcome({"approve": True} if own is None else dict(await resolved(own(request))), {})

    scope = current_scope()
    options: ToolOptions = {"safe_to_repeat": True, "needs_approval": own is None}
    if "approval_timeout" in (given := scope.run.tools.get(tool.name, {})):
        options["approval_timeout"] = given["approval_timeout"]
    arguments = _responses.parse(data.arguments) or {}
    try:
        seen = None if own is None else scope.context
        return (await ToolStep(scope, data.name, data.id, arguments, options, answer, seen).run()).value
    except DeniedError as error:
        return {"approve": False, "reason": error.text}
