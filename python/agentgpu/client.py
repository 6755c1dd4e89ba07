"""The low-level client, which sends events to sessions of any program and reads their decisions."""

import asyncio
import atexit
import math
import os
import select
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from agentgpu import _native
from agentgpu._daemon import presets
from agentgpu._daemon.discovery import Daemon, default_daemon
from agentgpu._native import Batch, Connection, Decision, Inspection, Listed
from agentgpu.errors import InvalidError

__all__ = ["Batch", "Client", "Decision", "Inspection", "Listed"]

PROGRAM_BYTES_MAX = 1 << 20
SLEEP_SECONDS_MAX = 86_400.0  # poll(2) counts milliseconds in 32 bits.


class Client(Connection):
    """A connection to a daemon. Each input gets one decision, which `poll` or `wait` returns.

    Without a `socket`, it uses the daemon at `$AGENTGPU_SOCKET`, joins the cluster at `$AGENTGPU_CLUSTER`,
    uses the daemon at the default socket, or else starts a private one. Threads may share a client.
    """

    def __init__(self, socket: str | os.PathLike[str] | Daemon | None = None) -> None:
        if isinstance(socket, Daemon):
            self._daemon = socket
        else:
            self._daemon = Daemon(socket) if socket else default_daemon()
        self._bells: set[_Bell] = set()
        self._daemon.connect(super().__init__)
        self.socket = self._daemon.socket
        """The path of the daemon's socket."""
        _clients.add(self)

    def load(self, source: str | os.PathLike[str]) -> tuple[str, int]:
        """Loads a program, and returns its name and version.

        `source` is the name of a preset, the path of a file, or the program's text. A `str` counts as the
        text if it contains a line break.
        """
        if isinstance(source, str) and "\n" in source:
            return self._daemon.load("<text>", source)
        if source in presets.NAMES:
            return self._daemon.load(f"{source}.toml", presets.text(str(source)))
        return self._daemon.load(os.fspath(source), _read_program(os.fspath(source)))

    def sessions(self, ownerless: bool = False) -> list[Listed]:
        """Lists the sessions of this user's namespace, in no particular order.

        With `ownerless`, it lists only those that no client owns.
        """
        ask = self._daemon.listing if self._daemon.is_in_cluster else self._daemon.connect
        return ask(lambda socket: _native.sessions(socket, ownerless))

    def wait(self, timeout: float | None = None) -> Batch:
        """Waits for decisions and returns them. The batch is empty if `timeout` seconds pass first."""
        deadline = _deadline_after(timeout)
        while not (batch := self.poll()) and (seconds := _seconds_until(deadline)) > 0:
            if self.arm():
                with self._descriptors() as descriptors:
                    _sleep(descriptors, seconds)
        return batch

    async def async_wait(self, timeout: float | None = None) -> Batch:
        """The same as `wait`, for asyncio. Cancelling it loses no decision."""
        deadline = _deadline_after(timeout)
        await asyncio.sleep(0)  # A client that is never idle must not starve the other tasks.
        while not (batch := self.poll()) and (seconds := _seconds_until(deadline)) > 0:
            if self.arm():
                with self._descriptors() as descriptors:
                    await _async_sleep(descriptors, seconds)
            else:
                await asyncio.sleep(0)
        return batch

    def disconnect(self) -> None:
        """Sends the backlog and closes the connection. The end of a `with` block does the same.

        The sessions go on, and unread decisions are dropped. A thread or task that is in `wait` gets a
        `ClosedError`.
        """
        try:
            super().disconnect()
        finally:
            for bell in self._bells.copy():
                os.eventfd_write(bell.fd, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    @contextmanager
    def _descriptors(self) -> Iterator[tuple[int, int]]:
        # Closing a descriptor wakes no one who sleeps on it, so each sleeper also has a bell.
        bell = _Bell(os.eventfd(0))
        self._bells.add(bell)
        try:
            yield self.fileno(), bell.fd
        finally:
            self._bells.discard(bell)


_clients: weakref.WeakSet[Client] = weakref.WeakSet()


@atexit.register  # After the private daemons' own handler, so it runs while they still do.
def _send_backlogs() -> None:
    with ExitStack() as leaving:
        for client in list(_clients):
            if client.backlog:
                leaving.push(client)


class _Bell:
    """An eventfd that stays open for as long as any thread might ring it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self) -> None:
        os.close(self.fd)


def _deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if math.isnan(timeout):
        raise InvalidError("the timeout is not a number")
    return time.monotonic() + timeout


def _seconds_until(deadline: float) -> float:
    return min(deadline - time.monotonic(), SLEEP_SECONDS_MAX)


def _sleep(descriptors: tuple[int, int], seconds: float) -> None:
    watched = select.poll()
    for fd in descriptors:
        watched.register(fd, select.POLLIN)
    watched.poll(seconds * 1000)


async def _async_sleep(descriptors: tuple[int, int], seconds: float) -> None:
    # The loop watches an epoll of ours, since it allows one reader for a descriptor, and must not be left
    # with one that a disconnect has closed.
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    with select.epoll() as watched:
        for fd in descriptors:
            watched.register(fd, select.EPOLLIN)
        loop.add_reader(watched, woken.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await woken.wait()
        finally:
            loop.remove_reader(watched)


def _read_program(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(PROGRAM_BYTES_MAX + 1)
    except (OSError, ValueError) as error:
        names = ", ".join(presets.NAMES)
        raise InvalidError(f"{path!r} is no preset ({names}), and cannot be read: {error}") from error
    if len(content) > PROGRAM_BYTES_MAX:
        raise InvalidError(f"{path}: a program has at most {PROGRAM_BYTES_MAX} bytes")
    try:
        return content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidError(f"{path}:{line}: a program must be UTF-8") from error
