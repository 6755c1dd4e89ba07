"""Guesses the tokens of a conversation's requests, and looks at each item only once."""

from collections.abc import Sequence
from typing import Any

from agentgpu import _tokens


class Estimates:
    _count = _in_items = _in_tools = 0
    _last: object = None
    _tools: Sequence[object] = ()

    def of(self, instructions: str | None, items: str | Sequence[Any], tools: Sequence[Any]) -> int:
        items = [items] if isinstance(items, str) else items
        if not 0 < self._count <= len(items) or items[self._count - 1] != self._last:  # A filter has cut it.
            self._count = self._in_items = 0
        self._in_items += sum(map(_in_value, items[self._count :]))
        self._count, self._last = len(items), items[-1] if items else None
        if (names := [one.name for one in tools]) != self._tools:
            parts = [
                getattr(one, name, "") for one in tools for name in ("description", "params_json_schema")
            ]
            self._tools, self._in_tools = names, _in_value(parts)
        return _tokens.in_text(instructions or "") + self._in_items + self._in_tools + 1


def _in_value(value: object) -> int:
    if isinstance(value, str):  # An image or a file costs far less than its base64 would as text.
        is_file = value.startswith("data:") and len(value) > _tokens._PER_IMAGE
        return _tokens._PER_IMAGE if is_file else _tokens.in_text(value)
    if isinstance(value, dict):
        return len(value) + sum(map(_in_value, value.values()))
    return sum(map(_in_value, value)) if isinstance(value, list | tuple) else 1
