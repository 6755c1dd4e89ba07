"""How the low level sleeps, and what wakes it."""

import asyncio
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from agentgpu.client import Client
from agentgpu.errors import ClosedError, InvalidError
from tally import PATIENCE, finish, python

WAITS = pytest.mark.parametrize(
    "wait",
    [Client.wait, lambda client, timeout: asyncio.run(client.async_wait(timeout))],
    ids=["plain", "asyncio"],
)


def asleep(pool, wait, client):
    """Starts a wait in a thread, and returns once that sleeps in the kernel."""
    thread = pool.submit(threading.get_native_id).result()
    waiting = pool.submit(wait, client, PATIENCE)
    deadline = time.monotonic() + PATIENCE
    while not client._bells or "State:\tS" not in Path(f"/proc/self/task/{thread}/status").read_text():
        assert time.monotonic() < deadline and not waiting.done()
        time.sleep(0.01)
    return waiting, thread


@WAITS
def test_a_wait_uses_no_processor_and_holds_no_gil(client, wait):
    def switches():
        status = Path(f"/proc/self/task/{thread}/status").read_text()
        return re.findall(r"ctxt_switches:\s(\d+)", status), "State:\tS" in status

    with ThreadPoolExecutor(1) as pool:
        waiting, thread = asleep(pool, wait, client)
        # This thread runs Python meanwhile. The other one, once settled, is never scheduled.
        for _ in range(100):
            before = switches()
            time.sleep(0.2)
            if before[1] and switches() == before:
                break
        else:
            pytest.fail("the waiting thread keeps waking")
        assert not waiting.done()
        client.open("a", "tally")
        assert waiting.result().keys == ["a"]


@WAITS
def test_a_wait_ends_at_its_timeout(client, wait):
    start = time.monotonic()
    assert not wait(client, 0.05) and time.monotonic() - start >= 0.05
    assert not wait(client, 0) and not wait(client, -1)
    with pytest.raises(InvalidError, match="not a number"):
        wait(client, float("nan"))


@WAITS
def test_a_disconnect_ends_a_wait(client, wait):
    with ThreadPoolExecutor(1) as pool:
        waiting, _ = asleep(pool, wait, client)
        client.disconnect()
        assert isinstance(waiting.exception(PATIENCE / 2), ClosedError)


@WAITS
def test_the_death_of_a_daemon_in_memory_ends_a_wait(server, wait):
    server.start()
    with Client(server.socket) as client, ThreadPoolExecutor(1) as pool:
        waiting, _ = asleep(pool, wait, client)
        server.kill()
        assert isinstance(waiting.exception(), ClosedError)


def test_async_waits_share_a_client_and_may_be_cancelled(client):
    async def main():
        cancelled, kept = (asyncio.create_task(client.async_wait()) for _ in range(2))
        while len(client._bells) < 2:
            await asyncio.sleep(0.001)
        client.open("a", "tally")
        cancelled.cancel()
        return await asyncio.wait_for(kept, PATIENCE)

    assert asyncio.run(main()).keys == ["a"]


def test_ctrl_c_ends_a_wait_and_the_exit_is_quiet(daemon):
    source = """
import threading, agentgpu.client
threading.Thread(target=agentgpu.client.Client().wait, daemon=True).start()
client = agentgpu.client.Client()
client.open("a", "tally")
kept = client.wait()
try:
    print("waiting", flush=True)
    client.wait()
except KeyboardInterrupt:
    print("interrupted")
"""
    process = python(daemon, source)
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert finish(process) == "interrupted\n"
