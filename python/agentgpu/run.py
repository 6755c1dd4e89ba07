"""A run that is under way."""

import os
from collections.abc import AsyncIterator, Generator, Iterator
from functools import partial
from typing import Any, Protocol

from agentgpu import _keys
from agentgpu._link.feed import Feed
from agentgpu._runs.executor import Executor
from agentgpu._runs.scope import Scope
from agentgpu._storage import records
from agentgpu.errors import ClosedError
from agentgpu.result import Result
from agentgpu.steps import Step


class _Source(Protocol):
    key: str
    feed: Feed
    executor: Executor

    def cancel(self) -> None: ...

    def send(self, text: str) -> bool: ...


class Run:
    """A run that has been started. `Agent.start` and `Agent.recover` return these.

    Iterate over it with `for` or `async for` to get its steps, starting with the first. Call `result()` or
    `await` it to get its result. Any thread may use it.
    """

    def __init__(self, source: _Source) -> None:
        self.key = source.key
        """The key that was given to the run, or else a generated one."""
        self._source = source
        self._feed = source.feed
        self._process = os.getpid()

    def __repr__(self) -> str:
        return f"<Run {self.key!r}>"

    @property
    def done(self) -> bool:
        """Whether the run has ended."""
        return self._feed.outcome is not None

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the run to end, and returns its result.

        If `timeout` seconds pass first, this raises `TimeoutError` and the run goes on.
        """
        self._notice_if_abandoned()
        self._feed.wait(timeout=timeout)
        return self._feed.result()

    def __await__(self) -> Generator[Any, None, Result]:
        self._notice_if_abandoned()
        yield from self._feed.until().__await__()
        return self._feed.result()

    def __iter__(self) -> Iterator[Step]:
        self._notice_if_abandoned()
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
        self._notice_if_abandoned()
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
        """Cancels the run and returns at once. The run ends as `CANCELLED`, unless it has already ended."""
        if not self.done and self._process == os.getpid():
            self._source.cancel()

    def send(self, text: str) -> bool:
        """Adds a user's message, which the next model call sees. Returns False if the run has ended."""
        return not self.done and self._source.send(text)

    def _notice_if_abandoned(self) -> None:
        if self._process != os.getpid() and not self.done:
            self._feed.outcome = ClosedError("the run goes on in the process that this one forked from")
        elif self._feed.loop is not None and self._feed.loop.is_closed():
            self._source.executor.drop_dead_links()

    async def _until_stored(self) -> None:
        assert isinstance(self._source, _Execution)
        await self._feed.until(self._source.is_stored)
        if not self._source.is_stored():
            self._feed.result()

    def _has_more_than(self, steps: int) -> bool:
        return len(self._feed.steps) > steps

    def _stream(self) -> Generator[Step | Result]:
        try:
            yield from self
            yield self.result()
        finally:
            self._leave()

    def _leave(self) -> None:
        """Its caller has stopped waiting. Only a run with a key of the user's can be found again."""
        if _keys.is_made_up(self.key):
            self.cancel()


class _Execution:
    """A run or a turn that this process carries out."""

    def __init__(self, executor: Executor, scope: Scope) -> None:
        self.key = scope.key
        self.feed = scope.feed
        self.executor = executor
        self._scope = scope

    def __del__(self) -> None:
        self._scope.drop_handle()

    def is_stored(self) -> bool:
        return self.feed.is_attached or self._scope.is_found

    def cancel(self) -> None:
        self._scope.link.do(self._scope, self._scope.cancel)

    def send(self, text: str) -> bool:
        feed, scope = self.feed, self._scope
        if feed.may_block():
            feed.wait(lambda: feed.is_attached)
        if feed.outcome is not None:
            return False
        if feed.is_attached:
            return self.executor.control.send(self.key, text)
        # The session is still being opened, by the very loop that called us.
        data = records.from_text("a message", text)
        scope.early_message = self.executor.control.store_message(self.key, data, after=0)
        return True
