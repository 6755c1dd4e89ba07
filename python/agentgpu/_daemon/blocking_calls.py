"""Threads for calls that wait while a cluster has no leader. Nothing can interrupt those in native code."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterable

_CALL_S_MAX = 10.0  # As in client/connection.hpp.

_all: weakref.WeakSet["BlockingCalls"] = weakref.WeakSet()


class BlockingCalls:
    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()
        _all.add(self)

    def start(self, work: Callable[[], object], wait_until: float = 0) -> None:
        """`wait_until` is a monotonic time. If no thread can start, the caller does the work."""

        def do() -> None:
            try:
                work()
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=do, name="agentgpu-call", daemon=True)
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:
            do()
        _join([thread], wait_until)

    def wait(self, until: float) -> None:
        _join(self._threads.copy(), until)


def _join(threads: Iterable[threading.Thread], until: float) -> None:
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(until - time.monotonic())


@atexit.register  # Before the runtimes' and daemons' handlers, so it runs once they have closed.
def _await_all() -> None:
    """One that came back from native code as the interpreter ended would abort it."""
    deadline = time.monotonic() + _CALL_S_MAX
    for calls in list(_all):
        calls.wait(deadline)
