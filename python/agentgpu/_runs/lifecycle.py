"""What an agent's loop and a flow's both do when they get their session, and when they give it up."""

from agentgpu import _keys
from agentgpu._runs import rows, sessions
from agentgpu._runs.run_account import RunAccount
from agentgpu._runs.scope import Scope
from agentgpu._storage import outline, records, requests
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.result import Result

KEYLESS_CHAT_MS = 30 * 86_400_000


def announce(scope: Scope, transcript: Transcript, is_taken_over: bool) -> None:
    if is_taken_over:  # Its process may have ended the row, and died before it stored the end.
        rows.begin(scope, transcript.begun, rows.turn_of(transcript))
    if scope.has_row and _keys.is_made_up(scope.key):  # From now on, its session leads to it.
        scope.note((requests.EXPIRE, scope.key, "", b"", 0))
    if scope.early_message:
        scope.link.send_now(
            scope.client.event, scope.key, "message", {"number": scope.early_message}, scope.run
        )
    if scope.is_cancelling and scope.on_cancel is not None:
        scope.on_cancel()
    if scope.parent is not None:
        scope.transcript = transcript
    elif scope.is_kept:
        scope.link.announcer.enter(scope.key, scope.feed, transcript.turn, transcript.steps)
    scope.feed.is_attached = True
    scope.feed.changed()


def store_end(scope: Scope, transcript: Transcript, account: RunAccount, end: Record, result: Result) -> None:
    """Then it closes the session, with `CLOSE_TAG`."""
    if account.has_used_budget and scope.link.own_store is not None:
        # Its charges go to another store, and nobody makes up for them once the end is stored.
        scope.send(_store_end, scope, transcript, account, end, result)
    else:
        _store_end(scope, transcript, account, end, result)


def _store_end(
    scope: Scope, transcript: Transcript, account: RunAccount, end: Record, result: Result
) -> None:
    key = scope.key
    rows.end(scope, transcript, result.ending, result.reason, result.usage, account.caller is not None)
    if scope.parent is not None and scope.link.own_store is None:
        scope.put(scope.root.key, outline.name_of(key), outline.encode(transcript))
    if not scope.is_kept:
        scope.forget(key, scope.link.run_table.keyless_row_ms)
    else:
        scope.put(key, transcript.end_name, records.encode(end))
        if transcript.is_chat and _keys.is_made_up(key):
            scope.note((requests.EXPIRE, key, "", b"", KEYLESS_CHAT_MS))
    if account.has_used_budget and scope.link.own_store is not None:
        scope.request_of_daemon((requests.FORGET, key, "", b"", 0))  # Its receipts.
    scope.send(scope.client.close, key, scope.run, sessions.CLOSE_TAG)
