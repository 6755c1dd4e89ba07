"""Plain agents and direct requests inside a durable run are counted, limited and stored as its own are."""

import asyncio
import threading
from decimal import Decimal

import pydantic_site
import pytest
from agentgpu import Budget, Ending, Limits, Rate
from agentgpu.integrations.pydantic_ai import LimitError
from agentgpu.models import Price
from provider_server import HANG
from pydantic_ai import (
    Agent,
    ModelRequest,
    RunContext,
    RunUsage,
    direct,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_site import Wire, drain, model_at, pay
from scripted import PATIENCE_S

site = pydantic_site.site


@pytest.mark.parametrize("is_durable", [False, True])
def test_an_agent_that_a_tool_delegates_to_is_counted_once(site, is_durable):
    site.says([("delegate", {}), ("delegate", {})], "{}", help=[pay(1), "{}"])
    helper = site.durable(name="helper") if is_durable else site.agent()

    async def delegate(ctx: RunContext) -> str:
        return (await helper.run("help", usage=ctx.usage)).output

    agent = site.durable(Agent(site.model, tools=[delegate]))
    for _ in range(2):
        usage = agent.run_sync("go", key=site.key).usage
        assert (usage.requests, usage.tool_calls, usage.total_tokens) == (6, 4, 78)
    assert (site.runtime.get(site.key).usage.tokens, site.requests) == (78, 6)


HELP = [ModelRequest.user_text_prompt("help")]


async def by_agent(model):
    return (await Agent(model).run("help")).output


async def by_stream(model):
    async with Agent(model).run_stream("help") as stream:
        return await stream.get_output()


async def directly(model):
    return (await direct.model_request(model, HELP)).text


async def by_direct_stream(model):
    async with direct.model_request_stream(model, HELP) as stream:
        async for _ in stream:
            pass
    return stream.get().text


def asking(site, ask, where):
    """Its output ends with what `ask` gives."""
    site.says([("delegate", {})], "{}", help=["helped"])

    async def delegate() -> str:
        if where == "thread":
            return await asyncio.to_thread(lambda: asyncio.run(ask(model_at(site.server.url))))
        return await ask(site.model) if where == "tool" else ""

    class Asking(AbstractCapability):
        async def after_tool_execute(self, ctx, *, result, **_):
            return await ask(site.model) if where == "hook" else result

    return Agent(site.model, tools=[delegate], capabilities=[Asking()])


@pytest.mark.parametrize(
    ("ask", "where", "method"),
    [
        (by_agent, "tool", "iter"),
        (by_agent, "hook", "run_stream"),
        (by_stream, "thread", "run"),
        (directly, "hook", "run"),
        (by_direct_stream, "tool", "run"),
    ],
)
def test_a_request_is_counted_and_stored_wherever_it_is_made(site, ask, where, method):
    async def main(agent):
        for _ in range(2):
            if method == "run":
                assert (await agent.run("go", key=site.key)).output == "helped"
            else:
                assert await drain(agent, method, key=site.key) == "helped"

    asyncio.run(main(site.durable(asking(site, ask, where), price=Price(1e6, 1e6))))
    usage = site.runtime.get(site.key).usage
    assert (usage.steps, usage.tokens, usage.cost, site.requests) == (3, 39, 39, 3)


@pytest.mark.parametrize("ending", [Ending.OUT_OF_STEPS, Ending.OUT_OF_BUDGET])
def test_a_limit_stops_a_plain_agent_midway(site, ending):
    site.says([("delegate", {})], help=[*map(pay, range(9))])
    limits = (
        Limits(steps=3)
        if ending is Ending.OUT_OF_STEPS
        else Limits(shared=Budget(site.key, tokens=39, reserve=13))
    )

    async def delegate():
        await site.agent().run("help")

    with pytest.raises(LimitError) as raised:
        site.durable(Agent(site.model, tools=[delegate])).run_sync("go", limits=limits)
    assert (raised.value.result.ending, site.requests) == (ending, 3)


def test_plain_agents_wait_their_turn_at_a_rate_and_only_one_layer_retries(site):
    running, most = [], []

    def respond(_):
        running.append(1)
        most.append(len(running))
        threading.Event().wait(0.01)
        running.pop()
        return Wire.reply("ok") if len(most) > 1 else Wire.error(500)

    async def delegate():
        return "".join(await asyncio.gather(*(by_agent(site.model) for _ in range(3))))

    site.says([("delegate", {})], "{}", help=[respond])
    limits = Limits(backoff=0.001, shared=Rate(site.key, concurrent=1))
    assert site.durable(Agent(site.model, tools=[delegate]), limits=limits).run_sync("go").output == "okokok"
    assert most == [1] * 4
    assert {one.headers["x-stainless-retry-count"] for one in site.server.received} == {"0"}


def test_a_repeated_tool_gets_each_stored_reply_for_its_own_request(site):
    site.says([("delegate", {})], "{}", a=["A"], b=["B"], c=["C"])
    attempts = ["cba", "ab"]

    async def delegate():
        said = [(await Agent(site.model).run(prompt)).output for prompt in attempts.pop()]
        if attempts:
            raise ConnectionError
        return "".join(said)

    agent = site.durable(Agent(site.model, tools=[delegate]), tools={"delegate": {"safe_to_repeat": True}})
    assert (agent.run_sync("go").output, site.requests) == ("CBA", 5)


def test_requests_outside_the_run_are_left_alone(site):
    has_arrived, left = threading.Event(), []

    def respond(_):
        if has_arrived.is_set():
            return Wire.reply("late")
        has_arrived.set()
        return HANG

    async def leave_one():
        left.append(asyncio.ensure_future(Agent(site.model).run("late")))
        await asyncio.to_thread(has_arrived.wait, PATIENCE_S)

    async def main():
        agent = site.durable(Agent(site.model, tools=[leave_one]), limits=Limits(steps=3))
        async with agent.run_stream("go", key=site.key) as stream:
            said = [await by_agent(site.model), await directly(site.model), await stream.get_output()]
        return [*said, await by_agent(site.model), (await left[0]).output]

    site.says([("leave_one", {})], "done", help=["helped"], late=[respond])
    assert asyncio.run(main()) == ["helped", "helped", "done", "helped", "late"]


@pytest.mark.parametrize("has_progress", [False, True])
def test_a_plain_agents_loop_is_stopped_unless_its_results_change(site, has_progress):
    site.says([("delegate", {})], "{}", help=[*[[("look", {})]] * 6, "found"])
    looks = []

    async def look():
        looks.append(1)
        return len(looks) if has_progress else 0

    async def delegate():
        return (await Agent(site.model, tools=[look]).run("help")).output

    agent = site.durable(Agent(site.model, tools=[delegate]))
    if has_progress:
        assert agent.run_sync("go").output == "found"
    else:
        with pytest.raises(LimitError) as raised:
            agent.run_sync("go")
        assert raised.value.result.ending is Ending.LOOPING and len(looks) < 6


@pytest.mark.parametrize("helper", [None, "shared", "added", "durable"])
def test_usage_that_a_tool_adds_by_hand_is_charged_once(site, helper):
    site.says([("search", {})], "done", help=["helped"])

    async def search(ctx: RunContext):
        if helper == "shared":
            async with Agent(site.model).run_stream("help", usage=ctx.usage) as stream:
                await stream.get_output()
        elif helper:
            other = site.durable(name="helper") if helper == "durable" else Agent(site.model)
            ctx.usage.incr((await other.run("help")).usage)
        ctx.usage.incr(RunUsage(input_tokens=100, output_tokens=7, cost=Decimal(2)))

    agent, tokens = site.durable(Agent(site.model, tools=[search])), 107 + 13 * (3 if helper else 2)
    for _ in range(2):
        assert agent.run_sync("go", key=site.key).usage.total_tokens == tokens
    usage = site.runtime.get(site.key).usage
    assert (usage.tokens, usage.cost) == (tokens, 2)


def test_usage_that_a_tool_adds_by_hand_uses_up_a_budget(site):
    site.says([("search", {})], "done")

    def search(ctx: RunContext):
        ctx.usage.input_tokens += 1000

    limits = Limits(shared=Budget(site.key, tokens=500, reserve=13))
    with pytest.raises(LimitError) as raised:
        site.durable(Agent(site.model, tools=[search])).run_sync("go", limits=limits)
    assert (raised.value.result.ending, site.requests) == (Ending.OUT_OF_BUDGET, 1)
