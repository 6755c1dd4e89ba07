"""The date that a runtime stores and compares: this machine's, or in a cluster the database's."""

import os
import threading
import time
from contextlib import suppress

from agentgpu._daemon.discovery import Daemon, date_offset_ns_of
from agentgpu.errors import Error

_SET_EVERY_S = 30.0  # Clocks drift, and the next database may have another.
_CLOSE_PATIENCE_S = 1.0


class Clock:
    def date_ns(self) -> int:
        return time.time_ns()

    def date_ms(self) -> int:
        return self.date_ns() // 1_000_000

    def local_ns(self, date_ms: int) -> int:
        """What this machine's clock showed at that date."""
        return date_ms * 1_000_000

    def start(self) -> None:
        """A forked child calls it, once it uses the runtime."""

    def close(self) -> None:
        """The date can still be read."""


class DatabaseClock(Clock):
    """It counts on from the date that it last heard, so setting this machine's clock does not move it."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._process = 0
        self._set(daemon.connect(date_offset_ns_of))

    def date_ns(self) -> int:
        return self._boot_ns + _since_boot_ns()

    def local_ns(self, date_ms: int) -> int:
        return super().local_ns(date_ms) + time.time_ns() - self.date_ns()

    def start(self) -> None:
        if self._process != os.getpid():
            self._process, self._is_closed = os.getpid(), threading.Event()
            self._thread = threading.Thread(target=self._follow, name="agentgpu-clock", daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self._process == os.getpid():
            self._is_closed.set()
            self._thread.join(_CLOSE_PATIENCE_S)

    def _set(self, offset_ns: int | None) -> None:
        self._boot_ns = time.time_ns() + (offset_ns or 0) - _since_boot_ns()

    def _follow(self) -> None:
        while not self._is_closed.wait(_SET_EVERY_S):
            with suppress(Error):
                self._set(date_offset_ns_of(self._daemon.socket))


def _since_boot_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)  # Unlike the monotonic clock, it counts a suspension.
