"""The numbered steps of a run or a chat, as any process finds them.

A step gets its number only when neither it nor one before it can change. A stored reply may yet be refused,
and a tool's failure may be followed by another attempt. So a record is read only after the evidence that it
counts: the session's counters, the end of its turn, or the end of its tool call's session.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from agentgpu import _keys
from agentgpu._native import Decision
from agentgpu._runs.control import call_ids as ids_of_calls
from agentgpu._runs.control import calls_name
from agentgpu._storage import records, transcripts
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu._storage.transcript import Transcript
from agentgpu._watch import looks
from agentgpu._watch.looks import Look
from agentgpu.errors import RunError, StoreError
from agentgpu.messages import Message, Reply
from agentgpu.result import Ending, Result

_NEVER_BEGAN = "the turn never began, and is no part of the chat"
_FIRST_READS, _READS_MAX = 4, 1024


class _End(NamedTuple):
    """A result without its messages, which would make a chat's size grow with the square of its turns."""

    result: Result
    messages: int


class Timeline:
    """One thread catches up. Any may read the steps that are there, since they are only ever added to."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.transcript: Transcript | None = None
        """None until the first record is there."""
        self.session: Decision | None = None
        self.approvals: list[Record] = []
        self.replies: dict[int, tuple[int, int]] = {}
        """The turn and the step of each of the run's own replies, by number."""
        self._steps: list[Message | _End] = []
        self._numbered = 0
        """Of the transcript's messages."""
        self._results = 0
        """Of the last reply."""
        self._prompt_at = 0
        self._landmark = records.START, 0
        """The name and the hash of a record that stays as it is, unless the run is forgotten."""
        self._has_all = False
        """The transcript's `stored` is the whole key, as it was at one moment of this look."""

    def __len__(self) -> int:
        return len(self._steps)

    def step(self, number: int) -> Message | Result:
        step = self._steps[number - 1]
        if not isinstance(step, _End):
            return step
        assert self.transcript is not None
        return replace(step.result, messages=tuple(self.transcript.messages[: step.messages]))

    @property
    def values(self) -> Mapping[str, int]:
        """The session's variables, if there is one."""
        return self.session.inspection.vars if self.session and self.session.inspection else {}

    @property
    def is_over(self) -> bool:
        transcript = self.transcript
        return transcript is not None and (
            transcript.is_closed if transcript.is_chat else not transcript.is_under_way
        )

    @property
    def next_reply(self) -> tuple[int, int] | None:
        """Its turn and step, if the model may be writing one."""
        transcript = self.transcript
        if transcript is None or not transcript.is_under_way or transcript.awaited:
            return None
        return transcript.turn, transcript.steps + 1

    def catch_up(self) -> Look[None]:
        (self.session,) = yield from looks.inspect([self.key])
        if (transcript := self.transcript or (yield from self._begin())) is None:
            return
        self.approvals = []
        try:
            while not transcript.is_closed and (
                yield from (self._end_turn if transcript.is_under_way else self._begin_turn)(transcript)
            ):
                pass
        finally:
            self._has_all = False
        # `get` adds up the entries of a turn under way. All else is read anew.
        stored = transcript.stored if transcript.is_under_way else {}
        transcript.stored = {name: stored[name] for name in stored if name.startswith(records.ENTRY)}

    def _begin(self) -> Look[Transcript | None]:
        stored = yield from looks.read_all(self.key)
        if (data := stored.get(records.START)) is None:
            return None
        start = records.decode(data)
        self.transcript = transcript = transcripts.new(
            self.key, start, map(records.to_message, start.pop("messages"))
        )
        transcript.stored, self._has_all = stored, True
        self._landmark = records.START, hash(data)
        self._number(transcript)
        return transcript

    def _begin_turn(self, transcript: Transcript) -> Look[bool]:
        name = records.turn_name(transcript.turn + 1)
        yield from self._read_first(transcript, name)
        if (begun := transcript.find(name)) is None:
            return False
        if begun["after"] != transcript.anchor[1]:
            transcript.turn += 1
        elif "closes" in begun:
            transcript.is_closed = True
        else:
            yield from self._add_messages(transcript, begun["messages"])
            self._landmark = name, hash(transcript.stored[name])
            self._prompt_at = len(transcript.messages)
            transcript.begin_turn(begun)
            self._number(transcript)
        return True

    def _end_turn(self, transcript: Transcript) -> Look[bool]:
        if isinstance(transcript, FlowLog):
            return (yield from self._follow_flow(transcript))
        is_old_chat = transcript.is_chat and not transcript.turn  # In format 1, `end` closed it.
        yield from self._read_first(transcript, transcript.end_name, *[records.END] * is_old_chat)
        closing = transcript.find(records.END) if is_old_chat else None
        if (end := closing or transcript.find(transcript.end_name)) is None:
            yield from self._follow_session(transcript)
            return False
        if "void" in end:
            del transcript.messages[self._prompt_at :]
            self._numbered, transcript.is_under_way = self._prompt_at, False
            result = replace(transcript.summary(), ending=Ending.FAILED, reason=_NEVER_BEGAN)
        else:
            yield from self._add_replies(transcript, end["steps"])
            yield from self._add_results(transcript)
            yield from self._add_messages(transcript, end["messages"])
            transcript.end_stored_turn(end)
            transcript.is_closed = closing is not None
            result = transcript.summary()
        self._steps.append(_End(result, len(transcript.messages)))
        return True

    def _follow_flow(self, log: FlowLog) -> Look[bool]:
        """Its records count as soon as they are stored. Returns whether the turn has ended."""
        count = _FIRST_READS
        while True:
            names = [records.step_name(log.length + 1 + ahead) for ahead in range(count)]
            # The end is read last, so that a retry's steps are not taken for this turn's.
            yield from self._read_first(log, *names, log.end_name)
            end = log.find(log.end_name)
            has_more = names[-1] in log.stored
            for name in names:
                if name not in log.stored or (end is not None and log.length == end["logged"]):
                    break
                if isinstance(log.add(records.decode(log.stored.pop(name))), Reply):
                    self.replies[len(self._steps) + 1] = log.turn, log.steps
                self._number(log)
            if end is not None and log.length == end["logged"]:
                log.end_stored_turn(end)
                self._steps.append(_End(log.summary(), len(log.messages)))
                return True
            if end is None and not has_more:
                break
            if end is not None and self._has_all and not has_more:
                self._take(log, records.step_name(log.length + 1))
            if end is not None and not has_more:  # The rest was stored before the end, or is lost.
                log.stored, self._has_all = (yield from looks.read_all(self.key)), True
            count = min(2 * count, _READS_MAX)
        self._has_all = False
        if self.session is not None and self.session.state == "acting":
            ids = [call["id"] for call in log.open.values()]
            calls = yield from looks.inspect(list(map(_keys.tool_call, ids)))
            self.approvals = yield from _approvals(ids, calls)
        return False

    def _follow_session(self, transcript: Transcript) -> Look[None]:
        values = self.values
        steps = max(values.get("steps", 0), transcript.steps)
        while self._has_all and records.result_name(steps + 1, 0) in transcript.stored:
            steps += 1  # The session may have been lost.
        yield from self._add_replies(transcript, steps)
        self._has_all = False
        if transcript.awaited:
            yield from self._follow_tools(transcript)
        if not transcript.awaited and values.get("steps") == transcript.steps:
            yield from self._add_messages(transcript, values["seen"])

    def _follow_tools(self, transcript: Transcript) -> Look[None]:
        assert self.session is not None
        indexes = range(self._results, len(transcript.awaited))
        names = [records.result_name(transcript.steps, index) for index in indexes]
        reply_id = records.reply_id(transcript.last_reply, self.session.run)
        call_ids = [f"{reply_id}-{index}" for index in indexes]
        yield from self._read(transcript, *names)
        found = list(map(transcript.find, names))
        # After the read, since a call that has failed without a session will never get one.
        calls = yield from looks.inspect(list(map(_keys.tool_call, call_ids)))
        settled = 0
        for record, call in zip(found, calls, strict=True):
            if record is None or ("failure" in record and call.state not in (None, "failed")):
                break
            settled += 1
        failures = [
            name for name, one in zip(names[:settled], found, strict=False) if one and "failure" in one
        ]
        yield from self._read(transcript, *failures)
        self._take_results(transcript, names[:settled])
        if self.session.state == "acting":
            self.approvals = yield from _approvals(call_ids[settled:], calls[settled:])

    def _add_replies(self, transcript: Transcript, steps: int) -> Look[None]:
        while transcript.steps < steps:
            yield from self._add_results(transcript)
            name = records.reply_name(transcript.steps + 1)
            yield from self._read(transcript, name)
            data = self._take(transcript, name)
            record = records.decode(data)
            yield from self._add_messages(transcript, record["seen"])
            transcript.add_reply(records.to_reply(record), record)
            self._landmark = name, hash(data)
            self.replies[len(self._steps) + 1] = transcript.turn, transcript.steps
            self._number(transcript)

    def _add_results(self, transcript: Transcript) -> Look[None]:
        """The rest of the last reply's, which the run has moved on from."""
        indexes = range(self._results, len(transcript.awaited))
        names = [records.result_name(transcript.steps, index) for index in indexes]
        yield from self._read(transcript, *names)
        self._take_results(transcript, names)

    def _take_results(self, transcript: Transcript, names: list[str]) -> None:
        for name in names:
            record = records.decode(self._take(transcript, name))
            transcript.add_result(records.to_result(transcript.awaited[self._results], record), record)
            self._results += 1
        if self._results == len(transcript.awaited):
            transcript.awaited, self._results = (), 0
        self._number(transcript)

    def _add_messages(self, transcript: Transcript, last: int) -> Look[None]:
        yield from self._read(transcript, *map(records.message_name, range(transcript.seen + 1, last + 1)))
        transcript.add_messages(last)
        self._number(transcript)

    def _number(self, transcript: Transcript) -> None:
        self._steps += transcript.messages[self._numbered :]
        self._numbered = len(transcript.messages)

    def _read_first(self, transcript: Transcript, *names: str) -> Look[None]:
        if self._has_all:
            return
        landmark, known = self._landmark
        yield from self._read(transcript, *names, landmark)
        if hash(transcript.stored.pop(landmark, None)) != known:
            raise RunError(f"the run {self.key!r} has been forgotten")

    def _read(self, transcript: Transcript, *names: str) -> Look[None]:
        if self._has_all:
            return
        for name, data in zip(
            names, (yield from looks.read([(self.key, name) for name in names])), strict=True
        ):
            if data is None:
                transcript.stored.pop(name, None)
            else:
                transcript.stored[name] = data

    def _take(self, transcript: Transcript, name: str) -> bytes:
        if (data := transcript.stored.pop(name, None)) is None:
            raise StoreError(f"the store lacks {name!r} of the run {self.key!r}; it may have been forgotten")
        return data


def _approvals(call_ids: list[str], calls: list[Decision]) -> Look[list[Record]]:
    """Of these tool calls, and of the sub-agents that they have started."""
    found: list[Record] = []
    while call_ids:
        states = {call_id: call.state for call_id, call in zip(call_ids, calls, strict=True)}
        asking = [(_keys.tool_call(one), records.APPROVAL) for one in call_ids if states[one] == "asking"]
        found += [records.decode(data) for data in (yield from looks.read(asking)) if data]
        keys = [_keys.sub_agent(one) for one in call_ids if states[one] == "running"]
        acting = [
            (key, calls_name(one.inspection), one.run)
            for key, one in zip(keys, (yield from looks.inspect(keys)), strict=True)
            if one.inspection is not None and one.state == "acting"
        ]
        replies = yield from looks.read([(key, name) for key, name, _ in acting])
        call_ids = [
            one
            for data, (_, _, run) in zip(replies, acting, strict=True)
            if data
            for one in ids_of_calls(data, run)
        ]
        calls = yield from looks.inspect(list(map(_keys.tool_call, call_ids)))
    return found
