"""A daemon and a payload store, and the runs that this process carries out with them."""

import asyncio
import atexit
import contextvars
import hashlib
import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from agentgpu import _keys
from agentgpu._control import Control
from agentgpu._daemon import Daemon, default_daemon, preset
from agentgpu._link import UNWIND_S, Link
from agentgpu._loop import AgentLoop
from agentgpu._native import Connection
from agentgpu._opening import Opening, Start
from agentgpu._plan import Plan
from agentgpu._threads import Threads
from agentgpu._units import cost_of
from agentgpu.errors import ClosedError, InvalidError, StoreError
from agentgpu.limits import Balance, Budget
from agentgpu.run import Run
from agentgpu.steps import Approval
from agentgpu.store import MemoryStore, SqliteStore, Store

_PRESETS = ("tool_loop", "tool_call", "budget")
_THREADS_MAX = 1024
_WRITERS_MAX = 8


class Runtime:
    """Uses the daemon at `socket` or $AGENTGPU_SOCKET, and otherwise starts one that ends with the program.

    With a `folder`, runs outlast a crash, and other processes that name the folder can reach them.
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
        self._daemon = _daemon or Daemon(socket, folder)
        self.socket = self._daemon.socket
        try:
            self._load_presets()
            needs_file = store is None and (folder is not None or not self._daemon.is_private)
            self._own_store = SqliteStore(self._store_path(folder)) if needs_file else None
        except BaseException:
            if _daemon is None:
                self._daemon.close()
            raise
        self.store: Store = store if store is not None else self._own_store or MemoryStore()
        self._own_control = Control(self._daemon, self.store)
        self._threads = Threads(_THREADS_MAX)
        self._writers = Threads(_WRITERS_MAX)
        self._lock = threading.RLock()
        self._links: dict[asyncio.AbstractEventLoop, Link] = {}
        self._runs: dict[str, tuple[Run, Start | None]] = {}
        self._background: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._process = os.getpid()
        self._has_failed_link = self._is_closed = False
        atexit.register(self.close)

    def approvals(self, key: str | None = None) -> list[Approval]:
        """The tool calls that wait for an answer, in any process: those of one run, or all."""
        records = (one for one in self._control.approvals() if key is None or one["key"] == key)
        return [Approval(one["id"], one["key"], one["tool"], one["arguments"], self) for one in records]

    def approve(self, approval_id: str) -> bool:
        """False if no such call is waiting."""
        return self._control.tell(_keys.tool_call(approval_id), "approve")

    def deny(self, approval_id: str, reason: str = "") -> bool:
        return self._control.deny(approval_id, reason)

    def send(self, key: str, text: str) -> bool:
        """Adds a user's message to a run. False if none with that key is under way."""
        return self._control.send(key, text) is not None

    def cancel(self, key: str) -> bool:
        """False if no run with that key is under way."""
        return self._control.tell(key, "cancel")

    def forget(self, key: str) -> bool:
        """Drops a run that has ended or has no process, and frees its key. False if there is none."""
        self._drop_dead_links()
        return self._control.forget(key)

    def balance(self, budget: Budget) -> Balance:
        values = self._control.inspect(budget._key).values
        units = values.get("spent", 0), values.get("held", 0)
        amounts = (*units, max(budget._vars["total"] - sum(units), 0))
        return Balance(*(map(cost_of, amounts) if budget.tokens is None else amounts))

    def close(self) -> None:
        """Runs that are under way raise ClosedError. A durable daemon keeps them for `Agent.recover`."""
        with self._lock:
            if self._is_closed or os.getpid() != self._process:
                return
            self._is_closed = True
            links = list(self._links.values())
        atexit.unregister(self.close)
        _await_leavers(links)
        error = ClosedError("the runtime was closed")
        for link in links:
            link.fail(error)
        self._stop_background()
        for part in self._threads, self._writers, self._own_control, self._own_store, self._daemon:
            if part is not None:
                part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _control(self) -> Control:
        self._check_open()
        return self._own_control

    def _start(
        self, plan: Plan, key: str | None, start: Start | None, blocking: bool, is_watched: bool = False
    ) -> Run:
        """Starts a run, goes on with one, or joins one that this process is carrying out."""
        self._check_open()
        running = asyncio._get_running_loop()
        with self._lock:
            link = self._link_for(self._background_loop() if blocking or running is None else running)
            if key in self._runs:
                run, first = self._runs[key]
                if start is not None and first is not None:
                    start.check_against(key, first.data)
                return run
            loop = AgentLoop(link, plan, key or _keys.new_run(), contextvars.copy_context())
            run = Run(loop)
            self._runs[run.key] = run, start
            loop.feed.is_watched = is_watched
            loop.feed.on_end = partial(self._ended, run.key)
        opening = Opening(loop, start)
        link.on_loop(opening.begin_new if key is None else opening.begin)
        if link.error is not None:
            loop.end(link.error)
        return run

    def _ended(self, key: str) -> None:
        self._runs.pop(key, None)

    def _link_for(self, loop: asyncio.AbstractEventLoop) -> Link:
        self._drop_dead_links()
        if loop not in self._links:
            if self._has_failed_link:  # The daemon may be a new one.
                self._load_presets()
                self._has_failed_link = False
            self._links[loop] = Link(self, loop, self._daemon.connect(Connection))
        return self._links[loop]

    def _drop_dead_links(self) -> None:
        with self._lock:
            for loop, link in list(self._links.items()):
                if link.error is not None or loop.is_closed():
                    self._has_failed_link = True
                    link.fail(ClosedError("the event loop that carried out the run was closed"))
                    del self._links[loop]

    def _background_loop(self) -> asyncio.AbstractEventLoop:
        if self._background is None:
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=_serve, args=[loop], name="agentgpu", daemon=True)
            thread.start()
            self._background = loop, thread
        return self._background[0]

    def _stop_background(self) -> None:
        if self._background is None:
            return
        loop, thread = self._background
        loop.call_soon_threadsafe(loop.stop)
        if thread is not threading.current_thread():
            thread.join(UNWIND_S + 1)

    def _check_open(self) -> None:
        if os.getpid() != self._process:
            raise ClosedError("a runtime doesn't survive a fork; make a new one in the child")
        if self._is_closed:
            raise ClosedError("the runtime was closed")

    def _load_presets(self) -> None:
        for name in _PRESETS:
            self._daemon.load(f"{name}.toml", preset(name))

    def _store_path(self, folder: str | os.PathLike[str] | None) -> Path:
        if folder is not None:
            path = Path(folder, "payloads.sqlite")
        else:
            # The processes that share a daemon must share a store too.
            state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
            daemon = hashlib.sha256(os.fsencode(os.path.realpath(self.socket))).hexdigest()[:16]
            path = state / "agentgpu" / f"payloads-{daemon}.sqlite"
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"cannot make the store's folder: {error}") from error
        return path


def _await_leavers(links: list[Link]) -> None:
    """After Ctrl-C, cancelled runs get a moment to end, so that they leave nothing behind."""
    deadline = time.monotonic() + UNWIND_S
    with suppress(TimeoutError):
        for feed in [feed for link in links if link.loop.is_running() for feed in link.leavers.copy()]:
            if feed.may_block():
                feed.wait(timeout=deadline - time.monotonic())


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    # Tools that were cancelled get to clean up, and models to close their connections.
    if tasks := asyncio.all_tasks(loop):
        loop.run_until_complete(asyncio.wait(tasks, timeout=UNWIND_S))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


_defaults: dict[int, Runtime] = {}
_locks: dict[int, threading.Lock] = {}


def default_runtime() -> Runtime:
    """The runtime of agents that were given none. Each process has its own."""
    process = os.getpid()
    with _locks.setdefault(process, threading.Lock()):
        if process not in _defaults or _defaults[process]._is_closed:
            _defaults[process] = Runtime(_daemon=default_daemon())
        return _defaults[process]
