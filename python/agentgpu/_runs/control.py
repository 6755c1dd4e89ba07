"""What any process can do to a run, whoever carries it out. Each call waits for the daemon's answer."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from agentgpu import _keys, _native
from agentgpu._daemon import presets
from agentgpu._daemon.clock import Clock
from agentgpu._daemon.discovery import Daemon
from agentgpu._native import Decision
from agentgpu._runs import sessions
from agentgpu._runs.limit_sessions import Procedure
from agentgpu._runs.plan import Plan
from agentgpu._storage import records, requests, transcripts
from agentgpu._storage.daemon_store import BlockingClient, DaemonStore
from agentgpu._storage.records import Record
from agentgpu._storage.requests import Request
from agentgpu._storage.run_rows import Filter, Row
from agentgpu._storage.run_table import RunTable
from agentgpu.client import Client
from agentgpu.errors import InvalidError, RunError, StoreError
from agentgpu.result import Result
from agentgpu.store import Store

T = TypeVar("T")
# A run without a key looks for a stored cancel only if it opens late, which it surely has by this age.
_LATE_MS = 2000
_OPEN_LOOK_S = 0.01


@dataclass(frozen=True, slots=True)
class Orphan:
    """A run or a turn that is under way, and has no process."""

    key: str
    is_chat: bool
    first: bytes
    begun: Record
    reserve: int | None
    is_ambiguous: bool
    """It uses one of several shared budgets, and its record, of format 1, doesn't say which."""
    has_session: bool = True

    def fits(self, plan: Plan) -> bool:
        if self.is_ambiguous or not plan.may_take(self.begun, self.reserve):
            return False
        try:
            plan.as_begun(self.begun)
        except InvalidError:  # A deploy has changed the context's type.
            return False
        return True


class Control:
    def __init__(
        self, daemon: Daemon, client: BlockingClient, store: Store, table: RunTable, clock: Clock
    ) -> None:
        self._daemon = daemon
        self.clock = clock
        self._client = client
        self.store = store
        self.table = table

    def inspect(self, key: str) -> Decision:
        return self._client.ask(Client.inspect, key)

    def inspect_all(self, keys: list[str]) -> list[Decision]:
        return self._client.inspect_all(keys)

    def tell(self, key: str, event: str, fields: dict[str, int] | None = None, run: int = 0) -> bool:
        return self._client.ask(Client.event, key, event, fields, run).status == "applied"

    def cancel(self, key: str) -> bool:
        told = self._client.ask(Client.event, key, "cancel")
        if told.state is not None or not self.table.is_in_daemon:
            return told.status == "applied"
        (row,) = self.table.newest_of_each([Filter(key, is_under_way=True)])
        return row is not None and self._cancel_unopened(row)

    def _cancel_unopened(self, row: Row) -> bool:
        """Its process opens the session and then reads the note, so one of the two finds the other's."""
        key = row.key
        if not (self.store.add(key, records.cancel_name(row.turn), b"{}") and self._is_kept(key)):
            return False
        while True:
            is_late = self.clock.date_ms() - row.began_ms > _LATE_MS
            if (state := self._client.ask(Client.event, key, "cancel").state) is not None:
                return state == "cancelled"
            (now,) = self.table.newest_of_each([Filter(key, before=(row.began_ms, row.id + 1))])
            if now is None or now.ending or is_late:
                return now is not None and now.ending in ("", "cancelled")
            time.sleep(_OPEN_LOOK_S)

    def send(self, key: str, text: str) -> bool:
        return self.deliver(key, records.from_text("a message", text))

    def deliver(self, key: str, data: bytes, is_signal: bool = False) -> bool:
        session = self.inspect(key)
        start = self.store.read(key, records.START)
        if start is None:
            if session.inspection is None or session.final or sessions.is_lock(session):
                return False
            if self.inspect(key).run != session.run:
                return False
            raise RunError(f"the key {key!r} names a session that is no run in this runtime's store")
        is_chat = bool((begun := records.decode(start))["chat"])
        if is_signal and "flow" not in begun:
            raise RunError(f"the key {key!r} names a run of an agent, and only a flow receives signals")
        if session.inspection is None or session.final or sessions.is_lock(session):
            return is_chat and self._send_to_idle_chat(key, data)
        number = self.store_message(key, data, after=session.inspection.vars["messages"])
        return self.tell(key, "message", {"number": number}, session.run) or (self._is_kept(key) and is_chat)

    def store_message(self, key: str, data: bytes, after: int) -> int:
        number = after + 1
        while not self.store.add(key, records.message_name(number), data):
            number += 1
        return number

    def approvals(self) -> list[Record]:
        listed = self.sessions(ownerless=False)
        # A run that has moved on without its process has not yet cancelled its tool calls.
        live = {one.key for one in listed if one.state == "acting"}
        asking = (one.key for one in listed if one.state == "asking" and _keys.is_tool_call(one.key))
        stored = (self.store.read(key, records.APPROVAL) for key in sorted(asking))
        return [record for data in stored if data and (record := records.decode(data))["key"] in live]

    def approvals_of(self, key: str) -> Iterator[Record]:
        session = self.inspect(key)
        if session.inspection is None or session.state != "acting":
            return
        reply = self.store.read(key, calls_name(session.inspection))
        for call_id in call_ids(reply, session.run) if reply else ():
            state = self.inspect(_keys.tool_call(call_id)).state
            if state == "running":
                yield from self.approvals_of(_keys.sub_agent(call_id))
            elif state == "asking" and (data := self.store.read(_keys.tool_call(call_id), records.APPROVAL)):
                yield records.decode(data)

    def orphans(self) -> list[Orphan]:
        """With those that only wait."""
        ownerless = sorted(filter(_is_run, self.sessions(ownerless=True)), key=lambda one: one.key)
        # One that is damaged is found so when it is asked for.
        return [one for one in self.read_orphans(ownerless).values() if isinstance(one, Orphan)]

    def read_orphans(self, ownerless: Sequence[_native.Listed | Decision]) -> dict[str, Orphan | Exception]:
        """For the sessions of agents and flows, by key. Those that are no run's are left out."""
        budgets, found = cache(self._budget_keys), dict[str, Orphan | Exception]()
        firsts = self._read_each([one.key for one in ownerless], records.START)
        for session in ownerless:
            key = session.key
            try:
                if key in firsts and (orphan := self._orphan(key, session.state, firsts[key], budgets)):
                    found[key] = orphan
            except (StoreError, KeyError, TypeError, ValueError) as error:
                found[key] = error
            if key not in firsts and session.final and _keys.is_made_up(key):
                self._client.ask(Client.close, key, session.run)  # Its process died just before it did so.
        return found

    def orphaned_keys(self) -> set[str]:
        """Of the runs that have a session which needs a process. One that only waits has none."""
        return set(self.orphaned(self._daemon.listing(lambda socket: _native.OrphanFinder(socket).list())))

    def orphaned(self, orphans: Iterable[_native.Listed]) -> dict[str, int]:
        """The runs that these sessions belong to. Each key has the `run` of one of its sessions."""
        runs, parts = {}, {}
        for one in orphans:
            if _is_run(one):
                runs[one.key] = one.run
            elif _keys.is_tool_call(one.key) or _keys.is_sub_agent(one.key):
                parts[one.key] = one.run
        # A part names its run once that has been idle. Until then the run's own session is an orphan too.
        named = self._read_each(list(parts), records.RUN)
        return {data.decode(errors="replace"): parts[key] for key, data in named.items()} | runs

    def latest_answer(self, key: str) -> Result | None:
        """Of a chat's last turn that has ended."""
        stored = self.store.read_all(key)
        if records.START not in stored:
            return None
        transcript = transcripts.load(key, dict(stored))
        if transcript.is_under_way and transcript.turn:
            del stored[records.turn_name(transcript.turn)]
            transcript = transcripts.load(key, stored)
        return transcript.result() if "ending" in transcript.before else None

    def carry_out(self, procedure: Procedure[T]) -> T:
        client = self._client
        answer: object = None
        try:
            while True:
                step = procedure.send(answer)
                answer = client.carry_out(step) if isinstance(step, list) else client.ask(*step)
        except StopIteration as end:
            value: T = end.value
            return value

    def charge(self, account: str, *wanted: Request) -> None:
        ((*_, summed),) = self._client.carry_out(list(wanted))
        self.tell(_keys.budget_session(account), "charge", {"sum": summed})

    def _send_to_idle_chat(self, key: str, data: bytes) -> bool:
        """Its next turn sees the message."""
        stored = self.store.read_all(key)
        transcript = transcripts.load(key, stored) if records.START in stored else None
        if transcript is None or transcript.is_closed:
            return False
        self.table.touch(key)
        self.store_message(key, data, after=transcript.last_stored_message())
        return self._is_kept(key)

    def _is_kept(self, key: str) -> bool:
        """If it has just been forgotten, what was added since goes too."""
        if self.store.read(key, records.START) is not None:
            return True
        if self.table.is_in_daemon:  # A run without a key keeps its row.
            self._client.carry_out([(requests.FORGET, key, "", b"", self.table.keyless_row_ms)])
        else:
            self.store.write((), (key,), ())
        return False

    def _read_each(self, keys: list[str], name: str) -> dict[str, bytes]:
        reads = [(requests.GET, key, name, b"", 0) for key in keys]
        is_batched = reads and isinstance(self.store, DaemonStore)
        answers = self._client.carry_out(reads) if is_batched else requests.carry_out(self.store, reads)
        return {keys[place]: data for place, _, _, data, _ in answers}

    def _orphan(
        self, key: str, state: str | None, first: bytes, budgets: Callable[[], list[str]]
    ) -> Orphan | None:
        begun = start = records.decode(first)
        if start["chat"]:
            # In format 1, an idle chat had a session. One with a key waits to be spoken to.
            if state == "listening" and not _keys.is_made_up(key):
                return None
            begun = transcripts.load(key, self.store.read_all(key)).begun
        seen = None if "budget" in begun else self.inspect(key).inspection
        reserve = seen.vars["reserve"] if seen else None
        candidates = budgets() if reserve else []
        if len(candidates) == 1:
            begun = begun | {"budget": candidates[0]}
        return Orphan(key, start["chat"], first, begun, reserve, is_ambiguous=len(candidates) > 1)

    def _budget_keys(self) -> list[str]:
        return [
            *{account for one in self.sessions(ownerless=False) if (account := _keys.budget_account(one.key))}
        ]

    def sessions(self, ownerless: bool) -> list[_native.Listed]:
        return self._daemon.listing(lambda socket: _native.sessions(socket, ownerless))


def _is_run(session: _native.Listed) -> bool:
    return sessions.is_of_run(session.program) and bool(session.key) and not _keys.is_sub_agent(session.key)


def calls_name(session: _native.Inspection) -> str:
    """Of the payload from which `call_ids` gives the calls that a run may be waiting for."""
    is_flow = presets.plain_name(session.program) == "flow"
    return records.OPEN if is_flow else records.reply_name(session.vars.get("steps", 0))


def call_ids(reply: bytes, run: int) -> list[str]:
    with suppress(KeyError, TypeError, ValueError):
        record = records.decode(reply)
        if "ids" in record:
            return list(record["ids"])
        return [f"{records.reply_id(record, run)}-{index}" for index in range(len(record["tool_calls"]))]
    return []
