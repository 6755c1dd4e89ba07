"""The two ways to reach a server: at a URL, or as a child process."""

import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TextIO, cast

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from agentgpu.errors import InvalidError

_MESSAGE_BYTES_MAX = 128 << 20
# An idle connection is dropped well before the 5 s after which many servers drop it, perhaps under a call.
_POOL = httpx2.Limits(max_connections=100, keepalive_expiry=2)
_TIMEOUT = httpx2.Timeout(None, connect=10)  # The daemon times the calls.
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))


class RefusedError(httpx2.RequestError):
    """The server has turned a request away unread. The library would hide the status."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code} {response.reason_phrase}", request=response.request)
        self.is_final = response.status_code != 429


def had_no_effect(error: BaseException | None) -> bool:
    # A GET only resumes the answer to a request that did arrive.
    kinds = httpx2.ConnectError, httpx2.ConnectTimeout, RefusedError
    return isinstance(error, kinds) and error.request.method == "POST"


class Http:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            self._url, self._headers = httpx2.URL(url), httpx2.Headers(headers)
        except (httpx2.InvalidURL, TypeError, ValueError, AttributeError) as error:
            raise InvalidError(f"an MCP server's URL or headers can't be used: {error}") from None
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise InvalidError(
                "an MCP server's URL starts with http:// or https://; a program is a `command`"
            )
        if not all(value.isprintable() and value == value.strip() for value in self._headers.values()):
            raise InvalidError("a header for an MCP server has a line break, or a space at one end")
        self.name = self._url.netloc.decode()  # The rest may hold a secret.

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        """It never ends by itself, since each request succeeds or fails alone."""
        client = httpx2.AsyncClient(
            headers=self._headers, timeout=_TIMEOUT, limits=_POOL, event_hooks={"response": [_check_status]}
        )
        transport = streamable_http_client(
            str(self._url),
            http_client=client,
            max_sse_event_size=_MESSAGE_BYTES_MAX,
            keep_open_on_network_error=True,
        )
        async with client, transport as streams:
            yield streams


async def _check_status(response: httpx2.Response) -> None:
    if response.status_code in (401, 403, 429):
        raise RefusedError(response)


class Stdio:
    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        is_list = isinstance(command, list | tuple) and all(
            isinstance(one, str | os.PathLike) for one in command
        )
        if not is_list or not command:
            raise InvalidError('an MCP server\'s command is a list of words, such as ["uvx", "server"]')
        if not isinstance(env, Mapping) or not all(isinstance(one, str) for one in (*env, *env.values())):
            raise InvalidError("an MCP server's env is a dict whose names and values are str")
        self._command, self._env, self._cwd = (
            [os.fspath(one) for one in command],
            dict(env),
            os.path.abspath(cwd or ""),
        )
        if not os.path.isdir(self._cwd):
            raise InvalidError(f"an MCP server's cwd must be a folder, and {self._cwd!r} is none")
        program = self._command[0]
        if not shutil.which(
            os.path.join(self._cwd, program) if "/" in program else program, path=env.get("PATH")
        ):
            raise InvalidError(f"there is no program {program!r} to run as an MCP server")
        self.name = os.path.basename(program)

    @asynccontextmanager
    async def open(self, on_end: Callable[[], None]) -> AsyncIterator[Any]:
        """Calls `on_end` when the server has closed its output, so that no call is sent in vain."""
        arguments = ["-I", "-S", _SUPERVISOR, str(os.getpid()), *self._command]
        server = StdioServerParameters(command=sys.executable, args=arguments, env=self._env, cwd=self._cwd)
        relayed, received = anyio.create_memory_object_stream[Any]()

        async def relay(messages: Any) -> None:
            with relayed:
                async for message in messages:
                    await relayed.send(message)
            on_end()

        # In a notebook, `sys.stderr` is no file.
        transport = stdio_client(server, cast(TextIO, sys.__stderr__))
        async with transport as (read, write), anyio.create_task_group() as tasks:
            tasks.start_soon(relay, read)
            yield received, write
            tasks.cancel_scope.cancel()
