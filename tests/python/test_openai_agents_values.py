"""What is stored of a context and of a tool's value, and what a replay makes of it."""

import asyncio
import datetime
import enum
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import agents
import pydantic
import pytest
from agentgpu.integrations.openai_agents import Durable
from agents import RunContextWrapper, function_tool
from test_openai_agents_script import add, scripted


@pytest.fixture
def key(request):
    return request.node.name


class Tier(enum.Enum):
    GOLD = "gold"


class Order(pydantic.BaseModel):
    items: list[str] = []
    due: datetime.date | None = None


@dataclass(slots=True)
class Shop:
    password: pydantic.SecretStr
    lock: object = field(default_factory=threading.Lock, compare=False)
    order: Order = field(default_factory=Order)
    tiers: dict = field(default_factory=dict)
    _cache: object = field(default=None, compare=False)
    _jwt: str = field(default="", compare=False)


def test_a_replay_changes_the_context_as_the_tools_did_and_no_secret_is_stored(runtime, key):
    first_is_done = asyncio.Event()

    @function_tool
    async def buy(run: RunContextWrapper[Shop], item: str) -> str:
        await first_is_done.wait() if item == "late" else first_is_done.set()
        run.context.order.items.append(item)
        run.context.order.due = datetime.date(2030, 1, 2)
        run.context.tiers[1, 2] = {Tier.GOLD}
        run.context._cache = object()
        run.context._jwt = "hunter2"
        return "ok"

    with scripted(one=[[("buy", {"item": "late"}), ("buy", {"item": "early"})], "done"]) as server:
        durable = Durable(server.agent("one", tools=[buy]), runtime=runtime)
        live, replayed = (Shop(pydantic.SecretStr("hunter2")) for _ in range(2))
        tiers = replayed.tiers
        for shop in live, replayed:
            durable.run_sync("go", key=key, context=shop)
    assert replayed == live and live.order.items == ["early", "late"] and replayed.tiers is tiers
    assert "hunter2" not in str(runtime.store.read_all(key))


@pytest.mark.parametrize("kind", [agents.RunHooks, agents.AgentHooks])
def test_a_hook_runs_once_and_its_change_is_not_taken_for_a_slower_tools(runtime, key, kind):
    has_ended = asyncio.Event()

    class Counting(kind):
        starts = ends = 0

        async def on_llm_start(self, *_):
            self.starts += 1

        async def on_tool_end(self, run, agent, tool, result):
            self.ends += 1
            run.context["ended"].append(tool.name)
            has_ended.set()

    @function_tool
    async def slow(run: RunContextWrapper[dict]) -> str:
        await has_ended.wait()
        return "ok"

    hooks, contexts = Counting(), [{"ended": []}, {"ended": []}]
    of_agent, of_run = ({"hooks": hooks}, {}) if kind is agents.AgentHooks else ({}, {"hooks": hooks})
    with scripted(one=[[("slow", {}), ("add", {"a": 1, "b": 2})], "done"]) as server:
        durable = Durable(server.agent("one", tools=[slow, add], **of_agent), runtime=runtime)
        for context in contexts:
            durable.run_sync("go", key=key, context=context, **of_run)
    assert contexts == [{"ended": ["add", "slow"]}] * 2 and (hooks.starts, hooks.ends) == (2, 2)


class Seat(NamedTuple):
    row: int


def test_a_tools_value_comes_back_as_it_was_or_else_as_its_text(runtime, key):
    class Opaque:
        def __str__(self):
            return "opaque"

    opaque = Opaque()
    when = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    rich = [
        None,
        b"\xff",
        Decimal("1.10"),
        when,
        Seat(1),
        Tier.GOLD,
        Counter("aab"),
        deque([1], 2),
        float("inf"),
    ]
    rich += [defaultdict(list, a=[1]), SimpleNamespace(a=(1,)), Order(items=["a"]), Path("a"), {"class": 1}]
    tools = [
        function_tool(lambda: rich, name_override="rich"),
        function_tool(lambda: opaque, name_override="opaque"),
    ]
    with scripted(one=[[("rich", {}), ("opaque", {})], "done"]) as server:
        durable = Durable(server.agent("one", tools=tools), runtime=runtime)
        live, replayed = (
            [one.output for one in durable.run_sync("go", key=key).new_items[2:4]] for _ in range(2)
        )
    assert live[0] is rich and live[1] is opaque
    assert replayed == [rich, "opaque"] and [*map(type, replayed[0])] == [*map(type, rich)]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_change_to_the_context_that_cannot_be_stored_fails_the_run(runtime, is_nested):
    @function_tool
    def connect(run: RunContextWrapper[dict]) -> str:
        run.context["db"] = threading.Lock()
        return "ok"

    with scripted(one=[[("two", {"input": "x"})], "done"], two=[[("connect", {})], "done"]) as server:
        agent = server.agent("two", tools=[connect])
        agent = server.agent("one", tools=[agent.as_tool("two", "")]) if is_nested else agent
        with pytest.raises(agents.UserError, match="lock was put in the context's 'db'"):
            Durable(agent, runtime=runtime).run_sync("go", context={})
