"""Finding what has changed in an object, and making those edits in another."""

import copy
import ipaddress
import json
import logging
import queue
import random
import sqlite3
import threading
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import httpx
import pydantic
import pytest
from agentgpu import InvalidError
from agentgpu.integrations import _snapshots, _trees
from shared_state import Basket, Shopper, Tally


def replay_on(twin, live, change):
    before = _snapshots.Snapshot(live)
    change(live)
    difference = _snapshots.Difference(before, before.renewed(), may_connect=False)
    assert not difference.lost
    text = json.dumps(difference.edits)
    _snapshots.apply(twin, [(edit, True) for edit in json.loads(text)])
    return text


@dataclass
class Account:
    name: str
    password: pydantic.SecretStr
    lock: object = field(default_factory=threading.Lock)


def test_a_secret_or_a_connection_that_has_moved_is_the_replays_own():
    live, twin = ({"all": [Account("Ann", pydantic.SecretStr("hunter2"))]} for _ in range(2))
    own = twin["all"][0]
    address = ipaddress.ip_address("127.0.0.1")
    text = replay_on(twin, live, lambda one: one.update(now=replace(one["all"].pop(), name="Bo"), at=address))
    assert twin == {"all": [], "now": replace(own, name="Bo"), "at": address} and "hunter2" not in text


@pytest.mark.parametrize("walked_max", [1, 8])
def test_random_edits_are_made_again(monkeypatch, walked_max):
    monkeypatch.setattr(_snapshots, "_CHILDREN_WALKED_MAX", walked_max)
    dice = random.Random(1)

    def fresh():
        number = dice.randrange(4)
        return dice.choice(
            [number, [number], {number}, OrderedDict(a=1, b=[]), deque([1], 2), Tally(), ([],)]
        )

    def edit(value):
        parts = vars(value) if isinstance(value, Tally) else value
        inner = [
            one for one in (parts.values() if isinstance(parts, dict) else parts) if type(one) is not int
        ]
        if isinstance(value, tuple) or (inner and dice.random() < 0.6):
            edit(dice.choice(inner))
        elif isinstance(value, Tally):
            value.log = [fresh()]
        elif isinstance(value, set):
            value ^= {dice.randrange(4)}
        elif isinstance(value, dict):
            old = value.pop(name := dice.choice("abc"), None)
            value.update(dice.choice([{}, {name: fresh()}, {name: old or 0}]))
        elif value and dice.random() < 0.4:
            del value[dice.randrange(len(value))]
        else:
            value.append(fresh()) if isinstance(value, deque) else value.insert(dice.randrange(3), fresh())

    for _ in range(50):
        twin = copy.deepcopy(live := dice.choice([[], {}]))
        for _ in range(20):
            replay_on(twin, live, lambda one: [edit(one) for _ in range(dice.randrange(5))])
            assert _trees.write(twin) == _trees.write(live)


class Row(pydantic.BaseModel):
    count: int = 0


@dataclass(slots=True)
class Slotted:
    count: int = 0


@pytest.mark.parametrize("kind", [Row, Slotted, Tally])
def test_a_large_table_is_taken_anew_only_where_it_has_changed(kind):
    deps = {"calls": 0, "rows": [{"row": kind()} for _ in range(50)]}
    first = _snapshots.Snapshot(deps)
    assert first.renewed() is first
    deps["calls"] += 1
    second = first.renewed()
    assert second is not first and second.children["rows"] is first.children["rows"]
    deps["rows"][7]["row"].count = 1
    (edit,) = _snapshots.Difference(second, second.renewed(), may_connect=False).edits
    assert (edit["at"], edit["key"], edit["to"]) == (["rows", 7, "row"], "count", 1)


class Till:
    __slots__ = "__total", "_lines", "_lock", "last"

    def __init__(self):
        self.__total, self._lines, self._lock = 0, [], threading.Lock()

    def close(self, price):
        self.__total += price
        self._lines.append(price)
        self.last = Basket()

    def state(self):
        return self.__total, self._lines, vars(self.last)


def test_plain_objects_are_changed_moved_and_made_again():
    def change(deps):
        deps["till"].close(3)
        deps["done"] = deps["open"].pop()
        deps["done"].items.append(1)

    live, twin = ({"till": Till(), "open": [Basket()]} for _ in range(2))
    own = twin["open"][0]
    replay_on(twin, live, change)
    replay_on(twin, live, lambda deps: deps["till"].last.items.append(2))
    assert twin["till"].state() == (3, [3], {"items": [2]})
    assert (twin["done"], twin["open"], own.items) == (own, [], [1])


class Service:
    def __init__(self):
        self.calls, self.access_token, self.database, self._is_connected = 0, None, None, False

    def ask(self):
        self.calls += 1
        self.access_token, self.database, self._is_connected = "hunter2", sqlite3.connect(":memory:"), True


def test_a_users_service_keeps_its_connection_and_its_secrets():
    live, twin = ({"service": Service()} for _ in range(2))
    assert "hunter2" not in replay_on(twin, live, lambda deps: deps["service"].ask())
    assert vars(twin["service"]) == vars(Service()) | {"calls": 1}
    live["service"].database.close()


def test_real_handles_are_neither_looked_into_nor_stored():
    openai = pytest.importorskip("openai")
    url, database = "http://127.0.0.1:1", sqlite3.connect(":memory:")
    http = httpx.Client(base_url=url, verify=False)
    client = openai.OpenAI(base_url=url, api_key="hunter2", http_client=http)
    handles = [
        database, http, client, client.models, httpx.BasicAuth("ann", "hunter2"), http.headers, http.cookies,
        threading.Lock(), threading.Event(), logging.getLogger("shop"), ThreadPoolExecutor(), queue.Queue(),
        pydantic.SecretStr("hunter2"), random.Random(), Basket, replay_on, json,
    ]  # fmt: skip
    assert not _snapshots.Snapshot(handles).children
    deps = {"all": []}
    for handle in [*handles, Service()]:
        before = _snapshots.Snapshot(deps)
        deps["all"] = [handle]
        difference = _snapshots.Difference(before, before.renewed(), may_connect=False)
        assert (difference.edits, difference.lost) == ([], [_snapshots.Loss(("all",), handle)])
    database.close()
    http.close()


@pytest.mark.parametrize("shape", ["deep", "tangled"])
def test_objects_with_too_many_links_are_refused_unless_their_field_is_private(shape):
    baskets = [Basket() for _ in range(200 if shape == "deep" else 12)]
    for number, one in enumerate(baskets):
        one.items = baskets[number + 1 : number + 2] if shape == "deep" else [*baskets]
    with pytest.raises(InvalidError, match="the objects in 'basket' are linked"):
        _snapshots.Snapshot(Shopper(baskets[0]))
    assert not _snapshots.Snapshot({"_table": baskets}).children
