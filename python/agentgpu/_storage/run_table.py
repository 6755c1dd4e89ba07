"""A runtime's table of runs: in the daemon's store, in this process's memory, or nowhere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from agentgpu._storage import requests, run_rows
from agentgpu._storage.daemon_store import BlockingClient
from agentgpu._storage.memory_runs import MemoryRuns
from agentgpu._storage.run_rows import Filter, Row
from agentgpu.errors import InvalidError

_KEYLESS_ROW_IN_MEMORY_MS = 7 * 86_400_000
_FIRST_PAGE_ROWS, _PAGE_ROWS_MAX = 100, 1000


class RunTable:
    def __init__(self, client: BlockingClient, is_in_daemon: bool) -> None:
        self._client = client
        self.is_in_daemon = is_in_daemon
        self.memory: MemoryRuns | None = None
        self.keyless_row_ms = _KEYLESS_ROW_IN_MEMORY_MS
        """How long the daemon keeps the rows of a run without a key. On disk, that is for ever."""

    def require(self, what: str) -> None:
        if not self.is_in_daemon and self.memory is None:
            raise no_table(what)

    def pages(self, wanted: Filter, limit: int) -> Iterator[list[Row]]:
        """Newest first. None is empty."""
        if self.memory is not None:
            rows = self.memory.newest(wanted, limit)
            yield from (rows[at : at + _FIRST_PAGE_ROWS] for at in range(0, len(rows), _FIRST_PAGE_ROWS))
            return
        size = limit if limit <= _PAGE_ROWS_MAX else _FIRST_PAGE_ROWS
        while (size := min(size, limit, _PAGE_ROWS_MAX)) > 0:
            rows = [*map(run_rows.row_of, self._client.carry_out([run_rows.listing(wanted, size)]))]
            if rows:
                yield rows
            if len(rows) < size:
                return
            wanted, limit, size = replace(wanted, before=rows[-1].position), limit - size, 2 * size

    def newest_of_each(self, filters: Sequence[Filter]) -> list[Row | None]:
        if self.memory is not None:
            return [next(iter(self.memory.newest(one, 1)), None) for one in filters]
        found: list[Row | None] = [None] * len(filters)
        if self.is_in_daemon and filters:
            for answer in self._client.carry_out([run_rows.listing(one, 1) for one in filters]):
                found[answer[0]] = run_rows.row_of(answer)
        return found

    def keep_note(self, key: str, name: str, data: bytes, for_ms: int) -> None:
        """In the daemon's store, beside the table."""
        self._client.carry_out([(requests.PUT, key, name, data, 0), (requests.EXPIRE, key, "", b"", for_ms)])

    def touch(self, key: str) -> None:
        """Its retention starts anew."""
        if self.memory is not None:
            self.memory.touch(key)
        elif self.is_in_daemon:
            self._client.carry_out([(requests.TOUCH, key, "", b"", 0)])


def no_table(what: str) -> InvalidError:
    return InvalidError(
        f"{what} needs the table of runs, which a runtime with a store of your own lacks; leave `store` out"
    )
