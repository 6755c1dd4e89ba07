"""Takes a graph's chunks from its run to the caller. The graph goes on when the next is asked for."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Relay:
    _loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self._queue: asyncio.Queue[tuple[Any, Future[None]] | None] = asyncio.Queue()
        self._lock = threading.Lock()
        self._waiting: set[Future[None]] = set()
        self._goes_on: bool | None = None
        """Whether the graph does, once the caller has left."""

    def send(self, chunk: Any) -> Future[None]:
        """From any thread. The future is cancelled if the graph is to stop."""
        taken: Future[None] = Future()
        with self._lock:
            if self._goes_on is None:
                self._waiting.add(taken)
                self._loop.call_soon_threadsafe(self._queue.put_nowait, (chunk, taken))
                return taken
        _release(taken, self._goes_on)
        return taken

    async def chunks(self, run: Callable[[], Awaitable[None]], outlasts_caller: bool) -> AsyncGenerator[Any]:
        self._loop = asyncio.get_running_loop()
        task = asyncio.ensure_future(run())
        task.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while (item := await self._queue.get()) is not None:
                yield item[0]
                with self._lock:
                    self._waiting.discard(item[1])
                _release(item[1], goes_on=True)
            task.result()
        finally:
            try:
                if task.cancel():
                    await asyncio.wait([task])
            finally:
                with self._lock:
                    self._goes_on = outlasts_caller
                for taken in self._waiting:
                    _release(taken, outlasts_caller)


def _release(taken: Future[None], goes_on: bool) -> None:
    if not goes_on:
        taken.cancel()
    elif taken.set_running_or_notify_cancel():
        taken.set_result(None)


def blocking(chunks: AsyncGenerator[T], loop: asyncio.AbstractEventLoop) -> Generator[T]:
    async def following() -> list[T]:
        async for chunk in chunks:
            return [chunk]
        return []

    step: Future[list[T]] | None = None
    try:
        while found := (step := asyncio.run_coroutine_threadsafe(following(), loop)).result():
            yield found[0]
    finally:
        if step is not None and not step.cancel():  # A cancelled one closes the generator by itself.
            closing = chunks.aclose()
            with suppress(RuntimeError):  # The loop has ended with its runtime.
                closed = asyncio.run_coroutine_threadsafe(closing, loop)
                if loop.is_running() and asyncio._get_running_loop() is not loop:
                    closed.result()
