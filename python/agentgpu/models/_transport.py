"""Three ways to send a request from whichever event loop is running, and what their failures mean."""

import asyncio
import functools
import json
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeAlias

from agentgpu.errors import ModelError
from agentgpu.models import _threads
from agentgpu.models._connections import connections
from agentgpu.models._errors import ReportedError
from agentgpu.models._history import Json
from agentgpu.models._readers import Reader

Send: TypeAlias = Callable[[Json, Reader], Awaitable[None]]
"""Gives the reader the response, or each event of a stream."""
Create: TypeAlias = Callable[..., Any]
"""A client's `create` method."""

_BUSY_IN_A_POOL = 1000
_GATEWAY_TIMEOUTS = (504, 524)  # The model behind the gateway may still be writing.

_reader: ContextVar[Reader] = ContextVar("agentgpu_reader")


def http_of(library: ModuleType) -> ModuleType:
    """httpx, or the httpx2 that later releases of the libraries use."""
    return sys.modules[library.DefaultAsyncHttpxClient.__base__.__module__]


def new_pool(library: ModuleType, idle: int = 0) -> Any:
    http = http_of(library)
    return library.DefaultAsyncHttpxClient(
        verify=_tls_context(http),
        limits=http.Limits(max_connections=_BUSY_IN_A_POOL, max_keepalive_connections=idle),
        event_hooks={"request": [_watch]},
    )


def with_a_pool_for_each_loop(library: ModuleType, create_with: Callable[[Any], Create]) -> Send:
    """A connection works only in the loop that opened it."""
    pools: dict[asyncio.AbstractEventLoop, tuple[Create, AsyncGenerator[Create]]] = {}

    async def opened() -> AsyncGenerator[Create]:
        """A loop finishes a started generator when it shuts down, or when the generator is dropped."""
        with connections.idle_allowance() as idle:
            pool = new_pool(library, idle)
            try:
                yield create_with(pool)
            finally:
                await pool.aclose()

    async def send(arguments: Json, reader: Reader) -> None:
        reader.may_be_billed = False
        loop = asyncio.get_running_loop()
        if loop not in pools:
            for ended in [other for other in list(pools) if other.is_closed()]:
                pools.pop(ended, None)
            opener = opened()
            pools[loop] = await anext(opener), opener
        token = _reader.set(reader)
        try:
            await _read(pools[loop][0], arguments, reader)
        finally:
            _reader.reset(token)

    return send


def without_keep_alive(create: Create) -> Send:
    """The user's pool can't be copied for each loop, so no connection is left in it."""

    async def send(arguments: Json, reader: Reader) -> None:
        headers = {"Connection": "close", **(arguments.get("extra_headers") or {})}
        await _read(create, arguments | {"extra_headers": headers}, reader)

    return send


def in_a_thread(create: Create) -> Send:
    """A thread can't be stopped. Once its caller has left, it ends at the next thing that arrives."""

    async def send(arguments: Json, reader: Reader) -> None:
        lock = threading.Lock()
        is_wanted = True

        def take(item: Any) -> bool:
            with lock:
                if is_wanted:
                    reader.take(item)
                return is_wanted

        def read() -> None:
            response = create(**arguments)
            if not arguments.get("stream"):
                take(response)
                return
            with response:
                all(map(take, response))

        ending = _threads.start(read)
        try:
            await asyncio.wrap_future(ending)
        except asyncio.CancelledError:
            with lock:
                is_wanted = False
            reader.may_be_billed = not ending.cancel()
            connections.hold_until(ending)
            raise

    return send


@contextmanager
def translated_errors(library: ModuleType, reader: Reader) -> Iterator[None]:
    """Turns the library's errors into ours, and tells the reader whether the request was free."""
    http = http_of(library)
    try:
        yield
    except library.APIStatusError as error:
        status = error.status_code if error.status_code >= 300 else None  # Else it is a stream's event.
        reader.may_be_billed = status is None or status in _GATEWAY_TIMEOUTS
        body = error.body or error.response.reason_phrase
        raise ReportedError(body, status, error.response.headers) from error
    except (library.APIConnectionError, http.RequestError) as error:
        # Older releases let the HTTP library's errors out of a stream.
        cause = error.__cause__ if isinstance(error, library.APIError) else error
        if isinstance(cause, http.ConnectError | http.ConnectTimeout | http.PoolTimeout):
            reader.may_be_billed = False
        host = error.request.url.netloc.decode()
        if isinstance(cause, http.TimeoutException):
            raise ModelError(f"the request timed out: {host} was silent for too long") from error
        raise ModelError(f"the connection to {host} failed: {cause!r}") from error
    except library.APIError as error:
        raise ReportedError(error.body or error.message) from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"the response is not JSON: {error}") from error


async def _read(create: Create, arguments: Json, reader: Reader) -> None:
    response = await create(**arguments)
    if not arguments.get("stream"):
        reader.take(response)
        return
    async with response:
        async for event in response:
            reader.take(event)


async def _watch(request: Any) -> None:
    """Learns when the request leaves. A call that ends while it is still connecting costs nothing."""
    reader = _reader.get()

    async def trace(event: str, details: Json) -> None:
        is_sending = event.endswith("send_request_body.started")
        if is_sending and details["request"].method != b"CONNECT":
            reader.may_be_billed = True

    request.extensions["trace"] = trace


@functools.cache
def _tls_context(http: ModuleType) -> Any:
    """Loading the certificates for each pool would stall its event loop for tens of milliseconds."""
    return http.create_ssl_context()
