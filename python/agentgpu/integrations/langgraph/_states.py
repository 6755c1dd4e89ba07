"""The values of channels as payloads. Of a list or a dict that grows, only the new end is stored."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from agentgpu.integrations.langgraph import _values

VALUE = "value "
"""How the name of such a payload begins."""
_INLINE_CHARS_MAX = 100
# A chain this much longer than its items is mostly replaced ones, and is begun anew.
_SPARE_LINKS_MAX = 16


@dataclass(frozen=True, slots=True)
class StoredValue:
    entry: dict[str, Any]
    """For a checkpoint's record: the `value` itself, or the name of the payload that it is `in`."""
    items: list[Any] | None = None
    """Those of a list or a dict as JSON, to compare the next version with."""
    links: int = 0


def save(
    value: Any, earlier: StoredValue | None, serde: SerializerProtocol, payloads: list[tuple[str, Any]]
) -> StoredValue:
    """Appends the name and the record of what must be written, if anything, to `payloads`."""
    kind, name = type(value), VALUE + secrets.token_hex(10)
    if value is None or kind in (bool, int, float) or (kind is str and len(value) <= _INLINE_CHARS_MAX):
        return StoredValue({"value": value})
    if kind not in (list, dict):
        payloads.append((name, {"value": _values.dump(value, serde)}))
        return StoredValue({"in": name})
    if not value:
        return StoredValue({"value": kind()})
    items = value if kind is list else [*map(list, value.items())]
    old = earlier.items if earlier and earlier.links <= len(items) + _SPARE_LINKS_MAX else None
    kept = 0
    for item, stored in zip(items, old or (), strict=False):
        if not _values.is_same(item, stored, serde):
            break
        kept += 1
    new = [_values.dump(one, serde) for one in items[kept:]]
    record = {"type": kind.__name__, "items": new}
    if not kept:
        payloads.append((name, record))
        return StoredValue({"in": name}, new, 1)
    assert earlier is not None and old is not None
    payloads.append((name, record | {"after": earlier.entry["in"], "kept": kept}))
    return StoredValue({"in": name}, old[:kept] + new, earlier.links + 1)


def load(
    entry: dict[str, Any], read: Callable[[str], bytes], serde: SerializerProtocol
) -> tuple[Any, StoredValue]:
    chain = [entry if "value" in entry else json.loads(read(entry["in"]))]
    if "value" in chain[0]:
        return _values.load(chain[0]["value"], serde), StoredValue(entry)
    while "after" in chain[-1]:
        chain.append(json.loads(read(chain[-1]["after"])))
    items: list[Any] = []
    for record in reversed(chain):
        items[record.get("kept", 0) :] = record["items"]
    value = _values.load(items, serde)
    return (dict(value) if chain[0]["type"] == "dict" else value), StoredValue(entry, items, len(chain))
