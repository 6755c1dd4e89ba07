"""The runtime, which connects the runs of this process to a daemon and a payload store."""

import asyncio
import atexit
import logging
import os
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, Self, Unpack, overload

from agentgpu import _keys, _urls
from agentgpu._daemon.cluster import Cluster
from agentgpu._daemon.discovery import Daemon, default_daemon, folder_path, state_folder_of
from agentgpu._flows import inbox
from agentgpu._flows.calls import here
from agentgpu._link.feed import Feed
from agentgpu._runs import approval_answers, limit_sessions, listing, opening, retries, unopened
from agentgpu._runs.control import Control, Orphan
from agentgpu._runs.executor import Executor
from agentgpu._runs.listing import RunFilter
from agentgpu._runs.plan import Plan, checked_limits, living_plans
from agentgpu._runs.retention import Retention, checked_ms
from agentgpu._runs.scope import Scope
from agentgpu._runs.service import Service
from agentgpu._runs.start import Start
from agentgpu._runs.turns import Turn
from agentgpu._spend import current_invocation
from agentgpu._storage import migration, records
from agentgpu._storage.memory_runs import MemoryRuns
from agentgpu._storage.run_table import no_table
from agentgpu._units import NO_LIMIT, milliseconds
from agentgpu._watch import snapshot
from agentgpu._watch.watcher import Watcher
from agentgpu.errors import InvalidError, RunError
from agentgpu.limits import Balance, Budget, Limits, Rate
from agentgpu.result import Result
from agentgpu.run import Run, _Execution
from agentgpu.run_info import RunInfo
from agentgpu.steps import Approval, Step
from agentgpu.store import MemoryStore, Store
from agentgpu.stored_run import StoredRun

_log = logging.getLogger("agentgpu")
_CLOSING_S = 5.0
_OWN_STORE_NOTICE = (
    "A runtime here has kept its payloads in a store of its own, so a backup would lack them.\n"
)


class _Served(Protocol):
    """An `Agent`, a `Flow`, or an adapter's agent."""

    @property
    def _plan(self) -> Plan: ...
    @property
    def _runtime(self) -> "Runtime | None": ...


@dataclass(frozen=True, slots=True)
class Stranded:
    """An unfinished run or turn whose process has gone, and that no agent of this process can recover."""

    key: str
    """The key of the run or chat."""
    agent: str
    """The name under which its agent was recorded."""
    budget: str | None
    """The name of that agent's shared budget, if any. One that was given to the run alone is not shown."""


class Runtime:
    """The daemon and the payload store that agents use.

    If it finds no daemon, it starts a private one that ends with the program. A runtime that is no longer
    referenced closes itself once its runs have ended.

    Args:
        folder: A state folder. With one, runs survive a crash, and other processes that name the same folder
            can reach them. Or the URL of a cluster's database, `postgresql://…`. Then runs also survive the
            loss of this machine, and processes on any machine can reach them.
        socket: The socket of a running daemon. The default is `$AGENTGPU_SOCKET`. Without that or a folder,
            it joins the cluster at `$AGENTGPU_CLUSTER`, if that is set.
        store: A payload store to use in place of the daemon's own.
        retention: While this runtime is open, the runs of any process are forgotten once they ended this many
            seconds ago. By default they are kept.
        namespace: With a URL, whose runs it shares. The default is `$AGENTGPU_NAMESPACE`, or "default".
        advertise: With a URL, the `HOST:PORT` at which other machines reach this one. The default is
            `$AGENTGPU_ADVERTISE`, or the address that reaches the database and any port.
        never_lead: With a URL, whether this machine only relays, and opens no port. The default is
            `$AGENTGPU_NEVER_LEAD`.
        lease: With a URL, the seconds after this machine's death until another takes the lead. The default is
            `$AGENTGPU_LEASE_MS`, or 5 seconds.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        socket: str | os.PathLike[str] | None = None,
        store: Store | None = None,
        retention: float | None = None,
        namespace: str | None = None,
        advertise: str | None = None,
        never_lead: bool | None = None,
        lease: float | None = None,
        _daemon: Daemon | None = None,
    ) -> None:
        if store is not None and not isinstance(store, Store):
            raise InvalidError(
                f"a store has `blocks` and the methods of agentgpu.Store, unlike {store!r:.80}"
            )
        if store is not None and retention is not None:
            raise no_table("retention")
        cluster = None
        if (url := _urls.cluster_url(folder)) is not None:
            if socket:
                raise InvalidError("a runtime takes a cluster's URL or a daemon's `socket`, but not both")
            folder, cluster = None, Cluster.of(url, namespace, advertise, never_lead, lease)
        elif any(option is not None for option in (namespace, advertise, never_lead, lease)):
            if folder is None and not (socket or os.environ.get("AGENTGPU_SOCKET")):
                cluster = Cluster.from_environment(namespace, advertise, never_lead, lease)
            if cluster is None:
                raise InvalidError("`namespace`, `advertise`, `never_lead` and `lease` need a cluster's URL")
        self._executor = _set_up(folder, socket, cluster, store, checked_ms(retention), _daemon)
        self._reported: set[str] = set()
        weakref.finalize(self, _close_dropped, self._executor).atexit = False
        _open.add(self._executor)

    @property
    def socket(self) -> str:
        """The path of the daemon's socket."""
        return self._executor.daemon.socket

    @property
    def store(self) -> Store:
        """The payload store that holds the runs' messages and results."""
        return self._executor.store

    def get(self, key: str) -> StoredRun | None:
        """Returns a run or a chat of any process, with its messages so far. None if no run has that key."""
        return snapshot.stored_run(key, self._executor.looker, self._control, self)

    async def aget(self, key: str) -> StoredRun | None:
        """The same as `get`, for asyncio."""
        return await asyncio.to_thread(self.get, key)

    def watch(
        self, key: str, *, after: int = 0, deltas: bool = False, wait: float | None = 10
    ) -> Generator[tuple[int, Step | Result]]:
        """Yields the steps of a run or a chat in any process, each with a number, until it is over.

        Its messages and results are numbered from 1, the same in every process. An `Approval`, a `TextDelta`
        or a `Retry` is not stored, and comes with the number of the step before it.

        Args:
            key: The key of the run or chat.
            after: The last number that the reader has had.
            deltas: Whether to yield the text that the model is writing, if the run has `deltas` too.
            wait: The seconds to wait for a run that has not begun, before `RunError`. None has no limit.
        """
        watcher = self._watcher(key, after, deltas, wait)
        return self._executor.watches.watch(watcher, self._executor.would_block)

    def awatch(
        self, key: str, *, after: int = 0, deltas: bool = False, wait: float | None = 10
    ) -> AsyncGenerator[tuple[int, Step | Result]]:
        """The same as `watch`, for asyncio."""
        return self._executor.watches.awatch(self._watcher(key, after, deltas, wait))

    def approvals(self, key: str | None = None) -> list[Approval]:
        """Lists the tool calls that wait for approval, in any process. A key selects one run's."""
        found = self._control.approvals() if key is None else self._control.approvals_of(key)
        return [Approval(one["id"], one["key"], one["tool"], one["arguments"], self) for one in found]

    def approve(
        self, approval_id: str, *, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> bool:
        """Approves a tool call by its id, as `Approval.approve` does. Returns False if it is not waiting."""
        return approval_answers.approve(self._control, approval_id, arguments, by)

    def deny(self, approval_id: str, reason: str = "", *, by: str | None = None) -> bool:
        """Denies a tool call by its id, as `Approval.deny` does. Returns False if it is not waiting."""
        return approval_answers.deny(self._control, approval_id, reason, by)

    def send(self, key: str, text: str) -> bool:
        """Adds a user's message to a run or a chat. Returns False if no run or open chat has that key."""
        return self._control.send(key, text)

    def signal(self, key: str, name: str, value: Any = None, *, id: str | None = None) -> bool:
        """Sends a signal to a flow in any process. Returns False if no flow with that key is under way.

        Args:
            key: The key of the flow's run.
            name: The name that its `receive` waits for.
            value: Any value that has a JSON form.
            id: Of several signals with one id, the flow gets only the first.
        """
        if (place := here()) is not None and place.inside is None:
            raise InvalidError("a flow would send this again each time it is replayed; use agentgpu.signal")
        data = inbox.encode(name, value, id, self._executor.clock.date_ms())
        for feed in self._starting(key):
            if not feed.may_block():
                raise RunError(f"the flow {key!r} is still starting on this event loop; use `asignal`")
            feed.wait(partial(getattr, feed, "is_attached"))
        return self._control.deliver(key, data, is_signal=True)

    async def asignal(self, key: str, name: str, value: Any = None, *, id: str | None = None) -> bool:
        """The same as `signal`, for asyncio."""
        return await asyncio.to_thread(self.signal, key, name, value, id=id)

    def cancel(self, key: str) -> bool:
        """Cancels a run or a turn in any process. Returns False if none with that key is under way."""
        return self._control.cancel(key)

    def runs(self, **selected: Unpack[RunFilter]) -> Iterator[RunInfo]:
        """Lists the runs and the turns of chats, of any process, newest first. It reads a page at a time."""
        return chain.from_iterable(listing.pages(self._control, selected))

    def aruns(self, **selected: Unpack[RunFilter]) -> AsyncIterator[RunInfo]:
        """The same as `runs`, for `async for`."""
        return listing.each_async(listing.pages(self._control, selected))

    @overload
    def forget(self, key: str) -> bool: ...
    @overload
    def forget(self, *, labels: Mapping[str, str]) -> int: ...
    def forget(self, key: str | None = None, *, labels: Mapping[str, str] | None = None) -> int:
        """Deletes a run or a chat with its messages, so that its key can be used again.

        The run must have ended, or its process must have gone. Returns False if no run has that key.

        With `labels` in place of a key, it deletes each run that has all of them, and each chat with a turn
        that has, and returns how many those were.
        """
        return self._executor.forgetter().forget_given(key, labels)

    async def aforget(self, key: str | None = None, *, labels: Mapping[str, str] | None = None) -> int:
        """The same as `forget`, for asyncio."""
        return await asyncio.to_thread(self._executor.forgetter().forget_given, key, labels)

    def stranded(self) -> list[Stranded]:
        """Lists the unfinished runs that no agent of this process can recover.

        This happens when an agent's name or shared budget has changed since the run began.
        """
        self._executor.drop_dead_links()
        return [
            Stranded(one.key, one.begun["agent"], _keys.budget_name(one.begun.get("budget")))
            for one in _stranded(self._control.orphans())
        ]

    def balance(self, budget: Budget) -> Balance:
        """Returns how much of a shared budget is spent, reserved and free."""
        if not isinstance(budget, Budget):
            raise InvalidError(f"balance takes a Budget, not {type(budget).__name__}")
        return self._control.carry_out(limit_sessions.balance(budget, self._executor.clock))

    def resize(self, limit: Budget | Rate, size: float | None = None) -> None:
        """Sets a budget's total, or a rate's `per_minute`, for all processes. What was spent stays spent.

        Without a `size`, it sets the sizes that `limit` itself has.
        """
        sizes = _checked_limit("resize", limit)._sizes(size)
        self._control.carry_out(limit_sessions.resize(limit, sizes, self._executor.clock))

    async def aresize(self, limit: Budget | Rate, size: float | None = None) -> None:
        """The same as `resize`, for asyncio."""
        await asyncio.to_thread(self.resize, limit, size)

    def drop(self, limit: Budget | Rate) -> bool:
        """Deletes a budget, with what it has spent, or a rate. Returns False if the daemon didn't have it.

        A run that uses it later starts it anew.
        """
        return self._control.carry_out(limit_sessions.drop(_checked_limit("drop", limit)))

    async def adrop(self, limit: Budget | Rate) -> bool:
        """The same as `drop`, for asyncio."""
        return await asyncio.to_thread(self.drop, limit)

    def serve(self, agents: Iterable[_Served], drain: float = 30) -> Service:
        """Returns a context manager, for `with` or `async with`, in which this process serves the agents.

        It keeps taking over their runs and chat turns that need a process, and unloads those that only wait.
        When the block ends it starts no new call, and lets running calls finish for up to `drain` seconds.
        Unfinished runs are left to another process, and whoever waits for one gets `HandedOverError`.
        """
        served = list(agents) if isinstance(agents, Iterable) else []
        if not served or not all(isinstance(getattr(one, "_plan", None), Plan) for one in served):
            raise InvalidError(f"serve takes a list of one or more agents or flows, not {agents!r:.80}")
        if other := next((one for one in served if (one._runtime or _default) is not self), None):
            raise InvalidError(f"the agent {other._plan.name!r} has another runtime; give it this one")
        return Service(self, self._executor, [one._plan for one in served], _seconds(drain))

    def close(self, drain: float = _CLOSING_S) -> None:
        """Closes the runtime. The end of a `with` block does the same.

        Running tools get up to `drain` seconds to finish. Runs that are under way then raise `ClosedError`. A
        state folder or a cluster keeps them for `serve` or `Agent.recover`.
        """
        _close(self._executor, _seconds(drain))

    async def aclose(self, drain: float = _CLOSING_S) -> None:
        """The same as `close`, for asyncio. Only this form can wait for tools on the caller's event loop."""
        draining = self._executor.begin_to_close(_seconds(drain))
        try:
            await draining.until_done()
        finally:
            await asyncio.to_thread(_close, self._executor, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def _control(self) -> Control:
        return self._executor.control

    def _run(self, plan: Plan, key: str | None, start: Start, blocking: bool, is_watched: bool) -> Run:
        begin = partial(opening.start_without_key if key is None else opening.run_once, start=start)
        scope = self._executor.start(
            self, plan, key or _keys.new_run(), begin, blocking=blocking, start=start, is_watched=is_watched
        )
        return Run(_Execution(self._executor, scope))

    def _starting(self, key: str) -> list[Feed]:
        """Of the runs here that `start` has returned, and that may have no session yet."""
        scopes = (entry.scope for entry in self._executor.queues.entries_of(key) if entry.first is not None)
        return [scope.feed for scope in scopes if not (scope.feed.is_attached or scope.is_found)]

    def _watcher(self, key: str, after: int, deltas: bool, wait: float | None) -> Watcher:
        return Watcher(_keys.of_kept_run(key), after, deltas, wait, self)

    def _is_chat(self, key: str) -> bool:
        if (start := self._control.store.read(_keys.of_kept_run(key), records.START)) is None:
            raise RunError(f"there is no run with the key {key!r}")
        return bool(records.decode(start)["chat"])

    def _retry(self, plan: Plan, key: str, limits: Limits | None, is_chat: bool, blocking: bool) -> Run:
        executor, changes = self._executor, {}
        if limits is not None:
            plan, changes = plan.declaring(checked_limits(limits)), limits._changes()

        async def begin(scope: Scope) -> None:
            if is_chat:
                await Turn(scope, executor.recent_chats).retry(changes)
            else:
                await retries.retry_run(scope, changes)

        scope = executor.start(self, plan, key, begin, blocking=blocking, is_turn=is_chat)
        return Run(_Execution(executor, scope))

    def _recover(self, plan: Plan, keys: Collection[str]) -> list[Run]:
        executor = self._executor
        executor.drop_dead_links()
        orphans = [one for one in self._control.orphans() if one.key not in executor.queues]
        if keys:
            wanted = set(keys)
            orphans = [replace(one, is_ambiguous=False) for one in orphans if one.key in wanted]
        for one in _stranded(orphans):
            if one.key not in self._reported:
                self._reported.add(one.key)
                _log.warning(
                    "the run %r is stranded: %s; see Runtime.stranded()", one.key, _why_stranded(one)
                )
        known = {one.key for one in orphans}
        orphans += [
            one for one in unopened.find(self._control, plan, keys, executor.queues) if one.key not in known
        ]
        scopes = (
            executor.start(
                self, plan, one.key, partial(self._go_on, one), blocking=False, is_turn=one.is_chat
            )
            for one in orphans
            if one.fits(plan)
        )
        return [Run(_Execution(executor, scope)) for scope in scopes]

    async def _go_on(self, orphan: Orphan, scope: Scope) -> None:
        scope.is_kept = not _keys.is_made_up(orphan.key)  # Nobody can speak to a chat that had no key.
        if not orphan.has_session and await unopened.take(scope, orphan, self._executor.recent_chats):
            return
        if orphan.is_chat:
            await Turn(scope, self._executor.recent_chats).resume({}, waits=False)
        else:
            await opening.run_once(scope, None)


def _set_up(
    folder: str | os.PathLike[str] | None,
    socket: str | os.PathLike[str] | None,
    cluster: Cluster | None,
    store: Store | None,
    retention_ms: int | None,
    shared_daemon: Daemon | None,
) -> Executor:
    path = None if folder is None else folder_path(folder)
    with ExitStack() as undo, ExitStack() as locks:
        # Before the daemon starts, so that nothing changes under a process of an earlier release.
        old = locks.enter_context(
            migration.locked(path / migration.FILE_NAME if path and store is None else None)
        )
        daemon = shared_daemon or undo.enter_context(Daemon(socket, path, cluster=cluster))
        is_durable = daemon.connect(state_folder_of) is not None
        is_in_memory = store is None and daemon.is_private and not is_durable
        if is_in_memory:
            store = MemoryStore()
        elif store is None and path is None:
            old = locks.enter_context(migration.locked(migration.home_store(daemon.socket)))
        elif store is not None and path is not None:
            (path / "own-store").write_text(_OWN_STORE_NOTICE)
        executor = Executor(daemon, store)
        undo.callback(executor.client.close)
        if is_in_memory:
            executor.run_table.memory = MemoryRuns()
        elif is_durable:
            executor.run_table.keyless_row_ms = NO_LIMIT
        if old is not None:
            (old.move_to if is_durable else old.copy_to)(executor.client)
        if retention_ms is not None:
            executor.retention = Retention(
                retention_ms, executor.client, executor.run_table, executor.forgetter()
            )
        undo.pop_all()
    return executor


def _checked_limit(method: str, limit: Budget | Rate) -> Budget | Rate:
    if not isinstance(limit, Budget | Rate):
        raise InvalidError(f"{method} takes a Budget or a Rate, not {type(limit).__name__}")
    return limit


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
    return [one for one in orphans if not any(one.fits(plan) for plan in plans.get(one.begun["agent"], ()))]


_open: set[Executor] = set()


def _seconds(drain: float) -> float:
    return milliseconds("drain", drain) / 1000


def _close(executor: Executor, drain_s: float = _CLOSING_S) -> None:
    call = current_invocation.get()
    if call is not None and not call.has_returned:  # A tool that closes the runtime would wait for itself.
        drain_s = 0
    try:
        executor.begin_to_close(drain_s).wait()
    finally:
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
    """Returns the runtime that agents use if they were not given one."""
    global _default  # noqa: PLW0603
    if _default is None or _default._executor.is_closed:
        with _default_locks.setdefault(os.getpid(), threading.Lock()):
            if _default is None or _default._executor.is_closed:
                _default = Runtime(_daemon=default_daemon())
    return _default
