"""Finds the runs and turns of some agents that need a process, and carries them out in this one."""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial

from agentgpu import _keys
from agentgpu._native import OrphanFinder
from agentgpu._runs import opening, unopened
from agentgpu._runs.control import Orphan
from agentgpu._runs.executor import Executor
from agentgpu._runs.plan import Plan
from agentgpu._runs.scope import Scope
from agentgpu.errors import ClosedError, NoDaemonError, RunError
from agentgpu.steps import _Answerer

_log = logging.getLogger("agentgpu")
_BATCH = 64
_FEW = 8
# Looks come less often if each takes long, as in a large table.
_LOOK_S, _LOOK_S_MAX, _PAUSE_PER_LOOK = 0.1, 0.5, 10
# A run that this process could not carry out is tried again after a pause, which doubles.
_RETRY_S, _RETRY_S_MAX = 1.0, 60.0


class _TakenError(RunError):
    """Another process was quicker."""


class Takeovers:
    """One thread calls `look`. Once `stop` has returned, no further run is taken."""

    def __init__(
        self,
        runtime: _Answerer,
        executor: Executor,
        plans: Sequence[Plan],
        loop: asyncio.AbstractEventLoop,
        context: Context,
    ) -> None:
        self.stopped = threading.Event()
        self._runtime = runtime
        self._executor = executor
        self._plans: dict[str, list[Plan]] = {}
        for plan in plans:
            self._plans.setdefault(plan.name, []).append(plan)
        self._loop = loop
        self._context = context
        self._lock = threading.Lock()
        self._finder: OrphanFinder | None = None
        self._list_at = 0.0
        """When to list the orphans even if there is no news."""
        self._found: dict[str, int] = {}
        self._foreign: dict[str, int] = {}
        """Those of `_found` that no agent here can take, so that each is read only once."""
        self._failures: dict[str, tuple[float, float]] = {}
        """By key: when to try again, and the pause until then."""
        self._reported: set[str] = set()
        self._sweeper = unopened.Sweeper(executor.control, plans)

    def stop(self) -> None:
        with self._lock:
            self.stopped.set()

    def disconnect(self) -> None:
        self._finder, self._list_at = None, 0.0

    def look(self) -> float:
        """Returns the seconds until the next look."""
        self._take_unopened()
        began = time.monotonic()
        if self._finder is None:
            self._finder = self._executor.daemon.connect(OrphanFinder)
        if not self._finder.has_news() and began < self._list_at:
            return _LOOK_S
        keys = self._list(self._finder)
        listed = time.monotonic()
        pause = min(max(_PAUSE_PER_LOOK * (listed - began), _LOOK_S), _LOOK_S_MAX)
        while keys and time.monotonic() < listed + pause and not self.stopped.is_set():
            self._await_openings(self._take(keys[-_BATCH:]))
            del keys[-_BATCH:]
        if keys:
            self._list_at = 0.0
        return max(listed + pause - time.monotonic(), 0)

    def _list(self, finder: OrphanFinder) -> list[str]:
        """The keys to try, last first. Each worker has its own order, and begins with those that are new."""
        earlier, self._found = self._found, self._executor.control.orphaned(finder.list())
        self._foreign = {key: run for key, run in self._foreign.items() if self._found.get(key) == run}
        self._list_at, now = float("inf"), time.monotonic()
        keys = self._found.keys() - self._foreign.keys()
        for key, (retry_at, _) in self._failures.copy().items():
            if key in keys and now < retry_at:
                keys.remove(key)
                self._list_at = min(self._list_at, retry_at)
            elif now > retry_at + _RETRY_S_MAX:
                self._failures.pop(key, None)
        old, new = list(keys & earlier.keys()), list(keys - earlier.keys())
        random.shuffle(old)
        random.shuffle(new)
        if len(new) > _FEW:  # Half are left until the next look, so that other workers get their share.
            del new[len(new) // 2 :]
            self._list_at = 0.0
        return old + new

    def _take(self, keys: list[str]) -> list[Scope]:
        executor = self._executor
        free = [key for key in keys if not executor.queues.is_busy(key)]
        if len(free) < len(keys):
            self._list_at = 0.0
        seen = executor.control.inspect_all(free)
        ownerless = {one.key: one for one in seen if one.inspection and not one.inspection.owned}
        orphans = executor.control.read_orphans(list(ownerless.values()))
        batch = []
        for key, session in ownerless.items():
            if isinstance(orphan := orphans.get(key), Exception):
                self._try_later(key, orphan)
                self._list_at = 0.0
            elif orphan is None or (plan := self._plan_for(orphan)) is None:
                self._foreign[key] = self._found[key]
            elif scope := self._begin(plan, orphan, session.run):
                batch.append(scope)
            else:
                self._list_at = 0.0
        return batch

    def _take_unopened(self) -> None:
        for orphan in self._sweeper.sweep_if_due():
            retry_at, _ = self._failures.get(orphan.key, (0, 0))
            if time.monotonic() >= retry_at and (plan := self._plan_for(orphan)) is not None:
                self._begin(plan, orphan, 0)

    def _plan_for(self, orphan: Orphan) -> Plan | None:
        name = orphan.begun["agent"]
        plan = next(filter(orphan.fits, self._plans.get(name, ())), None)
        if plan is None and name not in self._reported:
            self._reported.add(name)
            _log.warning(
                "no agent that is served here can take the run %r, of %r; see Runtime.stranded()",
                orphan.key,
                name,
            )
        return plan

    def _begin(self, plan: Plan, orphan: Orphan, run: int) -> Scope | None:
        with self._lock:
            if self.stopped.is_set():
                return None
            go_on = partial(self._go_on, orphan, run)
            return self._executor.take(self._runtime, plan, orphan, go_on, self._loop, self._context.copy())

    async def _go_on(self, orphan: Orphan, run: int, scope: Scope) -> None:
        scope.is_kept = not _keys.is_made_up(orphan.key)
        scope.feed.on_end.append(partial(self._ended, scope))
        if await (
            opening.take_over(scope, run)
            if orphan.has_session
            else unopened.take(scope, orphan, self._executor.recent_chats)
        ):
            return
        if self._executor.queues.let_go(scope):
            scope.end(_TakenError())
        else:  # A caller has joined it meanwhile.
            await opening.run_once(scope, None)

    def _await_openings(self, batch: list[Scope]) -> None:
        """So a worker whose event loop is busy takes fewer."""
        for feed in (scope.feed for scope in batch):
            while not (feed.is_attached or feed.outcome or self.stopped.is_set() or self._loop.is_closed()):
                with suppress(TimeoutError):
                    feed.wait(partial(getattr, feed, "is_attached"), _LOOK_S)

    def _ended(self, scope: Scope) -> None:
        error = scope.feed.outcome
        if not isinstance(error, BaseException):
            self._failures.pop(scope.key, None)
        elif not isinstance(error, _TakenError | ClosedError | NoDaemonError):
            self._try_later(scope.key, error)

    def _try_later(self, key: str, error: BaseException) -> None:
        pause = min(2 * self._failures.get(key, (0, _RETRY_S / 2))[1], _RETRY_S_MAX)
        self._failures[key] = time.monotonic() + pause, pause
        _log.warning("the run %r can't go on, and is tried again in %g s: %r", key, pause, error)
