"""A runtime's watchers. They share one thread, one connection to the relay, and each key's timeline."""

import asyncio
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from agentgpu._daemon.discovery import Daemon
from agentgpu._link import relay
from agentgpu._link.relay import Delta, RelayConnection
from agentgpu._watch.looks import Looker
from agentgpu._watch.timeline import Timeline
from agentgpu._watch.watcher import Draft, View, Watcher
from agentgpu.errors import ClosedError, FullError, NoDaemonError, RunError
from agentgpu.result import Result
from agentgpu.steps import Step

_LOOKS_AT_ONCE = 256  # Deltas wait meanwhile.
_WAIT_S_MAX = 86_400.0


@dataclass(slots=True, eq=False)
class _Topic:
    timeline: Timeline
    watchers: set[Watcher] = field(default_factory=set)
    draft: Draft | None = None
    is_subscribed: bool = False
    has_looked: bool = False


class _Bell:
    """An eventfd that closes with its last reference, so that no thread writes to a closed one."""

    def __init__(self) -> None:
        self._descriptor = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def fileno(self) -> int:
        return self._descriptor

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._descriptor)


class Watches:
    """Its thread starts with the first watcher, and alone touches the topics."""

    def __init__(self, daemon: Daemon, looker: Looker) -> None:
        self._daemon = daemon
        self._looker = looker
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._bell: _Bell | None = None
        self._is_closed = False
        # It takes no lock, since the collector may end a generator under any.
        self._comings: deque[tuple[Watcher, bool]] = deque()
        self._topics: dict[str, _Topic] = {}
        self._stale: dict[str, None] = {}
        self._connection: RelayConnection | None = None

    def watch(
        self, watcher: Watcher, would_block: Callable[[str], bool]
    ) -> Generator[tuple[int, Step | Result]]:
        deadline = time.monotonic() + watcher.wait
        watcher.waiter = event = threading.Event()
        self._join(watcher)
        try:
            while True:
                event.clear()
                if (view := self._view_of(watcher, deadline)) is not None:
                    yield from watcher.steps(view)
                    if view.is_over:
                        return
                if watcher.view is view and self._process == os.getpid():
                    if would_block(watcher.key):
                        raise RunError("this would block the run's own event loop; use `awatch`")
                    event.wait(_patience(view, deadline))
        finally:
            self._leave(watcher)

    async def awatch(self, watcher: Watcher) -> AsyncGenerator[tuple[int, Step | Result]]:
        deadline, loop = time.monotonic() + watcher.wait, asyncio.get_running_loop()
        self._join(watcher)
        try:
            while True:
                if (view := self._view_of(watcher, deadline)) is not None:
                    for step in watcher.steps(view):
                        yield step
                    if view.is_over:
                        return
                watcher.waiter = woken = loop.create_future()
                if watcher.view is view:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_patience(view, deadline)):
                            await woken
                watcher.waiter = None
        finally:
            self._leave(watcher)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._thread is not None:
            self._ring()
            if self._thread is not threading.current_thread():
                self._thread.join(1)

    def after_fork(self) -> "Watches":
        """Returns the child's."""
        fresh = Watches(self._daemon, self._looker)
        fresh._is_closed = self._is_closed
        self._lock = threading.Lock()
        return fresh

    def _view_of(self, watcher: Watcher, deadline: float) -> View | None:
        view = watcher.view
        if self._process != os.getpid():
            raise ClosedError("the watch belongs to the process that this one forked from")
        if isinstance(view, BaseException):
            raise copy(view)
        if view is not None and not view.exists and time.monotonic() >= deadline:
            raise RunError(f"there is no run with the key {watcher.key!r}")
        return view

    def _join(self, watcher: Watcher) -> None:
        with self._lock:
            if self._is_closed or self._process != os.getpid():
                raise ClosedError(
                    "the runtime was closed, or this process has forked since `watch` was called"
                )
            if self._thread is None:
                self._bell = _Bell()
                thread = threading.Thread(target=self._serve, name="agentgpu-watches", daemon=True)
                thread.start()
                self._thread = thread
            self._comings.append((watcher, True))
        self._ring()

    def _leave(self, watcher: Watcher) -> None:
        if self._process == os.getpid():
            self._comings.append((watcher, False))
            self._ring()

    def _ring(self) -> None:
        if (bell := self._bell) is not None:
            os.eventfd_write(bell.fileno(), 1)

    def _serve(self) -> None:
        lost_at = None
        while not self._is_closed:
            try:
                self._take_turn()
                lost_at = None if self._connection and self._connection.is_accepted else lost_at
            except (NoDaemonError, ClosedError) as error:
                self._disconnect()
                lost_at = lost_at or time.monotonic()
                if time.monotonic() > lost_at + self._daemon.patience_s:
                    self._fail(list(self._topics), error)
                    lost_at = None
                time.sleep(relay.RECONNECT_S)
            except BaseException as error:  # A store of the user's may raise anything.
                self._disconnect()
                self._fail(list(self._topics), error)
        self._disconnect()
        self._admit()
        self._fail(list(self._topics), ClosedError("the runtime was closed"))
        self._bell = None

    def _take_turn(self) -> None:
        assert self._bell is not None
        self._bell.clear()
        self._admit()
        if self._connection is None and self._topics:
            self._connection = self._daemon.connect(partial(RelayConnection, is_announcer=False))
            for key in self._topics:
                self._connection.add(relay.WATCH, key)
        waited = select.poll()
        waited.register(self._bell, select.POLLIN)
        if (connection := self._connection) is not None:
            streaming = self._hear(connection.receive())
            connection.flush()
            self._show(key for key in streaming if key in self._topics and key not in self._stale)
            self._look()
            waited.register(connection, select.POLLIN | (select.POLLOUT if connection.needs_room else 0))
        if not (self._stale or self._is_closed):
            waited.poll()

    def _admit(self) -> None:
        while self._comings:
            watcher, is_coming = self._comings.popleft()
            key = watcher.key
            topic = self._topics.get(key)
            if is_coming:
                if topic is None:
                    self._topics[key] = topic = _Topic(Timeline(key))
                    self._tell(relay.WATCH, key)
                elif topic.is_subscribed:  # Not all is announced: an approval may have been answered.
                    self._stale[key] = None
                topic.watchers.add(watcher)
            elif topic is not None and watcher in topic.watchers:
                topic.watchers.remove(watcher)
                if not topic.watchers:
                    self._drop(key)

    def _hear(self, notices: list[tuple[int, str, bytes]]) -> set[str]:
        """Returns the keys that have deltas."""
        streaming = set()
        for notice, key, data in notices:
            if not key:
                self._stale |= {key: None for key, one in self._topics.items() if one.is_subscribed}
            elif (topic := self._topics.get(key)) is None:
                continue
            elif notice == relay.FULL:
                self._fail([key], FullError("the daemon has as many watches of this namespace as it takes"))
            elif notice == relay.DELTA:
                delta = Delta.decode(data)
                if topic.draft is None or topic.draft.attempt != delta.attempt:
                    topic.draft = Draft((delta.turn, delta.step), delta.attempt)
                topic.draft.add(delta)
                if topic.is_subscribed:
                    streaming.add(key)
            elif notice == relay.WATCH or topic.is_subscribed:
                topic.is_subscribed = True
                self._stale[key] = None
        return streaming

    def _look(self) -> None:
        keys = list(islice(self._stale, _LOOKS_AT_ONCE))
        outcomes = self._looker.take_all({key: self._topics[key].timeline.catch_up() for key in keys})
        for key, error in outcomes.items():
            del self._stale[key]
            topic = self._topics[key]
            if error is not None:
                if topic.has_looked:  # The key may name another run by now, which newcomers are here for.
                    newcomers = {one for one in topic.watchers if one.view is None}
                    topic.watchers -= newcomers
                    self._comings.extendleft((one, True) for one in newcomers)
                    self._ring()
                self._fail([key], error)
            topic.has_looked = True
        self._show((key for key in keys if key in self._topics), has_looked=True)

    def _show(self, keys: Iterable[str], has_looked: bool = False) -> None:
        watchers = []
        for key in keys:
            topic = self._topics[key]
            view = View.of(topic.timeline, topic.draft)
            for watcher in topic.watchers:
                if has_looked or watcher.deltas:
                    watcher.view = view
                    watchers.append(watcher)
        _wake(watchers)

    def _fail(self, keys: list[str], error: BaseException) -> None:
        watchers = [watcher for key in keys for watcher in self._drop(key).watchers]
        for watcher in watchers:
            watcher.view = error
        _wake(watchers)

    def _drop(self, key: str) -> _Topic:
        self._stale.pop(key, None)
        self._tell(relay.UNWATCH, key)
        return self._topics.pop(key)

    def _tell(self, notice: int, key: str) -> None:
        if self._connection is not None:
            self._connection.add(notice, key)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None
        self._stale.clear()
        for topic in self._topics.values():
            topic.is_subscribed = False


def _patience(view: View | None, deadline: float) -> float | None:
    return None if view is None or view.exists else min(deadline - time.monotonic(), _WAIT_S_MAX)


def _wake(watchers: list[Watcher]) -> None:
    """Each event loop is woken once, however many of them it has."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for watcher in watchers:
        if isinstance(waiter := watcher.waiter, threading.Event):
            waiter.set()
        elif waiter is not None:
            by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # It is closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
