"""Finds out, from the daemon and the store, whether a key names a new run, a broken-off one or a past one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from agentgpu import _payloads
from agentgpu._native import Decision, Inspection
from agentgpu._plan import Plan
from agentgpu._transcript import Transcript
from agentgpu._units import NO_LIMIT
from agentgpu.errors import Error, InvalidError, RunError, StoreError
from agentgpu.messages import Message
from agentgpu.result import Ending

if TYPE_CHECKING:
    from agentgpu._loop import AgentLoop

# The daemon takes a moment to notice that an owner has died.
_OWNER_LOOKS = 20
_OWNER_LOOK_PERIOD_S = 0.1
_INSPECT_TAG = 2**32 - 2  # Beyond the numbers of calls, which tag replies.


@dataclass(frozen=True, slots=True)
class Start:
    messages: Sequence[Message]
    data: bytes
    variables: dict[str, int]

    @staticmethod
    def of(plan: Plan, messages: Sequence[Message], is_chat: bool = False) -> "Start":
        record = {"agent": plan.name, "chat": is_chat, "messages": _payloads.from_messages(messages)}
        try:
            data = _payloads.encode(record)
        except (InvalidError, TypeError) as error:
            raise InvalidError(f"the prompt and history can't be stored: {error}") from None
        return Start(messages, data, plan.loop_vars | {"turns": NO_LIMIT} if is_chat else plan.loop_vars)

    def check_against(self, key: str, stored: bytes) -> None:
        ours, theirs = _payloads.decode(self.data), _payloads.decode(stored)
        if (ours["chat"], ours["messages"]) != (theirs["chat"], theirs["messages"]):
            raise RunError(
                f"the key {key!r} names a run with another prompt; use a new key, or Runtime.forget() it"
            )


class Opening:
    def __init__(self, loop: "AgentLoop", start: Start | None) -> None:
        """Without a `start`, the run must exist."""
        self._loop = loop
        self._link = loop.link
        self._key = loop.key
        self._start = start
        self._looks_left = _OWNER_LOOKS

    def begin(self) -> None:
        self._link.listeners[self._key] = self._hear
        self._link.send(self._link.client.inspect, self._key, _INSPECT_TAG)

    def begin_new(self) -> None:
        loop, start = self._loop, self._start
        assert start is not None
        self._link.put(self._key, _payloads.START, start.data)
        read = partial(self._link.store.read, self._key)
        loop.attach(Transcript(self._key, start.messages, read), start.variables)

    def _hear(self, decision: Decision) -> None:
        if decision.tag != _INSPECT_TAG or decision.notice:
            return
        try:
            self._go_on(decision.inspection, self._link.store.read_all(self._key))
        except Error as error:
            self._loop.end(error)
        except (KeyError, TypeError, ValueError) as error:
            self._loop.end(StoreError(f"a payload of the run {self._key!r} is damaged: {error!r}"))

    def _go_on(self, session: Inspection | None, stored: dict[str, bytes]) -> None:
        key = self._key
        if _payloads.START not in stored:
            if session is not None:
                raise RunError(f"the key {key!r} names a session that is no run in this runtime's store")
        elif self._start is not None:
            self._start.check_against(key, stored[_payloads.START])
        if _payloads.END in stored:
            return self._repeat_result(stored)
        if session is not None:
            is_taken = session.owned and key not in self._link.given_up
            return self._look_again() if is_taken else self._resume(session, stored)
        if _payloads.reply_name(1) in stored:
            raise RunError(
                f"the daemon no longer has the unfinished run {key!r}: it was restarted without its state "
                "folder, or the session was closed. Runtime.forget() frees the key"
            )
        if self._start is None:
            raise RunError(f"there is no run with the key {key!r}")
        return self.begin_new()

    def _look_again(self) -> None:
        if self._looks_left == 0:
            raise RunError(f"another process is carrying out the run {self._key!r}")
        self._looks_left -= 1
        link = self._link
        link.on_loop(link.loop.call_later, _OWNER_LOOK_PERIOD_S, link.post, self.begin)

    def _resume(self, session: Inspection, stored: dict[str, bytes]) -> None:
        transcript = Transcript.restore(self._key, stored.get, session.vars["steps"])
        transcript.read = partial(self._link.store.read, self._key)
        self._loop.tool_calls = session.vars["tool_calls"]
        self._link.given_up.discard(self._key)
        self._loop.attach(transcript, None)

    def _repeat_result(self, stored: dict[str, bytes]) -> None:
        end = _payloads.decode(stored[_payloads.END])
        transcript = Transcript.restore(self._key, stored.get, end["steps"])
        transcript.add_stored_results()
        transcript.add_messages(end["messages"])
        self._loop.close(transcript.result(Ending(end["ending"]), end["reason"], end["tool_calls"]))
