"""What the user's code says about a tool call before it starts: `before_tool`, and then `needs_approval`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from agentgpu._runs.job_chain import Calls
from agentgpu._runs.plan import Plan
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.messages import ToolCall
from agentgpu.tools import Tool


def check(
    plan: Plan,
    tool: Tool[..., Any],
    call: ToolCall,
    bound: dict[str, Any],
    idempotency_key: Callable[[], str],
) -> Calls[Record]:
    """The record has `needs_approval`, and `arguments` as a model would write them if they were changed."""
    bind = partial(tool._bind, idempotency_key=idempotency_key, context=plan.context)
    record: Record = {"needs_approval": False}
    assert not isinstance(call.arguments, str)
    written = dict(call.arguments)
    if plan.before_tool is not None:
        before = tool._shown(bound)
        given = ToolCall(call.name, tool._visible(bind(written)), call.id)
        after = tool._shown(_arguments_of((yield plan.before_tool.call(given, plan.context)), given))
        if after != before:
            # What is unchanged stays as it was written, so that it is converted only once.
            written = {name: one for name, one in written.items() if name in after or name not in before}
            written |= {name: one for name, one in after.items() if name not in before or one != before[name]}
            record["arguments"] = written = records.decode(records.encode(written))
            bind(written)
    if tool._approval_check is not None:
        ask = partial(tool._approval_check, tool._visible(bind(written)), plan.context)
        needs_approval = yield ask, tool._approval_check_is_async
        record["needs_approval"] = needs_approval is None or bool(needs_approval)  # A forgotten `return`.
    return record


def _arguments_of(returned: object, given: ToolCall) -> Mapping[str, Any]:
    changed = given if returned is None else returned
    arguments = changed.arguments if isinstance(changed, ToolCall) and changed.name == given.name else changed
    if not isinstance(arguments, Mapping):
        raise InvalidError(
            f"before_tool returns None, the call or its arguments, or raises; not {returned!r:.80}"
        )
    return arguments
