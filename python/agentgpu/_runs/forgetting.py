"""Erases runs, with their sessions, tool calls, sub-agents and rows.

A key is *held* meanwhile: this process owns its session, or a lock in its place. So no run or turn goes on
under it. Many keys are held at once, and share the daemon's commits.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeAlias

from agentgpu import _keys
from agentgpu._native import Decision
from agentgpu._runs import charges, claims, sessions
from agentgpu._runs.control import Control, call_ids
from agentgpu._runs.plan import checked_labels
from agentgpu._storage import records, requests, transcripts
from agentgpu._storage.daemon_store import BlockingClient
from agentgpu._storage.flow_log import FlowLog
from agentgpu._storage.records import Record
from agentgpu._storage.run_rows import Filter
from agentgpu._storage.run_table import RunTable
from agentgpu._units import NO_LIMIT
from agentgpu.client import Client
from agentgpu.errors import InvalidError, RunError, StoreError

Select: TypeAlias = Callable[[list[str]], list[str]]
"""Picks those of the held keys that are still to be forgotten. Any may have been used again meanwhile."""

_HELD_MAX = 128
_ENDING_PATIENCE_S = 5.0  # For a process to store the end of a run that has just been cancelled.
_LOCK_LOOK_S = 0.005
_OPEN_LOCK = partial(Client.open, keep=True, child=True)
_TAKE_OVER = partial(Client.resume, if_ownerless=True)


class Forgetter:
    def __init__(
        self,
        control: Control,
        client: BlockingClient,
        table: RunTable,
        on_erased: Callable[[list[str]], None],
    ) -> None:
        self._control = control
        self._client = client
        self._table = table
        self._on_erased = on_erased

    def forget_given(self, key: str | None, labels: Mapping[str, str] | None) -> int:
        """Takes what a user has passed."""
        if key is not None and labels is None:
            return self._forget(key)
        if key is not None or labels is None:
            raise InvalidError("forget takes either a key or `labels`")
        if not (checked := checked_labels(labels)):
            raise InvalidError("forget needs at least one label, since no labels would select every run")
        self._table.require("forgetting by label")
        return self._forget_labelled(checked)

    def _forget(self, key: str) -> bool:
        if _keys.is_limit(key) or not self._is_known(key, self._control.inspect(key)):
            return False
        with self._holding(key) as (held, is_lock):
            is_there = not is_lock or self._is_stored(key)  # Another `forget` may have come first.
            self._erase({key: held} if is_there else {})
        self._purge()
        return is_there

    def _forget_labelled(self, labels: Mapping[str, str]) -> int:
        def select(keys: list[str]) -> list[str]:
            return [
                row.key
                for row in self._table.newest_of_each([Filter(key, labels=labels) for key in keys])
                if row is not None
            ]

        self._close_left_locks()
        forgotten, busy = 0, set[str]()
        for page in self._table.pages(Filter(labels=labels), NO_LIMIT):
            forgotten += self.forget_each([*{row.key for row in page} - busy], select, busy)
        if busy:
            raise RunError(
                f"processes are carrying out {len(busy)} of these runs, such as {min(busy)!r}; cancel them "
                f"first. The other {forgotten} have been forgotten"
            )
        return forgotten

    def forget_each(self, keys: list[str], select: Select, busy: set[str]) -> int:
        """Adds the keys of runs that have a process to `busy`, and returns how many others it has erased."""
        forgotten = 0
        for first in range(0, len(keys), _HELD_MAX):
            batch = keys[first : first + _HELD_MAX]
            opened = self._client.ask_each(_OPEN_LOCK, [(key, sessions.LOCK_PROGRAM) for key in batch])
            held = {key: one.run for key, one in zip(batch, opened, strict=True) if one.status == "applied"}
            try:
                forgotten += self._erase({key: held[key] for key in select([*held])})
            finally:
                self._client.ask_each(Client.close, [*held.items()])
            # Whoever waits for a key holds no other, so that nobody waits in a circle.
            for key in select([key for key in batch if key not in held]):
                try:
                    with self._holding(key) as (run, _):
                        forgotten += self._erase(dict.fromkeys(select([key]), run))
                except RunError:
                    busy.add(key)
            self._purge()
        return forgotten

    def _is_known(self, key: str, seen: Decision) -> bool:
        if seen.inspection is None:
            return self._is_stored(key)
        # After a salvage, a run's session may have outlived its payloads.
        is_ours = seen.inspection.program.startswith(("tool_loop@", "flow@")) or sessions.is_lock(seen)
        return is_ours or self._control.store.read(key, records.START) is not None

    def _is_stored(self, key: str) -> bool:
        if self._control.store.read_all(key):
            return True
        return not _keys.is_sub_agent(key) and self._table.newest_of_each([Filter(key)]) != [None]

    @contextmanager
    def _holding(self, key: str) -> Iterator[tuple[int, bool]]:
        """Gives the number of the session that holds the key, and whether that is a lock. Then closes it."""
        with ExitStack() as stack:
            is_alone, deadline = False, time.monotonic() + _ENDING_PATIENCE_S
            while True:
                seen = self._control.inspect(key)
                is_lock = seen.inspection is None or sessions.is_lock(seen)
                if seen.inspection is None:
                    held = self._client.ask(_OPEN_LOCK, key, sessions.LOCK_PROGRAM)
                elif not is_lock and not is_alone:
                    # Another `forget` that owns the run's session would look like the run's process.
                    stack.enter_context(self._holding(_keys.forgetting(key)))
                    is_alone = True
                    continue
                elif not seen.inspection.owned:
                    held = self._client.ask(_TAKE_OVER, key, seen.run)
                elif is_lock or (seen.final and time.monotonic() < deadline):
                    time.sleep(_LOCK_LOOK_S)
                    continue
                else:
                    raise RunError(f"a process is carrying out the run {key!r}; cancel it first")
                if held.status == "applied":
                    stack.callback(self._client.ask, Client.close, key, held.run)
                    break
                if held.status == "refused" and seen.inspection is None:
                    break  # In a full table no run can start either.
            yield held.run, is_lock

    def _erase(self, held: dict[str, int]) -> int:
        if not held:
            return 0
        control, calls, refunds, claimants = self._control, [], [], [*held]
        for key, run in held.items():
            stored = control.store.read_all(key)
            entries = _entries_under_way(key, stored)
            for account, charge in charges.of_entries(key, entries):
                control.charge(account, charge)
            refunds += [(_keys.claim(key), "refund", None, claim) for claim in claims.named_by(entries)]
            steps = sum(name.startswith("reply ") for name in stored)
            # The last may have come too late for the run.
            for data in filter(None, (stored.get(records.reply_name(step)) for step in (steps - 1, steps))):
                calls += call_ids(data, run)
            for call in _steps_with_sessions(key, stored):
                calls.append(call["id"])
                claimants.append(_keys.tool_call(call["id"]))
                if "metered" in call:
                    refunds.append((_keys.claim(claimants[-1]), "refund", None, 0))
        self._client.ask_each(Client.event, refunds)
        self._client.ask_each(
            Client.close, [*zip([*map(_keys.claim, claimants), *map(_keys.tool_call, calls)])]
        )
        sub_agents = [*map(_keys.sub_agent, calls)]
        for key, seen in zip(sub_agents, control.inspect_all(sub_agents), strict=True):
            if self._is_known(key, seen):
                with suppress(RunError), self._holding(key) as (run, _):
                    self._erase({key: run})
        keys = [*map(_keys.tool_call, calls), *held]
        if not self._table.is_in_daemon:
            control.store.write((), keys, ())
        self._client.carry_out([(requests.FORGET, key, "", b"", 0) for key in keys])  # At least receipts.
        if self._table.memory is not None:
            for key in held:
                self._table.memory.forget(key)
        self._on_erased([*held])
        return len(held)

    def _purge(self) -> None:
        """Only once the sessions are gone. Their keys may be in use again."""
        self._client.carry_out([(requests.PURGE, _keys.nothing(), "", b"", 0)])

    def _close_left_locks(self) -> None:
        """Those of a process that was killed, whose keys may have no row left to be found by."""
        left = [
            (one.key, one.run)
            for one in self._control.sessions(ownerless=True)
            if one.program == sessions.LOCK_PROGRAM and not _keys.is_limit(one.key)
        ]
        taken = zip(left, self._client.ask_each(_TAKE_OVER, left), strict=True)
        self._client.ask_each(Client.close, [lock for lock, answer in taken if answer.status == "applied"])
        if left:
            self._purge()


def _entries_under_way(key: str, stored: dict[str, bytes]) -> dict[str, Record]:
    """Those of a run or turn that has ended were all charged. A damaged run can still be forgotten."""
    if any(name.startswith(records.ENTRY) for name in stored):
        with suppress(StoreError, KeyError, TypeError, ValueError):
            transcript = transcripts.load(key, dict(stored))
            if transcript.is_under_way:
                return transcript.take_entries()
    return {}


def _steps_with_sessions(key: str, stored: dict[str, bytes]) -> list[Record]:
    if records.step_name(1) in stored:
        with suppress(StoreError, KeyError, TypeError, ValueError):
            log = transcripts.load(key, dict(stored))
            if isinstance(log, FlowLog) and log.is_under_way:
                log.add_stored_steps()
                return [*log.open.values(), *log.maybe_unclosed()]
    return []
