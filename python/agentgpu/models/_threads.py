"""Blocking calls. The loop's executor has few threads, and a cancelled call in it would hold up the exit."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from agentgpu._link.threads import Threads

_T = TypeVar("_T")
_threads = Threads(1024)


def start(work: Callable[[], _T]) -> Future[_T]:
    outcome: Future[_T] = Future()

    def run() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    _threads.submit(partial(contextvars.copy_context().run, run))
    return outcome
