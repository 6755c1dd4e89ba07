"""Models that follow a script, and ways to look at what the daemon did."""

import json
import os
import signal
import socket
import sqlite3
import struct
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import agentgpu
from agentgpu import Client, MemoryStore, Reply, SqliteStore, ToolCall, ToolResult

PATIENCE_S = 60
PNG = b"\x89PNG\r\n\x1a\n and so on"
CTL = Path(agentgpu.__file__).parent / "bin" / "agentgpuctl"


class Script:
    """Gives the reply whose place is the number of replies so far, and the last one from there on."""

    def __init__(self, *replies):
        self.replies = replies
        self.requests = []

    async def __call__(self, request):
        check_history(request.messages)
        self.requests.append(request)
        step = sum(isinstance(message, Reply) for message in request.messages)
        reply = self.replies[min(step, len(self.replies) - 1)]
        return reply(step) if callable(reply) else reply


def calls(*names, **arguments):
    return Reply(tool_calls=[ToolCall(name, arguments) for name in names])


def counting(name, **usage):
    """A reply that asks for the tool with new arguments each time."""
    return lambda step: Reply(tool_calls=[ToolCall(name, {"n": step})], **usage)


async def echo(n: int = 0):
    return n


def results(messages):
    return [message for message in messages if isinstance(message, ToolResult)]


def outcomes(result):
    check_history(result.messages)
    return [message.outcome for message in results(result.messages)]


def check_history(messages):
    """As a provider would: every tool call has exactly one result, right after its reply."""
    awaited = []
    for message in messages:
        if isinstance(message, ToolResult):
            assert message.call.id == awaited.pop(0)
        else:
            assert not awaited
            awaited = [call.id for call in getattr(message, "tool_calls", ())]
            assert len(set(awaited)) == len(awaited) and all(awaited)
    assert not awaited


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def sessions(runtime, program=None):
    with Client(runtime.socket) as client:
        return [one for one in client.sessions() if program in (None, one.program.partition("@")[0])]


def stored_keys(source):
    """Of a runtime or a MemoryStore, but for those of budgets."""
    store = getattr(source, "store", source)
    if isinstance(store, MemoryStore):
        return list(store._keys)
    if isinstance(store, SqliteStore):
        return [key for (key,) in store._select("SELECT DISTINCT key FROM payloads")]
    keys = query(Path(source.socket).parent, "SELECT key FROM keys")
    return [key for (key,) in keys if not key.startswith("agentgpu/budget/")]


def query(folder, statement):
    """Reads a copy of a state folder's store, which its daemon keeps to itself."""
    with tempfile.TemporaryDirectory() as copy:
        ctl("--folder", folder, "backup", copy)
        with closing(sqlite3.connect(Path(copy, "store.sqlite"))) as database:
            return database.execute(statement).fetchall()


def inspect(runtime, key):
    return runtime._control.inspect(key)


def ctl(*arguments):
    return json.loads(subprocess.run([CTL, "--json", *arguments], check=True, capture_output=True).stdout)


def daemon_pid(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def kill_daemon(path):
    pid = daemon_pid(path)
    os.kill(pid, signal.SIGKILL)
    return pid
