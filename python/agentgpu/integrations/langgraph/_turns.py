"""Gives a thread to one run at a time. A second run would repeat the tasks that the first has under way."""

import json
import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

from agentgpu import _keys
from agentgpu._storage.records import Record
from agentgpu._storage.run_rows import Filter
from agentgpu.errors import RunError
from agentgpu.integrations.langgraph._thread import END, Thread
from agentgpu.runtime import Runtime
from agentgpu.store import Store

_TURN = "turn"
"""Under the run's key, since a key that was forgotten may name another run."""
_LATEST = "latest turn"
_EARLIER = "turns"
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
    token, number = secrets.token_hex(8), int(store.read(thread.key, _LATEST) or 0)
    holder = _holder(store, thread, number) if number else None
    while True:
        if holder is not None and holder["key"] != key:
            _check_ended(runtime, store, thread, holder)
        number += 1
        if store.add(thread.key, f"turn {number}", json.dumps({"key": key, "token": token}).encode()):
            break
        holder = _holder(store, thread, number)
    turn = Turn(token, number, thread.latest_id(""))
    store.write([(thread.key, _LATEST, b"%d" % number), (key, _TURN, json.dumps(turn._asdict()).encode())])
    return turn


def check_free(runtime: Runtime, thread: Thread) -> None:
    """Blocks, and raises if the thread has an unfinished run."""
    store = runtime.store
    number = int(store.read(thread.key, _LATEST) or 0)
    if (holder := _holder(store, thread, number)) is not None:
        _check_ended(runtime, store, thread, holder)


def kept_tokens(store: Store, stored: Mapping[str, bytes]) -> set[str]:
    """Of the runs among a thread's payloads, those that have not been forgotten."""
    ended = (one for one in _holders(stored) if stored.get(END + one["token"]))
    return {one["token"] for one in ended if _token_of(store, one["key"]) == one["token"]}


def keep_runs(runtime: Runtime, thread: Thread) -> None:
    """Before a thread is deleted. Lists its runs that are not forgotten, so `forget_runs` can find them."""
    store, holders = runtime.store, _all_holders(runtime.store, thread)
    keyless = [Filter(one["key"]) for one in holders if _has_only_row(one["key"])]
    rows = {row.key for row in runtime._executor.run_table.newest_of_each(keyless) if row is not None}
    if kept := [one for one in holders if one["key"] in rows or _token_of(store, one["key"]) == one["token"]]:
        store.write([(_key_of_earlier(thread), _EARLIER, json.dumps(kept).encode())])
    elif holders:
        store.write([], forget=[_key_of_earlier(thread)])


def forget_runs(runtime: Runtime, thread: Thread) -> int:
    holders = _all_holders(runtime.store, thread)
    tokens = {one["token"] for one in holders}

    def select(keys: list[str]) -> list[str]:
        """A run without a key has only its row left, and a given key may name another run by now."""
        return [key for key in keys if _has_only_row(key) or _token_of(runtime.store, key) in tokens]

    busy: set[str] = set()
    count = runtime._executor.forgetter().forget_each([*{one["key"] for one in holders}], select, busy)
    if busy:
        raise RunError(
            f"a process is carrying out the run {min(busy)!r} of the thread {thread.id!r}; cancel it first"
        )
    return count


def _has_only_row(key: str) -> bool:
    return _keys.is_made_up(key) and not _keys.is_sub_agent(key)


def _key_of_earlier(thread: Thread) -> str:
    return f"{thread.key}/deleted"


def _all_holders(store: Store, thread: Thread) -> list[Record]:
    """With those from before the thread was deleted."""
    earlier = json.loads(store.read(_key_of_earlier(thread), _EARLIER) or b"[]")
    return [*{one["token"]: one for one in [*earlier, *_holders(thread.payloads())]}.values()]


def _holders(stored: Mapping[str, bytes]) -> list[Record]:
    return [json.loads(data) for name, data in stored.items() if name.startswith("turn ")]


def _holder(store: Store, thread: Thread, number: int) -> Record | None:
    data = store.read(thread.key, f"turn {number}")
    return None if data is None else dict(json.loads(data))


def _token_of(store: Store, key: str) -> str | None:
    data = store.read(key, _TURN)
    return None if data is None else str(json.loads(data)["token"])


def _check_ended(runtime: Runtime, store: Store, thread: Thread, holder: Record) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while _is_unfinished(runtime, store, holder):
        if time.monotonic() > deadline:
            raise RunError(
                f"the thread {thread.id!r} is in use by the run {holder['key']!r}. Wait for that run, "
                "cancel it or, if its process has gone, recover it"
            )
        time.sleep(_PAUSE_S)


def _is_unfinished(runtime: Runtime, store: Store, holder: Record) -> bool:
    session = runtime._control.inspect(holder["key"])
    if session.inspection is None or session.final:
        return False
    # Its key may have been forgotten, and used on another thread.
    return _token_of(store, holder["key"]) in (None, holder["token"])
