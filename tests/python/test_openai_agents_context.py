"""A replay gives the context the values that it had, however tools and hooks have taken turns with it."""

import asyncio
import copy
import ipaddress
import json
import random
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass, field, make_dataclass, replace

import agents
import pydantic
import pytest
from agentgpu import Limits
from agentgpu.integrations import _snapshots, _trees
from agentgpu.integrations.openai_agents import Durable
from agents import RunContextWrapper, function_tool
from scripted import until
from shared_state import Tally, live_and_replayed
from test_openai_agents_script import model_at, scripted


@pytest.fixture
def key(request):
    return request.node.name


def twice(runtime, key, agent, make=Tally, **options):
    durable = Durable(agent, runtime=runtime)
    return live_and_replayed(
        lambda context: durable.run_sync("go", key=key, context=context, **options), make
    )


def test_a_sub_agents_hooks_change_is_made_once_although_a_sibling_tool_has_seen_it(runtime, key):
    has_begun, has_ended = asyncio.Event(), asyncio.Event()

    class Counting(agents.AgentHooks):
        async def on_start(self, run, agent):
            if not has_ended.is_set():
                await has_begun.wait()

        async def on_end(self, run, agent, output):
            run.context.add("hook")
            has_ended.set()

    @function_tool
    async def slow(run: RunContextWrapper[Tally]) -> str:
        has_begun.set()
        await has_ended.wait()
        run.context.add("slow")
        return "ok"

    with scripted(one=[[("slow", {}), ("two", {"input": "x"})], "done"], two=["hi"]) as server:
        agent = server.agent("one", tools=[slow, server.agent("two", hooks=Counting()).as_tool("two", "")])
        assert twice(runtime, key, agent) == (Tally(2, ["hook", "slow"]),) * 2


def test_a_repeated_tool_begins_with_what_its_sibling_has_stored(runtime, key):
    deeds = []

    @function_tool
    async def first(run: RunContextWrapper[Tally]) -> str:
        run.context.add("first")
        deeds.append("first")
        return ""

    @function_tool
    async def again(run: RunContextWrapper[Tally]) -> str:
        if "begun" not in deeds:
            deeds.append("begun")
            await asyncio.Future()
        run.context.add("again")
        deeds.append("again")
        return str(run.context.log)

    def make():
        agent = server.agent("one", tools=[again, first], model=model_at(server.url))
        return Durable(agent, runtime=runtime, tools={"again": {"safe_to_repeat": True}})

    async def interrupted():
        running = asyncio.ensure_future(make().run("go", context=Tally(), key=key, run_config={}))
        await asyncio.to_thread(until, lambda: len(deeds) == 2 and len(runtime.get(key).messages) == 3)
        assert not running.done()

    in_turn = {"tool_execution": agents.ToolExecutionConfig(max_function_tool_concurrency=1)}
    with scripted(one=[[("again", {}), ("first", {})], "RESULTS"]) as server:
        asyncio.run(interrupted())
        for _ in range(2):
            result = make().run_sync("go", context=(context := Tally()), key=key, run_config=in_turn)
            assert "['first', 'again']" in result.final_output and context == Tally(2, ["first", "again"])


def test_a_tool_that_undoes_its_siblings_change_does_so_in_a_replay(runtime, key):
    has_begun, is_set = asyncio.Event(), asyncio.Event()

    @function_tool
    async def switch(run: RunContextWrapper[dict], on: bool) -> str:
        if on:
            await has_begun.wait()
        else:
            has_begun.set()
            await is_set.wait()
        run.context["on"] = on
        asyncio.get_running_loop().call_soon(is_set.set)
        return "ok"

    with scripted(one=[[("switch", {"on": True}), ("switch", {"on": False})], "done"]) as server:
        assert (
            twice(runtime, key, server.agent("one", tools=[switch]), lambda: {"on": False})
            == ({"on": False},) * 2
        )


def test_a_list_that_grows_is_not_stored_again_and_a_sub_run_in_a_tool_counts(runtime, key):
    @function_tool
    async def note(run: RunContextWrapper[Tally], number: int) -> str:
        run.context.add(f"line-{number}")
        if number == 5:
            await agents.Runner.run(server.agent("two", tools=[note]), "go", context=run.context)
        if number == 3:
            raise KeyError(number)
        return "ok"

    notes = [[("note", {"number": n})] for n in range(7)]
    with scripted(one=[*notes[:6], "done"], two=[notes[6], "done"]) as server:
        live, replayed = twice(runtime, key, server.agent("one", tools=[note]))
    stored = b"".join(map(bytes, runtime.store.read_all(key).values()))
    assert replayed == live and (live.count, stored.count(b"line-0")) == (7, 1)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_tools_second_attempt_reuses_the_steps_inside_it_and_has_their_changes(runtime, key, is_shared):
    logs, deeds = [], []

    @function_tool
    def note(run: RunContextWrapper[Tally]) -> str:
        run.context.add("note")
        deeds.append("note")
        return "ok"

    @function_tool
    async def consult(run: RunContextWrapper[Tally]) -> str:
        context = run.context if is_shared else Tally()
        await agents.Runner.run(server.agent("two", tools=[note]), "go", context=context)
        logs.append(list(context.log))
        if len(logs) == 1:
            raise KeyError
        return "ok"

    with scripted(one=[[("consult", {})], "done"], two=[[("note", {})], "done"]) as server:
        options = {"tools": {"consult": {"safe_to_repeat": True}}, "limits": Limits(backoff=0.001)}
        Durable(server.agent("one", tools=[consult]), runtime=runtime, **options).run_sync(
            "go", context=Tally()
        )
    assert logs == [["note"]] * 2 and deeds == ["note"]


def test_a_value_whose_class_has_changed_or_gone_does_not_stop_a_replay(runtime, key):
    old = _trees.write(make_dataclass("Cart", ["owner"])("Ann"))
    new = make_dataclass("Cart", ["owner", ("items", list, field(default_factory=list))])
    assert _trees.read(old) == new("Ann")

    gone = make_dataclass("Gone", ["number"])
    with scripted(one=[[("get", {})], "RESULTS"]) as server:
        agent = server.agent("one", tools=[function_tool(lambda: gone(1), name_override="get")])
        Durable(agent, runtime=runtime).run_sync("go", key=key)
        gone.__qualname__ = "Renamed"
        assert Durable(agent, runtime=runtime).run_sync("go", key=key).new_items[1].output == "Gone(number=1)"


def replay_on(twin, live, change):
    before = _snapshots.Snapshot(live)
    change(live)
    difference = _snapshots.Difference(before, _snapshots.Snapshot(live), may_connect=False)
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


def test_random_edits_are_made_again():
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

    for _ in range(100):
        twin = copy.deepcopy(live := dice.choice([[], {}]))
        for _ in range(20):
            replay_on(twin, live, lambda one: [edit(one) for _ in range(dice.randrange(5))])
            assert _trees.write(twin) == _trees.write(live)
