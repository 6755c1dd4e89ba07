"""Makes a set of a flow's tasks, such as `asyncio.wait` gives, have the same order in every replay."""

import asyncio
import itertools
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from agentgpu._spend import current_invocation

_hashes: ContextVar[tuple[object, Iterator[int]] | None] = ContextVar("agentgpu_task_hashes", default=None)


class _NumberedTask(asyncio.Task[Any]):
    """A task's usual hash is its address."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


def number_tasks(key: str) -> None:
    """Those that the calling function starts. asyncio has all tasks in one set, so keys start apart."""
    _hashes.set((current_invocation.get(), itertools.count(zlib.crc32(key.encode()) * 1_000_003)))


def new_task(coroutine: Any, loop: asyncio.AbstractEventLoop, options: dict[str, Any]) -> asyncio.Task[Any]:
    numbered = _hashes.get()
    if numbered is None or numbered[0] is not current_invocation.get():
        return asyncio.Task(coroutine, loop=loop, **options)
    return _NumberedTask(next(numbered[1]), coroutine, loop=loop, **options)
