"""Threads for plain functions and for calls that block."""

import mmap
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

# Under `ulimit -v`, each thread's stack and heap take address space that the rest of the program needs.
_SPARE_ADDRESS_BYTES = 512 << 20


class Threads:
    """Unlike an executor's, these don't keep the program alive while a tool that timed out still hangs."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._reset()

    def submit(self, work: Callable[[], None]) -> None:
        """If no further thread can start, the work waits for one. Raises RuntimeError if there is none."""
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            if self._spare <= 0 and self._started < self._most:
                self._grow()
            self._spare -= 1
        self._work.put(work)

    def close(self) -> None:
        for _ in range(self._started):
            self._work.put(None)

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._started = 0
        self._spare = 0
        """Idle threads, less the work that waits."""
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def _grow(self) -> None:
        try:
            if self._started:
                mmap.mmap(-1, _SPARE_ADDRESS_BYTES, mmap.MAP_PRIVATE, prot=0).close()
            threading.Thread(target=self._serve, name=f"agentgpu-{self._started}", daemon=True).start()
        except (OSError, RuntimeError):
            if not self._started:
                raise
        else:
            self._started += 1
            self._spare += 1

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work  # It holds a run's messages.
            with self._lock:
                self._spare += 1
