"""Tells a reply that repeats itself from one that gets somewhere. The preset counts the repeats."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence

from agentgpu.messages import Message, Reply, ToolCall, ToolResult

_CYCLE_MAX = 8
_SHORT_CYCLE_MAX = 2


class Repeats:
    """A round is a reply's tool calls, and their results. The latest comes first."""

    __slots__ = ("_calls", "_messages", "last_signature", "polling")

    def __init__(self, messages: Sequence[Message], polling: Collection[str]) -> None:
        self.last_signature = 0
        self._messages = messages
        self.polling = polling
        self._calls: deque[object] = deque(maxlen=2 * _CYCLE_MAX)

    def restore(self, rounds: int, last_signature: int) -> None:
        """From that many of the last replies."""
        replies = [one for one in self._messages if isinstance(one, Reply)]
        for reply in replies[len(replies) - min(rounds, 2 * _CYCLE_MAX) :]:
            self._calls.appendleft(self.signature(reply.tool_calls, 0)[1])
        self.last_signature = last_signature

    def signature(self, calls: Sequence[ToolCall], step: int) -> tuple[int, object]:
        """The last reply's again if this one is a repeat, 0 if it only polls, and else `step`.

        With it comes a form of the calls for `add`, which is equal for any order of calls or arguments.
        """
        if self.polling:
            calls = [call for call in calls if call.name not in self.polling]
        described: object
        if len(calls) == 1:
            given = calls[0].arguments
            described = calls[0].name, given if isinstance(given, str) else {**given}
        elif not (described := sorted(map(_text, calls))):
            return 0, None
        is_repeat = described in self._calls and self.last_signature and self._is_repeat(described)
        return self.last_signature if is_repeat else step, described

    def add(self, calls: object, signature: int) -> None:
        self._calls.appendleft(calls)
        self.last_signature = signature

    def _is_repeat(self, calls: object) -> bool:
        earlier = list(self._calls)
        rounds = list(zip(earlier, _results(reversed(self._messages), len(earlier)), strict=False))
        for length in range(1, min(len(rounds), _CYCLE_MAX) + 1):
            if earlier[length - 1] != calls:
                continue
            if length > _SHORT_CYCLE_MAX:
                # Reading a few files again is no loop. Going through the whole cycle again is.
                if rounds[: length - 1] == rounds[length : 2 * length - 1]:
                    return True
            elif len(rounds) == length or earlier[0] != earlier[length] or rounds[0] == rounds[length]:
                return True
        return False


def _text(call: ToolCall) -> str:
    given = call.arguments
    return ascii((call.name, given if isinstance(given, str) else sorted(given.items())))


def _results(latest_first: Iterable[Message], rounds: int) -> list[set[object]]:
    found: list[set[object]] = []
    results: set[object] = set()
    for message in latest_first:
        if isinstance(message, ToolResult):
            results.add((_text(message.call), message.outcome, message.text, *message.attachments))
        elif isinstance(message, Reply):
            found.append(results)
            results = set()
            if len(found) == rounds:
                break
    return found
