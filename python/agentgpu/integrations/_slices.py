"""Runs a coroutine with calls around each of its slices, which last from one suspension to the next."""

import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any


@types.coroutine
def in_slices(
    work: Awaitable[Any], before: Callable[[], Awaitable[None]], after: Callable[[], None]
) -> Generator[Any, Any, Any]:
    """What `before` raises, such as a cancellation, is raised inside `work`."""
    slices = work.__await__()
    resume: Callable[[Any], Any] = slices.send
    sent = None
    try:
        while True:
            try:
                yield from before().__await__()
            except GeneratorExit:
                raise
            except BaseException as error:
                resume, sent = slices.throw, error
            try:
                awaited = resume(sent)
            except StopIteration as stop:
                return stop.value
            finally:
                after()
            try:
                resume, sent = slices.send, (yield awaited)
            except GeneratorExit:
                raise
            except BaseException as error:
                resume, sent = slices.throw, error
    finally:
        slices.close()
