"""What any process can do to a run, whoever carries it out. Each call waits for the daemon's answer."""

import secrets
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from agentgpu import _keys, _native, _payloads
from agentgpu._daemon import Daemon
from agentgpu._native import Decision
from agentgpu._payloads import Record
from agentgpu.client import Client
from agentgpu.errors import ClosedError, RunError
from agentgpu.store import Store


class Control:
    def __init__(self, daemon: Daemon, store: Store) -> None:
        self._daemon = daemon
        self._store = store
        self._client: Client | None = None
        self._lock = threading.Lock()
        self._tag = 0

    def close(self) -> None:
        with self._lock:
            if self._client is not None:
                self._client.disconnect()

    def inspect(self, key: str) -> Decision:
        return self._ask(Client.inspect, key)

    def tell(self, key: str, event: str, fields: dict[str, int] | None = None, run: int = 0) -> bool:
        return self._ask(Client.event, key, event, fields, run).status == "applied"

    def send(self, key: str, text: str) -> int | None:
        """Returns the message's number, or None if the run has ended."""
        session = self.inspect(key)
        if session.inspection is None or session.final:
            return None
        if self._store.read(key, _payloads.START) is None:
            if self.inspect(key).run != session.run:
                return None
            raise RunError(f"the key {key!r} names a session that is no run in this runtime's store")
        number = self.store_message(key, text, after=session.inspection.vars["messages"])
        if self.tell(key, "message", {"number": number}, session.run):
            return number
        if self._store.read(key, _payloads.START) is None:  # It has just been forgotten.
            self._store.write((), (key,))
        return None

    def store_message(self, key: str, text: str, after: int) -> int:
        data = _payloads.from_text("a message", text)
        number = after + 1
        while not self._store.add(key, _payloads.message_name(number), data):
            number += 1
        return number

    def deny(self, approval_id: str, reason: str) -> bool:
        key, data = _keys.tool_call(approval_id), _payloads.from_text("a reason", reason)
        if not reason:
            return self.tell(key, "deny")
        if self.inspect(key).state != "asking":
            return False
        # Of two who deny at once, the daemon picks one, and with it that one's reason.
        note = 1 + secrets.randbits(46)
        self._store.write([(key, _payloads.denial_name(note), data)])
        return self.tell(key, "deny", {"note": note})

    def approvals(self) -> list[Record]:
        sessions = self._sessions(ownerless=False)
        # A run that ended without its process has not yet cancelled its tool calls.
        live = {one.key for one in sessions if not one.final}
        asking = (one.key for one in sessions if one.state == "asking" and _keys.is_tool_call(one.key))
        stored = (self._store.read(key, _payloads.APPROVAL) for key in sorted(asking))
        return [record for data in stored if data and (record := _payloads.decode(data))["key"] in live]

    def orphans(self, agent: str) -> list[str]:
        """The keys of that agent's runs which have no owner. A chat with a key waits to be asked for."""
        keys = (one.key for one in self._sessions(ownerless=True) if one.program == "tool_loop")
        stored = ((key, self._store.read(key, _payloads.START)) for key in sorted(keys))
        starts = (
            (key, _payloads.decode(data)) for key, data in stored if data and not _keys.is_sub_agent(key)
        )
        ours = ((key, start) for key, start in starts if start["agent"] == agent)
        return [key for key, start in ours if not start["chat"] or _keys.is_made_up(key)]

    def forget(self, key: str) -> bool:
        stored = self._store.read_all(key)
        if not stored:
            return False
        session = self.inspect(key)
        if session.inspection is not None:
            if session.inspection.owned:
                raise RunError(f"a process is carrying out the run {key!r}; cancel it first")
            if reply := stored.get(_payloads.reply_name(session.inspection.vars["steps"])):
                self._forget_tool_calls(session.run, _payloads.decode(reply))
            self._ask(Client.close, key, session.run)
        self._store.write((), (key,))
        return True

    def _forget_tool_calls(self, run: int, reply: Record) -> None:
        for index in range(len(reply["tool_calls"])):
            name = _keys.call_id(run, reply["call"], index)
            if self._ask(Client.close, _keys.tool_call(name)).status == "applied":
                self.forget(_keys.sub_agent(name))
                self._store.write((), (_keys.tool_call(name),))

    def _sessions(self, ownerless: bool) -> list[_native.Listed]:
        list_them = partial(self._daemon.connect, lambda socket: _native.sessions(socket, ownerless))
        try:
            return list_them()
        except ClosedError:  # A listing doesn't ride out a restart of the daemon.
            return list_them()

    def _ask(self, submit: Callable[..., None], *arguments: Any) -> Decision:
        with self._lock:
            client = self._client = self._client or self._daemon.connect(Client)
            # An interrupted call leaves its answer behind.
            self._tag = self._tag % 2**31 + 1
            try:
                submit(client, *arguments, tag=self._tag)
                while True:
                    for decision in client.wait():
                        if decision.tag == self._tag:
                            return decision
            except ClosedError:
                self._client = None
                raise
