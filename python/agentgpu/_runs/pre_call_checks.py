"""What the user's code says about a tool call before it starts: `before_tool`, and then `needs_approval`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from agentgpu._runs import arguments
from agentgpu._runs.job_chain import Calls
from agentgpu._runs.plan import Plan
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.messages import ToolCall
from agentgpu.tools import Tool


def is_due(plan: Plan, tool: Tool[..., Any]) -> bool:
    return plan.before_tool is not None or tool._approval_check is not None


def check(plan: Plan, tool: Tool[..., Any], call: ToolCall, bind: arguments.Bind) -> Calls[Record]:
    """The record has `needs_approval`, and `arguments` as a model would write them if they were changed."""
    record: Record = {"needs_approval": False}
    written = call.arguments
    if plan.before_tool is not None:
        given = ToolCall(call.name, tool._visible(bind(written)), call.id)
        passed = _arguments_of((yield plan.before_tool.call(given, plan.context)), given)
        assert not isinstance(written, str)
        if (changed := _as_written(tool, bind, written, passed)) != written:
            record["arguments"] = written = changed
    if tool._approval_check is not None:
        ask = partial(tool._approval_check, tool._visible(bind(written)), plan.context)
        needs_approval = yield ask, tool._approval_check_is_async
        record["needs_approval"] = needs_approval is None or bool(needs_approval)  # A forgotten `return`.
    return record


def _arguments_of(returned: object, given: ToolCall) -> Mapping[str, Any]:
    changed = given if returned is None else returned
    passed = changed.arguments if isinstance(changed, ToolCall) and changed.name == given.name else changed
    if not isinstance(passed, Mapping):
        raise InvalidError(
            f"before_tool returns None, the call or its arguments, or raises; not {returned!r:.80}"
        )
    return passed


def _as_written(
    tool: Tool[..., Any], bind: arguments.Bind, written: Mapping[str, Any], passed: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Changes are stored as JSON, and must come back from there as the hook made them."""
    before, after = tool._shown(bind(written)), tool._shown(passed)
    changed = written if before == after else arguments.changed(tool, bind, written, before, after)
    if changed is not None:
        changed = written if changed is written else records.decode(records.encode(changed))
        once, twice = bind(changed), bind(changed)
        comparable = (name for name in passed if name in once and once[name] == twice[name])
        if all(
            type(once[name]) is not type(passed[name]) or once[name] == passed[name] for name in comparable
        ):
            return changed
    raise InvalidError(
        "the tool was not run: it would not get what before_tool has passed, since JSON leaves a part of "
        "that out, or a validator converts it again"
    )
