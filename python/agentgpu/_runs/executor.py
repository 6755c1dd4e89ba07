"""The runs and turns that one runtime carries out in this process, and their links and threads."""

import asyncio
import math
import os
import threading
import time
import weakref
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Protocol

from agentgpu import _keys, _native
from agentgpu._daemon import presets
from agentgpu._daemon.clock import Clock, DatabaseClock
from agentgpu._daemon.discovery import Daemon
from agentgpu._flows.calls import current_place
from agentgpu._link import relay
from agentgpu._link.background import BackgroundLoop
from agentgpu._link.link import UNWIND_S, Connections, Link
from agentgpu._link.threads import Threads
from agentgpu._runs.control import Control, Orphan
from agentgpu._runs.drain import Drain
from agentgpu._runs.forgetting import Forgetter
from agentgpu._runs.late_charges import LateCharges
from agentgpu._runs.plan import Plan
from agentgpu._runs.recent_chats import RecentChats
from agentgpu._runs.retention import Retention
from agentgpu._runs.run_queues import Entry, Opening, RunQueues
from agentgpu._runs.scope import Scope, Then
from agentgpu._runs.shared_limits import SharedLimits
from agentgpu._runs.start import Start
from agentgpu._spend import context_for_run, current_invocation
from agentgpu._storage import requests
from agentgpu._storage.daemon_store import BlockingClient, DaemonStore
from agentgpu._storage.run_table import RunTable
from agentgpu._watch.looks import Looker
from agentgpu._watch.watches import Watches
from agentgpu.errors import ClosedError, Error
from agentgpu.steps import _Answerer
from agentgpu.store import Store

_THREADS_MAX = 1024
_SERVICE_THREADS_MAX = 8
_CLOSE_PATIENCE_S = 10.0  # In a cluster, for all of closing. Enough for a takeover.
# The shares of it that are left after the drain, the last wait for the cluster, and the daemon's stop.
_AFTER_DRAIN, _AFTER_WAITS, _AFTER_STOP = 0.5, 0.25, 0.03


class Service(Protocol):
    is_draining: bool

    def covers(self, plan: Plan) -> bool: ...

    def knows(self, name: str) -> bool: ...

    def note_idle(self, scope: Scope) -> None: ...

    def stop(self) -> None: ...


class Executor:
    """It refers to its runtime only through the runs under way, so a runtime that is dropped can close it."""

    services: tuple[Service, ...]
    _background: BackgroundLoop | None
    _close_by: float

    def __init__(self, daemon: Daemon, own_store: Store | None) -> None:
        self.daemon = daemon
        self.clock = DatabaseClock(daemon) if daemon.is_in_cluster else Clock()
        self.client = BlockingClient(daemon)
        self.store: Store = DaemonStore(self.client) if own_store is None else own_store
        self.is_closed = False
        self._own_store = own_store
        self.run_table = RunTable(self.client, own_store is None)
        self.retention: Retention | None = None
        self._control = Control(daemon, self.client, self.store, self.run_table, self.clock)
        self.looker = Looker(self.client, own_store)
        self.watches = Watches(daemon, self.looker)
        self._late_charges = LateCharges(self._control)
        self._threads = Threads(_THREADS_MAX)
        self._service_threads = Threads(_SERVICE_THREADS_MAX)
        self._reset()
        daemon.connect(_load_presets)
        self.clock.start()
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
        """A turn waits for those of its chat that came before it. A run that is under way here is joined.

        The caller holds a handle of the scope.
        """
        self._check_open()
        if key in self.queues:  # Its event loop may have been closed.
            self.drop_dead_links()
        running, context = asyncio._get_running_loop(), context_for_run()
        if (place := current_place.get()) is not None:
            place.check_start(is_repeated=is_turn or _keys.is_made_up(key))
            context.run(current_place.set, None)
        with self._lock:
            loop = self.background_loop() if blocking or running is None else running
            scope = self._new_scope(runtime, plan, key, loop, context)
            scope.feed.is_watched = is_watched
            entry = Entry(scope, begin, is_turn, start.data if start else None, current_invocation.get())
            if (self.services or self._is_closing) and not entry.is_nested:
                is_ending = (one.is_draining and one.covers(plan) for one in self.services)
                scope.is_draining = self._is_closing or any(is_ending)
            scope, is_first = self.queues.add(entry, start)
        if scope is entry.scope:
            _launch(entry, is_first)
        return scope

    def take(
        self,
        runtime: _Answerer,
        plan: Plan,
        orphan: Orphan,
        begin: Opening,
        loop: asyncio.AbstractEventLoop,
        context: Context,
    ) -> Scope | None:
        """For a service. None if this process is busy with the key."""
        with self._lock:
            self._check_open()
            scope = self._new_scope(runtime, plan, orphan.key, loop, context)
            entry = Entry(scope, begin, orphan.is_chat, orphan.first)
            if not self.queues.cut_in(entry):
                return None
        _launch(entry, is_first=True)
        return scope

    def add_service(self, service: Service) -> None:
        with self._lock:
            self._check_open()
            self.services += (service,)

    def remove_service(self, service: Service) -> None:
        with self._lock:
            self.services = tuple(one for one in self.services if one is not service)

    def is_served(self, plan: Plan) -> bool:
        return any(one.covers(plan) for one in self.services)

    def may_take(self, agent: str) -> bool:
        return any(one.knows(agent) for one in self.services)

    def note_idle(self, scope: Scope) -> None:
        for service in self.services:
            if service.covers(scope.plan):
                service.note_idle(scope)

    def stand_aside(self, scope: Scope, seconds: float, then: Then) -> None:
        self.queues.stand_aside(scope, seconds, then)

    def spare_chat(self, key: str) -> None:
        """Another process goes on with its turn. If it has no key, that one forgets it."""
        self.keyless_chats.discard(key)
        self.dropped_chats.discard(key)

    def would_block(self, key: str) -> bool:
        """Whether that run can't go on while this thread waits."""
        return any(not entry.scope.feed.may_block() for entry in self.queues.entries_of(key))

    def forget_dropped_chats(self) -> None:
        """Those without a key, which nobody can speak to any more."""
        if not (keys := self._take_dropped_chats()):
            return
        if asyncio._get_running_loop() is None:
            self._forget_chats(keys)
        else:
            self.daemon.do_aside(partial(self._forget_chats, keys))

    def drop_dead_links(self) -> None:
        has_ended = self.daemon.has_ended()
        with self._lock:
            for loop, (link, _) in list(self._links.items()):
                if has_ended or link.error is not None or loop.is_closed():
                    cause = "the daemon has ended" if has_ended else "the run's event loop was closed"
                    link.fail(ClosedError(cause))
                    del self._links[loop]

    def background_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            self._check_open()
            self._background = self._background or BackgroundLoop()
            return self._background.loop

    def begin_to_close(self, drain_s: float) -> Drain:
        """The runtime stays open meanwhile, since a running tool may use it."""
        with self._lock:
            self._is_closing = True
            limit_s = max(_CLOSE_PATIENCE_S, drain_s + _AFTER_DRAIN * _CLOSE_PATIENCE_S)
            self._close_by = min(self._close_by, time.monotonic() + limit_s)
        for service in self.services:
            service.stop()
        return Drain(self.queues.entries, self._leave, drain_s, waits_for_models=False)

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
        daemon, close_by = self.daemon, min(self._close_by, time.monotonic() + _CLOSE_PATIENCE_S)
        wait_until = close_by - _AFTER_WAITS * _CLOSE_PATIENCE_S
        daemon.give_up(wait_until, stop_by=close_by - _AFTER_STOP * _CLOSE_PATIENCE_S)
        daemon.do_in_time(self._stop_watching)
        _await_leavers([link for link, _ in self._links.values()], wait_until)
        self.dropped_chats |= self.keyless_chats
        if keys := self._take_dropped_chats():
            daemon.do_in_time(partial(self._forget_chats, keys))
        self._fail_links(ClosedError("the runtime was closed"))
        if self._background is not None:
            self._background.stop()
        daemon.do_in_time(self._late_charges.close)
        daemon.do_in_time(self.client.close)
        for part in self._threads, self._service_threads, daemon:
            part.close()
        daemon.on_giving_up = None
        self._reset()

    def _stop_watching(self) -> None:
        self.clock.close()
        self.watches.close()
        if self.retention is not None:
            self.retention.close()

    def _take_dropped_chats(self) -> list[str]:
        keys = [key for key in self.dropped_chats.copy() if key not in self.queues]
        self.dropped_chats.difference_update(keys)
        self.keyless_chats.difference_update(keys)
        for key in keys:
            self.recent_chats.take(key)
        return keys

    def _forget_chats(self, keys: list[str]) -> None:
        with suppress(Error):  # In the daemon's store, they expire anyway.
            if self._own_store is not None:
                self._own_store.write((), keys, ())
            else:
                row_ms = self.run_table.keyless_row_ms
                self.client.carry_out([(requests.FORGET, key, "", b"", row_ms) for key in keys])

    def _reset(self) -> None:
        self.recent_chats = RecentChats()
        self.keyless_chats: set[str] = set()
        self.dropped_chats: set[str] = set()
        self._lock = threading.RLock()
        self._links: dict[asyncio.AbstractEventLoop, tuple[Link, SharedLimits]] = {}
        self.queues = RunQueues()
        self.services = ()
        self._is_closing = False
        self._close_by = math.inf
        self._background = None

    def _after_fork(self) -> None:
        """The parent goes on with its runs. Their loops share descriptors with it, so none is touched."""
        _inherited.append((self._links, self.queues, self._background))
        self._reset()
        self.client.after_fork()
        self._late_charges.after_fork()
        self.watches = self.watches.after_fork()

    def _drop_forgotten(self, keys: list[str]) -> None:
        for key in keys:
            self.recent_chats.take(key)
        relay.announce(self.daemon.socket, *keys)

    def _new_scope(
        self, runtime: _Answerer, plan: Plan, key: str, loop: asyncio.AbstractEventLoop, context: Context
    ) -> Scope:
        link, budgets = self._link_for(loop)
        scope = Scope(link, budgets, plan, key, context, runtime)
        scope.host = self
        return scope

    def _leave(self, scope: Scope) -> None:
        """Those that are still opening, or are cancelled, have until `close`."""
        if scope.work is not None and not scope.is_cancelling:
            self.spare_chat(scope.key)
            scope.fail(ClosedError("the runtime was closed"))

    def _fail_links(self, error: BaseException) -> None:
        for link, _ in list(self._links.values()):
            link.fail(error)

    def _link_for(self, loop: asyncio.AbstractEventLoop) -> tuple[Link, SharedLimits]:
        known = self._links.get(loop)
        if known is not None and known[0].error is None and not self.daemon.has_ended():
            return known
        self.drop_dead_links()
        if loop not in self._links:
            if self.daemon.is_in_cluster:  # It may have no leader for an hour.
                link = self._new_link(loop, self.daemon.socket)
                self.daemon.do_aside(partial(self._connect_link, link))
            else:
                connections = self.daemon.connect(self._connect)
                link = self._new_link(loop, connections.socket)
                link.attach(connections)
            self._links[loop] = link, SharedLimits(link, self._late_charges.add)
        return self._links[loop]

    def _new_link(self, loop: asyncio.AbstractEventLoop, socket: str) -> Link:
        link = Link(loop, socket, self._own_store, self._threads, self._service_threads, self.daemon.do_aside)
        link.run_table, link.clock, link.is_in_cluster = self.run_table, self.clock, self.daemon.is_in_cluster
        self.clock.start()
        if self.retention is not None:
            self.retention.start()
        return link

    def _connect(self, socket: str) -> Connections:
        # With a store of the user's, a link would connect to the daemon's when it needs that, on its loop.
        connections = Connections.to(socket, needs_store=self._own_store is None or self.daemon.is_in_cluster)
        if not connections.client.knows(presets.own_name(presets.NAMES[-1])):  # The daemon is a new one.
            _load_presets(socket)
        return connections

    def _connect_link(self, link: Link) -> None:
        def connect(socket: str) -> Connections:
            if link.error is not None:
                raise ClosedError("no run waits for this connection")
            return self._connect(socket)

        try:
            link.attach(self.daemon.connect(connect))
        except Exception as error:
            link.fail(error)

    def _check_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the runtime was closed")


def _launch(entry: Entry, is_first: bool) -> None:
    scope, link = entry.scope, entry.scope.link
    with link.lock:
        if scope.feed.outcome is None:  # A drain may have ended it.
            link.owners[scope] = None
        if link.error is not None:
            scope.fail(link.error)
    if is_first:
        link.on_loop(scope, entry.begin)


def _load_presets(socket: str) -> None:
    for name in presets.NAMES:
        _native.load(socket, f"{name}.toml", presets.text(name), if_absent=True)
        _native.load(socket, f"{name}.toml", presets.own_text(name))


def _await_leavers(links: list[Link], until: float) -> None:
    """After Ctrl-C, cancelled runs get a moment to end, so that they leave nothing behind."""
    deadline = min(time.monotonic() + UNWIND_S, until)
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
