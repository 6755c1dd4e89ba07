"""Workers, which carry out the calls that programs send to a queue."""

import asyncio
import inspect
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import SupportsIndex, TypeAlias

from agentgpu import _keys
from agentgpu._daemon.discovery import Daemon
from agentgpu._link.threads import Threads
from agentgpu.client import Client, Decision
from agentgpu.errors import ClosedError, InvalidError, NoDaemonError

CAPACITY_MAX = 65_535
SERVE_TAG = 1  # Answers have 0.

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Work:
    """One copy of a call, which a worker's handler carries out."""

    key: str
    """The key of the session that made the call."""
    program: str
    """The name of the session's program."""
    effect: str
    """The name of the work that the call asks for."""
    args: dict[str, int]
    """The call's arguments."""
    index: int
    """Which copy of the call this is, counted from 0."""
    count: int
    """How many copies the call has."""
    redelivered: bool
    """True if a worker that has gone held this copy. It may have done some or all of the work."""
    idempotency_key: str
    """A text that is the same for each delivery of this copy, and differs for any other work."""


Answer: TypeAlias = str | tuple[str, Mapping[str, SupportsIndex]]
"""What a handler returns: the name of an event, alone or with its fields."""
Handler: TypeAlias = Callable[[Work], Answer | Awaitable[Answer]]
"""A function that carries out work. A plain one runs in a thread, and an async one on the worker's event
loop.
"""


class Worker:
    """Carries out the calls that programs send to a queue.

    If the handler raises an exception and there is no `failure` event, the worker stops, the copy goes to
    another worker, and `run` raises the exception. The worker also stops, and `run` raises, if the program
    refuses or ignores an answer. One that its cluster evicts drops its copies, and connects anew.

    Args:
        queue: The name of the queue.
        handler: The function that is called for each copy of a call.
        capacity: How many copies the worker handles at once.
        failure: The event to answer with if the handler raises an exception.
        socket: The daemon's socket, as for `Client`.
    """

    def __init__(
        self,
        queue: str,
        handler: Handler,
        *,
        capacity: int = 1,
        failure: str | None = None,
        socket: str | os.PathLike[str] | Daemon | None = None,
    ) -> None:
        if not isinstance(capacity, int) or not 1 <= capacity <= CAPACITY_MAX:
            raise InvalidError(f"a worker's capacity is 1 to {CAPACITY_MAX}, not {capacity!r}")
        self._queue = queue
        self._handler = handler
        self._capacity = capacity
        self._failure = failure
        self._client = Client(socket)
        self._threads = Threads(capacity)
        self._tasks: set[asyncio.Task[None]] = set()
        self._running = 0  # Handlers. A task leaves the set only a turn of the loop after its handler ends.
        self._has_started = False
        self._is_stopping = False
        self._error: BaseException | None = None

    def run(self) -> None:
        """Serves the queue until `stop` is called. After Ctrl-C, unfinished copies go to other workers."""
        asyncio.run(self.arun())

    async def arun(self) -> None:
        """The same as `run`, for asyncio. If it is cancelled, unfinished copies go to other workers."""
        if self._has_started:
            raise InvalidError("a worker runs only once")
        self._has_started = True
        try:
            while not await self._serve_unless_evicted():
                await self._rejoin()
        finally:
            for task in self._tasks:
                task.cancel()
            self._threads.close()
            self._client._daemon.do_aside(self._client.disconnect)  # It may wait for a leader.
            await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        """Stops taking work. `run` returns once the copies that the worker holds have been answered.

        Any thread or signal handler may call it.
        """
        self._is_stopping = True
        # The decision for this wakes `run`, which also reports whatever is wrong.
        with suppress(ClosedError, NoDaemonError, InvalidError):
            self._client.serve(self._queue, 0, SERVE_TAG)

    async def _serve_unless_evicted(self) -> bool:
        """Returns whether it is done."""
        try:
            await self._serve()
        except ClosedError as error:
            if not self._may_rejoin():
                raise
            logger.warning("the worker of %r has lost its copies: %s", self._queue, error)
            return self._is_stopping
        return True

    def _may_rejoin(self) -> bool:
        return self._client._daemon.is_in_cluster and not self._client._daemon.is_closed

    async def _rejoin(self) -> None:
        """Its copies have gone to other workers, so those that have not begun here never do."""
        lost, self._tasks = self._tasks, set()
        for task in lost:
            task.cancel()
        await asyncio.gather(*lost, return_exceptions=True)
        self._running = 0
        self._client = await asyncio.to_thread(Client, self._client._daemon)

    async def _serve(self) -> None:
        if not self._is_stopping:
            self._client.serve(self._queue, self._capacity, SERVE_TAG)
        while not self._is_stopping or self._running or self._client.unanswered:
            for decision in await self._client.async_wait():
                if not decision.work:
                    self._check(decision)
                elif not self._is_stopping:  # Else the disconnect gives it back.
                    self._start(decision)

    def _check(self, decision: Decision) -> None:
        # A session may well be closed while its work is out.
        if decision.status == "refused" and decision.reason != "no such session":
            if decision.tag == SERVE_TAG:
                raise InvalidError(f"cannot serve {self._queue!r}: {decision.reason}")
            self._fail(InvalidError(f"the daemon refused the answer for {decision.key!r}: {decision.reason}"))
        elif decision.status == "ignored":
            self._fail(InvalidError(f"no rule of {decision.state!r} took the answer for {decision.key!r}"))

    def _start(self, decision: Decision) -> None:
        self._running += 1
        task = asyncio.create_task(self._carry_out(decision))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _carry_out(self, decision: Decision) -> None:
        try:
            await self._answer(decision)
        except BaseException as error:  # Even SystemExit must give the copy back.
            if asyncio.current_task() in self._tasks:  # Else `_rejoin` has cancelled it.
                self._fail(error)
        finally:
            self._running -= 1

    async def _answer(self, decision: Decision) -> None:
        try:
            self._send(decision, *_event_and_fields(await self._call(_work_of(decision))))
        except Exception:
            if self._failure is None:
                raise
            logger.exception("copy %d of %s for %r failed", decision.index, decision.effect, decision.key)
            self._send(decision, self._failure)

    def _send(
        self, decision: Decision, event: str, fields: Mapping[str, SupportsIndex] | None = None
    ) -> None:
        try:
            self._client.answer(decision, event, fields)
        except ClosedError:
            if not self._may_rejoin():  # Else `_serve` hears of it too.
                raise

    async def _call(self, work: Work) -> object:
        if inspect.iscoroutinefunction(self._handler):
            return await self._handler(work)
        future: Future[object] = Future()
        self._threads.submit(partial(self._call_plain, work, future))
        answer = await asyncio.wrap_future(future)
        return await answer if inspect.isawaitable(answer) else answer

    def _call_plain(self, work: Work, future: Future[object]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(self._handler(work))
        except StopIteration:  # No asyncio future can hold one, so its waiter would hang.
            future.set_exception(RuntimeError("the handler raised StopIteration"))
        except BaseException as error:
            future.set_exception(error)

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        elif not isinstance(error, asyncio.CancelledError):
            logger.error("the worker of %r failed again while it was stopping", self._queue, exc_info=error)
        self.stop()


def _work_of(decision: Decision) -> Work:
    # After a restore, a session's call numbers come again. Only the same work may get the same key.
    work = repr((decision.key, decision.effect, sorted(decision.values.items()), decision.count))
    return Work(
        key=decision.key,
        program=decision.program or "",
        effect=decision.effect or "",
        args=decision.values,
        index=decision.index,
        count=decision.count,
        redelivered=decision.redelivered,
        idempotency_key=_keys.idempotency(work, f"{decision.run}-{decision.call}-{decision.index}"),
    )


def _event_and_fields(answer: object) -> tuple[str, Mapping[str, SupportsIndex] | None]:
    match answer:
        case str():
            return answer, None
        case (str() as event, Mapping() as fields):
            return event, fields
    raise InvalidError(f"a handler returns an event, or an event and its fields, not {answer!r:.80}")
