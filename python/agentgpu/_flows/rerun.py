"""Runs an adapter's code against the stored steps of a run that is done, to build its result again."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import copy_context
from typing import TypeVar

from agentgpu._flows.calls import Call, Place, current_place
from agentgpu._flows.stored_calls import StoredCalls
from agentgpu._storage import records, transcripts
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu.errors import ChangedFlowError, RunError
from agentgpu.store import Store

T = TypeVar("T")


class Rerun:
    """No step runs, and the daemon hears nothing."""

    main: object = None
    runtime: object = None
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, key: str, steps: Sequence[Record], again: Collection[int] = ()) -> None:
        self.key = key
        self._stored = StoredCalls(steps, False, again)
        self._lock = threading.Lock()

    @staticmethod
    def of_stored(store: Store, key: str) -> "Rerun":
        stored = store.read_all(key)
        log = transcripts.load(key, stored) if records.START in stored else None
        if not isinstance(log, FlowLog):
            raise RunError(f"there is no run with the key {key!r}")
        return Rerun(key, log.loaded, log.again)

    def submit(self, call: Call) -> None:
        with self._lock:
            stored = self._stored.take(call, None)
        if stored is None or stored.result is None:
            raise ChangedFlowError(
                f"the run {self.key!r} has ended, but today's code can't build its result again: "
                f"it asks for {call.spec.name!r}, which has no stored result. Runtime.get() has its messages"
            )
        call.result = stored.result
        call.wake()

    def abandon(self, call: Call) -> bool:
        return True

    def stored_results(self) -> list[Record]:
        return self._stored.results()

    def refuse(self, error: RunError) -> None:
        raise error

    async def acall(self, body: Callable[[], Awaitable[T]]) -> T:
        context = copy_context()
        context.run(current_place.set, Place(self))
        return await context.run(lambda: asyncio.ensure_future(body()))
