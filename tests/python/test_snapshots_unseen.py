"""A change in a member, a key or a library's object is replayed or refused. No private secret is stored."""

import itertools
import sys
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
    count: int = 0
    _jwt: object = None


@dataclass(slots=True)
class Login:
    count: int = 0
    _jwt: object = None


class Service:
    _jwt = None

    def __init__(self):
        self.count = 0


@dataclass
class Grant:
    access_token: str


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("make", [Private, Login, Service, lambda: SimpleNamespace(count=0)])
def test_a_secret_in_a_private_field_is_neither_stored_nor_replayed(make, is_nested):
    live, twin = make(), make()
    roots = ({"all": [twin]}, {"all": [live]}) if is_nested else (twin, live)
    changes = [
        lambda _: setattr(live, "_jwt", "hunter2"),
        lambda _: setattr(live, "_jwt", Grant("hunter2")),
        lambda _: setattr(live, "_jwt", [{}]),
        lambda _: live._jwt[0].update(Cookie="hunter2"),
        lambda _: live._jwt.append({"access_token": "hunter2"}),
    ]
    assert [replay_on(*roots, change) for change in changes] == ["[]"] * 5
    assert "hunter2" not in replay_on(*roots, lambda _: setattr(live, "count", 1))
    assert (twin.count, getattr(twin, "_jwt", None)) == (1, None)


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        *((name, "hunter2") for name in ("_github_token", "_accessToken", "_api_keys", "_secrets", "_auth")),
        ("_grant", Grant("hunter2")),
        ("_headers", {"Cookie": "hunter2"}),
        ("_history", [{"user": {"access_token": "hunter2"}}]),
        ("_address", "postgresql://app:hunter2@db/app"),
    ],
)
def test_an_inner_objects_private_data_is_replayed_and_its_secrets_are_not(name, secret):
    live, twin = ({"it": Service()} for _ in range(2))
    edits = replay_on(twin, live, lambda deps: vars(deps["it"]).update({name: secret, "_lines": ["tea"]}))
    assert "hunter2" not in edits and vars(twin["it"]) == {"count": 0, "_lines": ["tea"]}
    replay_on(twin, live, lambda deps: deps.update(new=SimpleNamespace(_lines=["milk"])))
    assert twin["new"]._lines == ["milk"]


def test_a_key_is_private_only_at_the_top():
    live, twin = ({"_token": None, "row": {}} for _ in range(2))
    replay_on(twin, live, lambda deps: (deps.update(_token="hunter2"), deps["row"].update(_id=7)))
    assert twin == {"_token": None, "row": {"_id": 7}}


@pytest.mark.parametrize("make", [Private, Login, Service])
def test_a_new_object_is_stored_without_its_private_secrets(make):
    new, twin = make(), []
    new.count, new._jwt = 1, "hunter2"
    assert "hunter2" not in replay_on(twin, [], lambda deps: deps.append(new))
    assert (twin[0].count, twin[0]._jwt) == (1, None)


@pytest.mark.parametrize("make", [Basket, SimpleNamespace])
def test_an_object_that_would_lack_a_private_field_may_move_but_not_be_new(make):
    ours, theirs = make(), make()
    ours._jwt = "hunter2"
    (words,) = refusals({"all": []}, lambda deps: deps["all"].append(ours))
    assert "can't be stored" in words
    twin = {"old": theirs}
    assert "hunter2" not in replay_on(twin, {"old": ours}, lambda deps: deps.update(new=deps.pop("old")))
    assert twin["new"] is theirs


def test_data_that_leaves_a_private_field_is_copied():
    twin = {"_draft": None}
    replay_on(twin, {"_draft": Service()}, lambda deps: deps.update(done=deps["_draft"]))
    assert twin["done"].count == 0


def test_a_client_that_is_the_deps_keeps_its_private_state():
    with httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200))) as client:
        assert replay_on(None, client, lambda one: setattr(one, "_state", 3)) == "[]"


LIBRARY = """
import threading

class Ledger:
    def __init__(self): self.lines = []
    def add(self): self.lines.append(1)

class Ticket(Ledger):
    def close(self): ...

class Network(Ledger):
    def connect(self, one, other): ...

class Guarded(Ledger):
    def __init__(self): self.lines, self._lock = [], threading.Lock()

class Mailer(Ledger):
    def __init__(self): self.lines, self._parts = [], {"idle": [threading.local()]}
    def close(self): ...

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
    assert twin["it"].lines == [1]


@pytest.mark.parametrize("name", ["Guarded", "Mailer", "SearchClient"])
def test_an_installed_handle_is_left_alone(installed, name):
    assert replay_on({}, {"it": getattr(installed, name)()}, lambda deps: deps["it"].add()) == "[]"


def test_the_package_that_wraps_the_agent_is_the_users_own_although_it_is_installed(installed):
    installed.wrap(Adapter)
    live, twin = ({"it": installed.Guarded()} for _ in range(2))
    replay_on(twin, live, lambda deps: deps["it"].add())
    assert twin["it"].lines == [1]
