"""What its caller keeps of a sub-agent's run, for `agentgpuctl run`: its records, with long texts cut."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from agentgpu._storage import records
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.errors import InvalidError

_TEXT_CHARS_MAX = 2000
_RECORDS_MAX = 2000
_KEPT = "id", "call", "use", "stop", "outcome", "answered_by", "times", "earlier", "asked"
_KEPT_OF_FLOWS = (*_KEPT, "kind", "at", "in", "tool_call", "of", "abandoned", "dropped")


def name_of(key: str) -> str:
    return f"outline {key}"


def encode(transcript: Transcript) -> bytes:
    """Of a run that has ended. It maps the names of payloads to their records."""
    task = {"text": _cut(transcript.messages[0].text)}
    outline = {
        records.START: {"agent": transcript.begun["agent"], "chat": False, "messages": [task]},
        records.END: transcript.before,
    }
    if isinstance(transcript, FlowLog):
        return records.encode(_with_steps(outline, (transcript.records or [])[:_RECORDS_MAX]))
    step = index = 0
    for record in (transcript.records or [])[:_RECORDS_MAX]:
        kept: Record = {name: record[name] for name in _KEPT if name in record}
        kept["text"] = _cut(record["text"])
        if "tool_calls" in record:
            step, index = step + 1, 0
            kept["tool_calls"] = [
                (name, _arguments(given), its_id) for name, given, its_id in record["tool_calls"]
            ]
            outline[records.reply_name(step)] = kept
        else:
            outline[records.result_name(step, index)] = kept
            index += 1
    return records.encode(outline)


def _with_steps(outline: dict[str, Record], logged: list[Record]) -> dict[str, Record]:
    outline[records.START]["flow"] = {}
    end = outline[records.END]
    outline[records.END] = end | {"text": _cut(end.get("text", ""))}
    for number, record in enumerate(logged, 1):
        kept = {name: record[name] for name in _KEPT_OF_FLOWS if name in record}
        if "call" in record:
            kept["arguments"] = _arguments(record["arguments"])
        if "of" in record:
            kept["text"] = _cut(record["text"])
        if reply := record.get("reply"):
            calls = [(name, _arguments(given), its_id) for name, given, its_id in reply["tool_calls"]]
            kept["reply"] = reply | {"text": _cut(reply["text"]), "tool_calls": calls, "extra": None}
        if run := record.get("run"):
            kept["run"] = {name: run[name] for name in ("key", "ending", "reason")}
        outline[records.step_name(number)] = kept
    return outline


def _arguments(given: Mapping[str, Any] | str) -> Record | str:
    if isinstance(given, str):
        return _cut(given)
    with suppress(InvalidError, TypeError, ValueError):  # The user's code may have changed them since.
        data = records.encode(given)
        return records.decode(data) if len(data) <= _TEXT_CHARS_MAX else _cut(data.decode())
    return ""


def _cut(text: str) -> str:
    return (
        text if len(text) <= _TEXT_CHARS_MAX else f"{text[:_TEXT_CHARS_MAX]}… [of {len(text):,} characters]"
    )
