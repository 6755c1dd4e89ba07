"""The daemon's sessions and its store, for any thread that can wait for the answer."""

import select
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from agentgpu._daemon.discovery import Daemon
from agentgpu._native import Decision, StoreConnection
from agentgpu._storage import requests
from agentgpu._storage.requests import Answer, Request
from agentgpu.client import Client
from agentgpu.errors import ClosedError
from agentgpu.store import Payload

T = TypeVar("T")

_LOOK_S = 0.5
_PROBE_KEY = "agentgpu/probe"


class BlockingClient:
    """It connects when it is first used, and again once no daemon will serve that connection."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._client: Client | None = None
        self._store: StoreConnection | None = None
        self._lock = threading.Lock()
        self._tag = 0

    def ask(self, submit: Callable[..., None], *arguments: Any) -> Decision:
        """`submit` is a method of `Client`."""
        return self.ask_each(submit, [arguments])[0]

    def ask_each(self, submit: Callable[..., None], calls: Sequence[Sequence[Any]]) -> list[Decision]:
        """Sends them together, so that they share the daemon's commits."""

        def ask(client: Client) -> list[Decision]:
            # An interrupted call leaves its answers behind.
            first = self._tag % 2**31 + 1
            self._tag = first + len(calls)
            tags = range(first, self._tag)
            for tag, arguments in zip(tags, calls, strict=True):
                submit(client, *arguments, tag=tag)
            answers: dict[int, Decision] = {}
            while len(answers) < len(tags):
                self._daemon.check_patience()
                for decision in client.wait(_LOOK_S):
                    if decision.tag in tags:
                        answers.setdefault(decision.tag, decision)
            return [answers[tag] for tag in tags]

        return self._connected(ask) if calls else []

    def inspect_all(self, keys: Sequence[str]) -> list[Decision]:
        return self.ask_each(Client.inspect, [*zip(keys)])

    def carry_out(self, batch: list[Request]) -> list[Answer]:
        def carry_out(client: Client) -> list[Answer]:
            # If this is interrupted, the handle goes with its batch.
            store, self._store = self._store, None
            store = store or self._daemon.connect(lambda socket: StoreConnection(socket, client))
            store.submit(batch)
            watched = select.poll()
            watched.register(store.fileno(), select.POLLIN)
            while (answers := store.poll()) is None:
                self._daemon.check_patience()
                watched.poll(_LOOK_S * 1000)
            self._store = store
            return answers

        # An evicted client can't learn whether its ADD took effect, and a second would lose to the first.
        # So one that was evicted earlier is replaced beforehand.
        may_repeat = not (self._daemon.is_in_cluster and any(one[0] == requests.ADD for one in batch))
        if not may_repeat:
            self.ask(Client.inspect, _PROBE_KEY)
        answers = self._connected(carry_out, may_repeat)
        for place, kind, *_ in answers:
            if kind == requests.OVER_QUOTA:
                raise requests.over_quota(batch[place][1])
        return answers

    def close(self) -> None:
        if self._client is not None:
            self._client.disconnect()
        self._client = self._store = None

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._client = self._store = None

    def _connected(self, use: Callable[[Client], T], may_repeat: bool = True) -> T:
        with self._lock:
            if self._client is not None:
                try:
                    return use(self._client)
                except ClosedError:
                    self.close()
                    if not may_repeat:
                        raise
            self._client = Client(self._daemon)
            return use(self._client)


class DaemonStore:
    """The daemon's payloads, as a `Store`."""

    blocks = True

    def __init__(self, client: BlockingClient) -> None:
        self._client = client

    def write(
        self, payloads: Sequence[Payload], forget: Sequence[str] = (), defaults: Sequence[Payload] = ()
    ) -> None:
        batch: list[Request] = [(requests.ADD, *payload, 0) for payload in defaults]
        batch += [(requests.PUT, *payload, 0) for payload in payloads]
        self._client.carry_out(batch + [(requests.FORGET, key, "", b"", 0) for key in forget])

    def add(self, key: str, name: str, data: bytes) -> bool:
        return not self._client.carry_out([(requests.ADD, key, name, data, 0)])

    def read(self, key: str, name: str) -> bytes | None:
        return requests.payloads_in(self._client.carry_out([(requests.GET, key, name, b"", 0)])).get(name)

    def read_all(self, key: str) -> dict[str, bytes]:
        return requests.payloads_in(self._client.carry_out([(requests.GET_ALL, key, "", b"", 0)]))
