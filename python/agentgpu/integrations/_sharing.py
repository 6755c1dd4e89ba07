"""Tells whether the steps of another run have used a run's object since it last looked."""

import threading
import uuid
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakValueDictionary


@dataclass
class _Count:
    running: int = 0
    begun: int = 0


_lock = threading.Lock()
_counts: WeakValueDictionary[int, _Count] = WeakValueDictionary()
"""Of the steps of all runs, by the id of their object."""
_around: ContextVar[tuple["Sharing", ...]] = ContextVar("agentgpu_sharing", default=())
"""The runs in whose steps the code is."""


class Sharing:
    """Of one run. What the runs inside its steps change is its own, too."""

    def __init__(self, value: object) -> None:
        self.value = value
        self.outer = tuple(one for one in _around.get() if one.value is value)
        self._own = _Count()
        with _lock:
            self._all = _counts.setdefault(id(value), _Count())
            self._look()

    @cached_property
    def token(self) -> str:
        return uuid.uuid4().hex

    def enter(self) -> None:
        self._add(running=1, begun=1)
        _around.set((*_around.get(), self))

    def leave(self) -> None:
        self._add(running=-1, begun=0)
        _around.set(tuple(one for one in _around.get() if one is not self))

    def take(self) -> bool:
        """Whether it was shared since this was last asked."""
        with _lock:
            was_shared = self._was_shared or self._all.begun - self._own.begun != self._others_begun
            self._look()
        return was_shared

    def _look(self) -> None:
        self._was_shared = self._all.running - self._own.running > len(self.outer)
        self._others_begun = self._all.begun - self._own.begun

    def _add(self, running: int, begun: int) -> None:
        with _lock:
            for count in self._all, self._own, *(one._own for one in self.outer):
                count.running += running
                count.begun += begun
