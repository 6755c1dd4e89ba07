"""One account of spend, through retries, timeouts, cancels, sub-agents, hooks and wrappers."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from agentgpu import (
    Agent,
    Budget,
    Ending,
    InvalidError,
    Limits,
    Reply,
    Runtime,
    ToolCall,
    Usage,
    tool,
)
from agentgpu._spend import Metered, Spend, current_account
from metered import ESTIMATE, HANG, NO_REPORT, QUICK, REFUSE, Provider, spend_of, spent
from scripted import PATIENCE_S, Script, calls, counting, echo, outcomes, until


def test_every_attempt_counts_and_one_without_a_report_is_estimated(any_runtime, budget):
    model = Provider(REFUSE, NO_REPORT, HANG, calls("echo"), "done")
    limits = Limits(backoff=0.001, model_timeout=0.3, shared=budget)
    agent = Agent(model, [echo], limits=limits, runtime=any_runtime)
    result = agent.run("go", key=budget.name)
    assert result.ok and spend_of(result) == spent(2, estimates=2)
    assert agent.run("go", key=budget.name) == result
    balance = any_runtime.balance(budget)
    assert (balance.spent, balance.reserved) == (result.usage.cost, 0)


def test_failed_attempts_reach_the_limit(runtime):
    model = Provider(NO_REPORT)
    result = Agent(model, limits=Limits(attempts=None, backoff=0.001, tokens=2500), runtime=runtime).run("go")
    assert (result.ending, model.calls) == (Ending.OUT_OF_TOKENS, 3) and "3000 were used" in result.reason


def test_a_cancelled_call_is_estimated(any_runtime, budget):
    model = Provider(HANG)
    run = Agent(model, limits=Limits(shared=budget), runtime=any_runtime).start("go")
    assert model.hanging.wait(PATIENCE_S)
    run.cancel()
    assert spend_of(run.result(PATIENCE_S)) == spent(0, estimates=1)
    assert (any_runtime.balance(budget).spent, any_runtime.balance(budget).reserved) == (8, 0)


def test_a_users_own_model_is_taken_at_its_word_even_if_late_or_unusable(runtime):
    def model(request):
        if request.attempt == 1:
            second.wait(PATIENCE_S)
            return Reply("late", input_tokens=100)
        second.set()
        until(lambda: current_account.get().has_entries)
        return Reply(None, input_tokens=20)

    second = threading.Event()
    run = Agent(model, limits=Limits(backoff=0.001, model_timeout=0.5), runtime=runtime).start("go")
    assert spend_of(run.result(PATIENCE_S)) == (120, 0, 0, False)
    assert Agent(lambda _: "free", runtime=runtime).run("go").usage == Usage(steps=1)


async def passes_on(base, request):
    return await base(request)


async def only_text(base, request):
    return (await base(request)).text


async def copies(base, request):
    reply = await base(request)
    return Reply(reply.text, (), reply.input_tokens, reply.output_tokens, reply.cost)


async def best_of_two(base, request):
    return (await asyncio.gather(base(request), base(request)))[0]


async def adds_up_two(base, request):
    await base(request)
    return replace(await base(request), input_tokens=20, output_tokens=2, cost=0.5)


async def routes_to_its_own(base, request):
    await base(request)
    return Reply("mine", (), 20, 2, 0.5)


async def in_a_bare_thread(base, request):
    with ThreadPoolExecutor() as pool:
        return await asyncio.wrap_future(pool.submit(asyncio.run, base(request)))


async def in_another_loop(base, request):
    return await asyncio.to_thread(asyncio.run, base(request))


@pytest.mark.parametrize(
    ("wrapper", "reports"),
    [
        (passes_on, 1),
        (only_text, 1),
        (copies, 1),
        (best_of_two, 2),
        (adds_up_two, 2),
        (routes_to_its_own, 3),
        (in_a_bare_thread, 1),
        (in_another_loop, 1),
    ],
)
def test_a_wrapped_providers_calls_count_once(durable, budget, wrapper, reports):
    async def model(request):
        return await wrapper(base, request)

    base = Provider("done")
    result = Agent(model, limits=Limits(shared=budget), runtime=durable).run("go")
    assert result.ok and spend_of(result) == spent(reports)
    assert durable.balance(budget).spent == result.usage.cost


@pytest.mark.parametrize("has_its_own_budget", [False, True])
def test_a_sub_agent_that_times_out_counts_for_its_callers_and_their_budgets(
    any_runtime, budget, has_its_own_budget
):
    own = Budget(f"{budget.name}!", tokens=100_000, reserve=1)
    limits = Limits(shared=own if has_its_own_budget else None)
    inner = Agent(Provider(calls("echo"), HANG), [echo], name="inner", limits=limits)
    middle = Agent(Script(Reply("", [ToolCall("inner", {"task": "b"})], 10, 1, 0.25)), [inner], name="middle")
    model = Provider(calls("middle", task="a"), "done")
    agent = Agent(model, [middle.as_tool(timeout=1)], limits=Limits(shared=budget), runtime=any_runtime)
    result = agent.run("go")
    assert outcomes(result) == ["timed_out"] and spend_of(result) == spent(4, estimates=1)
    assert any_runtime.balance(budget).spent == result.usage.cost
    assert any_runtime.balance(own).spent == (1011 if has_its_own_budget else 0)


def test_a_sub_agent_without_a_budget_stops_at_its_callers(runtime):
    budget = Budget("inherited", tokens=100, reserve=10)
    inner = Agent(Script(counting("echo", input_tokens=10)), [echo], name="inner")
    result = Agent(
        Script(calls("inner", task="a")), [inner], limits=Limits(shared=budget), runtime=runtime
    ).run("go")
    assert (result.ending, result.usage.tokens, runtime.balance(budget).spent) == (
        Ending.OUT_OF_BUDGET,
        100,
        100,
    )


def test_a_sub_agent_with_a_budget_of_its_own_stops_at_its_callers_too(any_runtime, budget):
    small = replace(budget, cost=3)
    limits = Limits(shared=replace(budget, name=f"{budget.name}!"))
    inner = Agent(Script(counting("echo", cost=1.0)), [echo], name="inner", limits=limits)
    result = Agent(
        Script(calls("inner", task="a")), [inner], limits=Limits(shared=small), runtime=any_runtime
    ).run("go")
    assert (result.ending, result.usage.cost) == (Ending.OUT_OF_BUDGET, 3)


def test_a_hooks_run_does_not_wait_for_its_callers_reservation(runtime, budget):
    async def summarise(request):
        assert (await Agent(Provider("hi"), limits=limits, runtime=runtime).arun("a")).ok
        return request

    limits = Limits(shared=replace(budget, cost=1.5))
    run = Agent(Provider("done"), before_model=summarise, limits=limits, runtime=runtime).start("go")
    assert spend_of(run.result(PATIENCE_S)) == spent(2)


def test_a_stream_that_ends_with_its_run_counts_as_far_as_it_had_come(runtime, budget):
    async def model(request):
        async with Metered(ESTIMATE, lambda: Spend(1000, 500, 9.0, estimated=True)):
            await asyncio.Event().wait()

    result = Agent(model, limits=Limits(time=0.2, shared=budget), runtime=runtime).run("go")
    assert spend_of(result) == (1000, 500, 9.0, True) and runtime.balance(budget).spent == 9


def test_a_wrapped_sub_agent_is_not_run_again_after_a_crash():
    sub_agent = Agent(Script("done"), name="inner").as_tool()
    wrapped = tool(functools.wraps(sub_agent)(lambda task: sub_agent(task.strip())))
    assert (sub_agent._vars["safe_to_repeat"], wrapped._vars["safe_to_repeat"]) == (1, 0)


@pytest.mark.parametrize("where", ["this runtime", "another runtime"])
def test_what_hooks_and_tools_spend_counts_for_their_run(durable, runtime, budget, where):
    helper = Agent(
        Provider("hi"), limits=Limits(shared=budget), runtime=durable if where == "this runtime" else runtime
    )

    async def summarise(request):
        await helper.arun("a")
        await Provider("a summary")(request)
        return request

    def ask():
        return helper.run("b")

    async def main():
        return await agent.arun("go", key="k")

    model = Provider(calls("ask"), "done")
    agent = Agent(model, [ask], before_model=summarise, limits=Limits(shared=budget), runtime=durable)
    result = asyncio.run(main())
    assert spend_of(result) == spent(7) and agent.run("go", key="k") == result
    assert durable.balance(budget).spent == 7 * 0.25


def test_a_chat_adds_up_its_turns_in_any_process(tmp_path):
    for _ in range(3):
        with Runtime(tmp_path) as runtime:
            agent = Agent(Provider(NO_REPORT, "hi"), limits=replace(QUICK, tokens=2500), runtime=runtime)
            result = agent.chat(key="k").say("go")
    assert result.ending is Ending.OUT_OF_TOKENS and spend_of(result) == spent(2, estimates=3)


@pytest.mark.parametrize("place", ["a wrapper", "a sub-agent", "a hook", "a tool"])
@pytest.mark.parametrize("limits", [Limits(cost=5), Limits(shared=Budget("priced", cost=5, reserve=1))])
def test_with_a_limit_on_cost_the_first_reply_without_a_price_ends_the_run(runtime, place, limits):
    base = Provider("hi", unpriced="Local('m')")

    async def wrapped(request=None):
        return (await base(request)).text

    async def hook(request):
        await wrapped()
        return request

    model, tools, before_model = {
        "a wrapper": (wrapped, [], None),
        "a sub-agent": (Script(calls("inner", task="a")), [Agent(wrapped, name="inner")], None),
        "a hook": (Script(calls("echo")), [echo], hook),
        "a tool": (Script(calls("wrapped")), [tool(wrapped)], None),
    }[place]
    result = Agent(model, tools, before_model=before_model, limits=limits, runtime=runtime).run("go")
    assert (result.ending, base.calls, result.usage.tokens) == (Ending.FAILED, 1, 11)
    assert "give the model Local('m') a `price`" in result.reason


def test_a_wrapper_may_price_a_reply_itself(runtime):
    async def priced(request):
        return replace(await Provider("hi", unpriced="Local('m')")(request), cost=2.0)

    result = Agent(priced, limits=Limits(cost=5), runtime=runtime).run("go")
    assert result.ok and spend_of(result) == (10, 1, 2.0, False)


def test_a_sub_agent_that_is_known_to_lack_a_price_is_refused_at_once():
    model = Provider("hi")
    model.priced = False
    with pytest.raises(InvalidError, match="`price`"):
        Agent(Script("done"), [Agent(model, name="inner")], limits=Limits(cost=1))
