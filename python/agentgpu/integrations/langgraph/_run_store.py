"""The payload store and the checkpointer as a run sees them: what it writes joins the queue of its steps.

So a checkpoint is on disk before any step that follows from it starts, and nobody has to wait for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from agentgpu._daemon.clock import Clock
from agentgpu._flows.flow_steps import FlowSteps
from agentgpu.errors import ClosedError
from agentgpu.integrations.langgraph._checkpointer import Checkpointer
from agentgpu.integrations.langgraph._context_changes import ContextChanges
from agentgpu.integrations.langgraph._thread import Writer
from agentgpu.store import Payload, Store


class RunStore:
    blocks = False

    def __init__(self, flow: FlowSteps) -> None:
        self._flow, self.clock = flow, flow.scope.link.clock
        self._store: Store = flow.runtime.store
        self._queued: dict[tuple[str, str], bytes] = {}

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        """`defaults` replace too: a run doesn't write a task's output twice."""
        assert not forget
        scope = self._flow.scope
        with scope.link.lock:
            if self._flow.is_stopped or scope.is_broken:
                raise ClosedError(f"the run {scope.key!r} has stopped in this process")
            scope.link.do(scope, self._queue, [*defaults, *payloads])

    def add(self, key: str, name: str, data: bytes) -> bool:
        return self._store.add(key, name, data)

    def read(self, key: str, name: str) -> bytes | None:
        queued = self._queued.get((key, name))
        return self._store.read(key, name) if queued is None else queued

    def read_all(self, key: str) -> dict[str, bytes]:
        queued = {name: data for (one, name), data in self._queued.copy().items() if one == key}
        return self._store.read_all(key) | queued

    def _queue(self, payloads: Sequence[Payload]) -> None:
        for key, name, data in payloads:
            self._queued[key, name] = data
            self._flow.scope.put(key, name, data)
        self._flow.scope.after_store(partial(self._hear_stored, payloads))

    def _hear_stored(self, payloads: Sequence[Payload]) -> None:
        for key, name, data in payloads:
            if self._queued.get((key, name)) is data:
                del self._queued[key, name]


class RunCheckpointer(Checkpointer):
    check: Callable[[CheckpointTuple], None] | None = None
    """Sees each checkpoint before the graph does."""
    changes: ContextChanges | None = None

    def __init__(self, store: RunStore, writer: Writer, home: str | None) -> None:
        super().__init__()
        self._run_store, self._writer, self._home = store, writer, home

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (found := super().get_tuple(config)) is not None and self.check is not None:
            self.check(found)
        return found

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if self.changes is not None:
            self.changes.note_end(task_id, any(channel == "__error__" for channel, _ in writes))
        super().put_writes(config, writes, task_id, task_path)

    @property
    def _store(self) -> Store:
        return self._run_store

    @property
    def _clock(self) -> Clock:
        return self._run_store.clock
