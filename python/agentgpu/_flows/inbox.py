"""The signals that a flow has been sent. Each goes to one `receive`, of the flow or of one nested in it."""

from collections import deque
from collections.abc import Callable
from typing import Any

from agentgpu._flows import values
from agentgpu._runs.scope import Scope
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError

Receiver = Callable[[int, Record], None]
_NAME_CHARS_MAX = 200
_SENT = "message"  # The name under which a flow receives what `send` adds.


def checked_name(what: str, name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _NAME_CHARS_MAX:
        raise InvalidError(f"{what} is a str of 1 to {_NAME_CHARS_MAX} characters, not {name!r:.80}")
    return name


def encode(name: str, value: Any, signal_id: str | None, at_ms: int) -> bytes:
    """It may come from a process that has none of the flow's types, so it is plain JSON."""
    record = values.dump("a signal's value", value, lambda: type(value))
    if "as" in record:
        record = {"text": record["text"], "as": "json"}
    record["signal"] = checked_name("a signal's name", name)
    record["at"] = at_ms
    if signal_id is not None:
        record["id"] = checked_name("a signal's id", signal_id)
    return records.encode(record)


class Inbox:
    def __init__(self, scope: Scope, stored: dict[str, bytes]) -> None:
        self.is_reading = False
        self._scope = scope
        self._read = self._announced = 0
        self._ids: set[str] = set()
        self._signals: dict[str, deque[tuple[int, Record]]] = {}
        self._receivers: dict[str, dict[Receiver, None]] = {}
        self._add(stored)

    def hear(self, last: int, then: Callable[[], None]) -> None:
        """The session has that many. `then` follows once they are read."""
        self._announced = max(self._announced, last)
        if self.is_reading:
            return
        self.is_reading = True
        self._scope.drive(self._catch_up(then))

    def receive(self, name: str, receiver: Receiver) -> None:
        self._receivers.setdefault(name, {})[receiver] = None
        self._hand_out(name)

    def has_come_by(self, name: str, by_ms: int) -> bool:
        signals = self._signals.get(name)
        return bool(signals and signals[0][1].get("at", 0) <= by_ms)

    def withdraw(self, name: str, receiver: Receiver) -> None:
        if (receivers := self._receivers.get(name)) is not None:
            receivers.pop(receiver, None)
            if not receivers:
                del self._receivers[name]

    def mark_taken(self, number: int) -> None:
        """In the same commit as the result that has it."""
        self._scope.put(self._scope.key, records.taken_name(number), b"true")

    def give_back(self, name: str, number: int, record: Record) -> None:
        self._scope.put(self._scope.key, records.taken_name(number), b"false")
        self._signals.setdefault(name, deque()).appendleft((number, record))
        self._hand_out(name)

    async def _catch_up(self, then: Callable[[], None]) -> None:
        while (read := self._read) < self._announced:
            names = map(records.message_name, range(read + 1, self._announced + 1))
            self._add(await self._scope.read(self._scope.key, *names))
            if self._read == read:  # Another client has sent the event alone.
                break
        self.is_reading = False
        then()

    def _add(self, stored: dict[str, bytes]) -> None:
        while (data := stored.pop(records.message_name(self._read + 1), None)) is not None:
            self._read += 1
            record = records.decode(data)
            is_new = record.get("id") not in self._ids
            self._ids.update([record["id"]] if "id" in record else ())
            if is_new and stored.get(records.taken_name(self._read)) != b"true":
                name = record.get("signal", _SENT)
                self._signals.setdefault(name, deque()).append((self._read, record))
                self._hand_out(name)

    def _hand_out(self, name: str) -> None:
        while self._signals.get(name) and (receivers := self._receivers.get(name)):
            self.withdraw(name, receiver := next(iter(receivers)))
            receiver(*self._signals[name].popleft())
