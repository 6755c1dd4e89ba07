"""Lets runs come to rest, and leaves each to another process as soon as it has."""

import asyncio
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

from agentgpu._link.link import UNWIND_S
from agentgpu._runs.run_queues import Entry
from agentgpu._runs.scope import Scope

_LOOK_S = 0.01


class Drain:
    def __init__(
        self,
        entries: Callable[[], list[Entry]],
        hand_over: Callable[[Scope], None],
        seconds: float,
        *,
        waits_for_models: bool,
    ) -> None:
        """`entries` gives those that are left, with any that were started meanwhile."""
        self._entries = entries
        self._hand_over = hand_over
        self._deadline = time.monotonic() + seconds
        self._waits_for_models = waits_for_models

    def wait(self) -> None:
        with closing(self._looks(blocks=True)) as looks:
            for _ in looks:
                time.sleep(_LOOK_S)

    async def until_done(self) -> None:
        with closing(self._looks(blocks=False)) as looks:
            for _ in looks:
                await asyncio.sleep(_LOOK_S)

    def _looks(self, blocks: bool) -> Generator[None]:
        """Yields for as long as there is something to wait for."""
        try:
            while self._look(blocks) and time.monotonic() < self._deadline:
                yield
        finally:
            for scope in self._scopes():
                scope.link.do(scope, self._hand_over, scope)
        # The daemon confirms each handover.
        self._deadline = time.monotonic() + UNWIND_S
        while self._look(blocks) and time.monotonic() < self._deadline:
            yield

    def _look(self, blocks: bool) -> bool:
        is_busy = False
        for scope in self._scopes():
            with scope.link.lock:
                scope.drain()
                is_at_rest = scope.is_at_rest(self._waits_for_models)
                if is_at_rest:
                    scope.link.do(scope, self._hand_over, scope)
            is_awaited = self._waits_for_models or not (is_at_rest or scope.work is None or scope.is_broken)
            is_busy |= is_awaited and scope.link.can_go_on(blocks)
        return is_busy

    def _scopes(self) -> Iterator[Scope]:
        """A nested run goes on, since the call that waits for it could not finish otherwise."""
        return (entry.scope for entry in self._entries() if not entry.is_nested)
