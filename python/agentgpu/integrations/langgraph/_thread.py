"""The payloads of one thread: its checkpoints, and the writes of their tasks."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.base import SerializerProtocol

from agentgpu._flows.identity import digest
from agentgpu._storage.records import Record
from agentgpu.errors import StoreError, VersionError
from agentgpu.integrations.langgraph import _states, _values
from agentgpu.integrations.langgraph._states import StoredValue
from agentgpu.store import Payload, Store

FORMAT = 1
END, TOOL = "end ", "tool "
"""How the names of a run's result and of a tool's begin."""
_OF_A_COMMAND = "00000000-0000-0000-0000-000000000000"  # LangGraph's id for the writes of no task.
_DIALOGUE = "__interrupt__", "__resume__"
_HAS_WRITES = "has "


class Writer(NamedTuple):
    """A run, and one try at carrying it out. Both are empty outside a run."""

    run: str = ""
    attempt: str = ""


@dataclass(frozen=True, slots=True)
class State:
    """What a checkpoint's child can share with it."""

    versions: Mapping[str, Any]
    values: Mapping[str, StoredValue]


class Thread:
    """With a `home`, all is stored under that key, and goes when the key is forgotten.

    An empty payload has been pruned.
    """

    def __init__(
        self, store: Store, thread_id: str, serde: SerializerProtocol, writer: Writer, home: str | None
    ) -> None:
        self.id = thread_id
        self.key = home or f"agentgpu/thread/{digest(thread_id)}"
        self._store, self._serde, self._writer, self._home = store, serde, writer, home

    def latest_id(self, namespace: str) -> str | None:
        data = self._store.read(self.key, self.head_name(namespace))
        return str(json.loads(data)) if data else None

    def record(self, namespace: str, checkpoint_id: str) -> Record | None:
        data = self._store.read(self.key, self.checkpoint_name(namespace, checkpoint_id))
        return self._decoded(data) if data else None

    def payloads(self) -> dict[str, bytes]:
        return self._store.read_all(self.key)

    def records(self, stored: Mapping[str, bytes]) -> Iterator[Record]:
        """Those among the thread's payloads, newest first."""
        names = (name for name, data in stored.items() if data and name.startswith("checkpoint "))
        for name in sorted(names, key=lambda one: one.split(" ", 2)[2], reverse=True):
            if (record := self._decoded(stored[name]))["thread"] == self.id:
                yield record

    def metadata(self, record: Record) -> Any:
        return _values.load(record["metadata"], self._serde)

    def load(
        self, entries: Mapping[str, Any], stored: Mapping[str, bytes] | None = None
    ) -> tuple[dict[str, Any], dict[str, StoredValue]]:
        def read(name: str) -> bytes:
            if not (data := (stored and stored.get(name)) or self._store.read(self.key, name)):
                raise StoreError(f"the thread {self.id!r} was deleted or pruned while it was in use")
            return data

        values, kept = {}, {}
        for channel, entry in entries.items():
            values[channel], kept[channel] = _states.load(entry, read, self._serde)
        return values, kept

    def put(
        self, record: Record, checkpoint: Mapping[str, Any], changed: Mapping[str, Any], parent: State
    ) -> State:
        """The head comes last, since a crash may leave only the first part of a batch."""
        payloads: list[tuple[str, Any]] = []
        versions, given, values = checkpoint["channel_versions"], checkpoint["channel_values"], {}
        for channel, version in versions.items():
            earlier = parent.values.get(channel)
            if earlier and channel not in changed and parent.versions.get(channel) == version:
                values[channel] = earlier
            elif channel in given:
                values[channel] = _states.save(given[channel], earlier, self._serde, payloads)
        rest = {name: one for name, one in checkpoint.items() if name != "channel_values"}
        record = record | {"format": FORMAT, "thread": self.id, "checkpoint": _values.dump(rest, self._serde)}
        record["values"] = {channel: one.entry for channel, one in values.items()}
        namespace, checkpoint_id = record["namespace"], checkpoint["id"]
        payloads.append((self.checkpoint_name(namespace, checkpoint_id), record))
        self.write([*payloads, (self.head_name(namespace), checkpoint_id)])
        return State(dict(versions), values)

    def write(self, records: Sequence[tuple[str, Any]]) -> None:
        self._store.write([(self.key, name, _encode(record)) for name, record in records])

    def put_writes(
        self,
        namespace: str,
        checkpoint_id: str,
        task: str,
        path: str,
        writes: Sequence[tuple[str, Any]],
        date_ns: Callable[[], int],
    ) -> None:
        """A task's output is one payload, so that a crash can't leave a part of it."""
        key, prefix = self._place_of_writes(namespace, checkpoint_id)
        groups: dict[int, list[Any]] = {}
        for channel, value in writes:
            groups.setdefault(WRITES_IDX_MAP.get(channel, 0), []).append(
                [channel, _values.dump(value, self._serde)]
            )
        first: list[Payload] = [] if self._home else [(self.key, _HAS_WRITES + key, b"")]
        replacing: list[Payload] = []
        for index, group in groups.items():
            record = {"task": task, "path": path, "index": index, "at": date_ns(), "by": self._writer}
            is_final = index == 0 and task != _OF_A_COMMAND
            name = f"{prefix}{digest(task)} {index}" + ("" if is_final else f" {self._writer.run}")
            data = _encode(record | {"writes": group[-1:] if index else group})
            (first if is_final else replacing).append((key, name, data))
        self._store.write(replacing, defaults=first)

    def writes(self, namespace: str, checkpoint_id: str) -> list[tuple[str, str, Any]]:
        key, prefix = self._place_of_writes(namespace, checkpoint_id)
        found = [
            json.loads(data) for name, data in self._store.read_all(key).items() if name.startswith(prefix)
        ]
        found.sort(key=lambda one: one["at"])
        latest = {(one["task"], one["index"]): one for one in found if not self._is_withdrawn(one)}
        return [
            (record["task"], channel, _values.load(value, self._serde))
            for record in sorted(latest.values(), key=lambda one: (one["path"], one["task"], one["index"]))
            for channel, value in record["writes"]
        ]

    def copy_to(self, target: "Thread") -> None:
        """Its runs stay behind. The root's head comes last, so a copy that was cut short can be redone."""
        stored = self.payloads()
        shared = (name for name, data in stored.items() if data and name.startswith((_states.VALUE, TOOL)))
        payloads: list[Payload] = [(target.key, name, stored[name]) for name in shared]
        namespaces = set()
        for record in self.records(stored):
            address = record["namespace"], record["checkpoint"]["id"]
            namespaces.add(record["namespace"])
            (source, _), (key, _) = self._place_of_writes(*address), target._place_of_writes(*address)
            if _HAS_WRITES + source in stored:
                payloads.append((target.key, _HAS_WRITES + key, b""))
                payloads += [(key, *one) for one in self._store.read_all(source).items()]
            payloads.append(
                (target.key, target.checkpoint_name(*address), _encode(record | {"thread": target.id}))
            )
        for namespace in sorted(namespaces, reverse=True):
            if head := stored.get(self.head_name(namespace)):
                payloads.append((target.key, target.head_name(namespace), head))
        self._store.write(payloads)

    def drop(self, names: Iterable[str], writes_of: Iterable[tuple[str, str]]) -> None:
        """`writes_of` has checkpoints, each as its namespace and its id."""
        keys = [self._place_of_writes(*one)[0] for one in writes_of]
        self._store.write([(self.key, name, b"") for name in names], forget=keys)

    def delete(self) -> None:
        """The thread's own key goes last, since it names the others."""
        keys = [name.removeprefix(_HAS_WRITES) for name in self.payloads() if name.startswith(_HAS_WRITES)]
        self._store.write([], forget=[*keys, self.key])

    def head_name(self, namespace: str) -> str:
        return f"head {self._scope(namespace)}"

    def checkpoint_name(self, namespace: str, checkpoint_id: str) -> str:
        return f"checkpoint {self._scope(namespace)} {checkpoint_id}"

    def _is_withdrawn(self, record: Record) -> bool:
        """A recovered run gives its `Command` again, which must not count twice or answer twice."""
        run, attempt = record["by"]
        is_of_lost_attempt = run == self._writer.run and attempt != self._writer.attempt
        return is_of_lost_attempt and (record["task"] == _OF_A_COMMAND or record["writes"][0][0] in _DIALOGUE)

    def _scope(self, namespace: str) -> str:
        """Names are not purged as data is, so they hold none of the user's text."""
        return digest(self.id, namespace)

    def _place_of_writes(self, namespace: str, checkpoint_id: str) -> tuple[str, str]:
        name = digest(self.id, namespace, checkpoint_id)
        return (self._home, f"writes {name} ") if self._home else (f"{self.key}/{name}", "writes ")

    def _decoded(self, data: bytes) -> Record:
        record: Record = json.loads(data)
        if record["format"] != FORMAT:
            raise VersionError(
                f"the thread {self.id!r} has format {record['format']}, and this release reads {FORMAT}"
            )
        return record


def _encode(record: Any) -> bytes:
    return _values.to_json(record).encode()
