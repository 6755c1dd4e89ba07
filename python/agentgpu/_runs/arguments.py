"""Gives a tool the arguments that were approved or passed by a hook, also after a crash or a deploy.

People and hooks see converted values, but a validator may convert again, as from euros to cents. So what they
leave alone stays as the model wrote it, and what they change must come out of validation as it went in.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from agentgpu._storage.records import Record
from agentgpu.errors import ToolError
from agentgpu.tools import Tool

Bind: TypeAlias = Callable[[Mapping[str, Any] | str], dict[str, Any]]

_ABSENT = object()


def bind_approved(
    tool: Tool[..., Any], bind: Bind, written: Mapping[str, Any] | str, approval: Record, edits: Record
) -> dict[str, Any]:
    """`written` is what the model wrote. Raises ToolError unless the tool would get what was approved."""
    if isinstance(written, str):
        return bind(written)
    shown = approval["arguments"]
    if "format" not in approval:  # In format 1, what the model wrote was shown.
        return bind({**written, **edits})
    # A default may have changed, or be new each time. Then the one that was shown is used.
    for base in written, _filled_in(written, shown):
        if (arguments := changed(tool, bind, base, shown, shown | edits)) is not None:
            return bind(arguments)
    raise ToolError("the tool was not run: it would get other arguments than those that were approved")


def changed(
    tool: Tool[..., Any], bind: Bind, written: Mapping[str, Any], before: Record, after: Record
) -> Record | None:
    """`written`, with the changes between two shown forms. None if validation would make other ones."""
    has_sets = tool._has_sets
    arguments: Record = _merged(written, before, after, has_sets)
    result = tool._shown(bind(arguments))
    if not _keeps_the_rest(result, before, after, has_sets):
        return None
    # Tidying up, as of a date's spelling, is harmless, and ends after one round.
    if after != before and result != after:
        again = tool._shown(bind(_merged(arguments, after, result, has_sets)))
        if not _is_same(again, result, has_sets):
            return None
    return arguments


def _merged(written: Any, before: Any, after: Any, has_sets: bool) -> Any:
    if isinstance(before, dict) and isinstance(after, dict) and isinstance(written, Mapping):
        merged = {name: one for name, one in written.items() if name in after or name not in before}
        for name, one in after.items():
            if name not in before or one != before[name]:
                merged[name] = _merged(written.get(name), before.get(name, _ABSENT), one, has_sets)
        return merged
    if not has_sets and _are_alike_lists(written, before, after):
        return [_merged(*three, False) for three in zip(written, before, after, strict=True)]
    return written if before == after else after


def _keeps_the_rest(result: Any, before: Any, after: Any, has_sets: bool) -> bool:
    if before == after:
        return _is_same(result, after, has_sets)
    if all(isinstance(one, dict) for one in (result, before, after)):
        kept = before.keys() & after.keys()
        return all(
            name in result and _keeps_the_rest(result[name], before[name], after[name], has_sets)
            for name in kept
        )
    if not has_sets and _are_alike_lists(result, before, after):
        return all(_keeps_the_rest(*three, False) for three in zip(result, before, after, strict=True))
    return True


def _are_alike_lists(*values: Any) -> bool:
    return all(isinstance(one, list) and len(one) == len(values[0]) for one in values)


def _filled_in(written: Any, approved: Any) -> Any:
    if isinstance(written, Mapping) and isinstance(approved, dict):
        return approved | {name: _filled_in(value, approved.get(name)) for name, value in written.items()}
    if _are_alike_lists(written, approved):
        return list(map(_filled_in, written, approved))
    return written


def _is_same(one: Any, other: Any, has_sets: bool) -> bool:
    return _canonical(one, has_sets) == _canonical(other, has_sets)


def _canonical(value: Any, has_sets: bool) -> str:
    """The order of a set differs between processes."""
    if isinstance(value, dict):
        items = sorted(f"{name!r}:{_canonical(one, has_sets)}" for name, one in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list):
        items = [_canonical(one, has_sets) for one in value]
        return "[" + ",".join(sorted(items) if has_sets else items) + "]"
    return json.dumps(value)
