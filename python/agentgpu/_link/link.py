"""One event loop's connection to the daemon and the store."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from agentgpu._daemon.clock import Clock
from agentgpu._link.announcer import Announcer
from agentgpu._link.exits import contain_exits
from agentgpu._link.feed import Feed
from agentgpu._link.store_queue import Owner, StoreQueue
from agentgpu._link.threads import Threads
from agentgpu._native import Connection, Decision, StoreConnection
from agentgpu._storage.run_table import RunTable
from agentgpu.errors import ClosedError, Error, NoDaemonError
from agentgpu.store import Store

Report: TypeAlias = Callable[[Any, BaseException | None], None]
Listener: TypeAlias = tuple[Owner, Callable[[Decision], None]]
Owned: TypeAlias = tuple[str, int, int]
"""A session's key, its run or 0, and the first of its calls that nobody has started or 0."""

_log = logging.getLogger("agentgpu")
_DISOWN_TAG = 2**32 - 4
_NAP_S = 0.002
UNWIND_S = 1
_LOOKS = range(15)
_LOCK_RETRY_S = 20e-6
_WAKE_S = 100e-6  # Ample for a parked engine.
_WAITS_SKIPPED = 32  # After one in vain. The daemon's policy may be holding events back.


class Connections(NamedTuple):
    socket: str
    client: Connection
    store: StoreConnection | None

    @staticmethod
    def to(socket: str, needs_store: bool) -> "Connections":
        client = Connection(socket)
        return Connections(socket, client, StoreConnection(socket, client) if needs_store else None)


class Link:
    """Hands each decision to its session's listener, and releases inputs once their payloads are stored.

    `lock` guards the link and all the runs on it. `do`, `on_loop`, `post` and `fail` take it themselves.
    Whatever is done for an owner fails only that one, unless the connection is at fault.
    """

    # Without slots, Python reads the attributes of an object with 30 or more by a slower path.
    __slots__ = (
        "__weakref__", "_context", "_descriptor", "_do_aside", "_given_up", "_has_followed", "_is_awake",
        "_is_durable", "_is_napping", "_is_posted", "_is_read_by_threads", "_lock_line", "_loop_watcher",
        "_posted", "_waits_to_skip", "_watched", "announcer", "awaiting_connection", "client", "clock",
        "ending_job", "error", "is_broken", "is_in_cluster", "leavers", "listeners", "lock", "loop",
        "on_overflow", "own_store", "owners", "run_table", "socket", "spare_tasks", "stores", "threads",
        "urgent",
    )  # fmt: skip

    client: Connection
    """From `attach` on."""
    run_table: RunTable
    clock: Clock
    is_in_cluster: bool
    """These three are its runtime's, which sets them."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        socket: str,
        own_store: Store | None,
        threads: Threads,
        service_threads: Threads,
        do_aside: Callable[[Callable[[], object]], None],
    ) -> None:
        """`do_aside` is for a call that may wait for a cluster's leader."""
        self.loop = loop
        self.socket = socket
        self.own_store = own_store
        self.threads = threads
        self.stores = StoreQueue(self._connect_store, own_store, service_threads, self._wake_from_outside)
        self.awaiting_connection: list[tuple[Owner, Callable[[], None]]] | None = []
        """What begins once it is connected. None from then on."""
        self.listeners: dict[str, Listener] = {}
        self.owners: dict[Owner, None] = {}
        """Whom to tell if this link fails."""
        self.on_overflow: dict[Owner, Callable[[], None]] = {}
        """Called when the daemon may have left out that a session was closed."""
        self.leavers: set[Feed] = set()
        """Of the runs that are cancelled, and have yet to end."""
        self.error: BaseException | None = None
        self.is_broken = False
        self.lock = threading.RLock()
        self._lock_line = threading.Lock()
        self.ending_job: Any = None
        """While it is being reported: a job whose task or thread is free for another."""
        self.spare_tasks: dict[Owner, tuple[asyncio.Task[None], asyncio.Future[Any], Context]] = {}
        """For each run, at most one task that awaits its next job."""
        self.urgent: deque[Callable[[], None]] = deque()
        self._is_awake = True
        """A pump will come. The first follows `attach`."""

        self._do_aside = do_aside
        self._is_durable = False
        self._posted: deque[tuple[Owner, Callable[..., object], tuple[Any, ...]]] = deque()
        self._given_up: deque[tuple[set[str], Callable[[], None]]] = deque()
        self._is_posted = self._is_napping = self._is_read_by_threads = False
        self._has_followed = False
        self._waits_to_skip = 0
        self._context = Context()
        self._descriptor = -1
        self._watched: set[int] = set()
        self._loop_watcher = self._outlive_loop()
        self.announcer = Announcer(loop, socket, partial(self.do, self), partial(self.post, self))
        self.on_loop(self, self._settle_in)

    def attach(self, connections: Connections) -> None:
        """From any thread. Its runs may be started and cancelled before."""
        with self.lock:
            if self.error is None:
                _, self.client, store = connections
                self.stores.connection, self._descriptor = store, self.client.fileno()
                self._is_durable = self.own_store is None and store is not None and store.folder is not None
                return self.on_loop(self, self._begin)
        return connections.client.disconnect()

    def await_lock(self) -> None:
        """Takes `lock` for a job's thread, but only at a moment when that has the GIL.

        A thread that blocks on it would get it first, and then wait for the GIL. That stops the thread which
        is running, and from then on they would all change places at every step.
        """
        with self._lock_line:
            while not self.lock.acquire(False):
                time.sleep(_LOCK_RETRY_S)

    def send_now(self, action: Callable[..., None], *arguments: Any) -> None:
        """For an input that names no payload. It is tried even while the link is going down."""
        if self.error is None:
            action(*arguments)
            self.wake()
        else:
            with suppress(Error):  # The connection may be what failed.
                action(*arguments)

    def report(
        self, owner: Owner, job: Any, report: Report, value: Any, failure: BaseException | None
    ) -> None:
        """Reports a job's end, and follows the decisions that are there at once."""
        was_awake, self._is_awake, self.ending_job = self._is_awake, True, job
        if self.urgent:
            self.run_urgent()
        try:
            report(value, failure)
        except Exception as error:
            self.blame(owner, error)
        try:
            while self.ending_job is not None and self._follow_up():
                pass
        except Exception as error:
            self._break(error)
        goes_on = job is not None and self.ending_job is None
        self._is_awake, self.ending_job = was_awake, None
        if not goes_on:
            # A run that has ended here is often followed by its caller's next, and sleeping is dear.
            self._has_followed = not self._is_durable and self._is_on_loop()
        elif not job.awaits:
            self._is_read_by_threads = True
            if self._is_napping and not self.stores.filling.held:
                return
        if not was_awake:
            self.wake()

    def do(self, owner: Owner, action: Callable[..., object], *arguments: Any) -> None:
        """Calls `action` now, under the lock, unless its owner has failed. A pump follows."""
        with self.lock:
            try:
                if not owner.is_broken:
                    action(*arguments)
            except Exception as error:
                self.blame(owner, error)
            self.wake()

    def on_loop(self, owner: Owner, action: Callable[..., object], *arguments: Any) -> None:
        """For what asyncio allows only on the loop's thread. It is dropped if the loop is closed."""
        if self._is_on_loop():
            self.do(owner, action, *arguments)
        else:
            self.post(owner, action, *arguments)

    def post(self, owner: Owner, action: Callable[..., object], *arguments: Any) -> None:
        """Calls `action` later, in order, on the loop's thread and under the lock."""
        self._posted.append((owner, action, arguments))
        if not self._is_posted:
            self._is_posted = True
            self.call_soon(self._run_posted)

    def post_urgently(self, action: Callable[[], None]) -> None:
        """Calls `action` under the lock, before any job that ends after this is reported."""
        self.urgent.append(action)
        self.post(self, self.run_urgent)

    def run_urgent(self) -> None:
        while self.urgent:
            self.urgent.popleft()()

    def call_soon(self, action: Callable[[], object]) -> None:
        """From any thread, and without the lock."""
        with suppress(RuntimeError):  # The loop is closed, and the runtime will fail this link.
            self.loop.call_soon_threadsafe(action, context=self._context)

    def wake(self) -> None:
        if self._is_awake or self.error is not None:
            return
        self._is_awake = True
        if self._is_on_loop():
            self.loop.call_soon(self._pump, context=self._context)
        else:
            self.call_soon(self._pump)

    def blame(self, owner: Owner, error: Exception) -> None:
        if isinstance(error, ClosedError | NoDaemonError):
            self._break(error)
        else:
            owner.fail(error)

    def give_up(self, sessions: list[Owned], then: Callable[[], None]) -> None:
        """Leaves the sessions without an owner. `then` follows once these and all earlier ones have none."""
        try:
            for key, run, call in sessions:
                if call or self.error is None:  # A link that goes down leaves its sessions anyway.
                    self.send_now(self.client.disown, key, run, call, _DISOWN_TAG)
        except Error as error:
            self.fail(error)
        if self.error is not None or not sessions:
            return then()
        keys = {key for key, _, _ in sessions}
        self.listeners.update(dict.fromkeys(keys, (self, partial(self._hear_disowned, keys))))
        return self._given_up.append((keys, then))

    def can_go_on(self, while_blocked: bool) -> bool:
        """Whether its loop runs while the caller waits."""
        return self.loop.is_running() and not (while_blocked and self._is_on_loop())

    def fail(self, error: BaseException) -> None:
        """Ends every run here with `error`. Their sessions go on without an owner, so none is lost."""
        with self.lock:
            if self.error is not None:
                return
            self.error, self.is_broken = error, True
            self.listeners.clear()
            for owner in list(self.owners):
                owner.fail(error)
            while self._given_up:
                self._given_up.popleft()[1]()
            if self._is_on_loop() or not self.loop.is_running():
                self._hang_up()
            else:
                self.call_soon(self._hang_up)

    def _break(self, error: Exception) -> None:
        """Nobody may be waiting for the runs, as with `serve`, and an operator must hear of an eviction."""
        if self.error is None and self.owners and self.is_in_cluster:
            _log.warning("this process has lost its runs, which are left to `serve` or `recover`: %s", error)
        self.fail(error)

    def _settle_in(self) -> None:
        contain_exits(self.loop)
        self.announcer.start()
        with suppress(StopIteration):
            self._loop_watcher.asend(None).send(None)

    def _begin(self) -> None:
        waiting, self.awaiting_connection, self._is_awake = self.awaiting_connection, None, False
        for owner, begin in waiting or ():
            self.do(owner, begin)

    def _connect_store(self) -> StoreConnection:
        return StoreConnection(self.socket, self.client)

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
        with self.lock:
            while self._watched and not self.loop.is_closed():
                self.loop.remove_reader(self._watched.pop())
            self.announcer.close(is_complete=self.stores.is_idle)
            self.stores.close()
            if self._descriptor >= 0:  # With inputs left to hand over, it would wait for a leader.
                self._do_aside(self.client.disconnect)

    def _hear_disowned(self, keys: set[str], decision: Decision) -> None:
        if decision.tag == _DISOWN_TAG:
            del self.listeners[decision.key]
            keys.remove(decision.key)
            while self._given_up and not self._given_up[0][0]:
                self._given_up.popleft()[1]()

    def _is_on_loop(self) -> bool:
        return asyncio._get_running_loop() is self.loop

    def _run_posted(self) -> None:
        self._is_posted = False
        while self._posted:
            owner, action, arguments = self._posted.popleft()
            self.do(owner, action, *arguments)

    def _wake_from_outside(self) -> None:
        with self.lock:
            self.wake()

    def _pump(self) -> None:
        with self.lock:
            if self.error is not None:
                return
            self._is_awake = True
            try:
                self._release_stored()
                # In small groups, some runs can go on while the others wait for the disk.
                is_busy = self._dispatch(
                    self.client.poll_few() if self._is_durable else self.client.poll_list()
                )
                # A decision may lead straight to another, as at the start and the end of a run.
                if is_busy and self._follow_up():
                    self._follow_up()
                if self.error is not None:
                    return
                self.stores.start()
                # What a decision started may be done by the loop's next turn. Only an empty turn sleeps.
                is_busy, self._has_followed = is_busy or self._has_followed, False
                if is_busy or not self._fall_asleep():
                    self.loop.call_soon(self._pump, context=self._context)
                else:
                    self._is_awake = False
            except Exception as error:
                self._break(error)

    def _hear_descriptor(self, descriptor: int) -> None:
        with self.lock:
            if self._is_awake:
                return
            # With no batch under way, a daemon that has gone would keep the store's descriptor readable.
            if descriptor not in (self._descriptor, self.stores.fileno()):
                self._watch(descriptor, False)
            self._pump()

    def _release_stored(self) -> None:
        if (batch := self.stores.advance()) is None:
            return
        for owner, action, arguments in batch.held:  # It may grow meanwhile.
            try:
                if not owner.is_broken:
                    action(*arguments)
            except Exception as error:
                self.blame(owner, error)
        batch.finish()

    def _follow_up(self) -> bool:
        """In memory, the answer to what was just sent is microseconds away: less than a turn of the loop."""
        if self._is_durable or self.error is not None:
            return False
        poll = self.client.poll_list
        if not (decisions := poll()):
            if self.client.unanswered == 0:
                return False
            for _ in _LOOKS:
                if decisions := poll():
                    break
            else:
                decisions = self._wait_for_wake_up()
        return self._dispatch(decisions)

    def _wait_for_wake_up(self) -> list[Decision]:
        until = time.monotonic() + (0 if self._waits_to_skip else _WAKE_S)
        # The engine may be waiting for this very core. But among many threads, another would take the GIL.
        yields = len(self.owners) == 1 or self._is_on_loop()
        while True:
            if yields:
                os.sched_yield()
            if (decisions := self.client.poll_list()) or time.monotonic() >= until:
                break
        if self._waits_to_skip:
            self._waits_to_skip -= 1
        elif not decisions:
            self._waits_to_skip = _WAITS_SKIPPED
        return decisions

    def _dispatch(self, decisions: list[Decision]) -> bool:
        for decision in decisions:
            if listener := self.listeners.get(decision.key):
                try:
                    listener[1](decision)
                except Exception as error:
                    self.blame(listener[0], error)
            if decision.overflow:
                for owner, check in list(self.on_overflow.items()):
                    self.do(owner, check)
        return len(decisions) > 0

    def _fall_asleep(self) -> bool:
        # While threads read their own decisions, each would wake the loop for nothing, and cost them the GIL.
        naps = self._is_read_by_threads and self.client.unanswered == 0
        self._is_read_by_threads = False
        self._watch(self._descriptor, not naps)
        if (descriptor := self.stores.fileno()) is not None:
            self._watch(descriptor, True)
        if naps and not self._is_napping:
            self._is_napping = True
            self.loop.call_later(_NAP_S, self._end_nap, context=self._context)
        return naps or self.client.arm()

    def _end_nap(self) -> None:
        with self.lock:
            self._is_napping = False
            self.wake()

    def _watch(self, descriptor: int, is_wanted: bool) -> None:
        if is_wanted and descriptor not in self._watched:
            self._context.copy().run(self.loop.add_reader, descriptor, self._hear_descriptor, descriptor)
            self._watched.add(descriptor)
        elif descriptor in self._watched and not is_wanted:
            self.loop.remove_reader(descriptor)
            self._watched.remove(descriptor)
