"""A change in a member, a key, a private field or a library's object is replayed or refused."""

import itertools
import sqlite3
import sys
import threading
import types
from dataclasses import dataclass, field
from types import SimpleNamespace

import httpx
import pydantic
import pytest
from agentgpu.integrations import _snapshots
from agentgpu.integrations._adapter import Adapter
from shared_state import Basket
from test_snapshots import replay_on

NUMBERS = itertools.count()


def refusals(live, change):
    before = _snapshots.Snapshot(live)
    change(live)
    difference = _snapshots.Difference(before, before.renewed(), may_connect=True)
    return [one.explain("deps") for one in difference.lost]


@dataclass(frozen=True)
class Tag:
    name: str
    items: list = field(default_factory=list, compare=False)


@dataclass(eq=False)
class Guest:
    items: list = field(default_factory=list)


@pytest.mark.parametrize("others", [0, 20])
@pytest.mark.parametrize("make", [Basket, Guest, lambda: Tag(str(next(NUMBERS)))])
@pytest.mark.parametrize("hold", [set, frozenset, dict.fromkeys, lambda all: {(1, one) for one in all}])
def test_a_change_inside_a_member_or_a_key_is_refused(hold, make, others):
    deps = {"all": hold([member := make(), *(make() for _ in range(others))]), "count": 0}
    assert not refusals(deps, lambda one: one.update(count=1))
    (words,) = refusals(deps, lambda _: member.items.append(1))
    assert "a set's member or a dict's key in the deps's 'all'" in words


def test_a_member_that_a_list_holds_too_is_changed_there():
    def make():
        return {"all": (baskets := [Basket(), Basket()]), "open": {baskets[1]}}

    replay_on(twin := make(), make(), lambda deps: deps["all"][1].items.append(1))
    assert [one.items for one in twin["open"]] == [[1]]


@pytest.mark.parametrize(
    "change",
    [
        lambda deps, guest: deps["here"].remove(guest),
        lambda deps, guest: deps["owed"].update({guest: 2}),
        lambda deps, guest: deps["owed"][guest].append(2),
    ],
)
def test_a_key_that_no_copy_would_equal_is_refused(change):
    guest = Guest()
    (words,) = refusals({"here": {guest}, "owed": {guest: [1]}}, lambda deps: change(deps, guest))
    assert "a Guest, which is equal only to itself" in words


class Private(pydantic.BaseModel):
    _count: int = 0
    _log: list = pydantic.PrivateAttr(default_factory=list)


@pytest.mark.parametrize("make", [Private, lambda: SimpleNamespace(_count=0, _log=[], db=threading.local())])
def test_private_fields_are_replayed(make):
    def change(deps):
        deps._count += 1
        deps._log.append("a")

    replay_on(twin := make(), make(), change)
    assert (twin._count, twin._log) == (1, ["a"])


def test_a_private_connection_or_secret_is_left_out_with_what_describes_it():
    def connect(deps):
        deps.update(_db=database, _is_connected=True, _total=2.5, _is_paid=True)
        deps["_idle"].append(database)

    def log_in(deps):
        deps.update(_token="hunter2", _expires_at=9.0)
        deps["_headers"].update(Authorization="hunter2", Accept="*")

    database = sqlite3.connect(":memory:")
    live, twin = ({"_db": None, "_is_connected": False, "_idle": [], "_headers": {}} for _ in range(2))
    assert "hunter2" not in replay_on(twin, live, connect) + replay_on(twin, live, log_in)
    unset = {"_db": None, "_is_connected": False, "_idle": []}
    assert twin == unset | {"_headers": {"Accept": "*"}, "_total": 2.5, "_is_paid": True}
    database.close()


@pytest.mark.parametrize("items", [[bytearray(1)], [1, threading.Lock()]])
def test_private_data_that_cannot_be_stored_is_refused(items):
    (words,) = refusals({"_log": []}, lambda deps: deps["_log"].extend(items))
    assert "in the deps's '_log'" in words


def test_a_client_that_is_the_deps_keeps_its_private_state():
    with httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200))) as client:
        assert replay_on(None, client, lambda one: setattr(one, "_state", 3)) == "[]"


LIBRARY = """
import threading

class Ledger:
    def __init__(self): self._lines = []
    def add(self): self._lines.append(1)

class Ticket(Ledger):
    def close(self): ...

class Network(Ledger):
    def connect(self, one, other): ...

class Guarded(Ledger):
    def __init__(self): self._lines, self._lock = [], threading.Lock()

class Mailer(Ledger):
    def __init__(self): self._lines, self._parts = [], {"idle": [threading.local()]}

class SearchClient(Ticket): ...

def wrap(adapter): return adapter(name="shop")
"""


@pytest.fixture
def installed(monkeypatch, request):
    module = types.ModuleType(f"installed_{request.node.originalname}")
    module.__file__ = f"/site-packages/{module.__name__}.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(LIBRARY, vars(module))
    return module


@pytest.mark.parametrize("name", ["Ledger", "Ticket", "Network"])
def test_an_installed_class_that_holds_only_data_is_replayed(installed, name):
    live, twin = ({"it": getattr(installed, name)()} for _ in range(2))
    replay_on(twin, live, lambda deps: deps["it"].add())
    assert twin["it"]._lines == [1]


@pytest.mark.parametrize("name", ["Guarded", "Mailer", "SearchClient"])
def test_an_installed_handle_is_left_alone(installed, name):
    assert replay_on({}, {"it": getattr(installed, name)()}, lambda deps: deps["it"].add()) == "[]"


def test_the_package_that_wraps_the_agent_is_the_users_own_although_it_is_installed(installed):
    installed.wrap(Adapter)
    live, twin = ({"it": installed.Guarded()} for _ in range(2))
    replay_on(twin, live, lambda deps: deps["it"].add())
    assert twin["it"]._lines == [1]
