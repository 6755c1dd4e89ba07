"""Calls wait for a connection, within the process's limit on open files."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from agentgpu.errors import ModelError
from agentgpu.models import _connections
from provider_server import HANG, PATIENCE_S, Server, metered, request
from provider_wires import ChatCompletions

reply = ChatCompletions.reply

CROWD = """
import asyncio, resource, sys
from concurrent.futures import ThreadPoolExecutor
from agentgpu.messages import Request, UserMessage
from agentgpu.models import OpenAI

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
models = [OpenAI("m", base_url=sys.argv[1]) for _ in range(3)]

async def crowd():
    for model in models:
        await asyncio.gather(*(model(Request("", [UserMessage("hi")], [])) for _ in range(40)))

with ThreadPoolExecutor() as threads:
    list(threads.map(asyncio.run, [crowd(), crowd()]))
"""


@pytest.fixture
def server():
    with Server(ChatCompletions) as server:
        yield server


@pytest.fixture
def one_connection(monkeypatch):
    """Requests that earlier tests abandoned in their threads may still hold some."""
    fresh = _connections._Connections()
    monkeypatch.setattr(_connections, "_open_files_max", lambda: 2)
    for module in "_provider", "_transport":
        monkeypatch.setattr(f"agentgpu.models.{module}.connections", fresh)
    return fresh


def test_more_calls_than_open_files_across_models_and_loops(server):
    server.script.extend([reply("hi")] * 240)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", CROWD, server.url], env=environment, timeout=PATIENCE_S, check=True)
    assert len(server.received) == 240


def test_a_call_that_ends_while_it_waits_is_free_and_leaves_the_line(server, one_connection):
    model = server.model(reply("first"), reply("second"))

    async def wait():
        async with one_connection:
            with metered() as account, pytest.raises(ModelError, match="timed out"):
                await model(request(timeout=0.01))
            calls = [asyncio.create_task(model(request())) for _ in range(3)]
            await asyncio.sleep(0)
            assert not account.estimates and not server.received
        calls[0].cancel()  # Its turn has just come.
        return [(await call).text for call in calls[1:]]

    assert asyncio.run(wait()) == ["first", "second"]


def test_a_turn_passes_to_a_call_on_another_loop(server, one_connection):
    is_waiting = threading.Event()

    async def wait():
        asyncio.get_running_loop().call_soon(is_waiting.set)
        return await server.model(reply("hi"))(request())

    async def hold(threads):
        async with one_connection:
            other = threads.submit(asyncio.run, wait())
            assert is_waiting.wait(PATIENCE_S) and not server.received
        return other

    with ThreadPoolExecutor() as threads:
        assert asyncio.run(hold(threads)).result().text == "hi"


def test_a_request_that_goes_on_in_its_thread_keeps_its_connection(server, one_connection):
    model = server.wire.model("m", client=server.client(is_async=False))
    server.script.extend([HANG, reply("hi")])

    async def abandon():
        call = asyncio.create_task(model(request()))
        assert await asyncio.to_thread(server.asked.acquire, timeout=PATIENCE_S)
        call.cancel()
        with pytest.raises(ModelError, match="timed out"):
            await model(request(timeout=0.05))
        server.stopping = True
        return await model(request())

    assert asyncio.run(abandon()).text == "hi"


def test_all_pools_together_keep_at_most_a_quarter_of_the_limit_idle(monkeypatch):
    connections = _connections._Connections()
    monkeypatch.setattr(_connections, "_open_files_max", lambda: 1024)
    for _ in range(2):
        with ExitStack() as pools:
            allowances = [pools.enter_context(connections.idle_allowance()) for _ in range(50)]
        assert allowances[0] == 100 and sum(allowances) <= 256
