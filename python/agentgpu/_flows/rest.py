"""Finds out when a flow only waits, so that it can do without a process."""

import asyncio
import time
from contextvars import Context
from typing import Protocol

from agentgpu._flows.loop_timers import has_timer
from agentgpu._runs import idleness
from agentgpu._runs.scope import Scope
from agentgpu._storage.flow_log import FlowLog

# A wait counts once it has lasted this long. For a long log, that is several times as long as a replay.
_AFTER_S, _AFTER_PER_RECORD_S = 0.1, 0.0005


class Waiting(Protocol):
    def only_wait(self) -> bool: ...

    def cancel_left(self) -> bool:
        """Returns whether there was any call that a dead process had left."""


class Rest:
    is_resting = _is_due = _is_stopped = False
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, scope: Scope, log: FlowLog, steps: Waiting) -> None:
        self.active_at = time.monotonic()
        self._scope = scope
        self._log = log
        self._steps = steps

    def note_activity(self) -> None:
        self.active_at = time.monotonic()
        if self.is_resting or self._scope.root.idle_calls is not None:
            self.is_resting = False
            idleness.wake(self._scope)

    def note_wait(self) -> None:
        """A step, or a part of one, has begun to wait."""
        if not self._is_due and not self._is_stopped:
            self._is_due = True
            self._scope.link.on_loop(self._scope, self._look_in, self._patience_s())

    def stop(self) -> None:
        self._is_stopped = True
        if self._timer is not None:
            self._scope.link.on_loop(self._scope.link, self._timer.cancel)

    def _patience_s(self) -> float:
        return _AFTER_S + self._log.length * _AFTER_PER_RECORD_S

    def _look_in(self, seconds: float) -> None:
        link = self._scope.link
        if not self._is_stopped:
            self._is_due = True
            self._timer = link.loop.call_later(seconds, link.do, self._scope, self._look, context=Context())

    def _look(self) -> None:
        scope, self._timer, self._is_due = self._scope, None, False
        if not self._steps.only_wait():
            return None
        if (left_s := self.active_at + self._patience_s() - time.monotonic()) > 0:
            return self._look_in(left_s)
        if has_timer(self._steps):
            return self._look_in(max(time.monotonic() - self.active_at, _AFTER_S))
        if self._steps.cancel_left():
            return None
        self.is_resting = True
        if scope.parent is None:
            return idleness.review(scope)
        return None if scope.parent.work is None else scope.parent.work.note_wait()
