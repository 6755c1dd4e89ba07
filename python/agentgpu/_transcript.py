"""A run's conversation and usage. It holds only what the daemon has accepted."""

from collections.abc import Callable, Iterable, Sequence

from agentgpu import _payloads
from agentgpu._payloads import Record
from agentgpu.errors import StoreError
from agentgpu.messages import Message, Reply, ToolCall, ToolResult, UserMessage
from agentgpu.result import Ending, Result, Usage


class Transcript:
    def __init__(self, key: str, messages: Iterable[Message], read: Callable[[str], bytes | None]) -> None:
        self.key = key
        self.messages = list(messages)
        self.read = read
        self.steps = 0
        self.seen = 0
        """The user's messages so far, after the prompt."""
        self.reply_call = 0
        """The daemon's call that the last reply answered."""
        self.awaited: Sequence[ToolCall] = ()
        """That reply's tool calls, until their results are added."""
        self._text = ""
        self._input_tokens = self._output_tokens = 0
        self._cost = 0.0

    @staticmethod
    def restore(key: str, read: Callable[[str], bytes | None], steps: int) -> "Transcript":
        """Up to reply `steps`, without its results. A later one may be stored, but the daemon counts none."""
        transcript = Transcript(key, (), read)
        transcript.messages += map(_payloads.to_message, transcript.record(_payloads.START)["messages"])
        for step in range(1, steps + 1):
            transcript.add_stored_results()
            record = transcript.record(_payloads.reply_name(step))
            transcript.add_messages(record["seen"])
            transcript.add_reply(_payloads.to_reply(record), record["call"])
        return transcript

    def find(self, name: str) -> Record | None:
        data = self.read(name)
        return None if data is None else _payloads.decode(data)

    def record(self, name: str) -> Record:
        record = self.find(name)
        if record is None:
            raise StoreError(f"the store lacks {name!r} of the run {self.key!r}; do its processes share one?")
        return record

    def add_messages(self, last: int) -> list[UserMessage]:
        numbers = range(self.seen + 1, last + 1)
        added = [UserMessage(self.record(_payloads.message_name(number))["text"]) for number in numbers]
        self.messages += added
        self.seen += len(added)
        return added

    def add_reply(self, reply: Reply, call: int) -> None:
        self.messages.append(reply)
        self.steps += 1
        self.reply_call = call
        self.awaited = reply.tool_calls
        self._text = reply.text
        self._add_use(reply.input_tokens, reply.output_tokens, reply.cost)

    def add_result(self, result: ToolResult, record: Record) -> None:
        self.messages.append(result)
        if "use" in record:
            self._add_use(*record["use"])

    def add_stored_results(self) -> None:
        for index, call in enumerate(self.awaited):
            record = self.record(_payloads.result_name(self.steps, index))
            self.add_result(ToolResult(call, record["text"], record["outcome"]), record)
        self.awaited = ()

    def result(
        self, ending: Ending, reason: str, tool_calls: int, error: BaseException | None = None
    ) -> Result:
        usage = Usage(self.steps, tool_calls, self._input_tokens, self._output_tokens, self._cost)
        return Result(ending, self._text, reason, usage, self.key, tuple(self.messages), error)

    def _add_use(self, input_tokens: int, output_tokens: int, cost: float) -> None:
        self._input_tokens += input_tokens
        self._output_tokens += output_tokens
        self._cost += cost
