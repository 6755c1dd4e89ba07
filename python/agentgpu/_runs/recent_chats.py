"""Keeps a long chat from being read whole for each of its turns."""

import threading
from collections import OrderedDict

from agentgpu._runs.scope import Scope
from agentgpu._storage import records
from agentgpu._storage.transcript import Transcript
from agentgpu.errors import StoreError

_RECENT_BYTES_MAX = 4 << 20
_BYTES_OF_MESSAGE = 400
_TURNS_BEHIND_MAX = 8  # Each takes three trips to the store.


class RecentChats:
    """The transcripts of the last turns that ended here."""

    def __init__(self) -> None:
        self._chats: OrderedDict[str, tuple[Transcript, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, transcript: Transcript) -> None:
        self.take(transcript.key)
        size = transcript.stored_bytes + _BYTES_OF_MESSAGE * (len(transcript.messages) + 4)
        with self._lock:
            self._chats[transcript.key] = transcript, size
            self._bytes += size
            while self._bytes > _RECENT_BYTES_MAX and len(self._chats) > 1:
                self._bytes -= self._chats.popitem(last=False)[1][1]

    def take(self, key: str) -> Transcript | None:
        with self._lock:
            transcript, size = self._chats.pop(key, (None, 0))
            self._bytes -= size
        return transcript


async def catch_up(scope: Scope, transcript: Transcript) -> bool:
    """Adds the turns that others have taken. False if anything else has happened, and all must be read."""
    for _ in range(_TURNS_BEHIND_MAX):
        anchor, token = transcript.anchor
        begin, end = records.turn_name(transcript.turn + 1), records.turn_end_name(transcript.turn + 1)
        found = await scope.read(
            scope.key, anchor, begin, end, records.message_name(transcript.seen + 1), records.WAITING
        )
        if records.decode(found.pop(anchor, b"{}")).get("by") != token:
            return False
        transcript.stored = {records.WAITING: found.pop(records.WAITING, b"")}
        if not found:
            return True
        if begin not in found or found.get(end, records.VOID) == records.VOID:
            return False
        totals = records.decode(found[end])
        steps = range(transcript.steps + 1, totals["steps"] + 1)
        messages = range(transcript.seen + 1, totals["messages"] + 1)
        found |= await scope.read(
            scope.key, *map(records.reply_name, steps), *map(records.message_name, messages)
        )
        results = [
            records.result_name(step, index)
            for step in steps
            if (reply := found.get(records.reply_name(step)))
            for index in range(len(records.decode(reply)["tool_calls"]))
        ]
        try:
            transcript.add_turns(found | await scope.read(scope.key, *results) if results else found)
        except StoreError:  # It has just been forgotten.
            return False
    return False
