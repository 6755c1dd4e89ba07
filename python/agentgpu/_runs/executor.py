"""The runs and turns that one runtime carries out in this process, and their links and threads."""

import asyncio
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from agentgpu import _native
from agentgpu._daemon import presets
from agentgpu._daemon.discovery import Daemon
from agentgpu._link import relay
from agentgpu._link.background import BackgroundLoop
from agentgpu._link.link import UNWIND_S, Link
from agentgpu._link.threads import Threads
from agentgpu._runs.control import Control
from agentgpu._runs.forgetting import Forgetter
from agentgpu._runs.late_charges import LateCharges
from agentgpu._runs.opening import Start
from agentgpu._runs.plan import Plan
from agentgpu._runs.recent_chats import RecentChats
from agentgpu._runs.retention import Retention
from agentgpu._runs.scope import Scope
from agentgpu._runs.shared_limits import SharedLimits
from agentgpu._spend import context_for_run
from agentgpu._storage import requests
from agentgpu._storage.daemon_store import BlockingClient, DaemonStore
from agentgpu._storage.run_table import RunTable
from agentgpu._watch.looks import Looker
from agentgpu._watch.watches import Watches
from agentgpu.errors import ClosedError, Error, RunError
from agentgpu.steps import _Answerer
from agentgpu.store import Store

Opening: TypeAlias = Callable[[Scope], Coroutine[Any, Any, None]]

_THREADS_MAX = 1024
_SERVICE_THREADS_MAX = 8


@dataclass(slots=True, eq=False)
class _Entry:
    scope: Scope
    opening: Opening
    is_turn: bool
    start: Start | None


class Executor:
    """It refers to its runtime only through the runs under way, so a runtime that is dropped can close it."""

    def __init__(self, daemon: Daemon, own_store: Store | None) -> None:
        self.daemon = daemon
        self.client = BlockingClient(daemon)
        self.store: Store = DaemonStore(self.client) if own_store is None else own_store
        self.is_closed = False
        self._own_store = own_store
        self.run_table = RunTable(self.client, own_store is None)
        self.retention: Retention | None = None
        self._control = Control(daemon, self.client, self.store, self.run_table)
        self.looker = Looker(self.client, own_store)
        self.watches = Watches(daemon, self.looker)
        self._late_charges = LateCharges(self._control)
        self._threads = Threads(_THREADS_MAX)
        self._service_threads = Threads(_SERVICE_THREADS_MAX)
        self._reset()
        daemon.connect(_load_presets)
        daemon.on_giving_up = self._fail_links
        _executors[id(self)] = self

    @property
    def control(self) -> Control:
        self._check_open()
        return self._control

    def forgetter(self) -> Forgetter:
        self.drop_dead_links()
        return Forgetter(self.control, self.client, self.run_table, self._drop_forgotten)

    def start(
        self,
        runtime: _Answerer,
        plan: Plan,
        key: str,
        begin: Opening,
        *,
        blocking: bool,
        is_turn: bool = False,
        start: Start | None = None,
        is_watched: bool = False,
    ) -> Scope:
        """A turn waits for those of its chat that came before it. A run that is under way here is joined."""
        self._check_open()
        if key in self._queues:  # Its event loop may have been closed.
            self.drop_dead_links()
        running = asyncio._get_running_loop()
        with self._lock:
            link, budgets = self._link_for(
                self._background_loop() if blocking or running is None else running
            )
            scope = Scope(link, budgets, plan, key, context_for_run(), runtime)
            scope.feed.is_watched = is_watched
            with self._queue_lock:
                queue = self._queues.get(key)
                if queue is not None and not is_turn:
                    return _joined(queue[0], plan, start)
                entry = _Entry(scope, begin, is_turn, start)
                scope.feed.on_end.append(partial(self._ended, entry))
                self._queues.setdefault(key, deque()).append(entry)
        with link.lock:
            link.owners[scope] = None
            if link.error is not None:
                scope.fail(link.error)
        if queue is None:
            link.on_loop(scope, _begin, entry)
        return scope

    def is_carrying_out(self, key: str) -> bool:
        return key in self._queues

    def would_block(self, key: str) -> bool:
        """Whether that run can't go on while this thread waits."""
        with self._queue_lock:
            return any(not entry.scope.feed.may_block() for entry in self._queues.get(key, ()))

    def forget_dropped_chats(self) -> None:
        """Those without a key, which nobody can speak to any more."""
        keys = [key for key in self.dropped_chats.copy() if key not in self._queues]
        self.dropped_chats.difference_update(keys)
        self.keyless_chats.difference_update(keys)
        for key in keys:
            self.recent_chats.take(key)
        if keys and self._own_store is not None:
            self._own_store.write((), keys, ())
        elif keys:
            self.client.carry_out(
                [(requests.FORGET, key, "", b"", self.run_table.keyless_row_ms) for key in keys]
            )

    def drop_dead_links(self) -> None:
        has_ended = self.daemon.has_ended()
        with self._lock:
            for loop, (link, _) in list(self._links.items()):
                if has_ended or link.error is not None or loop.is_closed():
                    cause = "the daemon has ended" if has_ended else "the run's event loop was closed"
                    link.fail(ClosedError(cause))
                    del self._links[loop]

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
        self.watches.close()
        if self.retention is not None:
            self.retention.close()
        _await_leavers([link for link, _ in self._links.values()])
        self.dropped_chats |= self.keyless_chats
        with suppress(Error):
            self.forget_dropped_chats()
        self._fail_links(ClosedError("the runtime was closed"))
        if self._background is not None:
            self._background.stop()
        for part in self._late_charges, self._threads, self._service_threads, self.client, self.daemon:
            part.close()
        self.daemon.on_giving_up = None
        self._reset()

    def _reset(self) -> None:
        self.recent_chats = RecentChats()
        self.keyless_chats: set[str] = set()
        self.dropped_chats: set[str] = set()
        self._lock = threading.RLock()
        self._queue_lock = threading.Lock()  # Nothing else is taken under it.
        self._links: dict[asyncio.AbstractEventLoop, tuple[Link, SharedLimits]] = {}
        self._queues: dict[str, deque[_Entry]] = {}
        self._background: BackgroundLoop | None = None

    def _after_fork(self) -> None:
        """The parent goes on with its runs. Their loops share descriptors with it, so none is touched."""
        _inherited.append((self._links, self._queues, self._background))
        self._reset()
        self.client.after_fork()
        self._late_charges.after_fork()
        self.watches = self.watches.after_fork()

    def _drop_forgotten(self, keys: list[str]) -> None:
        for key in keys:
            self.recent_chats.take(key)
        relay.announce(self.daemon.socket, *keys)

    def _ended(self, entry: _Entry) -> None:
        scope = entry.scope
        with self._queue_lock:
            queue = self._queues.get(scope.key)
            if queue is None or entry not in queue:  # The runtime has been closed.
                return
            was_first = queue[0] is entry
            queue.remove(entry)
            if not queue:
                del self._queues[scope.key]
            elif was_first:
                queue[0].scope.link.post(queue[0].scope, _begin, queue[0])

    def _fail_links(self, error: BaseException) -> None:
        for link, _ in list(self._links.values()):
            link.fail(error)

    def _link_for(self, loop: asyncio.AbstractEventLoop) -> tuple[Link, SharedLimits]:
        known = self._links.get(loop)
        if known is not None and known[0].error is None and not self.daemon.has_ended():
            return known
        self.drop_dead_links()
        if loop not in self._links:
            link = self.daemon.connect(partial(self._connect, loop))
            self._links[loop] = link, SharedLimits(link, self._late_charges.add)
        return self._links[loop]

    def _connect(self, loop: asyncio.AbstractEventLoop, socket: str) -> Link:
        link = Link(loop, socket, self._own_store, self._threads, self._service_threads)
        link.run_table = self.run_table
        if self.retention is not None:
            self.retention.start()
        if not link.client.knows(presets.own_name(presets.NAMES[-1])):  # The daemon is a new one.
            _load_presets(socket)
        return link

    def _background_loop(self) -> asyncio.AbstractEventLoop:
        self._background = self._background or BackgroundLoop()
        return self._background.loop

    def _check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the runtime was closed")


def _begin(entry: _Entry) -> None:
    entry.scope.drive(entry.opening(entry.scope))


def _joined(entry: _Entry, plan: Plan, start: Start | None) -> Scope:
    scope = entry.scope
    if entry.is_turn:
        raise RunError(f"the key {scope.key!r} names a chat, and so a run with another prompt")
    if start is not None and entry.start is not None:
        start.check_against(scope.key, entry.start.data)
    if (plan.name, plan.agents_budget_key) != (scope.plan.name, scope.plan.agents_budget_key):
        raise RunError(f"another agent, or one with another shared budget, is carrying out {scope.key!r}")
    if start is not None and plan.context != scope.plan.context and "context" in scope.plan.options:
        raise RunError(f"the key {scope.key!r} names a run with another context; use a new key")
    return scope


def _load_presets(socket: str) -> None:
    for name in presets.NAMES:
        _native.load(socket, f"{name}.toml", presets.text(name), if_absent=True)
        _native.load(socket, f"{name}.toml", presets.own_text(name))


def _await_leavers(links: list[Link]) -> None:
    """After Ctrl-C, cancelled runs get a moment to end, so that they leave nothing behind."""
    deadline = time.monotonic() + UNWIND_S
    with suppress(TimeoutError):
        for feed in [feed for link in links if link.loop.is_running() for feed in link.leavers.copy()]:
            if feed.may_block():
                feed.wait(timeout=deadline - time.monotonic())


_executors: weakref.WeakValueDictionary[int, Executor] = weakref.WeakValueDictionary()
_inherited: list[object] = []


def _after_fork() -> None:
    for executor in _executors.values():
        executor._after_fork()


os.register_at_fork(after_in_child=_after_fork)
