"""Tells the watchers in all processes when a run of one link has moved on, and sends them its deltas.

The relay says which keys are watched, and the steps of any other run never come here.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby

from agentgpu._link import relay
from agentgpu._link.feed import Feed
from agentgpu._link.relay import Delta, RelayConnection
from agentgpu._native import is_readable
from agentgpu.errors import Error, NoDaemonError
from agentgpu.messages import Reply
from agentgpu.steps import Retry, TextDelta

_log = logging.getLogger("agentgpu")
_DELTA_BYTES_MAX = 1 << 20  # With more unsent, deltas are dropped.
_UNSENT_BYTES_MAX = 16 << 20  # With more, it hangs up, and the relay has all watchers look again.


class _Outlet:
    """How far a watched run's steps have been passed on."""

    def __init__(self, key: str, feed: Feed, turn: int, steps: int, wake: Callable[[], None]) -> None:
        self.key, self.feed, self.wake = key, feed, wake
        self._turn = turn
        self._step = steps + 1 + sum(type(step) is Reply for step in feed.steps)
        self._attempt = secrets.randbits(63)
        self._done = len(feed.steps)
        self._offset = 0
        self.rewind()

    def rewind(self) -> None:
        """A new watcher needs the reply under way from its start."""
        while self._done and type(self.feed.steps[self._done - 1]) is TextDelta:
            self._done -= 1
        self._offset = 0

    def pass_on(self, connection: RelayConnection) -> None:
        steps = self.feed.steps[self._done :]
        self._done += len(steps)
        for kind, group in groupby(steps, type):
            if kind is TextDelta:
                self._write(connection, "".join(one.text for one in group if isinstance(one, TextDelta)))
                continue
            for step in group:
                if isinstance(step, Retry) and self._offset:
                    self._send(connection, relay.VOID, step.cause[: relay.DELTA_CHARS_MAX])
                self._step += kind is Reply
            if self._offset:
                self._attempt, self._offset = secrets.randbits(63), 0
        if any(type(step) is not TextDelta for step in steps):
            connection.add(relay.CHANGED, self.key)

    def _write(self, connection: RelayConnection, text: str) -> None:
        for start in range(0, len(text), relay.DELTA_CHARS_MAX):
            self._send(connection, self._offset + start, text[start : start + relay.DELTA_CHARS_MAX])
        self._offset += len(text)

    def _send(self, connection: RelayConnection, offset: int, text: str) -> None:
        if len(connection.unsent) < _DELTA_BYTES_MAX:
            delta = Delta(self._turn, self._step, self._attempt, offset, text)
            connection.add(relay.DELTA, self.key, delta.encode())


class Announcer:
    """Use it under its link's lock. It never fails a run: without a connection, watchers only hear later."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        socket: str,
        do: Callable[[Callable[[], None]], None],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        """`do` calls an action under the lock, and `post` does so later, on the loop."""
        self._loop, self._socket, self._do, self._post = loop, socket, do, post
        self._runs: dict[str, tuple[Feed, int, int]] = {}
        self._watched: set[str] = set()
        self._outlets: dict[str, _Outlet] = {}
        self._due: set[str] = set()
        self._connection: RelayConnection | None = None
        self._registered: RelayConnection | None = None
        """The one that the loop waits for. It stays open until the loop has let go of it."""
        self._is_listed = self._is_closed = self._is_retrying = self._has_warned = False
        self._connect()

    def start(self) -> None:
        """On the loop."""
        self._pump()

    def enter(self, key: str, feed: Feed, turn: int, steps: int) -> None:
        """This link now carries out that turn, which has so many replies before those in `feed`."""
        self._runs[key] = feed, turn, steps
        if self._connection is None:
            self._connect()
            self._post(self._pump)
        elif key in self._watched:
            self._open_outlet(key)

    def leave(self, key: str, feed: Feed) -> None:
        """For all who may have changed what is stored under the key, whether or not they have entered."""
        if (run := self._runs.get(key)) is not None and run[0] is feed:
            del self._runs[key]
            if key in self._outlets:
                self._close_outlet(key)
        # Whoever began to watch before the last write is in the socket by now.
        is_unwatched = self._is_listed and key not in self._watched
        if is_unwatched and self._connection is not None and not is_readable(self._connection.fileno()):
            return
        self._exchange()
        if self._connection is None:
            self._connect()
        if self._connection is not None and (key in self._watched or not self._is_listed):
            self._connection.add(relay.CHANGED, key)
            self._exchange()
        self._post(self._pump)

    def close(self, is_complete: bool) -> None:
        """On the loop, unless that has stopped. It is complete if no write of the link is under way."""
        self._is_closed = True
        if (connection := self._connection) is not None:
            with suppress(Error):
                if connection.await_reply() and is_complete:
                    connection.add(relay.GOODBYE)
                connection.flush()
        self._disconnect()
        self._register()

    def _connect(self) -> None:
        if not self._is_closed:
            with suppress(NoDaemonError, OSError):
                self._connection = RelayConnection(self._socket, is_announcer=True)

    def _disconnect(self) -> None:
        connection, self._connection, self._is_listed = self._connection, None, False
        self._watched.clear()
        for key in list(self._outlets):
            self._close_outlet(key)
        if connection is not None and connection is not self._registered:
            connection.close()

    def _pump(self) -> None:
        self._exchange()
        self._register()
        if self._connection is None and self._runs and not (self._is_retrying or self._is_closed):
            self._is_retrying = True
            self._loop.call_later(relay.RECONNECT_S, self._do, self._retry)

    def _retry(self) -> None:
        self._is_retrying = False
        if self._connection is None:
            self._connect()
        self._pump()

    def _register(self) -> None:
        old, connection, loop = self._registered, self._connection, self._loop
        if old is not connection:
            self._registered = connection
            if old is not None:
                if not loop.is_closed():
                    loop.remove_reader(old.fileno())
                    loop.remove_writer(old.fileno())
                old.close()
            if connection is not None:
                loop.add_reader(connection.fileno(), self._do, self._pump)
        if connection is not None and connection.needs_room:
            loop.add_writer(connection.fileno(), self._do, self._pump)
        elif connection is not None:
            loop.remove_writer(connection.fileno())

    def _exchange(self) -> None:
        if (connection := self._connection) is None:
            return
        try:
            for notice, key, _ in connection.receive():
                self._hear(notice, key)
            while self._due:
                if (outlet := self._outlets.get(self._due.pop())) is not None:
                    outlet.pass_on(connection)
            connection.flush()
        except Error as error:
            if not (isinstance(error, NoDaemonError) or self._has_warned):
                self._has_warned = True
                _log.warning("watchers will not hear of this process's runs: %s", error)
            self._disconnect()
        if len(connection.unsent) > _UNSENT_BYTES_MAX:
            self._disconnect()

    def _hear(self, notice: int, key: str) -> None:
        if notice == relay.WATCH:
            self._watched.add(key)
            if key in self._runs:
                self._open_outlet(key)
        elif notice == relay.UNWATCH:
            self._watched.discard(key)
            if key in self._outlets:
                self._close_outlet(key)
        elif notice == relay.LISTED:
            self._is_listed = True

    def _open_outlet(self, key: str) -> None:
        assert self._connection is not None
        feed, turn, steps = self._runs[key]
        if (outlet := self._outlets.get(key)) is not None and outlet.feed is feed:
            outlet.rewind()
        else:
            self._outlets[key] = outlet = _Outlet(key, feed, turn, steps, partial(self._mark_due, key))
            feed.subscribe(outlet.wake)
        self._connection.add(relay.CHANGED, key)
        self._mark_due(key)

    def _close_outlet(self, key: str) -> None:
        outlet = self._outlets.pop(key)
        outlet.feed.unsubscribe(outlet.wake)
        if self._connection is not None:
            outlet.pass_on(self._connection)

    def _mark_due(self, key: str) -> None:
        """The steps of one turn of the loop go out together."""
        if not self._due:
            self._post(self._pump)
        self._due.add(key)
