"""Gives a thread to one run at a time. A second run would repeat the tasks that the first has under way."""

import json
import secrets
import time
from typing import NamedTuple

from agentgpu._storage.records import Record
from agentgpu.errors import RunError
from agentgpu.integrations.langgraph._thread import Thread
from agentgpu.runtime import Runtime
from agentgpu.store import Store

_TURN = "turn"
"""Under the run's key, since a key that was forgotten may name another run."""
_LATEST = "latest turn"
# A run whose caller has just left takes a moment to end.
_PATIENCE_S, _PAUSE_S = 1.0, 0.02


class Turn(NamedTuple):
    token: str
    number: int
    base: str | None
    """The thread's latest checkpoint when the turn began."""


def take(runtime: Runtime, store: Store, thread: Thread, key: str) -> Turn:
    """Blocks. A run that has had its turn gets the same again."""
    if (data := store.read(key, _TURN)) is not None:
        turn = Turn(**json.loads(data))
        if (_holder(store, thread, turn.number) or {}).get("token") != turn.token:
            raise RunError(f"the run {key!r} can't go on: its thread {thread.id!r} was deleted")
        if _holder(store, thread, turn.number + 1) is not None:
            raise RunError(f"the run {key!r} can't go on: a later run has used its thread {thread.id!r}")
        return turn
    token, deadline = secrets.token_hex(8), time.monotonic() + _PATIENCE_S
    number = int(store.read(thread.key, _LATEST) or 0)
    holder = _holder(store, thread, number) if number else None
    while True:
        if holder is not None and holder["key"] != key and _is_unfinished(runtime, store, holder):
            if time.monotonic() > deadline:
                raise RunError(
                    f"the thread {thread.id!r} is in use by the run {holder['key']!r}. Wait for that run, "
                    "cancel it or, if its process has gone, recover it"
                )
            time.sleep(_PAUSE_S)
            continue
        number += 1
        if store.add(thread.key, f"turn {number}", json.dumps({"key": key, "token": token}).encode()):
            break
        holder = _holder(store, thread, number)
    turn = Turn(token, number, thread.latest_id(""))
    store.write([(thread.key, _LATEST, b"%d" % number), (key, _TURN, json.dumps(turn._asdict()).encode())])
    return turn


def _holder(store: Store, thread: Thread, number: int) -> Record | None:
    data = store.read(thread.key, f"turn {number}")
    return None if data is None else dict(json.loads(data))


def _is_unfinished(runtime: Runtime, store: Store, holder: Record) -> bool:
    session = runtime._control.inspect(holder["key"])
    if session.inspection is None or session.final:
        return False
    data = store.read(holder["key"], _TURN)  # Its key may have been forgotten, and used on another thread.
    return data is None or bool(json.loads(data)["token"] == holder["token"])
