"""A replay gives deps the values that they had, however tools and hooks have taken turns with them."""

import asyncio
import random
import threading

import pydantic_site
import pytest
from agentgpu import InvalidError
from pydantic_ai import Agent, FunctionToolResultEvent, ModelRetry, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability, Hooks, ProcessEventStream
from pydantic_site import model_at
from scripted import PATIENCE_S, until
from shared_state import Basket, Shopper, Tally, live_and_replayed

site = pydantic_site.site


def twice(site, agent, make=Tally):
    return live_and_replayed(lambda deps: site.durable(agent).run_sync("go", deps=deps, key=site.key), make)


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


def test_a_change_inside_an_object_of_a_plain_class_is_replayed(site):
    site.says([("pick", {})], "done")

    def pick(ctx: RunContext[Shopper]):
        ctx.deps.basket.items.append(1)

    agent = site.durable(Agent(site.model, tools=[pick]), deps=lambda _: Shopper())
    both = live_and_replayed(lambda deps: agent.run_sync("go", deps=deps, key=site.key), Shopper)
    assert [one.basket.items for one in both] == [[1], [1]]


def test_a_private_field_is_not_replayed_and_a_change_inside_a_member_is_refused(site):
    site.says([("pick", {})], "done")

    def pick(ctx: RunContext[dict]):
        ctx.deps["_picks"] += 1
        for basket in ctx.deps.get("open", ()):
            basket.items.append(1)

    agent = Agent(site.model, tools=[pick])
    assert twice(site, agent, lambda: {"_picks": 0}) == ({"_picks": 1}, {"_picks": 0})
    with pytest.raises(
        InvalidError, match="a Basket that is a set's member or a dict's key in the deps's 'open'"
    ):
        site.durable(agent, deps=lambda _: None).run_sync("go", deps={"_picks": 0, "open": {Basket()}})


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


@pytest.mark.parametrize("seed", range(4))
def test_hooks_that_change_deps_between_awaits_are_replayed_exactly(site, seed):
    site.says(*[[("work", {"name": f"{turn}{name}"}) for name in "abcd"] for turn in range(2)], "done")
    dice = random.Random(seed)

    async def pause():
        for _ in range(dice.choice([1, 5, 30])):
            await asyncio.sleep(0)

    async def change(deps, line):
        for number in range(2):
            deps.add(f"{line} {number}")
            await pause()

    class Counting(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, args, handler, **_):
            await pause()
            await change(ctx.deps, f"before {args['name']}")
            result = await handler(args)
            await change(ctx.deps, f"after {args['name']}")
            return result

    async def work(ctx: RunContext[Tally], name: str):
        await change(ctx.deps, name)

    class Last(AbstractCapability):
        async def before_model_request(self, ctx, request):
            seen.append(sorted(ctx.deps.log))
            return request

    seen = []
    agent = Agent(site.model, deps_type=Tally, tools=[work], capabilities=[Counting(), Last()])
    live, replayed = twice(site, agent)
    assert live.count == replayed.count == len(set(replayed.log)) == 48 and seen[:3] == seen[3:]


def test_a_change_that_a_hooks_thread_may_have_made_twice_is_refused(site):
    site.says([("work", {"name": "fast"}), ("work", {"name": "slow"})], "done")
    (is_in_hook, may_change, has_changed, has_ended), hooks = (threading.Event() for _ in range(4)), Hooks()

    @hooks.on.after_tool_execute
    def count(ctx, *, args, result, **_):
        if args["name"] == "fast":
            is_in_hook.set()
            may_change.wait(PATIENCE_S)
            ctx.deps.count += 1
            has_changed.set()
            has_ended.wait(PATIENCE_S)
        has_ended.set()
        return result

    async def work(name: str):
        if name == "slow":
            await asyncio.to_thread(is_in_hook.wait, PATIENCE_S)
            asyncio.get_running_loop().call_soon(may_change.set)
            await asyncio.to_thread(has_changed.wait, PATIENCE_S)

    agent = site.durable(Agent(site.model, deps_type=Tally, tools=[work], capabilities=[hooks]))
    agent.run_sync("go", deps=Tally(), key=site.key)
    with pytest.raises(InvalidError, match="a hook has changed the deps's 'count'"):
        agent.run_sync("go", deps=Tally(), key=site.key)


def test_hooks_may_keep_what_cant_be_stored_in_a_field_that_tools_leave_alone(site):
    site.says([("work", {}), ("work", {})], "done")

    class Locking(AbstractCapability):
        async def before_tool_execute(self, ctx, *, args, **_):
            ctx.deps.log.append(threading.Lock())
            return args

    async def work(ctx: RunContext[Tally]):
        ctx.deps.count += 1

    both = twice(site, Agent(site.model, deps_type=Tally, tools=[work], capabilities=[Locking()]))
    assert [(one.count, len(one.log)) for one in both] == [(2, 2)] * 2


def test_a_repeated_tool_whose_first_change_was_stored_with_its_siblings_fails_the_run(site):
    site.says([("again", {}), ("other", {})], "done")
    has_begun, has_changed = asyncio.Event(), asyncio.Event()

    async def again(ctx: RunContext[Tally]):
        await has_begun.wait()
        ctx.deps.count += 1
        if not has_changed.is_set():
            has_changed.set()
            await asyncio.Future()

    async def other():
        has_begun.set()
        await has_changed.wait()

    def make():
        agent = Agent(model_at(site.server.url), deps_type=Tally, tools=[again, other])
        return site.durable(agent, tools={"again": {"safe_to_repeat": True}})

    async def interrupted():
        running = asyncio.ensure_future(make().run("go", deps=Tally(), key=site.key))
        await asyncio.to_thread(
            until, lambda: has_changed.is_set() and len(site.runtime.get(site.key).messages) == 3
        )
        assert not running.done()

    asyncio.run(interrupted())
    with pytest.raises(InvalidError, match="has run again and changed the deps's 'count'"):
        make().run_sync("go", deps=Tally(), key=site.key)


@pytest.mark.parametrize("is_a_cache", [False, True])
def test_a_replay_of_a_run_that_shared_its_deps_repeats_only_what_has_no_order(site, is_a_cache):
    site.says([("note", {})], "done")
    both = asyncio.Barrier(2)

    async def note(ctx: RunContext[dict]):
        await both.wait()
        ctx.deps.update({ctx.run_id: 1} if is_a_cache else {"count": ctx.deps["count"] + 1})
        await both.wait()

    async def main(deps):
        await asyncio.gather(*(agent.run("go", deps=deps, key=f"{site.key}-{n}") for n in range(2)))

    agent = site.durable(Agent(site.model, tools=[note]), deps=lambda _: None)
    asyncio.run(main(live := {"count": 0}))
    asyncio.run(main(live))
    if is_a_cache:
        asyncio.run(main(replayed := {"count": 0}))
        assert replayed == live and len(live) == 3
    else:
        with pytest.raises(InvalidError, match="its own deps"):
            asyncio.run(main({"count": 0}))
        assert live == {"count": 2}


def test_a_run_inside_a_tool_may_change_its_callers_deps(site):
    site.says([("delegate", {})], "done", help=[[("note", {})], "done"])

    def note(ctx: RunContext[Tally]):
        ctx.deps.add("inner")

    async def delegate(ctx: RunContext[Tally]):
        ctx.deps.add("outer")
        await helper.run("help", deps=ctx.deps)

    helper = site.durable(Agent(site.model, tools=[note]), name="helper")
    assert (
        twice(site, Agent(site.model, deps_type=Tally, tools=[delegate]))
        == (Tally(2, ["outer", "inner"]),) * 2
    )


def listening(site, way, tools, hooks=()):
    """Gives a function that runs an agent, whose handler adds a line to the deps for each tool's result."""

    def hear(deps, event):
        if isinstance(event, FunctionToolResultEvent):
            deps.add("heard")
            heard.set()

    async def handler(ctx, events):
        async for event in events:
            hear(ctx.deps, event)

    class Listener(AbstractCapability):
        async def on_event(self, ctx, *, event):
            hear(ctx.deps, event)

    async def run(deps):
        options = {"deps": deps, "key": site.key}
        if way == "run_stream_events":
            async with agent.run_stream_events("go", **options) as events:
                async for event in events:
                    hear(deps, event)
        elif way == "run_stream":
            async with agent.run_stream("go", **options, event_stream_handler=handler) as stream:
                await stream.get_output()
        else:
            await agent.run("go", **options, event_stream_handler=handler if way == "handler" else None)

    heard = threading.Event()
    own = {"on_event": [Listener()], "observer": [ProcessEventStream(handler)]}.get(way, [])
    agent = site.durable(Agent(site.model, deps_type=Tally, tools=tools, capabilities=[*own, *hooks]))
    return lambda deps: asyncio.run(run(deps)), heard


@pytest.mark.parametrize("way", ["handler", "on_event", "observer", "run_stream", "run_stream_events"])
def test_a_handlers_change_that_a_parallel_tool_has_stored_is_not_made_twice(site, way):
    site.says([("work", {"is_slow": False}), ("work", {"is_slow": True})], "done")

    def work(is_slow: bool):
        if is_slow:
            slow_has_begun.set()
        assert (heard if is_slow else slow_has_begun).wait(PATIENCE_S)

    slow_has_begun = threading.Event()
    run, heard = listening(site, way, [work])
    run(live := Tally())
    assert live.count == 2
    with pytest.raises(InvalidError, match="an event handler or a validator has changed the deps's"):
        run(Tally())


@pytest.mark.parametrize("calls", [1, 2])
def test_a_handler_may_change_deps_between_tools(site, calls):
    site.says([("work", {})] * calls, "done")

    def work(ctx: RunContext[Tally]):
        ctx.deps.add("work")

    run, _ = listening(site, "handler", [Tool(work, sequential=calls > 1)])
    assert live_and_replayed(run) == (Tally(2 * calls, ["work", "heard"] * calls),) * 2


def test_validators_and_hooks_may_change_deps_before_and_after_parallel_tools(site):
    site.says([("work", {}), ("work", {})], "done")

    async def work(ctx: RunContext[Tally]):
        ctx.deps.add("work")

    class Counting(AbstractCapability):
        async def after_node_run(self, ctx, *, result, **_):
            ctx.deps.add("node")
            return result

        async def on_event(self, ctx, *, event):
            pass

    tools = [Tool(work, args_validator=lambda ctx: ctx.deps.add("valid"))]
    live, replayed = twice(site, Agent(site.model, deps_type=Tally, tools=tools, capabilities=[Counting()]))
    assert live == replayed and live.log.count("valid") == 2


def test_an_output_validators_change_beside_a_tool_is_not_made_twice(site):
    site.says([("work", {}), ("final_result", {"response": 1})])
    has_begun, has_changed = asyncio.Event(), asyncio.Event()

    async def work():
        has_begun.set()
        await has_changed.wait()

    async def validate(ctx: RunContext[Tally], output: int):
        await has_begun.wait()
        if has_changed.is_set():
            await asyncio.to_thread(until, lambda: ctx.deps.count)
        ctx.deps.count += 1
        has_changed.set()
        return output

    agent = Agent(site.model, deps_type=Tally, tools=[work], output_type=int, end_strategy="exhaustive")
    agent.output_validator(validate)
    with pytest.raises(InvalidError, match="a validator has changed the deps's 'count'"):
        twice(site, agent)
    assert site.runtime.get(site.key).ending == "done"
