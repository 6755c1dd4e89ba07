"""Tells whether a flow's code has a timer of asyncio's, as for `wait_for`. Unloading would lose it.

No event loop lists its timers, so the two methods that set them get wrappers.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from agentgpu._flows.calls import current_place

# A loop lets go of a timer once it has gone off.
_timers: WeakKeyDictionary[object, WeakSet[asyncio.Handle]] = WeakKeyDictionary()


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Before an async flow starts on it."""
    for name in {"call_at", "call_later"} - vars(loop).keys():
        setattr(loop, name, partial(_set_timer, getattr(loop, name)))


def has_timer(steps: object) -> bool:
    return any(not timer.cancelled() for timer in _timers.get(steps, ()))


def _set_timer(method: Callable[..., asyncio.Handle], /, *given: Any, **named: Any) -> asyncio.Handle:
    timer, context = method(*given, **named), named.get("context")
    place = current_place.get() if context is None else context.get(current_place)
    if place is not None and place.inside is None:
        _timers.setdefault(place.steps, WeakSet()).add(timer)
    return timer
