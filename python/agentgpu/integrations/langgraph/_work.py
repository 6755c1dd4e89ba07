"""A function of a graph as the work of a step, with the exceptions that LangGraph uses to steer."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from langgraph.errors import GraphBubbleUp, ParentCommand

from agentgpu._flows.calls import Attempt, Spec, current_place
from agentgpu._storage.records import Record
from agentgpu.integrations.langgraph import _context_changes, _values
from agentgpu.integrations.langgraph._context import GraphRun
from agentgpu.integrations.langgraph._positions import graph_place, position, task_id

T = TypeVar("T")

_AGAIN = object()
_UNWATCHED = nullcontext()


class Work:
    """In the process that has done it, its caller gets the very value or exception, and no copy."""

    spec: Spec
    attempt: Attempt
    calls_seen = 0
    """The calls of models or tools that LangChain has announced in this attempt."""
    calls_open = 0
    is_model = False
    is_unnamed = False
    """Its model has no field with a name."""
    _error: Exception | None = None
    _live: tuple[Any] | None = None

    def __init__(
        self,
        function: Callable[[Attempt], Any],
        is_async: bool,
        run: GraphRun,
        show: Callable[[Any], str],
        storable: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self._function, self._is_async, self._serde = function, is_async, run.serde
        self._show, self._storable, self._changes = show, storable, run.changes
        self._task, self._task_id = (position().task, task_id()) if run.changes else ("", "")
        self._enclosing = _context_changes.enclosing() if run.changes else ()

    async def call(self, attempt: Attempt) -> Any:
        self.attempt, self.calls_seen, self.calls_open = attempt, 0, 0
        current_place.set(graph_place())
        current_work.set(self)
        if self._changes is None or self.is_model:
            return await self._attempt(attempt)
        with self._changes.pausing(self._enclosing):
            return await self._attempt(attempt)

    async def _attempt(self, attempt: Attempt) -> Any:
        try:
            with self._watched():
                value = await (
                    self._function(attempt) if self._is_async else on_thread(partial(self._function, attempt))
                )
        except GraphBubbleUp as signal:
            value = signal
        except Exception as error:
            self._error = error
            if self._changes is not None:
                self._changes.note_failure(self._task)
            self._save_changes()
            raise
        self._save_changes()
        return value

    def dump(self, value: Any) -> Record:
        record: Record
        if isinstance(value, ParentCommand):
            record = {"text": self._show(value.args[0]), "parent": _values.dump(value.args[0], self._serde)}
        elif isinstance(value, GraphBubbleUp):
            record = {"text": "Interrupted."}
        else:
            record = {"text": self._show(value), "value": _values.dump(self._storable(value), self._serde)}
        self._live = (value,)
        return record

    def load(self, record: Record) -> Any:
        if self._live is not None:
            return self._live[0]
        if "parent" in record:
            return ParentCommand(_values.load(record["parent"], self._serde))
        # Only the function itself can tell LangGraph which answers it has had before its question.
        return _values.load(record["value"], self._serde) if "value" in record else _AGAIN

    def wait(self) -> Any:
        value: Any = _AGAIN
        with self._calling():
            while value is _AGAIN:
                try:
                    value = graph_place().wait_for(self.spec)
                except Exception as error:
                    value = _Raised(self._original(error))
        return _unwrapped(value)

    async def await_(self) -> Any:
        value: Any = _AGAIN
        with self._calling():
            while value is _AGAIN:
                try:
                    value = await graph_place().await_for(self.spec)
                except Exception as error:
                    value = _Raised(self._original(error))
        return _unwrapped(value)

    def _watched(self) -> AbstractContextManager[None]:
        if self._changes is None or not self.spec.settings.get("safe_to_repeat"):
            return nullcontext()
        return self._changes.repeatable(f"{self._task} {self.spec.identity}")

    def _calling(self) -> AbstractContextManager[None]:
        return _UNWATCHED if self._changes is None else self._changes.calling(self._task, self._task_id)

    def _save_changes(self) -> None:
        if self._changes is not None:
            self._changes.save()

    def _original(self, copy: Exception) -> Exception:
        return self._error if self._error is not None and copy.__cause__ is self._error else copy


class _Raised:
    def __init__(self, error: Exception) -> None:
        self.error = error


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _Raised):
        raise value.error
    if isinstance(value, GraphBubbleUp):
        raise value
    return value


current_work: ContextVar[Work | None] = ContextVar("agentgpu_graph_work", default=None)


async def on_thread(function: Callable[[], T]) -> T:
    """On a new one. It may wait for other steps, which a full pool would keep from running."""
    outcome: Future[T] = Future()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except StopIteration as error:  # No future can carry it.
                outcome.set_exception(RuntimeError(f"the function raised {error!r}"))
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=[call], name="agentgpu-graph", daemon=True).start()
    return await asyncio.wrap_future(outcome)
