"""The requests of agentgpu_store.h, and the same carried out on a store of the user's."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from agentgpu.errors import FullError
from agentgpu.store import Payload, Store

Request: TypeAlias = tuple[int, str, str, bytes, int]
"""Its kind, key, name, data and number."""
Answer: TypeAlias = tuple[int, int, str, bytes, int]
"""The place of its request, and its kind, name, data and number."""

PUT, ADD, GET, GET_ALL, FORGET, EXPIRE, CHARGE, BEGIN_RUN, END_RUN = range(1, 10)
LIST_RUNS, SUM_RUNS, FORGET_IDLE, TOUCH = range(10, 14)
PURGE = FORGET + 256
IF_STORED = 8 * 256
PAYLOAD, EXISTS, OVER_QUOTA, SUM = range(4)


def charge(key: str, receipt: str, account: str, amount: int) -> Request:
    return CHARGE, key, receipt, account.encode(), amount


def read_sum(account: str) -> Request:
    return charge(account, "", account, 0)


def payloads_in(answers: Iterable[Answer]) -> dict[str, bytes]:
    return {name: data for _, _, name, data, _ in answers}


def over_quota(key: str) -> FullError:
    return FullError(
        f"a payload of {key!r} can't be stored: the namespace is at its quota. "
        "Forget runs, or raise the daemon's --quota-store-mb"
    )


def carry_out(store: Store, requests: Sequence[Request]) -> list[Answer]:
    """Writes that follow one another share a commit."""
    answers: list[Answer] = []
    payloads: list[Payload] = []
    forgotten: list[str] = []
    for place, (kind, key, name, data, _) in enumerate(requests):
        # A store forgets after it has written.
        if (payloads or forgotten) and kind != FORGET and (kind != PUT or key in forgotten):
            store.write(payloads, forgotten, ())
            payloads, forgotten = [], []
        if kind == PUT:
            payloads.append((key, name, data))
        elif kind == FORGET:
            forgotten.append(key)
        elif kind == GET_ALL:
            answers += [(place, PAYLOAD, *payload, 0) for payload in store.read_all(key).items()]
        elif kind == GET:
            if (found := store.read(key, name)) is not None:
                answers.append((place, PAYLOAD, name, found, 0))
        else:
            assert kind == ADD
            if not store.add(key, name, data):
                answers.append((place, EXISTS, "", b"", 0))
    if payloads or forgotten:
        store.write(payloads, forgotten, ())
    return answers
