"""Writes the row of a run, or of a chat's turn, in the table of runs. A sub-agent has none.

The retries of a run are turns of its transcript, but share its one row.
"""

from agentgpu._runs.scope import Scope
from agentgpu._storage import requests, run_rows
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.result import Ending, Usage


async def add_first_record(scope: Scope, name: str, data: bytes, begun: Record, turn: int = 0) -> bool:
    """Returns False if there is one. The row comes with it, so retention spares what is read afterwards."""
    wanted = [(requests.ADD, scope.key, name, data, 0)]
    if scope.has_row:
        wanted.append(run_rows.begin(scope.key, turn, begun["agent"], begun.get("labels"), if_stored=True))
    if await scope.ask(*wanted):
        return False
    if not scope.has_row:
        begin(scope, begun, turn)
    return True


def begin(scope: Scope, begun: Record, turn: int = 0) -> None:
    if scope.has_row:
        scope.note(run_rows.begin(scope.key, turn, begun["agent"], begun.get("labels")))
    elif scope.parent is None and (memory := scope.link.run_table.memory):
        memory.begin(scope.key, turn, begun["agent"], begun.get("labels"))


def end(
    scope: Scope, transcript: Transcript, ending: Ending, reason: str, usage: Usage, is_nested: bool = False
) -> None:
    """`usage` is the whole transcript's."""
    turn = turn_of(transcript)
    if turn:
        usage = _since(transcript.used_before, usage, transcript.has_estimate_in_turn)
    if scope.has_row:
        scope.note(run_rows.end(scope.key, turn, ending, reason, usage, is_nested))
    elif scope.parent is None and (memory := scope.link.run_table.memory):
        memory.end(scope.key, turn, ending, reason, usage, is_nested)


def end_unopened(scope: Scope, transcript: Transcript, reason: str) -> None:
    """For a turn that never got a session."""
    end(scope, transcript, Ending.FAILED, reason, transcript.used_before)


def touch(scope: Scope) -> None:
    """Its retention starts anew."""
    if scope.has_row:
        scope.note((requests.TOUCH, scope.key, "", b"", 0))
    elif memory := scope.link.run_table.memory:
        memory.touch(scope.key)


def discard(scope: Scope) -> None:
    """For a run that never began. The daemon's row goes with its payloads."""
    if memory := scope.link.run_table.memory:
        memory.forget(scope.key)


def turn_of(transcript: Transcript) -> int:
    return transcript.turn if transcript.is_chat else 0


def _since(before: Usage, now: Usage, is_estimated: bool) -> Usage:
    return Usage(
        max(now.steps - before.steps, 0),
        max(now.tool_calls - before.tool_calls, 0),
        max(now.input_tokens - before.input_tokens, 0),
        max(now.output_tokens - before.output_tokens, 0),
        max(round(now.cost - before.cost, 12), 0.0),
        is_estimated,
    )
