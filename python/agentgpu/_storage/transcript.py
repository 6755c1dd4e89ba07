"""A run's conversation and usage. It holds only what the daemon has accepted.

A plain run is turn 0, and each of its retries is one more. A chat's turns count from 1; one of format 1 is
all in turn 0.
"""

from collections.abc import Iterable, Sequence

from agentgpu import _keys
from agentgpu._spend import Spend, total
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu._units import NO_LIMIT, cost_units
from agentgpu.errors import StoreError
from agentgpu.messages import Message, Reply, ToolCall, ToolResult, UserMessage
from agentgpu.result import Ending, Result, Usage

NOTHING_YET: Record = {"steps": 0, "tool_calls": 0, "tokens": 0, "cost": 0, "messages": 0}
_NO_SPEND = Spend()
_NO_USAGE = Usage()


class Transcript:
    def __init__(self, key: str, start: Record, messages: Iterable[Message]) -> None:
        self.key = key
        self.is_chat: bool = start["chat"]
        self.began_ms: int | None = start.get("began")
        self.messages = list(messages)
        self.stored: dict[str, bytes] = {}
        """Payloads that have been read, and are not part of it yet."""
        self.stored_bytes = 0
        self.records: list[Record] | None = [] if _keys.is_sub_agent(key) else None
        """Of a sub-agent's replies and results, for its outline."""

        self.turn = 0
        self.begun: Record = start
        """The turn's first record, which names its agent and its budget."""
        self.before = NOTHING_YET
        """The end of the last turn that took place, with the totals so far."""
        self.anchor: tuple[str, str | None] = records.START, start.get("by")
        """The name and the `by` of the record that the next turn follows. A forgotten chat's is not it."""
        self.is_under_way = not (self.is_chat and "format" in start)
        self.is_closed = False
        self.used_before = _NO_USAGE
        """In the turns before this one."""
        self.has_estimate_in_turn = False

        self.steps = 0
        self.seen = 0
        """The numbered messages so far."""
        self.last_reply: Record = {}
        self.awaited: Sequence[ToolCall] = ()
        """That reply's tool calls, until their results are added."""
        self.spent = _NO_SPEND
        """The sum of its entries. The rest of its usage is in the records of replies and results."""
        self.text = ""
        self._input_tokens = self._output_tokens = 0
        self._cost = 0.0

    @property
    def end_name(self) -> str:
        return records.turn_end_name(self.turn) if self.is_chat or self.turn else records.END

    @property
    def has_only_called_models(self) -> bool:
        return not any(isinstance(one, Reply) and one.tool_calls for one in self.messages)

    @property
    def has_progress(self) -> bool:
        """Whether the store shows that the turn under way has had a session."""
        return self.stored_reply(self.steps + 1) is not None

    def find(self, name: str) -> Record | None:
        data = self.stored.get(name)
        return None if data is None else records.decode(data)

    def stored_reply(self, step: int) -> Record | None:
        """An earlier turn may have left one there that came too late for it."""
        record = self.find(records.reply_name(step))
        return record if record is not None and record.get("turn", 0) == self.turn else None

    def last_stored_message(self) -> int:
        last = self.seen
        while records.message_name(last + 1) in self.stored:
            last += 1
        return last

    def begin_turn(self, record: Record) -> None:
        self.used_before, self.has_estimate_in_turn = self.usage(self.before["tool_calls"]), False
        self.turn += 1
        self.begun, self.is_under_way, self.text = record, True, ""
        self.add_messages(record["messages"])
        if "prompt" in record:
            self.messages += map(records.to_message, record["prompt"])
        elif record["text"] is not None:
            self.messages.append(UserMessage(record["text"]))

    def end_turn(self, record: Record) -> None:
        self.before, self.is_under_way = record, False
        self.began_ms = record.get("began", self.began_ms)
        self.anchor = self.end_name, record.get("by")

    def end_stored_turn(self, record: Record) -> None:
        if "spent" in record:
            self.spent = Spend(*record["spent"])
        self.end_turn(record)

    def add_messages(self, last: int) -> list[UserMessage]:
        numbers = range(self.seen + 1, last + 1)
        added = [UserMessage(self._take(records.message_name(number))["text"]) for number in numbers]
        self.messages += added
        self.seen += len(added)
        return added

    def add_reply(self, reply: Reply, record: Record) -> None:
        self.messages.append(reply)
        if self.records is not None:
            self.records.append(record)
        self.steps += 1
        self.last_reply = record
        self.awaited = reply.tool_calls
        self.text = reply.text
        if "entered" not in record:
            input_tokens, output_tokens, cost = record["use"]
            self._input_tokens += input_tokens
            self._output_tokens += output_tokens
            self._cost += cost

    def add_spend(self, spend: Spend) -> None:
        self.spent = total((self.spent, spend))
        self.has_estimate_in_turn |= spend.estimated

    def take_entries(self) -> dict[str, Record]:
        """Adds those of the turn under way. The end of any other has their sum."""
        names = [name for name in self.stored if name.startswith(records.ENTRY)]
        found = {name.removeprefix(records.ENTRY): self._take(name) for name in names}
        entries = {entry: record for entry, record in found.items() if record["turn"] == self.turn}
        self.add_spend(total(Spend(*record["use"]) for record in entries.values()))
        return entries

    def use_without_entries(self) -> tuple[int, int, float]:
        return self._input_tokens, self._output_tokens, self._cost

    def add_stored_replies(self, steps: int) -> None:
        """Up to that one, without its results. A later one may be stored, but the daemon counts none."""
        while self.steps < steps:
            self._add_stored_results()
            record = self._take(records.reply_name(self.steps + 1))
            if record["seen"] > self.seen:
                self.add_messages(record["seen"])
            self.add_reply(records.to_reply(record), record)

    def add_result(self, result: ToolResult, record: Record) -> None:
        self.messages.append(result)
        if self.records is not None:
            self.records.append(record)
        if "use" in record:
            self._add_use(*record["use"])

    def usage(self, tool_calls: int) -> Usage:
        input_tokens, output_tokens, cost, estimated, _ = self.spent
        input_tokens += self._input_tokens
        output_tokens += self._output_tokens
        return Usage(self.steps, tool_calls, input_tokens, output_tokens, cost + self._cost, estimated)

    def totals(self, tool_calls: int) -> Record:
        """As a session's result has them, for when there is none."""
        usage = self.usage(tool_calls)
        return {
            "steps": self.steps,
            "tool_calls": tool_calls,
            "tokens": usage.tokens,
            "cost": cost_units("cost", usage.cost),
            "messages": self.seen,
        }

    def with_spent(self, end: Record) -> Record:
        """A turn's last record. A call may have been settled after its session ended."""
        if self.spent == _NO_SPEND:
            return end
        totals = self.totals(0)
        return (
            end
            | {name: max(end[name], totals[name]) for name in ("tokens", "cost")}
            | {"spent": self.spent[:4]}
        )

    def result(self, error: BaseException | None = None) -> Result:
        """Of the last turn, which has ended."""
        return self._result(tuple(self.messages), error)

    def summary(self) -> Result:
        """The same without the messages."""
        return self._result((), None)

    def carried_over(self) -> dict[str, int]:
        """The variables with which the session of a later turn starts."""
        before = self.before
        totals = {name: min(before[name], NO_LIMIT) for name in ("steps", "tool_calls", "tokens", "cost")}
        return totals | {"turn_start": before["steps"], "messages": self.seen, "seen": self.seen}

    def retry_record(self) -> Record:
        """What the first record of a retry has in place of a prompt."""
        return {"text": None, "retry": True}

    def _result(self, messages: Sequence[Message], error: BaseException | None) -> Result:
        end = self.before
        ending, reason = Ending(end.get("ending", Ending.DONE)), end.get("reason", "")
        usage, labels = self.usage(end["tool_calls"]), self.begun.get("labels") or {}
        return Result(ending, self.text, reason, usage, self.key, messages, error, None, labels)

    def add_turns(self, stored: dict[str, bytes]) -> None:
        self.stored = stored
        self.stored_bytes += sum(map(len, stored.values()))
        if self.is_chat and (end := self.find(records.END)):
            self.is_closed = True
            return self._add_stored_turn(end)
        while True:
            if self.is_under_way:
                if (end := self.find(self.end_name)) is None:
                    break
                self._add_stored_turn(end)
            begun = self.find(records.turn_name(self.turn + 1))
            if begun is None:
                break
            is_void = self.stored.get(records.turn_end_name(self.turn + 1)) == records.VOID
            if is_void or begun["after"] != self.anchor[1]:
                self.turn += 1
            elif "closes" in begun:
                self.is_closed = True
                break
            else:
                self.begin_turn(begun)
        return None

    def _add_stored_turn(self, end: Record) -> None:
        self.add_stored_replies(end["steps"])
        self._add_stored_results()
        self.add_messages(end["messages"])
        self.end_stored_turn(end)

    def _add_stored_results(self) -> None:
        for index, call in enumerate(self.awaited):
            record = self._take(records.result_name(self.steps, index))
            self.add_result(records.to_result(call, record), record)
        self.awaited = ()

    def _take(self, name: str) -> Record:
        data = self.stored.pop(name, None)
        if data is None:
            raise StoreError(
                f"the store lacks {name!r} of the run {self.key!r}; Runtime.forget() frees the key"
            )
        return records.decode(data)

    def _add_use(self, input_tokens: int, output_tokens: int, cost: float) -> None:
        self._input_tokens += input_tokens
        self._output_tokens += output_tokens
        self._cost += cost
