"""A replay gives the context the values that it had, however tools and hooks have taken turns with it."""

import asyncio
from contextlib import nullcontext
from dataclasses import field, make_dataclass

import agents
import pytest
from agentgpu import Limits
from agentgpu.integrations import _trees
from agentgpu.integrations.openai_agents import Durable
from agents import RunContextWrapper, function_tool
from scripted import until
from shared_state import Shopper, Tally, live_and_replayed
from test_openai_agents_script import FAST, model_at, scripted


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


def test_a_change_inside_an_object_of_a_plain_class_is_replayed_once(runtime, key):
    def instructions(run, agent):
        run.context.basket.items.append("asked")
        return "Help."

    @function_tool
    def pick(run: RunContextWrapper[Shopper]) -> str:
        run.context.basket.items.append(1)
        return "ok"

    with scripted(one=[[("pick", {}), ("two", {"input": "x"})], "done"], two=["hi"]) as server:
        helper = server.agent("two").clone(instructions=instructions).as_tool("two", "")
        live, replayed = twice(runtime, key, server.agent("one", tools=[pick, helper]), Shopper)
    assert replayed.basket.items == live.basket.items and {*live.basket.items} == {1, "asked"}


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


def interrupted(workers, make, has_come):
    """Starts the run in a worker, and takes that away when `has_come`."""

    async def main(worker):
        running = asyncio.ensure_future(make(worker).run("go", key="k", context=Tally()))
        await asyncio.to_thread(lambda: until(has_come) and worker.close())
        await asyncio.gather(running, return_exceptions=True)

    asyncio.run(main(workers()))


@pytest.mark.parametrize("kind", ["tool", "guardrail"])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_step_that_was_cut_short_does_not_repeat_a_change_that_is_stored(workers, durable, kind, is_early):
    begun = []

    async def hang(run, *_):
        is_first = not begun
        begun.append(1)
        if is_early:
            run.context.add("hang")
        if is_first:
            await asyncio.Future()
        if not is_early:
            run.context.add("hang")
        return agents.GuardrailFunctionOutput(None, False)

    @function_tool
    async def other(run: RunContextWrapper[Tally]) -> str:
        await asyncio.to_thread(until, lambda: begun)
        run.context.add("other")
        return "stored"

    def make(runtime):
        agent = server.agent(
            "one", model=model_at(server.url), tools=[other, agents.FunctionTool("hang", "", {}, hang)]
        )
        agent.input_guardrails = [agents.InputGuardrail(hang)] * (kind == "guardrail")
        return Durable(agent, runtime=runtime, tools={"hang": {"safe_to_repeat": True}})

    with scripted(one=[[("other", {}), ("hang", {})][: 1 + (kind == "tool")], "done"]) as server:
        interrupted(
            workers, make, lambda: begun and "stored" in [one.text for one in durable.get("k").messages]
        )
        with pytest.raises(agents.UserError, match=r"cut short.*'count'") if is_early else nullcontext():
            make(durable).run_sync("go", key="k", context=(context := Tally()))
            assert context == Tally(2, ["other", "hang"])


def test_no_change_of_runs_in_parallel_tools_is_dropped_after_a_crash(workers, durable):
    done, is_repeated = [], []

    @function_tool
    async def note(run: RunContextWrapper[Tally]) -> str:
        return run.context.add("note") or "ok"

    @function_tool
    async def consult(run: RunContextWrapper[Tally], name: str) -> str:
        first = "b" if is_repeated else "a"
        await asyncio.to_thread(until, lambda: name == first or first in done)
        try:
            await agents.Runner.run(
                server.agent("two", tools=[note], model=model_at(server.url)), "go", context=run.context
            )
        finally:
            done.append(name)
        return "ok" if is_repeated else await asyncio.Future()

    def make(runtime):
        agent = server.agent("one", model=model_at(server.url), tools=[consult])
        return Durable(agent, runtime=runtime, tools={"consult": {"safe_to_repeat": True}}, limits=FAST)

    with scripted(
        one=[[("consult", {"name": name}) for name in "ab"], "done"], two=[[("note", {})], "hi"]
    ) as server:
        interrupted(workers, make, lambda: len(done) == 2 and len(durable.get("k").messages) >= 2)
        done.clear()
        is_repeated.append(True)
        with pytest.raises(Exception, match="a replay can't repeat a change to"):
            make(durable).run_sync("go", key="k", context=Tally())


def test_runs_that_change_one_context_at_once_are_not_replayed_into_it(runtime, key):
    barrier = asyncio.Barrier(2)

    @function_tool
    async def note(run: RunContextWrapper[Tally]) -> str:
        await barrier.wait()
        return run.context.add("note") or "ok"

    async def both(context):
        await asyncio.gather(*(durable.run("go", key=key + name, context=context) for name in "ab"))

    with scripted(one=[[("two", {"input": "x"})], "done"], two=[[("note", {})], "hi"]) as server:
        two = server.agent("two", tools=[note]).as_tool("two", "")
        durable = Durable(server.agent("one", tools=[two]), runtime=runtime)
        asyncio.run(both(live := Tally()))
        with pytest.raises(Exception, match="Give each run its own context"):
            durable.run_sync("go", key=key + "a", context=Tally())
    assert live == Tally(2, ["note", "note"])
