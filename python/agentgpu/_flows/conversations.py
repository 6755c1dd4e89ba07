"""Counts the repeats in each of a flow's conversations. The preset decides when they are a loop."""

from agentgpu._runs.repeats import Repeats
from agentgpu._storage.records import Record
from agentgpu.messages import Message, Reply


class Conversation:
    def __init__(self) -> None:
        self.repeats = 0
        """Of the latest reply."""
        self._messages: list[Message] = []
        self._polling: set[str] = set()
        self._rounds = Repeats(self._messages, self._polling)

    def add(self, call: Record, message: Message) -> None:
        if "polling" in call:
            self._polling.add(call["call"])
        if isinstance(message, Reply):
            signature, calls = self._rounds.signature(message.tool_calls, len(self._messages) + 1)
            self.repeats = self.repeats + 1 if signature and signature == self._rounds.last_signature else 0
            self._rounds.add(calls, signature)
        self._messages.append(message)
