"""Gives a tool the arguments that were approved, also after a crash or a change of its code."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from agentgpu._storage.records import Record
from agentgpu.errors import ToolError
from agentgpu.tools import Tool


def bind(
    tool: Tool[..., Any],
    written: Mapping[str, Any] | str,
    approval: Record,
    idempotency_key: Callable[[], str],
) -> dict[str, Any]:
    """`written` is what the model wrote. Raises ToolError unless the tool would get what was shown."""
    if "format" not in approval:  # In format 1, what the model wrote was shown.
        return tool._bind(written, idempotency_key)
    # The order of a set differs between processes.
    canonical = partial(_canonical, has_sets="uniqueItems" in str(tool._signature.schema))
    approved = approval["arguments"]
    # A default may have changed, or be new each time. Then the one that was shown is used.
    for arguments in written, _filled_in(written, approved):
        if canonical(tool._shown(tool._bind(arguments, idempotency_key))) == canonical(approved):
            return tool._bind(arguments, idempotency_key)  # Anew, since showing uses up iterators.
    raise ToolError("the tool was not run: it would get other arguments than those that were approved")


def _filled_in(written: Any, approved: Any) -> Any:
    if isinstance(written, Mapping) and isinstance(approved, dict):
        return approved | {name: _filled_in(value, approved.get(name)) for name, value in written.items()}
    if isinstance(written, list) and isinstance(approved, list) and len(written) == len(approved):
        return list(map(_filled_in, written, approved))
    return written


def _canonical(value: Any, has_sets: bool) -> str:
    if isinstance(value, dict):
        return (
            "{"
            + ",".join(sorted(f"{name!r}:{_canonical(one, has_sets)}" for name, one in value.items()))
            + "}"
        )
    if isinstance(value, list):
        items = [_canonical(one, has_sets) for one in value]
        return "[" + ",".join(sorted(items) if has_sets else items) + "]"
    return json.dumps(value)
