"""Has runs forgotten that ended long ago, for as long as a runtime with a `retention` is open.

Nothing about it is stored. So it covers runs from before it was set, and ends once no runtime has it.
"""

import logging
import os
import threading
from functools import partial

from agentgpu._link.link import UNWIND_S
from agentgpu._runs.forgetting import Forgetter
from agentgpu._storage import requests
from agentgpu._storage.daemon_store import BlockingClient
from agentgpu._storage.run_table import RunTable
from agentgpu._units import date_ms, milliseconds
from agentgpu.errors import Error, InvalidError

_PERIOD_MIN_S, _PERIOD_MAX_S = 0.1, 60.0
_PERIODS_IN_RETENTION = 10


def checked_ms(retention: float | None) -> int | None:
    if retention is None:
        return None
    if isinstance(retention, bool) or not isinstance(retention, int | float) or not retention > 0:
        raise InvalidError(
            f"retention is a number of seconds above 0, or None for ever, not {retention!r:.80}"
        )
    return milliseconds("retention", retention)


class Retention:
    def __init__(self, age_ms: int, client: BlockingClient, table: RunTable, forgetter: Forgetter) -> None:
        self._age_ms = age_ms
        self._client = client
        self._table = table
        self._forgetter = forgetter
        self._process = 0
        table.keyless_row_ms = max(table.keyless_row_ms, age_ms)
        self._sweep()  # At once, for a program that is soon over.
        self.start()

    def start(self) -> None:
        """A forked child needs a thread of its own, once it uses the runtime."""
        if self._process != os.getpid():
            self._process, self._is_closed = os.getpid(), threading.Event()
            self._thread = threading.Thread(target=self._serve, name="agentgpu-retention", daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self._process == os.getpid():
            self._is_closed.set()
            if self._thread is not threading.current_thread():
                self._thread.join(UNWIND_S)

    def _serve(self) -> None:
        period_s = min(max(self._age_ms / 1000 / _PERIODS_IN_RETENTION, _PERIOD_MIN_S), _PERIOD_MAX_S)
        while not self._is_closed.wait(period_s):
            try:
                self._sweep()
            except Error as error:
                logging.getLogger("agentgpu").info("old runs will be forgotten later: %s", error)

    def _sweep(self) -> None:
        if (memory := self._table.memory) is None:
            self._client.carry_out([(requests.FORGET_IDLE, "", "", b"", self._age_ms)])
        else:
            idle_keys = partial(memory.idle_keys, date_ms() - self._age_ms)
            self._forgetter.forget_each(idle_keys(), idle_keys, set())
