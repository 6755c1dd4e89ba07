"""Three ways to send a request from whichever event loop is running."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias

from agentgpu._link.threads import Threads
from agentgpu.models._history import Json

Send: TypeAlias = Callable[[Json], Awaitable[Any]]
Endpoint: TypeAlias = Callable[[Any], Callable[..., Any]]
"""Gives a client's `create` method."""

_threads = Threads(1024)


def with_a_pool_for_each_loop(new_client: Callable[[], Any], endpoint: Endpoint) -> Send:
    """A connection works only in the loop that opened it."""
    pools: dict[asyncio.AbstractEventLoop, tuple[Any, AsyncGenerator[None]]] = {}

    async def send(arguments: Json) -> Any:
        loop = asyncio.get_running_loop()
        if loop not in pools:
            for ended in [other for other in list(pools) if other.is_closed()]:
                pools.pop(ended, None)
            client = new_client()
            closer = _closer(client)
            pools[loop] = client, closer
            await anext(closer)
        return await endpoint(pools[loop][0])(**arguments)

    return send


async def _closer(client: Any) -> AsyncGenerator[None]:
    """A loop finishes a started generator when it shuts down, or when the generator is dropped."""
    async with client:
        yield


def without_keep_alive(create: Callable[..., Awaitable[Any]]) -> Send:
    """The user's pool can't be copied for each loop, so no connection is left in it."""

    async def send(arguments: Json) -> Any:
        headers = {"Connection": "close", **(arguments.get("extra_headers") or {})}
        return await create(**arguments | {"extra_headers": headers})

    return send


def in_a_thread(create: Callable[..., Any]) -> Send:
    """Not the loop's executor: that has few threads, and a cancelled call in it would hold up the exit."""

    def run(arguments: Json, response: Future[Any]) -> None:
        if not response.set_running_or_notify_cancel():
            return
        try:
            response.set_result(create(**arguments))
        except BaseException as error:
            response.set_exception(error)

    async def send(arguments: Json) -> Any:
        response: Future[Any] = Future()
        context = contextvars.copy_context()
        _threads.submit(partial(context.run, run, arguments, response))
        return await asyncio.wrap_future(response)

    return send
