"""Keeps a working connection to one server, for the runs of every thread and event loop."""

import asyncio
import atexit
import logging
import os
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from mcp import types

from agentgpu._link.background import BackgroundLoop
from agentgpu._tools.mcp import transports
from agentgpu._tools.mcp.connection import Connection, describe, root_cause
from agentgpu.errors import ModelError, ToolError, TryAgainError

_T = TypeVar("_T")
_log = logging.getLogger("agentgpu")
_PROBE_S = 5.0  # For a server in doubt to show that it is alive.
_LIST_S = 30.0
_FRESH_LIST_S = 1.0  # After that, a run makes do with the last list.
_CLOSE_S = 10.0


class Server:
    """The public methods are for any thread. All the others run on the connections' own loop."""

    def __init__(self, transport: transports.Http | transports.Stdio) -> None:
        self.name = transport.name
        self._transport = transport
        self._tools: list[types.Tool] | None = None
        self._is_closed = False
        self._start_afresh()
        _servers.add(self)

    async def list_tools(self) -> list[types.Tool]:
        """The same object for as long as the tools stay the same. Raises ModelError."""
        return await asyncio.wrap_future(_submit(self._list_tools()))

    async def call(self, name: str, arguments: dict[str, Any], timeout: float | None) -> types.CallToolResult:
        """The daemon gives the call up after `timeout`."""
        return await asyncio.wrap_future(_submit(self._call(name, arguments, timeout)))

    def close(self) -> None:
        wait(self.start_closing(), _CLOSE_S)

    def start_closing(self) -> list[Future[None]]:
        self._is_closed = True
        return [_submit(self._close())] if self._connecting else []

    def _start_afresh(self) -> None:
        self._connections: list[Connection] = []  # The last is in use. The others are retired.
        self._connecting: asyncio.Task[Connection] | None = None
        self._listing: asyncio.Task[None] | None = None
        self._fresh_list_due = 0.0

    async def _list_tools(self) -> list[types.Tool]:
        if self._is_closed:
            raise ModelError(f"the connection to the MCP server {self.name!r} was closed", retry=False)
        now = asyncio.get_running_loop().time()
        if self._listing is None or self._listing.done():
            self._listing, self._fresh_list_due = _share(self._refresh()), now + _FRESH_LIST_S
        listing = self._listing
        await asyncio.wait([listing], timeout=None if self._tools is None else self._fresh_list_due - now)
        if self._tools is None:
            error = root_cause(listing.exception() or ConnectionError())
            message = f"the MCP server {self.name!r} did not list its tools: {describe(error)}"
            raise ModelError(message, retry=not _is_final(error)) from error
        return self._tools

    async def _refresh(self) -> None:
        connection = await self._connect()
        try:
            tools = await connection.list_tools(_LIST_S)
        except Exception:  # The server may have been restarted since the last request.
            tools = await (await self._connect()).list_tools(_LIST_S)
        if tools != self._tools:
            self._tools = tools

    async def _call(
        self, name: str, arguments: dict[str, Any], timeout: float | None
    ) -> types.CallToolResult:
        try:
            # A call that timed out while it waited here would be reported as one that may have run.
            async with asyncio.timeout(timeout and timeout / 2):
                connection = await self._connect()
        except TimeoutError:
            raise TryAgainError("the MCP server is not ready yet", retry_after=_PROBE_S) from None
        except Exception as error:
            kind = ToolError if self._is_closed or _is_final(root_cause(error)) else TryAgainError
            raise kind(f"the call did not reach the MCP server: {describe(error)}") from error
        return await connection.call(name, arguments)

    async def _connect(self) -> Connection:
        if self._connecting is None or self._connecting.done():
            last = self._connections[-1] if self._connections else None
            if last and not (last.is_retired or last.is_in_doubt):
                return last
            self._connecting = _share(self._reconnect(last))
        return await asyncio.shield(self._connecting)

    async def _reconnect(self, last: Connection | None) -> Connection:
        if last and not last.is_retired:
            with suppress(Exception):
                await last.list_tools(_PROBE_S)
                last.is_in_doubt = False
                return last
            _log.warning("the MCP server %r does not answer, so its connection is replaced", self.name)
            last.retire()
        if last and not last.calls:  # A process may hold a lock or a port that the next one needs.
            await asyncio.wait([last.task], timeout=_CLOSE_S)
        if self._is_closed:
            raise ConnectionError("its connection was closed")
        connection = Connection(self._transport)
        self._connections = [*(one for one in self._connections if not one.task.done()), connection]
        await connection.wait_until_open()
        return connection

    async def _close(self) -> None:
        for connection in self._connections:
            connection.close()
        await asyncio.gather(*(connection.task for connection in self._connections))


def _is_final(error: BaseException) -> bool:
    return isinstance(error, transports.RefusedError) and error.is_final


def _share(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """A task that goes on, and may fail, after all who waited for it have left."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


_servers: weakref.WeakSet[Server] = weakref.WeakSet()
_loops: dict[int, BackgroundLoop] = {}  # By process, since a thread doesn't survive a fork.
_inherited: list[object] = []


def _submit(work: Coroutine[Any, Any, _T]) -> Future[_T]:
    process = os.getpid()
    if process not in _loops and _loops.setdefault(process, new := BackgroundLoop()) is not new:
        new.stop()  # Another thread was quicker.
    return asyncio.run_coroutine_threadsafe(work, _loops[process].loop)


def _after_fork() -> None:
    for server in _servers:
        # If the parent's connections were collected here, they would be closed for the parent too.
        _inherited.append(dict(vars(server)))
        server._start_afresh()


@atexit.register
def _close_all() -> None:
    wait([closing for server in list(_servers) for closing in server.start_closing()], _CLOSE_S)


os.register_at_fork(after_in_child=_after_fork)
