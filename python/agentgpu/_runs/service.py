"""What `Runtime.serve` returns: a thread that takes runs over and unloads them, and a drain at the end."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from agentgpu import _keys
from agentgpu._runs.drain import Drain
from agentgpu._runs.executor import Executor
from agentgpu._runs.plan import Plan
from agentgpu._runs.run_queues import Entry
from agentgpu._runs.scope import Scope
from agentgpu._runs.takeovers import Takeovers
from agentgpu._spend import context_for_run
from agentgpu.errors import ClosedError, HandedOverError, InvalidError, NoDaemonError
from agentgpu.steps import _Answerer

_log = logging.getLogger("agentgpu")
_UNLOAD_AFTER_S = 1.0  # A shorter wait is not worth reading the run again.
_AFTER_ERROR_S = 0.1


class Service:
    """A context manager, for `with` or `async with`."""

    def __init__(self, runtime: _Answerer, executor: Executor, plans: Sequence[Plan], drain_s: float) -> None:
        self.is_draining = False
        self._runtime = runtime
        self._executor = executor
        self._plans = plans
        self._agents = {plan.agent for plan in plans}
        self._drain_s = drain_s
        self._takeovers: Takeovers | None = None
        self._idle: deque[tuple[float, Scope]] = deque()

    def __enter__(self) -> None:
        self._begin(self._executor.background_loop())

    def __exit__(self, *_: object) -> None:
        try:
            self._begin_drain().wait()
        finally:
            self._end()

    async def __aenter__(self) -> None:
        self._begin(asyncio.get_running_loop())

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._begin_drain().until_done()
        finally:
            self._end()

    def covers(self, plan: Plan) -> bool:
        """Not another agent of the same name, which may have other tools."""
        return plan.agent in self._agents

    def knows(self, name: str) -> bool:
        return any(plan.name == name for plan in self._plans)

    def note_idle(self, scope: Scope) -> None:
        """The collector may call this, so it takes no lock."""
        self._idle.append((time.monotonic() + _UNLOAD_AFTER_S, scope))

    def stop(self) -> None:
        if self._takeovers is not None:
            self._takeovers.stop()

    def _begin(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._takeovers is not None:
            raise InvalidError("what `serve` returns can be entered only once; call `serve` again")
        self._takeovers = Takeovers(self._runtime, self._executor, self._plans, loop, context_for_run())
        self._executor.add_service(self)
        for entry in self._entries():
            if entry.scope.idle_calls is not None:
                self.note_idle(entry.scope)
        thread = threading.Thread(
            target=self._serve, args=[self._takeovers, loop], name="agentgpu-serve", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            self._executor.remove_service(self)
            raise

    def _begin_drain(self) -> Drain:
        # A forked child that leaves its parent's `with` has no service to end.
        is_ours = self in self._executor.services
        if is_ours:
            self.is_draining = True
            self.stop()
        return Drain(
            self._entries if is_ours else list, self._hand_over, self._drain_s, waits_for_models=True
        )

    def _end(self) -> None:
        self._executor.remove_service(self)
        for scope in [entry.scope for entry in self._entries() if entry.scope.is_draining]:  # Latecomers.
            scope.link.do(scope, self._hand_over, scope)
        self._idle.clear()

    def _entries(self) -> list[Entry]:
        return [entry for entry in self._executor.queues.entries() if self.covers(entry.scope.plan)]

    def _hand_over(self, scope: Scope) -> None:
        key = scope.key
        if not scope.feed.is_attached:
            return scope.fail(ClosedError(f"`serve` ended before the run or turn {key!r} could start"))
        self._executor.spare_chat(key)
        return scope.fail(
            HandedOverError(f"`serve` has ended, so the run {key!r} is left to another process")
        )

    def _serve(self, takeovers: Takeovers, loop: asyncio.AbstractEventLoop) -> None:
        pause, last_problem = 0.0, ""
        while not takeovers.stopped.wait(pause) and not loop.is_closed():
            try:
                self._unload_idle()
                pause = takeovers.look()
            except Exception as error:  # A user's store may raise anything.
                takeovers.disconnect()
                pause = _AFTER_ERROR_S
                # A private daemon changes hands with every deploy, which ends the finder's connection.
                if not isinstance(error, ClosedError | NoDaemonError) and repr(error) != last_problem:
                    last_problem = repr(error)
                    _log.warning("`serve` could not look for runs, and keeps trying", exc_info=error)
        takeovers.disconnect()

    def _unload_idle(self) -> None:
        now = time.monotonic()
        with suppress(IndexError):  # The service may end meanwhile.
            while self._idle[0][0] <= now:
                scope = self._idle.popleft()[1]
                scope.link.do(scope, self._unload, scope)

    def _unload(self, scope: Scope) -> None:
        if scope.idle_calls is None or scope.work is None:
            return
        if scope.is_kept and _keys.is_made_up(scope.key):  # Whoever took a keyless chat's turn would end it.
            return
        if not scope.is_at_rest(waits_for_model=True):
            self.note_idle(scope)
        elif self._executor.queues.let_go(scope):
            scope.fail(HandedOverError(f"the run {scope.key!r} only waits, and has been unloaded"))
