"""Stores what a run changes in place in its context. A recovered run skips the code that made the changes."""

import dataclasses
import json
import threading
from typing import Any

from pydantic import BaseModel

from agentgpu.errors import InvalidError
from agentgpu.integrations._snapshots import Difference, Snapshot, apply
from agentgpu.store import Store


class ContextChanges:
    def __init__(self, context: Any, store: Store, key: str, is_stored: bool) -> None:
        """Blocks, and makes the changes of earlier tries. Only a stored context is sure to start alike."""
        self._store, self._key, self._count = store, key, 0
        self._lock = threading.Lock()
        stored = store.read_all(key) if store.read(key, self._next_name) else {}
        while data := stored.get(self._next_name):
            apply(context, [(edit, is_stored) for edit in json.loads(data)])
            self._count += 1
        self._seen = Snapshot(context)

    def save(self) -> None:
        """From any thread, before the result of a step or a task joins the store's queue."""
        with self._lock:
            now = Snapshot(self._seen.value)
            difference = Difference(self._seen, now, may_connect=True)
            for path, value in difference.lost:
                where = f"the context's {path[0]!r}" if path else "the context"
                raise InvalidError(
                    f"a {type(value).__name__} was put in {where}, and can't be stored, so a recovered run "
                    "would miss it. Use JSON, dataclasses or pydantic models, or begin the field's name with "
                    "_ if it is only a cache"
                )
            if difference.edits:
                self._store.write([(self._key, self._next_name, json.dumps(difference.edits).encode())])
                self._count += 1
            self._seen = now

    @property
    def _next_name(self) -> str:
        return f"context edits {self._count}"


def as_schema(context: Any, schema: Any) -> Any:
    """LangGraph would convert a dict itself, and the nodes would then change an object that we don't have."""
    is_class = isinstance(schema, type) and (
        issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema)
    )
    return schema(**context) if is_class and isinstance(context, dict) else context
