"""What a run has shown so far. Its link writes, and any thread or task may wait."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentgpu.errors import RunError
from agentgpu.result import Result
from agentgpu.steps import Step


def resolve(future: asyncio.Future[None]) -> None:
    """From any thread."""
    if (loop := future.get_loop()) is not asyncio._get_running_loop():
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(resolve, future)
    elif not future.done():
        future.set_result(None)


class Feed:
    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Without a `loop`, any may be the one that writes."""
        self.loop = loop
        self._loop_thread = threading.get_ident() if self.is_on_own_loop() else None
        self.steps: list[Step] = []
        self.is_attached = False
        """The session exists, and this process owns it."""
        self.is_watched = False
        """Somebody may be reading the steps."""
        self.follower: Feed | None = None
        """It gets the same steps."""
        self.outcome: Result | BaseException | None = None
        self.on_end: list[Callable[[], None]] = []
        # A waiter without a condition waits for the end, and costs the steps before that nothing.
        self._watchers: dict[Callable[[], None], Callable[[], bool]] = {}
        self._waiters: dict[Callable[[], None], None] = {}

    def publish(self, step: Step) -> None:
        self.steps.append(step)
        if self._watchers:
            self.changed()
        if self.follower is not None:
            self.follower.publish(step)

    def subscribe(self, wake: Callable[[], None]) -> None:
        """Calls `wake` after each step."""
        self._watchers[wake] = lambda: True

    def unsubscribe(self, wake: Callable[[], None]) -> None:
        self._watchers.pop(wake, None)

    def changed(self) -> None:
        for wake, is_ready in self._watchers.copy().items():
            if is_ready():
                wake()

    def end(self, outcome: Result | BaseException) -> None:
        if self.outcome is None:
            self.outcome = outcome
        while self.on_end:
            self.on_end.pop(0)()
        for wake in (*self._watchers.copy(), *self._waiters.copy()):
            wake()

    def result(self) -> Result:
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome

    def is_on_own_loop(self) -> bool:
        running = asyncio._get_running_loop()
        return running is not None and self.loop in (running, None)

    def may_block(self) -> bool:
        """Not on the run's event loop, nor on the thread that would have to run that again."""
        is_on_its_thread = self._loop_thread == threading.get_ident()
        has_left_loop = is_on_its_thread and self.loop is not None and not self.loop.is_running()
        return not (self.is_on_own_loop() or has_left_loop)

    def wait(self, is_ready: Callable[[], bool] | None = None, timeout: float | None = None) -> None:
        """Until `is_ready()`, or the end of the run."""
        event = threading.Event()
        try:
            if not self._enlist(event.set, is_ready):
                return
            if not self.may_block():
                raise RunError("this would block the run's own event loop; use `await` or `async for`")
            if not event.wait(timeout):
                raise TimeoutError(f"the run has not ended within {timeout} s, and goes on")
        finally:
            self._release(event.set)

    async def until(self, is_ready: Callable[[], bool] | None = None) -> None:
        woken = asyncio.get_running_loop().create_future()
        wake = partial(resolve, woken)
        try:
            if self._enlist(wake, is_ready):
                await woken
        finally:
            self._release(wake)

    def _enlist(self, wake: Callable[[], None], is_ready: Callable[[], bool] | None) -> bool:
        """True if there is something to wait for. It looks second, so that no change can slip between."""
        if is_ready is None:
            self._waiters[wake] = None
        else:
            self._watchers[wake] = is_ready
        return self.outcome is None and not (is_ready and is_ready())

    def _release(self, wake: Callable[[], None]) -> None:
        self._waiters.pop(wake, None)
        self._watchers.pop(wake, None)
