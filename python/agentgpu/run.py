"""A run that is under way."""

from collections.abc import AsyncIterator, Generator, Iterator
from functools import partial
from typing import Any

from agentgpu._loop import AgentLoop
from agentgpu.result import Result
from agentgpu.steps import Step


class Run:
    """Iterate over it for its steps, from the first; wait for it with `result()` or `await`. Thread-safe."""

    def __init__(self, loop: AgentLoop) -> None:
        self.key = loop.key
        self._loop = loop
        self._feed = loop.feed
        self._runtime = loop.link.runtime

    def __repr__(self) -> str:
        return f"<Run {self.key!r}>"

    @property
    def done(self) -> bool:
        return self._feed.outcome is not None

    def result(self, timeout: float | None = None) -> Result:
        """Raises TimeoutError after `timeout` seconds, and the run goes on."""
        self._runtime._drop_dead_links()
        self._feed.wait(timeout=timeout)
        return self._feed.result()

    def __await__(self) -> Generator[Any, None, Result]:
        self._runtime._drop_dead_links()
        yield from self._feed.until().__await__()
        return self._feed.result()

    def __iter__(self) -> Iterator[Step]:
        self._runtime._drop_dead_links()
        self._feed.is_watched = True
        shown = 0
        while True:
            self._feed.wait(partial(self._has_more_than, shown))
            if not self._has_more_than(shown):
                break
            yield self._feed.steps[shown]
            shown += 1
        self._feed.result()

    async def __aiter__(self) -> AsyncIterator[Step]:
        self._runtime._drop_dead_links()
        self._feed.is_watched = True
        shown = 0
        while True:
            await self._feed.until(partial(self._has_more_than, shown))
            if not self._has_more_than(shown):
                break
            yield self._feed.steps[shown]
            shown += 1
        self._feed.result()

    def cancel(self) -> None:
        """Returns at once. The run ends as CANCELLED, unless it has ended already."""
        self._loop.link.do(self._loop.cancel)

    def send(self, text: str) -> bool:
        """Adds a user's message, which the model's next call sees. False if the run has ended."""
        feed = self._feed
        if feed.may_block():
            feed.wait(lambda: feed.is_attached)
        if self.done:
            return False
        if feed.is_attached:
            return self._runtime._control.send(self.key, text) is not None
        # The session is still being opened, by the very loop that called us.
        number = self._runtime._control.store_message(self.key, text, after=0)
        self._loop.link.do(self._loop.tell, "message", {"number": number})
        return True

    def _finish(self) -> None:
        """Makes a chat's current turn its last."""
        self._loop.link.do(self._loop.tell, "finish")

    def _has_more_than(self, steps: int) -> bool:
        return len(self._feed.steps) > steps

    def _leave(self) -> None:
        """Its caller has stopped waiting. Only a run with a key of the user's can be found again."""
        if not self.done and not self._loop.is_kept:
            self.cancel()
