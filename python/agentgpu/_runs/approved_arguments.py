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
    edits: Record,
    idempotency_key: Callable[[], str],
    context: Any,
) -> dict[str, Any]:
    """`written` is what the model wrote. Raises ToolError unless the tool would get what was approved."""
    bound = partial(tool._bind, idempotency_key=idempotency_key, context=context)
    if isinstance(written, str):
        return bound(written)
    if "format" not in approval:  # In format 1, what the model wrote was shown.
        return bound({**written, **edits})

    def unedited(shown: Record) -> str:
        # The order of a set differs between processes.
        return _canonical({name: one for name, one in shown.items() if name not in edits}, tool._has_sets)

    approved = approval["arguments"]
    # A default may have changed, or be new each time. Then the one that was shown is used.
    for arguments in {**written, **edits}, _filled_in(written, approved) | edits:
        if unedited(tool._shown(bound(arguments))) == unedited(approved):
            return bound(arguments)  # Anew, since showing uses up iterators.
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
