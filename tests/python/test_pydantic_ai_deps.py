"""A replay gives deps the values that they had, however tools and hooks have taken turns with them."""

import asyncio
from dataclasses import dataclass, field

import pytest
from frameworks import provider
from pydantic_ai import Agent, ModelRetry, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability
from scripted import until
from test_pydantic_ai import Site, Wire, model_at


@pytest.fixture
def site(runtime):
    with provider(Wire, None) as server:
        yield Site(server, runtime)


@dataclass
class Tally:
    count: int = 0
    log: list[str] = field(default_factory=list)

    def add(self, line):
        self.count += 1
        self.log.append(line)


def twice(site, agent, make=Tally):
    """The deps of a run, and those of its replay."""
    both = make(), make()
    for deps in both:
        site.durable(agent).run_sync("go", deps=deps, key=site.key)
    return both


@pytest.mark.parametrize("is_sequential", [False, True])
def test_a_hooks_change_is_made_once_although_a_slower_tool_has_seen_it(site, is_sequential):
    site.says([("work", {"name": "fast" if is_sequential else "slow"}), ("work", {"name": "other"})], "done")
    has_ended = asyncio.Event()

    class Counting(AbstractCapability):
        async def before_tool_execute(self, ctx, *, args, **_):
            ctx.deps.add("before")
            return args

        async def after_tool_execute(self, ctx, *, args, result, **_):
            ctx.deps.add(f"after {args['name']}")
            has_ended.set()
            return result

    async def work(ctx: RunContext[Tally], name: str):
        if name == "slow":
            await has_ended.wait()
            await asyncio.sleep(0.01)
        ctx.deps.add(name)

    tools = [Tool(work, sequential=is_sequential)]
    live, replayed = twice(site, Agent(site.model, deps_type=Tally, tools=tools, capabilities=[Counting()]))
    assert replayed == live and live.count == 6


def test_a_repeated_tool_begins_with_what_its_sibling_has_stored(site):
    site.says([("again", {}), ("first", {})], "{}")
    seen, hooked = [], []

    class Slow(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, args, **_):
            if call.tool_name == "first" and seen:
                await asyncio.sleep(0.3)  # So the other tool starts first.
            return args

        async def after_tool_execute(self, ctx, *, call, result, **_):
            hooked.append(call.tool_name)
            return result

    async def first(ctx: RunContext[Tally]):
        ctx.deps.add("first")

    async def again(ctx: RunContext[Tally]):
        if not hooked:
            seen.append("begun")
            await asyncio.Future()
        ctx.deps.add("again")
        return str(ctx.deps.log)

    def make():
        agent = Agent(model_at(site.server.url), deps_type=Tally, tools=[again, first], capabilities=[Slow()])
        return site.durable(agent, tools={"again": {"safe_to_repeat": True}})

    async def interrupted():
        running = asyncio.ensure_future(make().run("go", deps=Tally(), key=site.key))
        await asyncio.to_thread(until, lambda: hooked and site.runtime.get(site.key).usage.tool_calls)
        assert not running.done()

    asyncio.run(interrupted())
    for _ in range(2):
        assert "['first', 'again']" in make().run_sync("go", deps=(deps := Tally()), key=site.key).output
        assert deps == Tally(2, ["first", "again"])


def test_a_replay_does_not_fill_a_list_that_the_tool_replaced(site):
    site.says([("promote", {})], "done")
    everyones = ["read"]

    def promote(ctx: RunContext[dict]):
        ctx.deps["rights"] = ["read", "write"]

    both = twice(site, Agent(site.model, tools=[promote]), lambda: {"rights": everyones})
    assert both == ({"rights": ["read", "write"]},) * 2 and everyones == ["read"]


def test_an_exception_does_not_bring_along_the_changes_to_another_runs_deps(site):
    site.says([("delegate", {})], "done", help=[[("crash", {})]])

    def crash(ctx: RunContext[Tally]):
        ctx.deps.add("inner")
        raise KeyError

    async def delegate(ctx: RunContext[Tally]):
        await helper.run("help", deps=Tally())

    class Forgiving(AbstractCapability):
        async def on_tool_execute_error(self, ctx, **_):
            return "forgiven"

    helper = site.durable(Agent(site.model, tools=[crash]), name="helper")
    agent = Agent(site.model, deps_type=Tally, tools=[delegate], capabilities=[Forgiving()])
    assert twice(site, agent) == (Tally(), Tally())


def test_a_list_that_grows_is_not_stored_again(site):
    site.says(*([("note", {"number": n})] for n in range(6)), "done")

    def note(ctx: RunContext[Tally], number: int):
        ctx.deps.add(f"line-{number}")
        if number == 3:
            raise ModelRetry("again")

    live, replayed = twice(site, Agent(site.model, deps_type=Tally, tools=[note]))
    stored = b"".join(map(bytes, site.runtime.store.read_all(site.key).values()))
    assert replayed == live and (live.count, stored.count(b"line-0")) == (6, 1)
