"""Guesses the tokens of a conversation's requests, and looks at each item only once."""

from collections.abc import Sequence
from typing import Any

_CHARS_PER_TOKEN = 4
_FILE_CHARS = 4000
"""An image or a file costs far less than its base64 would as text."""


class Estimates:
    _count = _chars = _tool_chars = 0
    _last: object = None
    _tools: Sequence[object] = ()

    def of(self, instructions: str | None, items: str | Sequence[Any], tools: Sequence[Any]) -> int:
        items = [items] if isinstance(items, str) else items
        if not 0 < self._count <= len(items) or items[self._count - 1] != self._last:  # A filter has cut it.
            self._count = self._chars = 0
        self._chars += sum(map(_chars, items[self._count :]))
        self._count, self._last = len(items), items[-1] if items else None
        if (names := [one.name for one in tools]) != self._tools:
            parts = [
                getattr(one, name, "") for one in tools for name in ("description", "params_json_schema")
            ]
            self._tools, self._tool_chars = names, _chars(parts)
        return (len(instructions or "") + self._chars + self._tool_chars) // _CHARS_PER_TOKEN + 1


def _chars(value: object) -> int:
    if isinstance(value, str):
        return min(len(value), _FILE_CHARS) if value.startswith("data:") else len(value)
    if isinstance(value, dict):
        return sum(len(str(key)) + _chars(one) for key, one in value.items())
    return sum(map(_chars, value)) if isinstance(value, list | tuple) else _CHARS_PER_TOKEN
