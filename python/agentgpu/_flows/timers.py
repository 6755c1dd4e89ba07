"""Whether a flow's code has a timer of asyncio's running, as for `wait_for`. Unloading it would lose that."""

import asyncio
import time
import weakref

from agentgpu._flows.calls import current_place

FRESH_S = 0.05
"""One look at a loop's timers serves all of its flows for this long."""

_looks: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[float, set[int]]] = (
    weakref.WeakKeyDictionary()
)


def has_timer(loop: asyncio.AbstractEventLoop, flow: object) -> bool:
    """On the loop. Only asyncio's own loops show their timers."""
    at, flows = _looks.get(loop, (-FRESH_S, set()))
    if time.monotonic() >= at + FRESH_S:
        timers = (timer for timer in getattr(loop, "_scheduled", ()) if not timer.cancelled())
        places = (timer._context.get(current_place) for timer in timers)
        flows = {id(place.steps) for place in places if place is not None and place.inside is None}
        _looks[loop] = time.monotonic(), flows
    return id(flow) in flows
