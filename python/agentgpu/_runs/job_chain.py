"""Several of a user's functions, plain or async, called one after the other as if they were one job."""

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any, TypeAlias, TypeVar

from agentgpu._link.jobs import Job
from agentgpu._link.link import Report
from agentgpu._runs.scope import Scope
from agentgpu._spend import Invocation
from agentgpu._units import NO_LIMIT

T = TypeVar("T")
_Call: TypeAlias = tuple[Callable[[], Any], bool] | tuple[Callable[[], Any], bool, Context]
"""The call, whether it is async, and its context if that is not the run's."""
Calls: TypeAlias = Generator[_Call, Any, T]
"""Yields each call, and gets its value. A call that raises ends the chain."""


class JobChain:
    """It reports what `calls` returns or raises. That may be within `start`."""

    def __init__(self, scope: Scope, calls: Calls[Any], report: Report) -> None:
        self.on_late: Callable[[Any, Invocation], None] | None = None
        self._scope = scope
        self._calls = calls
        self._report = report
        self._job: Job | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, timeout_ms: int = NO_LIMIT) -> None:
        """A timeout is for calls that no session times."""
        self._go_on(None, None)
        if timeout_ms < NO_LIMIT:
            self._scope.link.on_loop(self._scope, self._start_timer, timeout_ms / 1000)

    def cancel(self) -> None:
        self._stop_timer()
        if self._job is not None:
            self._job.on_late = self.on_late
            self._job.cancel()
            self._job = None

    abandon = cancel

    def _go_on(self, value: Any, error: BaseException | None) -> None:
        self._job = None
        if error is not None:
            return self._end(None, error)
        try:
            call, awaits, *context = self._scope.as_caller(self._calls.send, value)
        except StopIteration as end:
            return self._end(end.value, None)
        except BaseException as raised:  # It may have met the user's validators.
            return self._end(None, raised)
        self._job = self._scope.start_job(call, awaits, self._go_on, *context)
        return None

    def _end(self, value: Any, error: BaseException | None) -> None:
        self._stop_timer()
        self._report(value, error)

    def _start_timer(self, seconds: float) -> None:
        if self._job is not None:
            link = self._scope.link
            self._timer = link.loop.call_later(seconds, link.do, self._scope, self._time_out, seconds)

    def _stop_timer(self) -> None:
        if (timer := self._timer) is not None:
            self._timer = None
            self._scope.link.on_loop(self._scope.link, timer.cancel)

    def _time_out(self, seconds: float) -> None:
        if self._job is not None:
            self.cancel()
            self._report(None, TimeoutError(f"no answer came within {seconds:g} s"))
