"""Answers to a call that waits for approval. The first counts, with its edits, its reason and its name.

The daemon picks between a yes and a no. Among several who say yes, the store picks before that.
"""

import json
import secrets
import time
from collections.abc import Mapping
from typing import Any

import pydantic_core

from agentgpu import _keys, _schemas
from agentgpu._native import Decision
from agentgpu._runs import sessions
from agentgpu._runs.control import Control
from agentgpu._runs.scope import Scope
from agentgpu._storage import records, requests
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError

_NAME_CHARS_MAX = 200
# One whose yes is stored, and who has not told the daemon after this long, has died.
_RIVAL_PATIENCE_S = 2.0
_LOOK_S = 0.01


def approve(control: Control, approval_id: str, edits: Mapping[str, Any] | None, by: str | None) -> bool:
    key, verdict = _keys.tool_call(approval_id), _signed({}, by)
    if not _is_waiting(control, key):
        return False
    if edits is not None:
        if (approval := control.store.read(key, records.APPROVAL)) is None:  # It has just ended.
            return False
        if checked := _checked(edits, records.decode(approval)):
            verdict["arguments"] = checked
    if control.store.add(key, records.VERDICT, records.encode(verdict)):
        return _tell(control, key, "approve")
    deadline = time.monotonic() + _RIVAL_PATIENCE_S
    while time.monotonic() < deadline:
        if control.inspect(key).state != "asking":
            return False
        time.sleep(_LOOK_S)
    stored = control.store.read(key, records.VERDICT)
    return control.tell(key, "approve") and stored == records.encode(verdict)


async def approve_in_run(scope: Scope, key: str, asking: Decision) -> None:
    if await scope.ask((requests.ADD, key, records.VERDICT, b"{}", 0)):
        await sessions.sleep(scope, _RIVAL_PATIENCE_S)
    scope.send(scope.client.answer, asking, "approve")


def deny(control: Control, approval_id: str, reason: str, by: str | None) -> bool:
    key, denial = (
        _keys.tool_call(approval_id),
        _signed(records.decode(records.from_text("a reason", reason)), by),
    )
    if not _is_waiting(control, key):
        return False
    if not reason and by is None:
        return control.tell(key, "deny")
    # Of two who deny at once, the daemon picks one, and with it that one's reason.
    note = 1 + secrets.randbits(46)
    control.store.write([(key, records.denial_name(note), records.encode(denial))], (), ())
    return _tell(control, key, "deny", {"note": note})


def add_to_result(result: Record, verdict: Record) -> None:
    if "answered_by" in verdict:
        result["answered_by"] = verdict["answered_by"]
    if "arguments" in verdict:
        edits = json.dumps(verdict["arguments"], ensure_ascii=False)
        result["text"] = f"The user changed these arguments before approving: {edits}\n{result['text']}"


def add_denial_to_result(result: Record, denial: Record) -> None:
    add_to_result(result, denial)
    if denial["text"]:
        result["text"] += f" Their reason: {denial['text']}"


def _is_waiting(control: Control, key: str) -> bool:
    """A run that has moved on without its process has not yet cancelled its tool calls."""
    if control.inspect(key).state != "asking":
        return False
    approval = control.store.read(key, records.APPROVAL)
    return approval is None or control.inspect(records.decode(approval)["key"]).state == "acting"


def _tell(control: Control, key: str, event: str, fields: dict[str, int] | None = None) -> bool:
    is_first = control.tell(key, event, fields)
    if not is_first and control.store.read(key, records.APPROVAL) is None:
        control.store.write((), (key,), ())  # The call has ended, and nobody else would remove our record.
    return is_first


def _signed(record: Record, by: str | None) -> Record:
    if by is None:
        return record
    if not isinstance(by, str) or len(by) > _NAME_CHARS_MAX:
        raise InvalidError(f"`by` is a str of at most {_NAME_CHARS_MAX} characters, not {by!r:.80}")
    return record | {"answered_by": by}


def _checked(edits: Mapping[str, Any], shown: Record) -> Record:
    """As JSON, and without those that change nothing. The tool's own validators see them before it runs."""
    try:
        given: Record = pydantic_core.to_jsonable_python({**edits})
    except (TypeError, ValueError) as error:
        raise InvalidError(f"arguments must be a dict of values that have a JSON form: {error}") from None
    before = shown.get("arguments", {})
    changed = {name: one for name, one in given.items() if name not in before or one != before[name]}
    schema = shown.get("schema", {})
    unknown = changed.keys() - before.keys() - schema.get("properties", {}).keys()
    problems = (
        f"there is no {min(unknown)}" if unknown else _schemas.problems(schema | {"required": []}, changed)
    )
    if problems:
        raise InvalidError(f"the call still waits, since these arguments are invalid: {problems}")
    return changed
