"""Gives a flow's code the stored results of its calls, and decides when a call is a new one."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Protocol

from agentgpu._flows import identity
from agentgpu._flows.calls import Call
from agentgpu._flows.loop_timers import has_timer
from agentgpu._flows.stored_calls import Stored, StoredCalls
from agentgpu.errors import ChangedFlowError

PATIENCE_S = 5.0
"""For a stored call that some task has yet to make, beyond twice what it took at first."""
# In so many turns of the event loop, a result passes through gathers, groups and queues.
_SETTLING_TURNS = 12
_SHOWN_CHARS_MAX = 200


class Listener(Protocol):
    def go_live(self, unfinished: list[Stored], new: list[Call]) -> None: ...

    def do(self, action: Callable[[], None]) -> None:
        """Now, under the lock."""

    def on_loop(self, action: Callable[[], None]) -> None: ...


class Settling:
    """Holds results back while the flow's tasks may still be reacting to the last ones."""

    def __init__(self, flow: Listener, loop: asyncio.AbstractEventLoop, then: Callable[[], None]) -> None:
        self.is_needed = False
        """More than one task has made calls."""
        self.turns = 0
        self._flow, self._loop, self._then = flow, loop, then
        self._context = Context()

    def restart(self) -> None:
        if self.is_needed:
            was_idle, self.turns = not self.turns, _SETTLING_TURNS
            if was_idle:
                self._flow.on_loop(self._turn)

    def _turn(self) -> None:
        if self.turns > 1:
            self.turns -= 1
            self._loop.call_soon(self._turn, context=self._context)
        else:
            self._flow.do(self._end)

    def _end(self) -> None:
        if self.turns > 1:  # A thread has just restarted it.
            return self._turn()
        self.turns = 0
        return self._then()


class Replay:
    """A result comes once all that was logged before it has happened again. No step starts meanwhile."""

    def __init__(
        self,
        key: str,
        stored: StoredCalls,
        flow: Listener,
        settling: Settling,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._key = key
        self._stored = stored
        self._flow = flow
        self._settling = settling
        self._loop = loop
        self._entries = deque(stored.entries)
        self._main = deque(one for one, is_result in stored.entries if not is_result and "main" in one.record)
        self._unfinished: list[Stored] = []
        self._new: list[Call] = []
        self._waiting = 0
        self._results: dict[Call, Stored] = {}
        """The calls whose stored result is yet to be given."""
        self._kept: set[Call] = set()
        """Those of them that the code has tried to cancel."""
        self._ending = ""
        self._moved_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        stored.entries = []
        flow.on_loop(self._look_later)

    def stop(self) -> list[Stored]:
        """Gives the unfinished calls that the code has made again."""
        claimed = [*self._unfinished, *(one for one, _ in self._entries if one.call and one.result is None)]
        self._entries.clear()
        if self._timer is not None:
            self._flow.on_loop(self._timer.cancel)
        return list(dict.fromkeys(claimed))

    def submit(self, call: Call) -> None:
        stored, self._waiting = self._stored.take(call, None), self._waiting + 1
        self._moved_at = time.monotonic()
        if call.is_main and call.first is None and (stored is None or "main" in stored.record):
            expected = self._next_main(stored)
            if expected is not None and expected is not stored:
                raise self._changed(_describe(call.spec.name, call.spec.arguments), expected)
        if stored is None:
            self._check_kept()
            self._new.append(call)
        elif stored.result is not None and "abandoned" not in stored.result:
            self._results[call] = stored
        self.advance()

    def keeps(self, call: Call) -> bool:
        """Whether the code had this result at first. In a slower replay, a timer may cancel the call."""
        if call in self._results:
            self._kept.add(call)
        return call in self._results

    def note_return(self, error: BaseException | None) -> None:
        self._ending = "ends" if error is None else f"raises {error!r:.{_SHOWN_CHARS_MAX}}"
        self._check_kept()
        if expected := self._next_main(None):
            raise self._changed(None, expected) from error

    def advance(self) -> None:
        entries, has_delivered = self._entries, False
        while entries:
            stored, is_result = entries[0]
            if (call := stored.call) is None:
                break
            if not is_result:
                self._unfinished += [stored] if stored.result is None else []
            elif (result := stored.result) is not None and "abandoned" in result:
                if not call.is_abandoned:
                    break
                self._waiting -= 1
            else:
                assert result is not None
                if "together" not in result and (
                    self._settling.turns or (has_delivered and self._settling.is_needed)
                ):
                    break
                call.result, has_delivered, self._waiting = result, True, self._waiting - 1
                self._kept.discard(call)
                del self._results[call]
                call.wake()
            entries.popleft()
            self._moved_at = time.monotonic()
        if has_delivered:
            self._settling.restart()
        if not entries:
            self._flow.go_live(self.stop(), self._new)

    def _check_kept(self) -> None:
        for call in self._kept:
            raise self._changed("goes on without its result", self._results[call])

    def _next_main(self, taken: Stored | None) -> Stored | None:
        while self._main and self._main[0].call is not None and self._main[0] is not taken:
            self._main.popleft()
        return self._main[0] if self._main else None

    def _look_later(self) -> None:
        if self._entries:
            self._timer = self._loop.call_later(PATIENCE_S / 5, self._flow.do, self._look, context=Context())

    def _look(self) -> None:
        """Code that is busy, and waits for no call, may take as long as it likes."""
        if not self._entries:
            return None
        stored, is_result = self._entries[0]
        result = stored.result or {}
        took_ms = result.get("abandoned", 0) if is_result else stored.record.get("after_ms", 0)
        is_stuck = time.monotonic() > self._moved_at + PATIENCE_S + took_ms / 500
        if is_stuck and (self._waiting or self._ending) and not self._settling.turns:
            if is_result and has_timer(self._flow):
                return self._look_later()
            if is_result:
                raise self._changed("no longer gives that up", stored)
            if "abandoned" not in result:
                raise self._changed(next(self._asked_for(), None), stored)
            # This time its task was cancelled before it could make the call.
            self._entries = deque(entry for entry in self._entries if entry[0] is not stored)
            self.advance()
        return self._look_later()

    def _asked_for(self) -> Iterator[str]:
        return (_describe(call.spec.name, call.spec.arguments) for call in self._new)

    def _changed(self, instead: str | None, stored: Stored) -> ChangedFlowError:
        was = _describe(stored.record["call"], stored.record["arguments"])
        if instead is None:
            instead = f"{self._ending} before it" if self._ending else "no longer asks for it"
        return ChangedFlowError(
            f"the flow {self._key!r} can't go on: its code has changed, or depends on more than its steps. "
            f"It had asked for {was.removeprefix('asks for ')}, and now {instead}. "
            "Nothing is lost: it goes on once the code is put back"
        )


def _describe(name: str, arguments: object) -> str:
    text = arguments if isinstance(arguments, str) else identity.as_text(arguments)  # type: ignore[arg-type]
    return f"asks for {name!r} with {text[:_SHOWN_CHARS_MAX]!r}"
