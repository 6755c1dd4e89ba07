"""Keeps the connections of all models and event loops within the process's limit on open files.

Requests under way get half of the limit, and idle connections a quarter. The rest is the program's.
"""

import asyncio
import os
import resource
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

_IDLE_IN_A_POOL = 100


class _Connections:
    """`async with` waits for a request's turn: first come, first served."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    async def __aenter__(self) -> None:
        with self._lock:
            if not self._waiting and self._has_room():
                self._busy += 1
                return
            turn: Future[None] = Future()
            self._waiting.append(turn)
            self._admit()  # The limit may have been raised.
        try:
            await asyncio.wrap_future(turn)
        except BaseException:
            if not turn.cancel():
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def hold_until(self, ending: Future[None]) -> None:
        """For a request that goes on in a thread after its caller has left."""
        with self._lock:
            self._busy += 1
        ending.add_done_callback(lambda _: self._release())

    @contextmanager
    def idle_allowance(self) -> Iterator[int]:
        """How many connections a new pool may keep open. It gets at most half of what is left."""
        with self._lock:
            allowance = max(0, min(_IDLE_IN_A_POOL, (_open_files_max() // 4 - self._idle) // 2))
            self._idle += allowance
        try:
            yield allowance
        finally:
            with self._lock:
                self._idle -= allowance

    def _reset(self) -> None:
        self._lock = threading.RLock()  # The garbage collector can end an abandoned request at any point.
        self._busy = self._idle = 0
        self._waiting: deque[Future[None]] = deque()

    def _has_room(self) -> bool:
        return self._busy < _open_files_max() // 2

    def _release(self) -> None:
        with self._lock:
            self._busy -= 1
            self._admit()

    def _admit(self) -> None:
        while self._waiting and self._has_room():
            turn = self._waiting.popleft()
            if turn.set_running_or_notify_cancel():
                self._busy += 1
                turn.set_result(None)


def _open_files_max() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


connections = _Connections()
