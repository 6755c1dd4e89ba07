"""Stores what a run changes in place in its context. A recovered run skips the code that made the changes."""

import dataclasses
import json
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from pydantic import BaseModel

from agentgpu._storage.records import Record
from agentgpu.errors import ClosedError, InvalidError
from agentgpu.integrations._snapshots import Difference, Snapshot, apply, may_add_up, place_of
from agentgpu.store import Store

_enclosing: ContextVar[tuple[str, ...]] = ContextVar("agentgpu_repeatable", default=())


class ContextChanges:
    """Nothing tells whose a change is, and a recovered run repeats some code: safe nodes and tools, and the
    hooks around a call. So a save names the tasks that may have a part in it, and a second such change fails.
    """

    def __init__(self, context: Any, store: Store, key: str, is_stored: bool) -> None:
        """Blocks, and makes the changes of earlier tries. Only a stored context is sure to start alike."""
        self._store, self._key, self._count = store, key, 0
        self._lock = threading.Lock()
        self._earlier: dict[str, list[Record]] = {}
        """By task, the edits of earlier tries that it may have made."""
        self._open: dict[str, list[Record]] = {}
        """The repeatable code that is running, each with the edits saved since it began."""
        self._paused: Counter[str] = Counter()
        """By repeatable code, its tools and nodes that are running. Their changes don't repeat its own."""
        self._calls: Counter[str] = Counter()
        """By task, the calls that it is waiting for."""
        self._before: dict[str, list[Record]] = {}
        """By task, the edits that were unsaved when it made a call or ended."""
        self._repeated: Record | None = None
        stored = store.read_all(key) if store.read(key, self._next_name) else {}
        while data := stored.get(self._next_name):
            self._load(context, json.loads(data), is_stored)
            self._count += 1
        self._seen = Snapshot(context)

    def save(self) -> None:
        """From any thread, before the result of a step or a task joins the store's queue."""
        with self._lock:
            self._refuse_repeat()
            now = self._seen.renewed()
            difference = Difference(self._seen, now, may_connect=True)
            if difference.lost:
                raise InvalidError(difference.lost[0].explain("context"))
            if edits := difference.edits:
                # Code that is paused may have a thread or a task at work.
                self._write({"edits": edits, "open": [*self._open], "before": self._before})
                for task, own in self._open.items():
                    own.extend(() if self._paused[task] else edits)
            self._seen, self._before = now, {}

    @contextmanager
    def repeatable(self, task: str) -> Iterator[None]:
        """Around code that runs again after a crash."""
        with self._lock:
            self._open[task] = []
        token = _enclosing.set((*_enclosing.get(), task))
        try:
            yield
        except Exception:
            self.note_failure(task)
            raise
        finally:
            _enclosing.reset(token)
            with self._lock:
                self._close(task)

    @contextmanager
    def calling(self, task: str, task_id: str) -> Iterator[None]:
        """Around the wait for a model, a tool or a node. The hooks run again until their task has ended."""
        with self._lock:
            self._close(_after(task_id))
            self._note_part(task)
            for one in _enclosing.get():
                self._compare(one, self._open.get(one, []))
            self._refuse_repeat()
            self._calls[task] += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= Counter([task])
                if not self._calls[task] and not _enclosing.get():  # Else that code answers for the hooks.
                    self._open[_after(task_id)] = []

    @contextmanager
    def pausing(self, enclosing: tuple[str, ...]) -> Iterator[None]:
        """Around a tool or a node and its save. It has a stored result when the code around it runs again."""
        with self._lock:
            for task in enclosing:
                if task in self._open and not self._paused[task]:
                    self._note_part(task)
            self._paused += Counter(enclosing)
        try:
            yield
        finally:
            with self._lock:
                self._paused -= Counter(enclosing)

    def note_end(self, task_id: str, has_failed: bool) -> None:
        """Before the task's writes are stored."""
        if has_failed and (_after(task_id) in self._open or _after(task_id) in self._earlier):
            self.note_failure(_after(task_id))
        with self._lock:
            self._close(_after(task_id))
        self.save()

    def note_failure(self, task: str) -> None:
        """Its next try makes its changes again, as it would without a crash."""
        with self._lock:
            self._earlier.pop(task, None)
            self._before.pop(task, None)
            self._open.pop(task, None)
            if self._count:
                with suppress(ClosedError):
                    self._write({"edits": [], "failed": task})

    def _load(self, context: Any, saved: Record, is_stored: bool) -> None:
        apply(context, [(edit, is_stored) for edit in saved["edits"]])
        running = dict.fromkeys(saved.get("open", ()), saved["edits"])
        for task, edits in (saved.get("before", {}) | running).items():
            self._earlier.setdefault(task, []).extend(edits)
        self._earlier.pop(saved.get("failed", ""), None)

    def _write(self, saved: Record) -> None:
        self._store.write([(self._key, self._next_name, json.dumps(saved).encode())])
        self._count += 1

    def _unsaved(self) -> list[Record]:
        return Difference(self._seen, self._seen.renewed(), may_connect=True).edits

    def _close(self, task: str) -> None:
        if (edits := self._open.pop(task, None)) is not None:
            self._compare(task, edits)
            self._note_part(task)

    def _note_part(self, task: str) -> None:
        """It may have made the edits that are unsaved."""
        if edits := self._unsaved():
            self._before.setdefault(task, []).extend(edits)
            self._compare(task, edits)

    def _compare(self, task: str, edits: list[Record]) -> None:
        again = (old for old in self._earlier.get(task, ()) for new in edits if may_add_up(old, new, False))
        self._repeated = next(again, self._repeated)

    def _refuse_repeat(self) -> None:
        if self._repeated is not None:
            where = place_of(self._repeated | {"in": "context"})
            raise InvalidError(
                f"code that a crash cut short has run again and changed {where}, but its first change may be "
                "stored already. Keep that value in the graph's state"
            )

    @property
    def _next_name(self) -> str:
        return f"context edits {self._count}"


def enclosing() -> tuple[str, ...]:
    """The repeatable code that the caller is in."""
    return _enclosing.get()


def _after(task_id: str) -> str:
    """Names a task's hooks and edges that follow a call."""
    return f"after {task_id}"


def as_schema(context: Any, schema: Any) -> Any:
    """LangGraph would convert a dict itself, and the nodes would then change an object that we don't have."""
    is_class = isinstance(schema, type) and (
        issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema)
    )
    return schema(**context) if is_class and isinstance(context, dict) else context
