"""Counts the repeats in each of a flow's conversations. The preset decides when they are a loop."""

from collections import defaultdict
from collections.abc import Sequence

from agentgpu._runs.repeats import Repeats
from agentgpu._storage.flow_log import INTERNAL, message_of
from agentgpu._storage.records import Record
from agentgpu.messages import Message, Reply


class Conversations:
    def __init__(self, loaded: Sequence[Record]) -> None:
        self._by_name: defaultdict[str, _Conversation] = defaultdict(_Conversation)
        for record in loaded:
            if (
                "of" in record
                and "conversation" in (call := loaded[record["of"] - 1])
                and call["kind"] != INTERNAL
            ):
                self.add(call, message_of(call, record))

    def add(self, call: Record, message: Message) -> int:
        """Gives how many of the latest replies of its conversation were repeats."""
        return self._by_name[call["conversation"]].add(call, message) if "conversation" in call else 0


class _Conversation:
    def __init__(self) -> None:
        self._repeats = 0
        self._messages: list[Message] = []
        self._polling: set[str] = set()
        self._rounds = Repeats(self._messages, self._polling)

    def add(self, call: Record, message: Message) -> int:
        if "polling" in call:
            self._polling.add(call["call"])
        if isinstance(message, Reply):
            signature, calls = self._rounds.signature(message.tool_calls, len(self._messages) + 1)
            self._repeats = self._repeats + 1 if signature and signature == self._rounds.last_signature else 0
            self._rounds.add(calls, signature)
        self._messages.append(message)
        return self._repeats
