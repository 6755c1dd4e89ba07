"""LangGraph's checkpointer interface, on the payload store."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)

from agentgpu._daemon.clock import Clock
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError
from agentgpu.integrations.langgraph import _pruning, _turns, _values
from agentgpu.integrations.langgraph._states import StoredValue
from agentgpu.integrations.langgraph._thread import State, Thread, Writer
from agentgpu.runtime import Runtime, default_runtime
from agentgpu.store import Store

_RECENT_MAX = 256


class Checkpointer(BaseCheckpointSaver[int]):
    """Keeps a graph's threads in a runtime's payload store, where any process can reach them.

    Args:
        runtime: Whose store to use. The default is the process's default runtime.
    """

    _writer = Writer()
    _home: str | None = None

    def __init__(self, runtime: Runtime | None = None) -> None:
        if runtime is not None and not isinstance(runtime, Runtime):
            raise InvalidError(f"runtime must be a Runtime, such as Runtime('a_folder'), not {runtime!r:.80}")
        super().__init__()
        self._runtime = runtime
        self._recent = _RecentStates()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Returns the checkpoint that `config` names, or else the thread's latest."""
        thread, namespace, checkpoint_id = self._address(config)
        checkpoint_id = checkpoint_id or thread.latest_id(namespace)
        if checkpoint_id is None or (record := thread.record(namespace, checkpoint_id)) is None:
            return None
        values, kept = thread.load(record["values"])
        found = self._tuple(thread, record, values)
        state = State(dict(found.checkpoint["channel_versions"]), kept)
        self._recent.put(thread.id, namespace, checkpoint_id, state)
        return found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Yields one thread's checkpoints, newest first."""
        return islice(self._matching(config or {}, filter or {}, before), limit)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Stores a checkpoint, as a child of the one that `config` names."""
        thread, namespace, parent_id = self._address(config)
        record = {"namespace": namespace, "parent": parent_id}
        record["metadata"] = _values.dump(get_checkpoint_metadata(config, metadata), self.serde)
        is_first = metadata.get("source") == "input" and metadata.get("step") == -1
        parent = State({}, {}) if is_first else self._state(thread, namespace, parent_id)
        self._recent.put(
            thread.id, namespace, checkpoint["id"], thread.put(record, checkpoint, new_versions, parent)
        )
        return _config(thread, namespace, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Stores what a task of a checkpoint has written."""
        thread, namespace, checkpoint_id = self._address(config)
        if checkpoint_id is None:
            raise InvalidError("writes belong to a checkpoint, and the config has no `checkpoint_id`")
        thread.put_writes(namespace, checkpoint_id, task_id, task_path, writes, self._clock.date_ns)

    def delete_thread(self, thread_id: str) -> None:
        """Deletes a thread's checkpoints and writes. `forget_thread` deletes its runs too."""
        thread = self._free_thread(thread_id)
        _turns.keep_runs(self._runtime or default_runtime(), thread)
        self._recent.drop(thread.id)
        thread.delete()

    def forget_thread(self, thread_id: str) -> int:
        """Erases a conversation: forgets each run that a thread has had, and then deletes the thread.

        Returns how many runs it has forgotten. Those from before a `delete_thread` are among them.
        """
        count = _turns.forget_runs(self._runtime or default_runtime(), self._thread(thread_id))
        self.delete_thread(thread_id)
        return count

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copies a thread's checkpoints and writes to a thread that has none."""
        if (target := self._free_thread(target_thread_id)).latest_id("") is not None:
            raise InvalidError(f"the thread {target.id!r} has checkpoints; delete it, or copy to another")
        self._free_thread(source_thread_id).copy_to(target)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Drops the history of threads, and keeps their state. The strategy "delete" deletes them."""
        if isinstance(thread_ids, str):
            raise InvalidError(f"prune takes a list of thread ids, such as [{thread_ids!r}]")
        if strategy not in ("keep_latest", "delete"):
            raise InvalidError(f"strategy must be 'keep_latest' or 'delete', not {strategy!r:.80}")
        for thread_id in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                stored = (thread := self._free_thread(thread_id)).payloads()
                _pruning.keep_latest(thread, stored, _turns.kept_tokens(self._store, stored))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The same as `get_tuple`, for asyncio."""
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        """The same as `list`, for asyncio."""
        found = self.list(config, **options)
        while (one := await asyncio.to_thread(next, found, None)) is not None:
            yield one

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """The same as `put`, for asyncio."""
        if self._store.blocks:
            return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)
        return self.put(config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """The same as `put_writes`, for asyncio."""
        if self._store.blocks:
            return await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)
        return self.put_writes(config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        """The same as `delete_thread`, for asyncio."""
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def aforget_thread(self, thread_id: str) -> int:
        """The same as `forget_thread`, for asyncio."""
        return await asyncio.to_thread(self.forget_thread, thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The same as `copy_thread`, for asyncio."""
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """The same as `prune`, for asyncio."""
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    @property
    def _store(self) -> Store:
        return (self._runtime or default_runtime()).store

    @property
    def _clock(self) -> Clock:
        """The order of writes matters, and a cluster's machines may disagree on the date."""
        return (self._runtime or default_runtime())._executor.clock

    def _thread(self, thread_id: object) -> Thread:
        return Thread(self._store, str(thread_id), self.serde, self._writer, self._home)

    def _free_thread(self, thread_id: object) -> Thread:
        _turns.check_free(self._runtime or default_runtime(), thread := self._thread(thread_id))
        return thread

    def _address(self, config: RunnableConfig) -> tuple[Thread, str, str | None]:
        given = config.get("configurable") or {}
        if given.get("thread_id") is None:
            raise InvalidError("name a thread, as in config={'configurable': {'thread_id': '1'}}")
        return self._thread(given["thread_id"]), given.get("checkpoint_ns") or "", given.get("checkpoint_id")

    def _state(self, thread: Thread, namespace: str, checkpoint_id: str | None) -> State:
        if state := self._recent.get(thread.id, namespace, checkpoint_id):
            return state
        if checkpoint_id is None or (record := thread.record(namespace, checkpoint_id)) is None:
            return State({}, {})
        values = {channel: StoredValue(entry) for channel, entry in record["values"].items()}
        return State(record["checkpoint"]["channel_versions"], values)

    def _matching(
        self, config: RunnableConfig, wanted: Mapping[str, Any], before: RunnableConfig | None
    ) -> Iterator[CheckpointTuple]:
        thread, _, only_id = self._address(config)
        namespace = config["configurable"].get("checkpoint_ns")
        end_id = before["configurable"].get("checkpoint_id") if before else None
        stored = thread.payloads()
        for record in thread.records(stored):
            checkpoint_id, metadata = record["checkpoint"]["id"], thread.metadata(record)
            if (
                namespace in (None, record["namespace"])
                and only_id in (None, checkpoint_id)
                and (end_id is None or checkpoint_id < end_id)
                and all(metadata.get(name) == one for name, one in wanted.items())
            ):
                yield self._tuple(thread, record, thread.load(record["values"], stored)[0])

    def _tuple(self, thread: Thread, record: Record, values: dict[str, Any]) -> CheckpointTuple:
        checkpoint = _values.load(record["checkpoint"], self.serde) | {"channel_values": values}
        namespace, parent_id = record["namespace"], record["parent"]
        return CheckpointTuple(
            _config(thread, namespace, checkpoint["id"]),
            checkpoint,
            thread.metadata(record),
            _config(thread, namespace, parent_id) if parent_id else None,
            thread.writes(namespace, checkpoint["id"]),
        )


class _RecentStates:
    """For each namespace in use, the checkpoint that was last read or written."""

    def __init__(self) -> None:
        self._states: dict[tuple[str, str], tuple[str, State]] = {}
        self._lock = threading.Lock()

    def get(self, thread_id: str, namespace: str, checkpoint_id: str | None) -> State | None:
        found = self._states.get((thread_id, namespace))
        return found[1] if found and found[0] == checkpoint_id else None

    def latest(self, thread_id: str) -> State:
        return self._states.get((thread_id, ""), ("", State({}, {})))[1]

    def put(self, thread_id: str, namespace: str, checkpoint_id: str, state: State) -> None:
        with self._lock:
            self._states.pop((thread_id, namespace), None)
            self._states[thread_id, namespace] = checkpoint_id, state
            if len(self._states) > _RECENT_MAX:
                del self._states[next(iter(self._states))]

    def drop(self, thread_id: str) -> None:
        with self._lock:
            self._states = {place: one for place, one in self._states.items() if place[0] != thread_id}


def _config(thread: Thread, namespace: str, checkpoint_id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": thread.id, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}
    }
