"""The table of runs of a runtime that keeps its payloads in memory."""

import heapq
from collections import deque
from collections.abc import Mapping
from copy import copy
from itertools import chain, count
from operator import attrgetter

from agentgpu import _keys
from agentgpu._storage.run_rows import Filter, Row
from agentgpu._units import date_ms
from agentgpu.result import Usage

KEYLESS_ROWS_MAX = 10_000
_NO_LABELS: Mapping[str, str] = {}


class MemoryRuns:
    """Only the thread that has a key's session changes that key's rows, so there is no lock."""

    def __init__(self) -> None:
        self._rows: dict[str, list[Row]] = {}
        self._touched_ms: dict[str, int] = {}
        self._keyless: deque[str] = deque()
        """The key of each row that has ended and has no key of the user's, oldest first."""
        self._ids = count(1)

    def begin(self, key: str, turn: int, agent: str, labels: Mapping[str, str] | None) -> None:
        row = Row(next(self._ids), key, turn, agent, dict(labels) if labels else _NO_LABELS, date_ms())
        if not (rows := self._rows.get(key)):
            self._rows[key] = [row]
        elif rows[-1].turn == turn:
            row.began_ms, row.id = rows[-1].position
            rows[-1] = row
        else:
            row.began_ms = max(row.began_ms, rows[-1].began_ms)
            rows.append(row)

    def end(self, key: str, turn: int, ending: str, reason: str, usage: Usage, is_nested: bool) -> None:
        if not (rows := self._rows.get(key)) or (row := rows[-1]).turn != turn:
            return
        row.ended_ms, row.reason, row.usage, row.is_nested = date_ms(), reason, usage, is_nested
        row.ending = ending  # Last, since another thread may be listing it.
        if _keys.is_made_up(key):
            self._keyless.append(key)
            if len(self._keyless) > KEYLESS_ROWS_MAX:
                self._drop_oldest_row(self._keyless.popleft())

    def touch(self, key: str) -> None:
        self._touched_ms[key] = date_ms()

    def forget(self, key: str) -> None:
        self._rows.pop(key, None)
        self._touched_ms.pop(key, None)

    def newest(self, wanted: Filter, limit: int) -> list[Row]:
        rows = self._rows.get(wanted.key, ()) if wanted.key else chain(*self._rows.copy().values())
        return [*map(copy, heapq.nlargest(limit, filter(wanted.selects, rows), attrgetter("position")))]

    def idle_keys(self, before_ms: int, among: list[str] | None = None) -> list[str]:
        def is_idle(key: str) -> bool:
            return any(
                last.ending and max(last.ended_ms, self._touched_ms.get(key, 0)) < before_ms
                for last in self._rows.get(key, [])[-1:]
            )

        return [*filter(is_idle, self._rows.copy() if among is None else among)]

    def _drop_oldest_row(self, key: str) -> None:
        rows = self._rows.get(key, [])
        if len(rows) > 1:
            del rows[0]
        else:
            self.forget(key)
