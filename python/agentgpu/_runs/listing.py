"""From the arguments of `Runtime.runs` to rows, and from rows and their sessions to what it yields."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TypedDict

from agentgpu._native import Decision, check_key
from agentgpu._runs import sessions
from agentgpu._runs.control import Control
from agentgpu._runs.plan import checked_labels
from agentgpu._storage.run_rows import Filter, Row
from agentgpu._units import NO_LIMIT, count
from agentgpu.errors import InvalidError
from agentgpu.result import Ending, Usage
from agentgpu.run_info import RunInfo, RunState

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_STARTING_MS = 10_000
_WAITING_STATES = ("reserving", "backing_off", "listening")


class RunFilter(TypedDict, total=False):
    """The keyword arguments that select runs. A run must match all that are given and not None."""

    agent: str | None
    """The name of the agent."""
    ending: Ending | str | None
    """How the run ended."""
    labels: Mapping[str, str] | None
    """Labels that the run has, beside any others."""
    since: datetime | float | None
    """The run began at this date or later. A number is as from `time.time()`."""
    until: datetime | float | None
    """The run began before this date."""
    key: str | None
    """The key of a run, or of a chat for all its turns."""
    under_way: bool | None
    """True for only the runs that have not ended."""
    after: str | None
    """The `cursor` of the last run that you have seen, to go on with older ones."""
    limit: int | None
    """The most runs to list."""


def pages(control: Control, arguments: RunFilter) -> Iterator[list[RunInfo]]:
    """It checks the arguments at once, and reads a page only when that is asked for."""
    control.table.require("listing runs")
    wanted, limit = _filter_of(arguments), count("limit", arguments.get("limit"))
    return (describe(control, rows) for rows in control.table.pages(wanted, limit))


async def each_async(pages: Iterator[list[RunInfo]]) -> AsyncIterator[RunInfo]:
    while page := await asyncio.to_thread(next, pages, None):
        for run in page:
            yield run


def describe(control: Control, rows: list[Row]) -> list[RunInfo]:
    open_rows = [row for row in rows if not row.ending]
    seen = dict(
        zip((row.id for row in open_rows), control.inspect_all([row.key for row in open_rows]), strict=True)
    )
    # A run's row ends before its session does.
    gone = [row for row in open_rows if seen[row.id].inspection is None or sessions.is_lock(seen[row.id])]
    again = control.table.newest_of_each([Filter(row.key, before=(row.began_ms, row.id + 1)) for row in gone])
    ended = {row.id: row for row in again if row is not None and row.ending}
    orphaned = cache(control.orphaned_keys)

    return [
        _info(
            row, "ended" if row.ending else state_of(control, row.key, seen[row.id], row.began_ms, orphaned)
        )
        for row in (ended.get(row.id, row) for row in rows)
    ]


def state_of(
    control: Control, key: str, session: Decision, began_ms: int, orphaned: Callable[[], set[str]]
) -> RunState:
    """Of a run that is under way."""
    if session.inspection is None or sessions.is_lock(session):
        return "starting" if began_ms > lost_before_ms(control) else "lost"
    if not session.inspection.owned:
        return "orphaned" if key in orphaned() else "waiting"
    if session.inspection.idle or session.state in _WAITING_STATES:
        return "waiting"
    return "waiting" if session.state == "acting" and any(control.approvals_of(key)) else "running"


def lost_before_ms(control: Control) -> int:
    """A run that began by this date should have its session."""
    return max(control.clock.date_ms() - _STARTING_MS, 1)


def _info(row: Row, state: RunState) -> RunInfo:
    has_ended = state == "ended"
    return RunInfo(
        key=row.key,
        turn=row.turn,
        agent=row.agent,
        state=state,
        ending=_ENDINGS.get(row.ending, row.ending) if has_ended else None,
        reason=row.reason,
        usage=row.usage if has_ended and row.usage else Usage(),
        labels=dict(row.labels),
        began=date_of(row.began_ms),
        ended=date_of(row.ended_ms) if has_ended else None,
        nested=row.is_nested,
        cursor=f"{row.began_ms}-{row.id}",
    )


_ENDINGS = {ending.value: ending for ending in Ending}
_DATE_MAX_MS = (datetime.max.replace(tzinfo=UTC) - _EPOCH) // _MILLISECOND


def date_of(ms: int) -> datetime:
    return _EPOCH + min(ms, _DATE_MAX_MS) * _MILLISECOND


def _filter_of(arguments: RunFilter) -> Filter:
    if unknown := arguments.keys() - RunFilter.__annotations__.keys():
        raise TypeError(f"runs have no filter {min(unknown)!r}")
    key, agent, ending = arguments.get("key"), arguments.get("agent"), arguments.get("ending")
    if key is not None:
        check_key(key)
    if agent is not None and not (isinstance(agent, str) and agent):
        raise InvalidError(f"`agent` is the name of an agent, not {agent!r:.80}")
    if ending is not None and not (isinstance(ending, str) and ending in _ENDINGS):
        raise InvalidError(f"an ending is one of {', '.join(_ENDINGS)}, not {ending!r:.80}")
    labels, since, until = arguments.get("labels"), arguments.get("since"), arguments.get("until")
    before = (NO_LIMIT if until is None else max(_ms_of("until", until), 1)), 0
    if (after := arguments.get("after")) is not None:
        before = min(before, _position_of(after))
    return Filter(
        key or "",
        agent or "",
        ending or "",
        {} if labels is None else checked_labels(labels),
        0 if since is None else _ms_of("since", since),
        before,
        bool(arguments.get("under_way")),
    )


def _ms_of(name: str, date: object) -> int:
    """Rounded down, as the runs' dates are."""
    if isinstance(date, datetime):
        aware = date if date.utcoffset() is not None or not 1970 <= date.year < 9999 else date.astimezone()
        return max((aware.replace(tzinfo=aware.tzinfo or UTC) - _EPOCH) // _MILLISECOND, 0)
    if isinstance(date, bool) or not isinstance(date, int | float) or date != date:
        raise InvalidError(f"`{name}` is a datetime, or seconds as from time.time(), not {date!r:.80}")
    return math.floor(min(max(date * 1000, 0), NO_LIMIT))


def _position_of(cursor: object) -> tuple[int, int]:
    parts = cursor.split("-") if isinstance(cursor, str) else []
    if len(parts) != 2 or not all(part.isdecimal() and len(part) < 19 and int(part) for part in parts):
        raise InvalidError(f"`after` is the `cursor` of a listed run, not {cursor!r:.80}")
    return int(parts[0]), int(parts[1])
