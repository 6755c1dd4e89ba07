"""One session with a server, from its handshake to its end."""

import asyncio
import contextvars
import logging
import math
from typing import Any

import anyio
from mcp import Client, ClientSession, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError

from agentgpu._tools.mcp import transports
from agentgpu.errors import ToolError, TryAgainError

_log = logging.getLogger("agentgpu")
_OPEN_S = 120.0  # A command such as npx may first download the server.
_PAGES_MAX = 100
_CALLERS_FAULTS = types.INVALID_PARAMS, types.METHOD_NOT_FOUND


class Connection:
    def __init__(self, transport: transports.Http | transports.Stdio) -> None:
        self.is_in_doubt = False
        """A request has failed or was given up, so the server may be dead or hung."""
        self.is_retired = False
        self.calls = 0
        self._transport = transport
        self._session: ClientSession | None = None
        self._error: BaseException | None = None
        self._is_settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + _OPEN_S)
        # The library must be entered and left by one task, which outlives the run that needed it first.
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())

    async def wait_until_open(self) -> None:
        await self._is_settled.wait()
        if self._session is None:
            raise self._error or ConnectionError("it has ended, or did not answer in time")

    def retire(self) -> None:
        """It closes once its calls have ended."""
        self.is_retired = True
        if not self.calls:
            self.close()

    def close(self) -> None:
        self.is_retired = True
        self._scope.cancel()

    async def list_tools(self, timeout: float) -> list[types.Tool]:
        assert self._session is not None
        try:
            with anyio.fail_after(timeout):
                return await _list_pages(self._session)
        except Exception:
            self.is_in_doubt = True
            raise

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        assert self._session is not None
        # Through the session, since the client's own `call_tool` sends some requests again.
        request = asyncio.create_task(self._session.call_tool(name, arguments))
        self.calls += 1
        try:
            # Shielded so that a cancel is noted at once, before the library has told the server.
            return await asyncio.shield(request)
        except BaseException as error:
            request.cancel()
            if isinstance(error, MCPError) and error.code in _CALLERS_FAULTS:
                raise ToolError(error.message) from error
            self.is_in_doubt = True
            if isinstance(error, MCPError):
                raise _explain(error) from error
            raise
        finally:
            self.calls -= 1
            if self.is_retired:
                self.retire()

    async def _hold(self) -> None:
        try:
            with self._scope:
                transport = self._transport.open(on_end=self.retire)
                async with Client(transport, cache=None, validate_tool_results=False) as client:
                    await _list_pages(client.session)  # The library learns which arguments go in headers.
                    self._session, self._scope.deadline = client.session, math.inf
                    self._is_settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            _log.info("the connection to the MCP server %r failed", self._transport.name, exc_info=True)
            self._error = error
        finally:
            self.is_retired = True
            self._is_settled.set()


async def _list_pages(session: ClientSession) -> list[types.Tool]:
    tools, cursor = [], None
    for _ in range(_PAGES_MAX):
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has more than {_PAGES_MAX} pages")


def _explain(error: MCPError) -> Exception:
    cause = root_cause(error)
    if isinstance(cause, transports.RefusedError) and cause.is_final and transports.had_no_effect(cause):
        return ToolError(f"the MCP server refused the call: {cause}")
    if isinstance(error, SessionNotFoundError) or transports.had_no_effect(cause):
        return TryAgainError(f"the call did not reach the MCP server: {describe(cause)}")
    return ConnectionError(f"the MCP server gave no result: {error.message}. The call may have taken effect.")


def root_cause(error: BaseException) -> BaseException:
    """From within the library's groups and wrappers."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (error.__cause__ or error) if isinstance(error, MCPError) else error


def describe(error: BaseException) -> str:
    return str(root_cause(error)) or type(root_cause(error)).__name__
