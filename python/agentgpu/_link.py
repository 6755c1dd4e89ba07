"""One event loop's connection to the daemon and the store. All but `post` is for that loop's thread."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from agentgpu._native import Connection, Decision
from agentgpu.store import Payload

if TYPE_CHECKING:
    from agentgpu._desk import Desk
    from agentgpu.runtime import Runtime

_Action: TypeAlias = tuple[Callable[..., None], tuple[Any, ...]]


class Link:
    """Hands each decision to its session's listener, and holds inputs until their payloads are stored."""

    def __init__(self, runtime: "Runtime", loop: asyncio.AbstractEventLoop, client: Connection) -> None:
        self.runtime = runtime
        self.loop = loop
        self.client = client
        self.store = runtime.store
        self.threads = runtime._threads
        self.listeners: dict[str, Callable[[Decision], None]] = {}
        self.dependants: dict[str, Callable[[BaseException], None]] = {}
        """By a run's key: what to tell if this link fails."""
        self.given_up: set[str] = set()
        """Runs whose sessions this connection owns, though nothing follows them any more."""
        self.desks: dict[str, Desk] = {}
        self.error: BaseException | None = None

        self._groups_writes = self.store.blocks
        self._payloads: list[Payload] = []
        self._forgotten: list[str] = []
        self._held: list[_Action] = []
        self._is_holding = False
        self._is_writing = False
        self._posted: deque[_Action] = deque()
        self._is_posted = False
        self._is_awake = False
        self._context = Context()
        self._descriptor = client.fileno()
        self.post(loop.add_reader, self._descriptor, self._wake)

    def put(self, key: str, name: str, data: bytes) -> None:
        if self._groups_writes:
            self._payloads.append((key, name, data))
            self._is_holding = True
            self._wake()
        else:
            self.store.write(((key, name, data),))

    def forget(self, key: str) -> None:
        if self._groups_writes:
            self._forgotten.append(key)
            self._is_holding = True
            self._wake()
        else:
            self.store.write((), (key,))

    def send(self, action: Callable[..., None], *arguments: Any) -> None:
        """Calls `action`, mostly a method of `client`, in order and once all that was put is stored."""
        if self._is_holding:
            self._held.append((action, arguments))
        else:
            action(*arguments)
            if not self._is_awake:
                self._wake()

    def post(self, action: Callable[..., None], *arguments: Any) -> None:
        """From any thread: calls `action` on the loop's, in order."""
        self._posted.append((action, arguments))
        if not self._is_posted:
            self._is_posted = True
            with suppress(RuntimeError):  # The loop is closed, and the runtime will fail this link.
                self.loop.call_soon_threadsafe(self._run_posted, context=self._context)

    def fail(self, error: BaseException) -> None:
        """Ends every run here with `error`. Their sessions go on without an owner, so none is lost."""
        if self.error is not None:
            return
        self.error = error
        self._is_holding = self._is_awake = True
        self.listeners.clear()
        if not self.loop.is_closed():
            self.loop.remove_reader(self._descriptor)
        self.client.disconnect()
        while self.dependants:
            with suppress(KeyError):  # Another thread is adding a run, and has seen the error too.
                self.dependants.popitem()[1](error)

    def _run_posted(self) -> None:
        self._is_posted = False
        try:
            while self._posted and self.error is None:
                action, arguments = self._posted.popleft()
                action(*arguments)
        except Exception as error:
            self.fail(error)

    def _wake(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            self.loop.call_soon(self._pump, context=self._context)

    def _pump(self) -> None:
        if self.error is not None:
            return
        try:
            is_busy = self._dispatch()
            if self._is_holding and not self._is_writing:
                self._start_write()
            # What a decision started may be done by the loop's next turn. Only a turn with nothing sleeps.
            if is_busy or not self.client.arm():
                self.loop.call_soon(self._pump, context=self._context)
            else:
                self._is_awake = False
        except Exception as error:
            self.fail(error)

    def _dispatch(self) -> bool:
        decisions = self.client.poll_list()
        find = self.listeners.get
        for decision in decisions:
            if listener := find(decision.key):
                listener(decision)
        return bool(decisions)

    def _start_write(self) -> None:
        group = self._payloads, self._forgotten, self._held
        self._payloads, self._forgotten, self._held = [], [], []
        self._is_writing = True
        self.runtime._writers.submit(partial(self._write, *group))

    def _write(
        self, payloads: list[Payload], forgotten: list[str], held: list[_Action]
    ) -> Callable[[], None]:
        try:
            self.store.write(payloads, forgotten)
        except Exception as error:
            return partial(self.post, self.fail, error)
        return partial(self.post, self._release, held)

    def _release(self, held: list[_Action]) -> None:
        self._is_writing = False
        if not self._payloads and not self._forgotten:
            held += self._held
            self._held = []
            self._is_holding = False
        for action, arguments in held:
            action(*arguments)
        self._wake()
