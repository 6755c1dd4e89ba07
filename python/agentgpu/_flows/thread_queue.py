"""Makes plain steps wait for a thread before they get a session, so that none times out in that wait."""

import weakref
from collections import OrderedDict
from collections.abc import Callable

from agentgpu._link.link import Link
from agentgpu._link.store_queue import Owner

STEPS_MAX = 768
"""The pool's other threads are for tools, and for the steps inside these."""


class ThreadQueue:
    """Use it under its link's lock."""

    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._waiting: OrderedDict[object, tuple[Owner, Callable[[], None]]] = OrderedDict()

    def is_waiting(self, step: object) -> bool:
        return step in self._waiting

    def enter(self, step: object, owner: Owner, start: Callable[[], None]) -> None:
        if len(self._holders) < STEPS_MAX:
            self._holders.add(step)
            start()
        else:
            self._waiting[step] = owner, start

    def leave(self, step: object, link: Link) -> None:
        self._waiting.pop(step, None)
        self._holders.discard(step)
        while self._waiting and len(self._holders) < STEPS_MAX:
            self._holders.add(following := next(iter(self._waiting)))
            link.post(*self._waiting.pop(following))


_queues: weakref.WeakKeyDictionary[Link, ThreadQueue] = weakref.WeakKeyDictionary()


def of(link: Link) -> ThreadQueue:
    return _queues.get(link) or _queues.setdefault(link, ThreadQueue())
