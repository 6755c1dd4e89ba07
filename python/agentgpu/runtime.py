"""A daemon with its payloads, and the runs that this process carries out with them."""

import asyncio
import atexit
import logging
import os
import threading
import weakref
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from agentgpu import _keys
from agentgpu._daemon.discovery import Daemon, default_daemon, folder_path, state_folder_of
from agentgpu._runs import opening, verdicts
from agentgpu._runs.control import Control, Orphan
from agentgpu._runs.executor import Executor
from agentgpu._runs.opening import Start
from agentgpu._runs.plan import Plan, living_plans
from agentgpu._runs.scope import Scope
from agentgpu._runs.turns import Turn
from agentgpu._storage import migration
from agentgpu._units import cost_of
from agentgpu.errors import InvalidError
from agentgpu.limits import Balance, Budget
from agentgpu.run import Run, _Execution
from agentgpu.steps import Approval
from agentgpu.store import MemoryStore, Store

_log = logging.getLogger("agentgpu")
_OWN_STORE_NOTICE = (
    "A runtime here has kept its payloads in a store of its own, so a backup would lack them.\n"
)


@dataclass(frozen=True, slots=True)
class Stranded:
    """A run or a turn that has no process, and that no agent of this process could take."""

    key: str
    agent: str
    budget: str | None
    """The name of its shared budget."""


class Runtime:
    """Uses the daemon at `socket` or $AGENTGPU_SOCKET, and otherwise starts one that ends with the program.

    With a `folder`, runs outlast a crash, and other processes that name the folder can reach them.
    One that is dropped closes itself once its runs have ended.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        socket: str | os.PathLike[str] | None = None,
        store: Store | None = None,
        _daemon: Daemon | None = None,
    ) -> None:
        if store is not None and not isinstance(store, Store):
            raise InvalidError(
                f"a store has `blocks` and the methods of agentgpu.Store, unlike {store!r:.80}"
            )
        self._executor = _set_up(folder, socket, store, _daemon)
        self._reported: set[str] = set()
        weakref.finalize(self, _close_dropped, self._executor).atexit = False
        _open.add(self._executor)

    @property
    def socket(self) -> str:
        return self._executor.daemon.socket

    @property
    def store(self) -> Store:
        return self._executor.store

    def approvals(self, key: str | None = None) -> list[Approval]:
        """The tool calls that wait for an answer, in any process: those of one run, or all."""
        found = self._control.approvals() if key is None else self._control.approvals_of(key)
        return [Approval(one["id"], one["key"], one["tool"], one["arguments"], self) for one in found]

    def approve(
        self, approval_id: str, *, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> bool:
        """False if no such call is waiting. See `Approval.approve`."""
        return verdicts.approve(self._control, approval_id, arguments, by)

    def deny(self, approval_id: str, reason: str = "", *, by: str | None = None) -> bool:
        return verdicts.deny(self._control, approval_id, reason, by)

    def send(self, key: str, text: str) -> bool:
        """Adds a user's message to a run or a chat. False if none with that key is under way or open."""
        return self._control.send(key, text)

    def cancel(self, key: str) -> bool:
        """False if no run or turn with that key is under way."""
        return self._control.tell(key, "cancel")

    def forget(self, key: str) -> bool:
        """Drops a run that has ended or has no process, and frees its key. False if there is none."""
        self._executor.drop_dead_links()
        self._executor.recent_chats.take(key)
        return self._control.forget(key)

    def stranded(self) -> list[Stranded]:
        """What `Agent.recover` leaves to nobody, as after a change of an agent's name or budget."""
        self._executor.drop_dead_links()
        return [
            Stranded(one.key, one.begun["agent"], _keys.budget_name(one.begun.get("budget")))
            for one in _stranded(list(self._control.orphans()))
        ]

    def balance(self, budget: Budget) -> Balance:
        units = self._control.spent_and_held(budget._key)
        amounts = (*units, max(budget._vars["total"] - sum(units), 0))
        return Balance(*(map(cost_of, amounts) if budget.tokens is None else amounts))

    def close(self) -> None:
        """Runs that are under way raise ClosedError. A durable daemon keeps them for `Agent.recover`."""
        _close(self._executor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _control(self) -> Control:
        return self._executor.control

    def _run(self, plan: Plan, key: str | None, start: Start, blocking: bool, is_watched: bool) -> Run:
        begin = partial(opening.start_without_key if key is None else opening.run_once, start=start)
        scope = self._executor.start(
            self, plan, key or _keys.new_run(), begin, blocking=blocking, start=start, is_watched=is_watched
        )
        return Run(_Execution(self._executor, scope))

    def _recover(self, plan: Plan, keys: Collection[str]) -> list[Run]:
        executor = self._executor
        executor.drop_dead_links()
        orphans = [one for one in self._control.orphans() if not executor.is_carrying_out(one.key)]
        if keys:
            wanted = set(keys)
            orphans = [replace(one, is_ambiguous=False) for one in orphans if one.key in wanted]
        for one in _stranded(orphans):
            if one.key not in self._reported:
                self._reported.add(one.key)
                _log.warning(
                    "the run %r is stranded: %s; see Runtime.stranded()", one.key, _why_stranded(one)
                )
        scopes = (
            executor.start(
                self, plan, one.key, partial(self._go_on, one), blocking=False, is_turn=one.is_chat
            )
            for one in orphans
            if _may_take(plan, one)
        )
        return [Run(_Execution(executor, scope)) for scope in scopes]

    async def _go_on(self, orphan: Orphan, scope: Scope) -> None:
        scope.is_kept = not _keys.is_made_up(orphan.key)  # Nobody can speak to a chat that had no key.
        if orphan.is_chat:
            await Turn(scope, self._executor.recent_chats).resume({}, waits=False)
        else:
            await opening.run_once(scope, None)


def _set_up(
    folder: str | os.PathLike[str] | None,
    socket: str | os.PathLike[str] | None,
    store: Store | None,
    shared_daemon: Daemon | None,
) -> Executor:
    path = None if folder is None else folder_path(folder)
    with ExitStack() as undo, ExitStack() as locks:
        # Before the daemon starts, so that nothing changes under a process of an earlier release.
        old = locks.enter_context(
            migration.locked(path / migration.FILE_NAME if path and store is None else None)
        )
        daemon = shared_daemon or undo.enter_context(Daemon(socket, path))
        is_durable = daemon.connect(state_folder_of) is not None
        if store is None and daemon.is_private and not is_durable:
            store = MemoryStore()
        elif store is None and path is None:
            old = locks.enter_context(migration.locked(migration.home_store(daemon.socket)))
        elif store is not None and path is not None:
            (path / "own-store").write_text(_OWN_STORE_NOTICE)
        executor = Executor(daemon, store)
        undo.callback(executor.client.close)
        if old is not None:
            (old.move_to if is_durable else old.copy_to)(executor.client)
        undo.pop_all()
    return executor


def _may_take(plan: Plan, orphan: Orphan) -> bool:
    if orphan.is_ambiguous or not plan.may_take(orphan.begun, orphan.reserve):
        return False
    try:
        plan.as_begun(orphan.begun)
    except InvalidError:  # A deploy has changed the context's type.
        return False
    return True


def _why_stranded(orphan: Orphan) -> str:
    if orphan.is_ambiguous:
        return "an earlier release didn't store which shared budget it uses, so pass its key to recover()"
    budget = _keys.budget_name(orphan.begun.get("budget"))
    context = ", and takes its context" if "context" in orphan.begun else ""
    return f"no agent here has its name, {orphan.begun['agent']!r}, and its budget, {budget!r}{context}"


def _stranded(orphans: list[Orphan]) -> list[Orphan]:
    plans: dict[str, list[Plan]] = {}
    for plan in living_plans() if orphans else ():
        plans.setdefault(plan.name, []).append(plan)
    return [
        one for one in orphans if not any(_may_take(plan, one) for plan in plans.get(one.begun["agent"], ()))
    ]


_open: set[Executor] = set()


def _close(executor: Executor) -> None:
    executor.close()
    _open.discard(executor)


def _close_dropped(executor: Executor) -> None:
    """The collector may call this under any lock, so another thread does the work."""
    if executor.is_closed:
        return
    closer = threading.Thread(target=_close, args=[executor], name="agentgpu-closer", daemon=True)
    with suppress(RuntimeError):  # Then the end of the program closes it.
        closer.start()
        if asyncio._get_running_loop() is None:
            closer.join(1)


@atexit.register
def _close_all() -> None:
    for executor in list(_open):
        _close(executor)


_default: Runtime | None = None
_default_locks: dict[int, threading.Lock] = {}


def default_runtime() -> Runtime:
    """The runtime of agents that were given none."""
    global _default  # noqa: PLW0603
    if _default is None or _default._executor.is_closed:
        with _default_locks.setdefault(os.getpid(), threading.Lock()):
            if _default is None or _default._executor.is_closed:
                _default = Runtime(_daemon=default_daemon())
    return _default
