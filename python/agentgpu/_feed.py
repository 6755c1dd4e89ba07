"""What a run has shown so far. Its link writes, and any thread or task may wait."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from agentgpu.errors import RunError
from agentgpu.result import Result
from agentgpu.steps import Step


class Feed:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.steps: list[Step] = []
        self.is_attached = False
        """The session exists, and this process owns it."""
        self.is_watched = True
        """Somebody may be reading the steps."""
        self.turn: tuple[int, Result] | None = None
        """A chat's latest answer, and the number of the last message that it covers."""
        self.outcome: Result | BaseException | None = None
        self.on_end: Callable[[], None] | None = None
        self._waiters: list[tuple[Callable[[], bool], Callable[[], None]]] = []

    def publish(self, step: Step) -> None:
        self.steps.append(step)
        self.changed()

    def end(self, outcome: Result | BaseException) -> None:
        on_end, self.on_end = self.on_end, None
        self.outcome = self.outcome or outcome
        if on_end is not None:
            on_end()
        self.changed()

    def changed(self) -> None:
        for is_ready, wake in tuple(self._waiters):
            if self.outcome is not None or is_ready():
                wake()

    def result(self) -> Result:
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome

    def is_on_own_loop(self) -> bool:
        return asyncio._get_running_loop() is self.loop

    def wait(self, is_ready: Callable[[], bool] = bool, timeout: float | None = None) -> None:
        """Until `is_ready()`, or the end of the run."""
        event = threading.Event()
        self._waiters.append(waiter := (is_ready, event.set))
        try:
            if self.outcome is not None or is_ready():
                return
            if self.is_on_own_loop():
                raise RunError(
                    "this would block the event loop that the run needs; use `await` or `async for`"
                )
            if not event.wait(timeout):
                raise TimeoutError(f"the run has not ended within {timeout} s, and goes on")
        finally:
            self._waiters.remove(waiter)

    async def until(self, is_ready: Callable[[], bool] = bool) -> None:
        loop = asyncio.get_running_loop()
        event = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The waiter's loop is closed.
                event.set() if loop is asyncio._get_running_loop() else loop.call_soon_threadsafe(event.set)

        self._waiters.append(waiter := (is_ready, wake))
        try:
            if self.outcome is None and not is_ready():
                await event.wait()
        finally:
            self._waiters.remove(waiter)
