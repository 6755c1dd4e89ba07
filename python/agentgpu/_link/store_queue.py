"""A link's requests to the store. One batch is under way while the next fills, so runs share commits."""

from collections.abc import Callable
from typing import Any, Protocol

from agentgpu._link.threads import Threads
from agentgpu._native import StoreConnection
from agentgpu._storage import requests
from agentgpu._storage.requests import Answer, Request
from agentgpu.store import Store


class Owner(Protocol):
    """On whose behalf something is done, and who alone suffers if it goes wrong."""

    is_broken: bool

    def fail(self, error: BaseException) -> None: ...


class Part:
    """The requests of a batch that go to one store."""

    __slots__ = ("answers", "owners", "requests")

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.owners: list[Owner] = []
        self.answers: dict[int, list[Answer]] = {}

    def add(self, owner: Owner, request: Request, answers: list[Answer] | None = None) -> None:
        """`answers` gets the request's, once the batch is done."""
        if answers is not None:
            self.answers[len(self.requests)] = answers
        self.requests.append(request)
        self.owners.append(owner)

    def take(self, answers: list[Answer]) -> None:
        for answer in answers:
            place = answer[0]
            if answer[1] == requests.OVER_QUOTA:
                self.owners[place].fail(requests.over_quota(self.requests[place][1]))
            elif place in self.answers:
                self.answers[place].append(answer)


class Batch:
    __slots__ = ("daemon", "held", "is_done", "own")

    def __init__(self) -> None:
        self.own = Part()
        """For the user's store. It comes first."""
        self.daemon = Part()
        self.held: list[tuple[Owner, Callable[..., object], tuple[Any, ...]]] = []
        """What waits for the batch, in order."""
        self.is_done = False

    def finish(self) -> None:
        """A run may keep its last batch for long, but must not keep the others' payloads with it."""
        del self.own, self.daemon, self.held
        self.is_done = True


class StoreQueue:
    """It does nothing but in `advance`, which is due when `fileno` is readable or `wake` was called."""

    def __init__(
        self,
        connect: Callable[[], StoreConnection],
        own: Store | None,
        threads: Threads,
        wake: Callable[[], None],
    ) -> None:
        self.filling = Batch()
        self.connection: StoreConnection | None = None
        self._connect = connect
        self._own = own
        self._threads = threads
        self._wake = wake
        self._flying: Batch | None = None
        self._is_with_daemon = False
        self._own_outcome: list[Answer] | BaseException | None = None

    @property
    def is_idle(self) -> bool:
        return self._flying is None

    def fileno(self) -> int | None:
        """While a batch is with the daemon."""
        return self.connection.fileno() if self._is_with_daemon and self.connection else None

    def start(self) -> None:
        batch = self.filling
        if self._flying is not None or not (batch.daemon.requests or batch.own.requests):
            return
        self._flying, self.filling = batch, Batch()
        if batch.own.requests:
            self._threads.submit(self._use_own_store)
        else:
            self._submit(batch)

    def advance(self) -> Batch | None:
        """Returns the batch that was under way, if it is stored now. Its owners have heard of any failure."""
        batch = self._flying
        if batch is None:
            return None
        if self._is_with_daemon:
            assert self.connection is not None
            if (answers := self.connection.poll()) is None:
                return None
            self._is_with_daemon = False
            batch.daemon.take(answers)
        elif self._own_outcome is None:
            return None
        else:
            self._take_own_outcome(batch)
            if batch.daemon.requests:
                self._submit(batch)
                return None
        self._flying = None
        return batch

    def close(self) -> None:
        if self.connection is not None:
            self.connection.disconnect()

    def _submit(self, batch: Batch) -> None:
        self.connection = self.connection or self._connect()
        self.connection.submit(batch.daemon.requests)
        self._is_with_daemon = True

    def _use_own_store(self) -> None:
        assert self._own is not None and self._flying is not None
        try:
            self._own_outcome = requests.carry_out(self._own, self._flying.own.requests)
        except BaseException as error:
            self._own_outcome = error
        self._wake()

    def _take_own_outcome(self, batch: Batch) -> None:
        outcome, self._own_outcome = self._own_outcome, None
        assert outcome is not None
        if isinstance(outcome, list):
            return batch.own.take(outcome)
        for owner in batch.own.owners:
            owner.fail(outcome)
        return None
