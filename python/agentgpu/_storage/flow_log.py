"""A flow's transcript: the calls that its code has made, and their results, in the order that they came.

A record is never changed, and counts as soon as it is stored. A call's number is its place in the log.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu.messages import Message, ToolCall, UserMessage
from agentgpu.result import Ending, Result, Usage

STEP, MODEL, RUN, SLEEP, RECEIVE = "step", "model", "run", "sleep", "receive"
"""The kinds of calls."""
INTERNAL = "internal"
"""A step of an adapter's own, such as the write to a framework's session. Readers are not shown it."""
UNCOUNTED = SLEEP, RECEIVE, INTERNAL


class FlowLog(Transcript):
    def __init__(self, key: str, start: Record, messages: Iterable[Message]) -> None:
        super().__init__(key, start, messages)
        self.arguments: Record = start["flow"]
        self.length = 0
        self.tool_calls = 0
        self.open: dict[int, Record] = {}
        """The calls that have no result yet, by number."""
        self.loaded: list[Record] = []
        """The records that came from the store, for a replay."""
        self.again: set[int] = set()
        """The calls whose failures a retry has set aside."""
        self.kept: set[int] = set()
        """Those that the code gave up because of such a failure, and that have perhaps taken effect."""
        self._has_other_calls = False

    @property
    def has_only_called_models(self) -> bool:
        return not self._has_other_calls

    @property
    def has_progress(self) -> bool:
        return records.step_name(self.length + 1) in self.stored

    def add(self, record: Record) -> Message | None:
        """Gives what a reader is shown of it."""
        self.length += 1
        if self.records is not None:
            self.records.append(record)
        if "call" in record:
            self.open[self.length] = record
            self._has_other_calls |= record["kind"] != MODEL or "safe" not in record
        if "of" not in record:
            return None
        if (call := self.open.pop(record["of"]))["kind"] == INTERNAL:
            return None
        message = message_of(call, record)
        self.messages.append(message)
        self.steps += "reply" in record
        self.tool_calls += call["kind"] in (STEP, RUN) and record["outcome"] != "not_run"
        return message

    def add_stored_steps(self, last: int | None = None) -> None:
        while self.length < last if last is not None else self.has_progress:
            self.loaded.append(record := self._take(records.step_name(self.length + 1)))
            self.add(record)

    def maybe_unclosed(self) -> list[Record]:
        """Loaded calls that have a result, but whose sessions a process that died may have left."""
        calls, ran = [], 0
        for number, record in zip(range(len(self.loaded), 0, -1), reversed(self.loaded), strict=True):
            if "of" not in record:
                continue
            call = self.loaded[record["of"] - 1]
            # The closes for all results before a call were sent before it was opened.
            if number > ran or (call["kind"] == RUN and record["outcome"] != "succeeded"):
                calls.append(call)
            if record["outcome"] == "succeeded" and call["kind"] in (STEP, MODEL):
                ran = max(ran, record["of"])
        return calls

    def retry_record(self) -> Record:
        """The failures that no call has followed may be what ended it. Those that are safe are repeated."""
        tail = [*takewhile(lambda record: "call" not in record, reversed(self.loaded))]
        again: list[int] = []
        kept: list[int] = []
        for record in reversed(tail):
            if "of" not in record:
                continue
            outcome, call = record["outcome"], self.loaded[record["of"] - 1]
            if "run" in record and record["run"]["ending"] != Ending.DONE:
                outcome = "failed"
            is_safe = outcome == "not_run" or "harmless" in record or "safe" in call
            if "abandoned" not in record:
                again += [record["of"]] * (is_safe and outcome in ("failed", "timed_out", "unknown"))
            elif again:
                is_used = not is_safe or (outcome == "succeeded" and "message" not in record)
                (kept if is_used else again).append(record["of"])
        return super().retry_record() | {"flow": None, "again": again, "kept": kept}

    def begin_turn(self, record: Record) -> None:
        super().begin_turn(record)
        self.again.update(record["again"])
        self.kept.update(record["kept"])

    def add_messages(self, last: int) -> list[UserMessage]:
        """A signal shows as the result of the call that receives it."""
        return []

    def add_stored_replies(self, steps: int) -> None:
        self.add_stored_steps()

    def usage(self, tool_calls: int) -> Usage:
        return super().usage(self.tool_calls)

    def end_turn(self, record: Record) -> None:
        super().end_turn(record)
        self.text = record.get("text", "")

    def carried_over(self) -> dict[str, int]:
        variables = super().carried_over() | {"messages": self.last_stored_message()}
        del variables["seen"]
        return variables

    def _add_stored_turn(self, end: Record) -> None:
        self.add_stored_steps(end["logged"])
        self.end_stored_turn(end)

    def _result(self, messages: Sequence[Message], error: BaseException | None) -> Result:
        """Without the function's type hints, its `output` is plain JSON."""
        result = super()._result(messages, error)
        if not result.ok:
            return result
        return replace(result, output=json.loads(self.text) if "as" in self.before else self.text)


def message_of(call: Record, result: Record) -> Message:
    if "reply" in result:
        return records.to_reply(result["reply"])
    return records.to_result(tool_call_of(call), result)


def tool_call_of(call: Record) -> ToolCall:
    return ToolCall(call["call"], call["arguments"], call.get("tool_call") or call["id"])
