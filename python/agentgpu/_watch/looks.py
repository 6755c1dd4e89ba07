"""Looks at the daemon and the store. Each is a generator, so that thousands can share their round trips."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from agentgpu._native import Decision
from agentgpu._storage import requests
from agentgpu._storage.daemon_store import BlockingClient
from agentgpu._storage.requests import Answer, Request
from agentgpu.errors import Error, StoreError
from agentgpu.store import Store

T = TypeVar("T")
Look: TypeAlias = Generator[tuple[Sequence[str], Sequence[Request]], Any, T]
"""Yields the keys to inspect and the reads to make, and gets the decisions and each read's payloads."""


def inspect(keys: Sequence[str]) -> Look[list[Decision]]:
    return (yield keys, ())[0] if keys else []


def read(places: Sequence[tuple[str, str]]) -> Look[list[bytes | None]]:
    """By key and name, in this order."""
    if not places:
        return []
    _, found = yield (), [(requests.GET, key, name, b"", 0) for key, name in places]
    return [payloads.get(name) for payloads, (_, name) in zip(found, places, strict=True)]


def read_all(key: str) -> Look[dict[str, bytes]]:
    payloads: dict[str, bytes] = (yield (), [(requests.GET_ALL, key, "", b"", 0)])[1][0]
    return payloads


class Looker:
    def __init__(self, client: BlockingClient, own_store: Store | None) -> None:
        self._client = client
        self._own_store = own_store

    def take(self, key: str, look: Look[T]) -> T:
        outcome = self.take_all({key: look})[key]
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def take_all(self, looks: Mapping[str, Look[T]]) -> dict[str, T | Error]:
        """What each returns or raises, by the key of its run. A failure to reach the daemon is raised."""
        outcomes: dict[str, T | Error] = {}
        answers: dict[str, Any] = dict.fromkeys(looks)
        while answers:
            wishes = {}
            for key, answer in answers.items():
                try:
                    wishes[key] = looks[key].send(answer)
                except StopIteration as end:
                    outcomes[key] = end.value
                except Error as error:
                    outcomes[key] = error
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    outcomes[key] = StoreError(f"a payload of the run {key!r} is damaged: {error!r}")
            decisions = iter(self._client.inspect_all([key for keys, _ in wishes.values() for key in keys]))
            found = iter(self._read([request for _, reads in wishes.values() for request in reads]))
            answers = {
                key: ([next(decisions) for _ in keys], [next(found) for _ in reads])
                for key, (keys, reads) in wishes.items()
            }
        return outcomes

    def _read(self, batch: list[Request]) -> list[dict[str, bytes]]:
        found: list[dict[str, bytes]] = [{} for _ in batch]
        answers: list[Answer] = []
        if self._own_store is not None:
            answers = requests.carry_out(self._own_store, batch)
        elif batch:
            answers = self._client.carry_out(batch)
        for place, _, name, data, _ in answers:
            found[place][name] = data
        return found
