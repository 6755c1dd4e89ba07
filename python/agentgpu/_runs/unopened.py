"""Finds the runs and turns whose process stopped after it had stored them, and before they had a session.

Only their rows lead to them. A live process has such a row too for a moment, so each is watched for a while.
"""

import hashlib
import time
from collections.abc import Collection, Container, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from agentgpu._runs import listing, opening, rows
from agentgpu._runs.control import Control, Orphan
from agentgpu._runs.plan import Plan
from agentgpu._runs.recent_chats import RecentChats
from agentgpu._runs.scope import Scope
from agentgpu._runs.turns import Turn
from agentgpu._storage import records, transcripts
from agentgpu._storage.run_rows import Filter, Row
from agentgpu._storage.transcript import Transcript
from agentgpu._units import NO_LIMIT
from agentgpu.errors import FullError, StoreError

_LOOKS = 20
_MARK_MS = 86_400_000


def find(control: Control, plan: Plan, keys: Collection[str], busy: Container[str]) -> list[Orphan]:
    """Of these keys, or of any. It takes `opening.PATIENCE_S` only if there is one."""
    wanted, listed = set(keys), _listed(control, Filter(agent=plan.name, is_under_way=True))
    free = (row for row in listed if row.key not in busy and (row.key in wanted or not wanted))
    found = _unopened(control, [plan], free)
    for _ in range(_LOOKS):
        if found:
            time.sleep(opening.PATIENCE_S / _LOOKS)
            found = _unopened(control, [plan], (row for row, _ in found))
    return [orphan for _, orphan in found]


class Sweeper:
    """For a service. All that serve the same agents share a mark: the date up to which rows are checked.

    So a run is inspected about once, however many workers there are.
    """

    def __init__(self, control: Control, plans: Sequence[Plan]) -> None:
        self._control = control
        self._plans = plans
        agents = sorted({ascii((plan.name, plan.agents_budget_key, plan.is_flow)) for plan in plans})
        self._mark_key = (
            "agentgpu/swept/" + hashlib.blake2b(ascii(agents).encode(), digest_size=12).hexdigest()
        )
        self._suspects: set[int] = set()
        """The ids of the rows that the last sweep found."""
        self._due_at = time.monotonic() + opening.PATIENCE_S

    def sweep_if_due(self) -> list[Orphan]:
        if time.monotonic() < self._due_at or not self._control.table.is_in_daemon:
            return []
        try:
            return self.sweep()
        finally:
            self._due_at = time.monotonic() + opening.PATIENCE_S

    def sweep(self) -> list[Orphan]:
        """Those that the last sweep found too. After an outage, a live process needs a moment to go on."""
        control = self._control
        until_ms = listing.lost_before_ms(control)
        mark_ms = int(control.store.read(self._mark_key, "date") or 0)
        since_ms = mark_ms if mark_ms <= control.clock.date_ms() else 0  # The clock may have been set back.
        listed = [*_listed(control, Filter(since_ms=since_ms, before=(until_ms, 0), is_under_way=True))]
        found = _unopened(control, self._plans, listed)
        if listed and (checked_ms := min((row.began_ms for row, _ in found), default=until_ms)) != mark_ms:
            with suppress(FullError):
                control.table.keep_note(self._mark_key, "date", b"%d" % checked_ms, _MARK_MS)
        earlier, self._suspects = self._suspects, {row.id for row, _ in found}
        return [orphan for row, orphan in found if row.id in earlier]


async def take(scope: Scope, orphan: Orphan, recent: RecentChats) -> bool:
    """Gives it its session, and carries it out. False if another process was quicker."""
    transcript = _if_unopened(scope.key, await opening.read_all(scope))
    if transcript is None or transcript.begun != orphan.begun:
        return False
    opening.adopt(scope, transcript)
    if transcript.is_chat:
        first = transcript.stored[records.turn_name(transcript.turn)]
        heard = await Turn(scope, recent).open(transcript, first)
    else:
        heard = await opening.open_stored(scope, transcript, orphan.first)
    if heard is not None:
        opening.follow(scope, transcript, heard)
    return heard is not None


def _listed(control: Control, wanted: Filter) -> Iterable[Row]:
    return chain.from_iterable(control.table.pages(wanted, NO_LIMIT)) if control.table.is_in_daemon else ()


def _unopened(control: Control, plans: Sequence[Plan], listed: Iterable[Row]) -> list[tuple[Row, Orphan]]:
    candidates, found = list(listed), []
    for row, seen in zip(candidates, control.inspect_all([row.key for row in candidates]), strict=True):
        if seen.inspection is not None:
            continue
        stored = control.store.read_all(row.key)
        # Damage is reported to whoever asks for the run.
        with suppress(StoreError, KeyError, TypeError, ValueError):
            transcript = _if_unopened(row.key, dict(stored))
            if transcript is not None and rows.turn_of(transcript) == row.turn:
                first, begun = stored[records.START], transcript.begun
                orphan = Orphan(row.key, transcript.is_chat, first, begun, None, False, has_session=False)
                if any(map(orphan.fits, plans)):
                    found.append((row, orphan))
    return found


def _if_unopened(key: str, stored: dict[str, bytes]) -> Transcript | None:
    """One that has called a model or a step has lost its session, and must not begin again."""
    if records.START not in stored:
        return None
    transcript = transcripts.load(key, stored)
    has_begun = transcript.has_progress or (transcript.is_chat and not transcript.turn)
    return transcript if transcript.is_under_way and not (has_begun or transcript.take_entries()) else None
