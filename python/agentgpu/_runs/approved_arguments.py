"""Gives a tool the arguments that were approved, also after a crash or a change of its code."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from agentgpu.errors import ToolError
from agentgpu.tools import Tool


def bind(
    tool: Tool[..., Any], written: Mapping[str, Any] | str, approved: Any, idempotency_key: Callable[[], str]
) -> dict[str, Any]:
    """`written` is what the model wrote. Raises ToolError if the tool would get other values."""
    wanted = _canonical(approved)
    # A default may have changed, or be new each time. Then the one that was shown is used.
    for arguments in written, _filled_in(written, approved):
        if _canonical(tool._shown(tool._bind(arguments, idempotency_key))) == wanted:
            return tool._bind(arguments, idempotency_key)  # Anew, since showing uses up iterators.
    if _canonical(written) == wanted:  # The approver saw all that the model chose.
        return tool._bind(written, idempotency_key)
    raise ToolError("the tool was not run: it would get other arguments than those that were approved")


def _filled_in(written: Any, approved: Any) -> Any:
    if isinstance(written, Mapping) and isinstance(approved, dict):
        return approved | {name: _filled_in(value, approved.get(name)) for name, value in written.items()}
    if isinstance(written, list) and isinstance(approved, list) and len(written) == len(approved):
        return list(map(_filled_in, written, approved))
    return written


def _canonical(value: Any) -> str:
    """Without the order of lists, since that of a set differs between processes."""
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{name!r}:{_canonical(one)}" for name, one in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(sorted(map(_canonical, value))) + "]"
    return json.dumps(value, default=str)
