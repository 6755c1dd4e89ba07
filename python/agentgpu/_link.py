"""One event loop's connection to the daemon and the store."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from agentgpu._feed import Feed
from agentgpu._native import Connection, Decision
from agentgpu.errors import ClosedError, Error
from agentgpu.store import Payload

if TYPE_CHECKING:
    from agentgpu._desk import Desk
    from agentgpu._jobs import Job, Report
    from agentgpu.runtime import Runtime

_Action: TypeAlias = tuple[Callable[..., object], tuple[Any, ...]]
_NAP_S = 0.002
UNWIND_S = 1
_ONE_LOOK, _FEW_LOOKS = range(1), range(16)


class Link:
    """Hands each decision to its session's listener, and holds inputs until their payloads are stored.

    `lock` guards the link and all the runs on it. `do`, `on_loop`, `post` and `fail` take it themselves.
    """

    def __init__(self, runtime: "Runtime", loop: asyncio.AbstractEventLoop, client: Connection) -> None:
        self.runtime = runtime
        self.loop = loop
        self.client = client
        self.store = runtime.store
        self.threads = runtime._threads
        self.listeners: dict[str, Callable[[Decision], None]] = {}
        self.dependants: dict[str, Callable[[BaseException], None]] = {}
        """By a run's key: what to tell if this link fails."""
        self.leavers: set[Feed] = set()
        """Of the runs that are cancelled, and have yet to end."""
        self.desks: dict[str, Desk] = {}
        self.error: BaseException | None = None
        self.lock = threading.RLock()
        self.ending_job: Job | None = None
        """While it is being reported: a job whose task or thread is free for another."""

        self._groups_writes = self.store.blocks
        self._payloads: list[Payload] = []
        self._forgotten: list[str] = []
        self._defaults: list[Payload] = []
        self._held: list[_Action] = []
        self._is_holding = False
        self._is_writing = False
        self._posted: deque[_Action] = deque()
        self._is_posted = False
        self._is_awake = False
        """A pump will come."""
        self._is_listening = self._is_napping = self._is_read_by_threads = False
        self._context = Context()
        self._descriptor = client.fileno()
        self._mourner = self._outlive_loop()
        self.on_loop(_start, self._mourner)

    def put(self, key: str, name: str, data: bytes) -> None:
        if self._groups_writes:
            self._payloads.append((key, name, data))
            self._is_holding = True
            self._wake()
        else:
            self.store.write(((key, name, data),))

    def put_default(self, key: str, name: str, data: bytes) -> None:
        """`put`, unless there is a payload of that name."""
        if self._groups_writes:
            self._defaults.append((key, name, data))
            self._is_holding = True
            self._wake()
        else:
            self.store.add(key, name, data)

    def forget(self, key: str) -> None:
        if self._groups_writes:
            self._forgotten.append(key)
            self._is_holding = True
            self._wake()
        else:
            self.store.write((), (key,))

    def send(self, action: Callable[..., None], *arguments: Any) -> None:
        """Calls `action`, mostly a method of `client`, in order and once all that was put is stored."""
        if self._is_holding:
            self._held.append((action, arguments))
        else:
            action(*arguments)
            if not self._is_awake:
                self._wake()

    def send_now(self, action: Callable[..., None], *arguments: Any) -> None:
        """For an input that names no payload, and may overtake those that wait for theirs."""
        if self.error is None:
            action(*arguments)
            self._wake()
        else:
            with suppress(Error):  # The connection may be what failed.
                action(*arguments)

    def report(self, job: "Job | None", report: "Report", value: Any, error: BaseException | None) -> None:
        """Reports a job's end, and follows the decisions that are there at once."""
        was_awake, self._is_awake, self.ending_job = self._is_awake, True, job
        try:
            report(value, error)
            while self.ending_job is not None and self._follow_up():
                pass
        except Exception as failure:
            self.fail(failure)
        goes_on_in_thread = job is not None and self.ending_job is None and not job.awaits
        self._is_awake, self.ending_job = was_awake, None
        self._is_read_by_threads |= goes_on_in_thread
        if not (was_awake or (goes_on_in_thread and self._is_napping and not self._is_holding)):
            self._wake()

    def do(self, action: Callable[..., object], *arguments: Any) -> None:
        """Calls `action` now, under the lock."""
        with self.lock:
            try:
                action(*arguments)
            except Exception as error:
                self.fail(error)

    def on_loop(self, action: Callable[..., object], *arguments: Any) -> None:
        """For what asyncio allows only on the loop's thread. It is dropped if the loop is closed."""
        if self._is_on_loop():
            self.do(action, *arguments)
        else:
            self.post(action, *arguments)

    def post(self, action: Callable[..., object], *arguments: Any) -> None:
        """Calls `action` later, in order, on the loop's thread and under the lock."""
        self._posted.append((action, arguments))
        if not self._is_posted:
            self._is_posted = True
            with suppress(RuntimeError):  # The loop is closed, and the runtime will fail this link.
                self.loop.call_soon_threadsafe(self._run_posted, context=self._context)

    def fail(self, error: BaseException) -> None:
        """Ends every run here with `error`. Their sessions go on without an owner, so none is lost."""
        with self.lock:
            if self.error is not None:
                return
            self.error = error
            self._is_holding = self._groups_writes = True  # So nothing more is stored, or sent by `send`.
            self.listeners.clear()
            while self.dependants:
                self.dependants.popitem()[1](error)
            self.on_loop(self._hang_up)
            if not self.loop.is_running():
                self._hang_up()

    async def _outlive_loop(self) -> AsyncGenerator[None, None]:
        """asyncio has no hook for a loop's end, but it closes the generators that are left."""
        try:
            yield
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(UNWIND_S):
                    for feed in self.leavers.copy():
                        await feed.until()
            self.fail(ClosedError("the event loop that carried out the run was closed"))

    def _hang_up(self) -> None:
        if not self.loop.is_closed():
            self._listen(False)
        self.client.disconnect()

    def _is_on_loop(self) -> bool:
        return asyncio._get_running_loop() is self.loop

    def _run_posted(self) -> None:
        self._is_posted = False
        while self._posted:
            action, arguments = self._posted.popleft()
            self.do(action, *arguments)

    def _wake(self) -> None:
        if self._is_awake:
            return
        self._is_awake = True
        if self._is_on_loop():
            self.loop.call_soon(self._pump, context=self._context)
        else:
            self.post(self._pump)

    def _pump(self) -> None:
        with self.lock:
            if self.error is not None:
                return
            self._is_awake = True
            try:
                is_busy = self._dispatch()
                # A decision may lead straight to another, as at the start and the end of a run.
                if is_busy and self._follow_up():
                    self._follow_up()
                if self._is_holding and not self._is_writing:
                    self._start_write()
                # What a decision started may be done by the loop's next turn. Only an empty turn sleeps.
                if is_busy or not self._fall_asleep():
                    self.loop.call_soon(self._pump, context=self._context)
                else:
                    self._is_awake = False
            except Exception as error:
                self.fail(error)

    def _follow_up(self) -> bool:
        """The answer to what was just sent is microseconds away: less than one turn of the loop."""
        if self._is_holding or self.client.unanswered == 0:
            return False
        if self._dispatch(_FEW_LOOKS):
            return True
        os.sched_yield()  # The engine may be waiting for this very core.
        return self._dispatch()

    def _dispatch(self, looks: range = _ONE_LOOK) -> bool:
        for _ in looks:
            if decisions := self.client.poll_list():
                break
        for decision in decisions:
            if listener := self.listeners.get(decision.key):
                listener(decision)
        return bool(decisions)

    def _fall_asleep(self) -> bool:
        # While threads read their own decisions, each would wake the loop for nothing, and cost them the GIL.
        naps = self._is_read_by_threads and self.client.unanswered == 0
        self._is_read_by_threads = False
        self._listen(not naps)
        if naps and not self._is_napping:
            self._is_napping = True
            self.loop.call_later(_NAP_S, self._end_nap, context=self._context)
        return naps or self.client.arm()

    def _end_nap(self) -> None:
        with self.lock:
            self._is_napping = False
            self._wake()

    def _hear_bell(self) -> None:
        with self.lock:
            self._wake()

    def _listen(self, is_wanted: bool) -> None:
        if is_wanted and not self._is_listening:
            self.loop.add_reader(self._descriptor, self._hear_bell)
        elif self._is_listening and not is_wanted:
            self.loop.remove_reader(self._descriptor)
        self._is_listening = is_wanted

    def _start_write(self) -> None:
        write = partial(self.store.write, self._payloads, self._forgotten, self._defaults)
        held, self._held = self._held, []
        self._payloads, self._forgotten, self._defaults = [], [], []
        self._is_writing = True
        self.runtime._writers.submit(partial(self._write, write, held))

    def _write(self, write: Callable[[], None], held: list[_Action]) -> None:
        try:
            write()
        except Exception as error:
            self.fail(error)
        else:
            self.post(self._release, held)

    def _release(self, held: list[_Action]) -> None:
        if self.error is not None:
            return
        self._is_writing = False
        if not (self._payloads or self._forgotten or self._defaults):
            held += self._held
            self._held = []
            self._is_holding = False
        for action, arguments in held:
            action(*arguments)
        self._wake()


def _start(generator: AsyncGenerator[None, None]) -> None:
    with suppress(StopIteration):
        generator.asend(None).send(None)
