"""One look at a run, joined with its row in the table of runs."""

from agentgpu._native import check_key
from agentgpu._runs import listing, rows
from agentgpu._runs.control import Control
from agentgpu._storage.run_rows import Filter, Row
from agentgpu._storage.transcript import Transcript
from agentgpu._watch.looks import Looker
from agentgpu._watch.timeline import Timeline
from agentgpu.result import Result
from agentgpu.run_info import RunState
from agentgpu.steps import Approval, _Answerer
from agentgpu.stored_run import StoredRun


def stored_run(key: str, looker: Looker, control: Control, runtime: _Answerer) -> StoredRun | None:
    check_key(key)
    timeline = Timeline(key)
    looker.take(key, timeline.catch_up())
    if timeline.transcript is not None and timeline.transcript.is_under_way and not timeline.values:
        timeline = Timeline(key)  # It may have begun during the look.
        looker.take(key, timeline.catch_up())
    (row,) = control.table.newest_of_each([Filter(key)])
    if (transcript := timeline.transcript) is None:
        return None if row is None else _of_row(control, row)
    if row is not None and row.turn != rows.turn_of(transcript):
        row = None

    last = timeline.step(len(timeline)) if len(timeline) else None
    result = last if isinstance(last, Result) and not transcript.is_under_way else None
    transcript.take_entries()
    tool_calls = max(timeline.values.get("tool_calls", 0), transcript.before["tool_calls"])
    return StoredRun(
        key=key,
        agent=transcript.begun["agent"],
        state="ended" if result else _state(control, timeline, transcript, row),
        ending=result.ending if result else None,
        reason=result.reason if result else "",
        usage=result.usage if result else transcript.usage(tool_calls),
        labels=transcript.begun.get("labels") or {},
        began=listing.date_of(row.began_ms) if row else None,
        ended=listing.date_of(row.ended_ms) if row and row.ending and result else None,
        text=transcript.text,
        messages=tuple(transcript.messages),
        approvals=[
            Approval(one["id"], one["key"], one["tool"], one["arguments"], runtime)
            for one in timeline.approvals
        ],
        number=len(timeline),
    )


def _state(control: Control, timeline: Timeline, transcript: Transcript, row: Row | None) -> RunState:
    assert timeline.session is not None
    if transcript.steps > transcript.before["steps"]:
        began_ms = 0  # It has had a session.
    else:
        began_ms = row.began_ms if row and not row.ending else control.clock.date_ms()
    return listing.state_of(control, timeline.key, timeline.session, began_ms, control.orphaned_keys)


def _of_row(control: Control, row: Row) -> StoredRun:
    (run,) = listing.describe(control, [row])
    return StoredRun(
        run.key, run.agent, run.state, run.ending, run.reason, run.usage, run.labels, run.began, run.ended
    )
