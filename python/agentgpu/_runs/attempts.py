"""What a model call has been through, stored for whichever process makes its next attempt.

A call may itself be what kills its process, as by running out of memory. It would then kill every worker that
takes its run over, so the deaths are counted.
"""

import random

from agentgpu._runs.scope import Scope
from agentgpu._runs.step_times import NoTimes
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript

LOSSES_MAX = 6
_LOSSES_WITHOUT_PAUSE = 2


def store(scope: Scope, transcript: Transcript, times: NoTimes, losses: int, cause: str) -> None:
    record: Record = {"turn": transcript.turn, "step": transcript.steps + 1, "losses": losses, "cause": cause}
    times.stamp_earlier(record)
    scope.put(scope.key, records.ATTEMPTS, records.encode(record))


def find(transcript: Transcript) -> Record | None:
    """None unless it is of the call that comes next."""
    record = transcript.find(records.ATTEMPTS)
    is_current = record and (record["turn"], record["step"]) == (transcript.turn, transcript.steps + 1)
    return record if is_current else None


def after_loss(losses: int, backoff_ms: int) -> dict[str, int] | None:
    """The fields of a `failure`, or None to call again at once."""
    if losses <= _LOSSES_WITHOUT_PAUSE:
        return None
    if losses >= LOSSES_MAX:
        return {"permanent": 1}
    # Random pauses part the deadly call from those that only died beside it.
    longest_ms = 10 * min(backoff_ms, 60_000) * 3 ** (losses - _LOSSES_WITHOUT_PAUSE - 1)
    return {"retry_after_ms": random.randint(0, longest_ms)}


def loss_phrase(losses: int) -> str:
    return f"its process stopped during the call{f', {losses} times in a row' if losses > 1 else ''}"
