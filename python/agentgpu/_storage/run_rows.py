"""The rows of the table of runs, and the requests of agentgpu_store.h that write and list them."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain

from agentgpu._storage import requests
from agentgpu._storage.requests import Answer, Request
from agentgpu._units import NO_LIMIT
from agentgpu.result import Usage

_START = struct.Struct("q")
_END = struct.Struct("qQ4qd")
_FILTER = struct.Struct("4q")
_ROW = struct.Struct("4qQ4qd")
_ESTIMATED, _NESTED = 1, 2
_AGENT_BYTES_MAX = 200
_REASON_BYTES_MAX = 1000
_NUL = b"\xc0\x80"  # A text ends with a NUL. So one within it is written in the way of Java's UTF-8.


@dataclass(slots=True)
class Row:
    """A run, or one turn of a chat."""

    id: int
    key: str
    turn: int
    agent: str
    labels: Mapping[str, str]
    began_ms: int
    ended_ms: int = 0
    ending: str = ""
    """Empty while it is under way."""
    reason: str = ""
    usage: Usage | None = None
    is_nested: bool = False

    @property
    def position(self) -> tuple[int, int]:
        return self.began_ms, self.id


@dataclass(frozen=True, slots=True)
class Filter:
    """What is empty selects any row."""

    key: str = ""
    agent: str = ""
    ending: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    since_ms: int = 0
    before: tuple[int, int] = NO_LIMIT, 0
    """A position."""
    is_under_way: bool = False

    def selects(self, row: Row) -> bool:
        return (
            self.key in ("", row.key)
            and self.agent in ("", row.agent)
            and self.ending in ("", row.ending)
            and not (self.is_under_way and row.ending)
            and self.since_ms <= row.began_ms
            and row.position < self.before
            and self.labels.items() <= row.labels.items()
        )


def begin(
    key: str, turn: int, agent: str, labels: Mapping[str, str] | None, at_ms: int = 0, if_stored: bool = False
) -> Request:
    data = _START.pack(turn) + (_texts(*chain(*labels.items())) if labels else b"")
    return requests.BEGIN_RUN + requests.IF_STORED * if_stored, key, _short_name(agent), data, at_ms


def end(
    key: str, turn: int, ending: str, reason: str, usage: Usage, is_nested: bool = False, at_ms: int = 0
) -> Request:
    counts = usage.steps, usage.tool_calls, usage.input_tokens, usage.output_tokens
    flags = _ESTIMATED * usage.estimated + _NESTED * is_nested
    fitting = counts if max(counts) <= NO_LIMIT else [min(count, NO_LIMIT) for count in counts]
    data = _END.pack(turn, flags, *fitting, usage.cost)
    if reason:
        data += _cut(reason, _REASON_BYTES_MAX).encode()
    return requests.END_RUN, key, ending, data, at_ms


def listing(wanted: Filter, limit: int) -> Request:
    head = _FILTER.pack(wanted.since_ms, *wanted.before, wanted.is_under_way)
    texts = _texts(_short_name(wanted.agent), wanted.ending, *chain(*wanted.labels.items()))
    return requests.LIST_RUNS, wanted.key, "", head + texts, limit


def row_of(answer: Answer) -> Row:
    _, _, key, data, _ = answer
    number, turn, began_ms, ended_ms, flags, *counts = _ROW.unpack_from(data)
    agent, ending, reason, *texts, _ = map(_decoded, data[_ROW.size :].split(b"\0"))
    labels = dict(zip(texts[::2], texts[1::2], strict=True))
    steps, tool_calls, input_tokens, output_tokens, cost = counts
    usage = Usage(steps, tool_calls, input_tokens, output_tokens, cost, bool(flags & _ESTIMATED))
    is_nested = bool(flags & _NESTED)
    return Row(number, key, turn, agent, labels, began_ms, ended_ms, ending, reason, usage, is_nested)


@lru_cache(1024)
def _short_name(agent: str) -> str:
    return _cut(str(agent), _AGENT_BYTES_MAX)


def _cut(text: str, bytes_max: int) -> str:
    return text[:bytes_max].replace("\0", "?").encode(errors="replace")[:bytes_max].decode(errors="ignore")


def _texts(*texts: str) -> bytes:
    return b"".join([text.encode(errors="surrogatepass").replace(b"\0", _NUL) + b"\0" for text in texts])


def _decoded(text: bytes) -> str:
    try:
        return text.replace(_NUL, b"\0").decode(errors="surrogatepass")
    except UnicodeDecodeError:  # A client in C may write any bytes.
        return text.decode(errors="replace")
