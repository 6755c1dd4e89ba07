"""The end of a graph's run, for a caller who has not seen it happen."""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import langgraph.types
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Interrupt
from pydantic import BaseModel

from agentgpu._storage.records import Record
from agentgpu.errors import RunError
from agentgpu.integrations.langgraph import _states, _values
from agentgpu.integrations.langgraph._thread import END, State, Thread
from agentgpu.store import Store

INTERRUPT = "__interrupt__"


class End(NamedTuple):
    values: Any
    interrupts: tuple[Interrupt, ...]

    @staticmethod
    def of(returned: Any, untracked: Collection[str]) -> "End":
        """From what `invoke` returns by default."""
        if not isinstance(returned, dict):
            return End(returned, ())
        values = {name: one for name, one in returned.items() if name not in untracked}
        return End(values, tuple(values.pop(INTERRUPT, ())))

    def summary(self) -> Record:
        messages = self.values.get("messages") if isinstance(self.values, dict) else None
        last = messages[-1] if isinstance(messages, list) and messages else None
        text = str(last.text) if isinstance(last, BaseMessage) else None
        return {"text": text, "interrupted": bool(self.interrupts)}

    def save(self, thread: Thread, token: str, latest: State, serde: SerializerProtocol) -> Record:
        """In the thread, where it shares its messages with the last checkpoint and is deleted with it."""
        payloads: list[tuple[str, Any]] = []
        record: Record = {"interrupts": _values.dump(self.interrupts, serde)}
        if isinstance(self.values, dict):
            record["values"] = {
                name: _states.save(one, latest.values.get(name), serde, payloads).entry
                for name, one in self.values.items()
            }
        else:
            record["value"] = _values.dump(self.values, serde)
        thread.write([*payloads, (END + token, record)])
        return {"end": token}

    @staticmethod
    def load(store: Store, thread: Thread, output: Record, serde: SerializerProtocol) -> "End":
        if "state" in output:
            return End(*_values.load(output["state"], serde))
        if not (data := store.read(thread.key, END + output["end"])):
            raise RunError(f"the run has ended, and its result was deleted with the thread {thread.id!r}")
        record = json.loads(data)
        values = (
            thread.load(record["values"])[0] if "values" in record else _values.load(record["value"], serde)
        )
        return End(values, _values.load(record["interrupts"], serde))

    def returned(self, options: Mapping[str, Any], schema: Any) -> Any:
        """As `invoke` would."""
        if (modes := options.get("stream_mode", "values")) != "values":
            return list(self.chunks(modes, options, schema))
        if options.get("version") == "v2":
            return langgraph.types.GraphOutput(value=self._typed(schema), interrupts=self.interrupts)
        return self._with_interrupts(list(self.interrupts))

    def chunks(self, modes: Any, options: Mapping[str, Any], schema: Any) -> Iterator[Any]:
        """The last that `stream` would yield: the interrupts, and the state."""
        for mode in "updates", "values":
            if mode not in ([modes] if isinstance(modes, str) else modes):
                continue
            if mode == "updates" and not self.interrupts:
                continue
            data = (
                self._with_interrupts(self.interrupts) if mode == "values" else {INTERRUPT: self.interrupts}
            )
            if options.get("version") == "v2":
                state = (
                    {"data": self._typed(schema), "interrupts": self.interrupts} if mode == "values" else {}
                )
                yield {"type": mode, "ns": (), "data": data} | state
            else:
                labels = [()] * bool(options.get("subgraphs")) + [mode] * (not isinstance(modes, str))
                yield (*labels, data) if labels else data

    def _with_interrupts(self, interrupts: Any) -> Any:
        if not interrupts:
            return self.values
        return (self.values if isinstance(self.values, dict) else {}) | {INTERRUPT: interrupts}

    def _typed(self, schema: Any) -> Any:
        is_class = isinstance(schema, type) and (
            issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema)
        )
        return schema(**self.values) if is_class and isinstance(self.values, dict) else self.values
