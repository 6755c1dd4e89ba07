"""Threads for plain functions and for the store's writes."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue


class Threads:
    """Unlike an executor's, these don't keep the program alive while a tool that timed out still hangs."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._unborn = deque(range(most))
        self._idle: deque[None] = deque(maxlen=most)
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, work: Callable[[], None]) -> None:
        self._work.put(work)
        try:
            self._idle.pop()
        except IndexError:
            self._grow()

    def close(self) -> None:
        for _ in range(self._most - len(self._unborn)):
            self._work.put(None)

    def _grow(self) -> None:
        try:
            number = self._unborn.popleft()
        except IndexError:
            return
        threading.Thread(target=self._serve, name=f"agentgpu-{number}", daemon=True).start()

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            del work  # It holds a run's messages.
            self._idle.append(None)
