"""One call of `watch`: how far its reader has got, and what that is to be shown next.

Nothing is queued for a reader. So a slow one costs no memory, and gets the text that it missed in one piece.
"""

import asyncio
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from agentgpu._link import relay
from agentgpu._link.relay import Delta
from agentgpu._storage.records import Record
from agentgpu._watch.timeline import Timeline
from agentgpu.errors import InvalidError
from agentgpu.messages import Reply, UserMessage
from agentgpu.result import Result
from agentgpu.steps import Approval, Retry, Step, TextDelta, _Answerer

_STARTS_OVER = "the reply starts over"


@dataclass(slots=True, eq=False)
class Draft:
    """What has arrived of one attempt's text, from its start and with no gap."""

    reply: tuple[int, int]
    """Its turn and step."""
    attempt: int
    pieces: list[str] = field(default_factory=list)
    length: int = 0
    failure: str | None = None

    def add(self, delta: Delta) -> None:
        if delta.offset == relay.VOID:
            self.failure = delta.text
        elif delta.offset <= self.length and (piece := delta.text[self.length - delta.offset :]):
            self.pieces.append(piece)
            self.length += len(piece)


class View(NamedTuple):
    """A timeline, as it was after one look."""

    timeline: Timeline
    steps: int
    exists: bool
    is_over: bool
    next_reply: tuple[int, int] | None
    approvals: list[Record]
    draft: Draft | None

    @staticmethod
    def of(timeline: Timeline, draft: Draft | None) -> "View":
        exists = timeline.transcript is not None
        return View(
            timeline, len(timeline), exists, timeline.is_over, timeline.next_reply, timeline.approvals, draft
        )


class Watcher:
    def __init__(self, key: str, after: int, deltas: bool, wait: float | None, runtime: _Answerer) -> None:
        if not isinstance(after, int) or isinstance(after, bool) or after < 0:
            raise InvalidError(f"`after` is the number of a step, or 0, not {after!r:.80}")
        if wait is not None and not (isinstance(wait, int | float) and wait >= 0):
            raise InvalidError(f"`wait` is a number of seconds, or None, not {wait!r:.80}")
        self.key = key
        self.wait = 0 if after else math.inf if wait is None else wait
        """For the run's first record. One who has had a step of it needn't."""
        self.deltas = deltas
        self.view: View | BaseException | None = None
        """Another thread replaces it, and then sets `waiter`."""
        self.waiter: threading.Event | asyncio.Future[None] | None = None
        self._runtime = runtime
        self._number = after
        self._approvals: set[str] = set()
        self._draft: Draft | None = None
        """The one that the reader has been shown `_pieces` of."""
        self._pieces = 0
        self._may_have_text = after > 0
        """From before it reconnected."""

    def steps(self, view: View) -> Iterator[tuple[int, Step | Result]]:
        """Those of `view` that are new to the reader."""
        while self._number < view.steps:
            step = view.timeline.step(self._number + 1)
            if self.deltas:
                yield from self._finish_text(view, step)
            self._number += 1
            yield self._number, step
        if self._number > view.steps:
            return
        if self.deltas:
            draft = view.draft
            is_current = draft is not None and draft.failure is None and draft.reply == view.next_reply
            yield from self._show(draft if is_current else None, view)
        shown, self._approvals = self._approvals, {one["id"] for one in view.approvals}
        for one in view.approvals:
            if one["id"] not in shown:
                yield (
                    self._number,
                    Approval(one["id"], one["key"], one["tool"], one["arguments"], self._runtime),
                )

    def _show(self, draft: Draft | None, view: View) -> Iterator[tuple[int, Step]]:
        if draft is None and self._is_overtaken(view):
            return
        if draft is not self._draft:
            yield from self._discard_text()
        if draft is not None and (pieces := draft.pieces[self._pieces :]):
            if self._may_have_text:
                self._may_have_text = False
                yield self._number, Retry(None, _STARTS_OVER)
            self._draft = draft
            self._pieces += len(pieces)
            yield self._number, TextDelta("".join(pieces))

    def _is_overtaken(self, view: View) -> bool:
        """The next reply's deltas have come before the notice of this one, whose text may still be good."""
        draft = self._draft
        return draft is not None and draft.failure is None and draft.reply == view.next_reply

    def _finish_text(self, view: View, step: Step | Result) -> Iterator[tuple[int, Step]]:
        """So that the pieces since the last `Retry`, if there are any, add up to the reply that follows."""
        reply = view.timeline.replies.get(self._number + 1)
        shown = "".join(self._draft.pieces[: self._pieces]) if self._draft else ""
        was_streamed = bool(shown) or (view.draft is not None and view.draft.reply == reply)
        if not isinstance(step, Reply) or not step.text.startswith(shown):
            yield from self._discard_text()
            shown = ""
        if isinstance(step, Reply) and was_streamed and not self._may_have_text and step.text != shown:
            yield self._number, TextDelta(step.text[len(shown) :])
        self._draft, self._pieces = None, 0
        # A message can come between two attempts at one reply, but not at the start of a turn.
        self._may_have_text = (
            self._may_have_text
            and isinstance(step, UserMessage)
            and not isinstance(view.timeline.step(self._number), Result)
        )

    def _discard_text(self) -> Iterator[tuple[int, Step]]:
        if (draft := self._draft) is not None:
            self._draft, self._pieces = None, 0
            yield self._number, Retry(None, draft.failure or _STARTS_OVER)
