"""One account of spend, through retries, timeouts, cancels, sub-agents, hooks and wrappers."""

import asyncio
import contextvars
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from agentgpu import (
    Agent,
    Budget,
    Client,
    Ending,
    InvalidError,
    Limits,
    ModelError,
    Reply,
    Runtime,
    SqliteStore,
    ToolCall,
    Usage,
    tool,
)
from agentgpu._spend import Metered, Spend, current_account
from agentgpu.models import Fallback
from scripted import PATIENCE_S, Script, calls, counting, echo, outcomes, until

ESTIMATE = Spend(1000, 0, 8.0, estimated=True)
QUICK = Limits(backoff=0.001)
HANG, NO_REPORT, REFUSE = "hang", "no report", "refuse"


class Provider:
    """Meters its calls as the built-in ones do. Each answer is used once, and the last from there on."""

    def __init__(self, *answers, unpriced=""):
        self.answers, self.unpriced, self.calls = answers, unpriced, 0
        self.hanging = threading.Event()

    async def __call__(self, request):
        async with Metered(ESTIMATE) as call:
            answer = self.answers[min(self.calls, len(self.answers) - 1)]
            self.calls += 1
            if answer == HANG:
                self.hanging.set()
                await asyncio.Event().wait()
            if answer == REFUSE:
                call.spend = Spend()
            if answer in (NO_REPORT, REFUSE):
                raise ModelError(answer)
            call.spend = Spend(10, 1, 0.0 if self.unpriced else 0.25, unpriced=self.unpriced)
            reply = Reply(answer) if isinstance(answer, str) else answer
            return replace(reply, input_tokens=10, output_tokens=1, cost=call.spend.cost)


def spent(reports, estimates=0):
    return 10 * reports + 1000 * estimates, reports, 0.25 * reports + 8.0 * estimates, estimates > 0


def spend_of(result):
    usage = result.usage
    return usage.input_tokens, usage.output_tokens, usage.cost, usage.estimated


@pytest.fixture
def budget(request):
    return Budget(request.node.name[-150:], cost=1000, reserve=1)


@pytest.fixture(params=["memory", "durable", "a store of the user's"])
def any_runtime(request, runtime, tmp_path):
    if request.param == "memory":
        yield runtime
        return
    store = None if request.param == "durable" else SqliteStore(tmp_path / "own.sqlite")
    with Runtime(tmp_path / "state", store=store) as durable:
        yield durable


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


def test_a_task_that_outlives_its_run_is_not_counted_for_it(runtime):
    async def spawn():
        tasks.append(asyncio.create_task(later()))

    async def later():
        await has_ended.wait()
        return await Agent(Provider("hi"), runtime=runtime).arun("a")

    async def main():
        result = await agent.arun("go", key="outlived")
        has_ended.set()
        return result, await tasks[0]

    tasks, has_ended = [], asyncio.Event()
    agent = Agent(Script(calls("spawn"), "done"), [spawn], runtime=runtime)
    result, late = asyncio.run(main())
    assert (spend_of(agent.run("go", key="outlived")), spend_of(late)) == (spent(0), spent(1)) and result.ok


@pytest.mark.parametrize("through", ["a provider", "an agent"])
@pytest.mark.parametrize("passes_context", [False, True])
def test_a_shared_task_does_not_bill_the_run_that_started_it_for_other_runs(
    runtime, budget, through, passes_context
):
    async def serve():
        while True:
            answer, context = await queue.get()
            call = Provider("hi")(None) if through == "a provider" else ask_agent()
            answer.set_result(await asyncio.create_task(call, context=context if passes_context else None))

    async def ask_agent():
        return await Agent(Provider("hi"), runtime=runtime).arun("a")

    async def classify():
        tasks[:] = tasks or [asyncio.create_task(serve())]
        answer = asyncio.get_running_loop().create_future()
        queue.put_nowait((answer, contextvars.copy_context()))
        await answer

    async def linger():
        second = Agent(Script(calls("classify"), "done"), [classify], runtime=runtime)
        others.append(await asyncio.create_task(second.arun("go"), context=contextvars.Context()))

    async def main():
        first = Agent(Script(calls("classify"), calls("linger"), "done"), [classify, linger], runtime=runtime)
        return await first.arun("go", limits=Limits(shared=budget))

    queue, tasks, others = asyncio.Queue(), [], []
    assert spend_of(asyncio.run(main())) == spent(1) and runtime.balance(budget).spent == 0.25
    assert spend_of(others[0]) == spent(passes_context)


@pytest.mark.parametrize("reply", ["its own", "a provider's", "its own after a router's", "an agent's"])
@pytest.mark.parametrize("place", ["alone", "in a fallback", "in a sub-agent"])
def test_a_reply_after_the_end_of_its_run_is_charged_to_the_budget_once(any_runtime, budget, place, reply):
    def slow(request):
        has_ended.wait(PATIENCE_S)
        try:
            if reply == "an agent's":
                usage = Agent(Provider("late"), runtime=any_runtime).run("a").usage
                return Reply("late", (), usage.input_tokens, usage.output_tokens, usage.cost)
            nested = None if reply == "its own" else asyncio.run(Provider("late")(request))
            return nested if reply == "a provider's" else Reply("late", cost=0.25)
        finally:
            has_replied.set()

    has_ended, has_replied = threading.Event(), threading.Event()
    model, tools = {
        "alone": (slow, []),
        "in a fallback": (Fallback(slow), []),
        "in a sub-agent": (Script(calls("inner", task="a")), [Agent(slow, name="inner")]),
    }[place]
    agent = Agent(model, tools, limits=Limits(time=0.5, shared=budget), runtime=any_runtime)
    assert asyncio.run(agent.arun("go")).ending is Ending.OUT_OF_TIME
    has_ended.set()
    expected = 0.5 if "router" in reply else 0.25
    assert has_replied.wait(PATIENCE_S)
    until(lambda: any_runtime.balance(budget).spent >= expected)
    time.sleep(0.05)  # For a second charge to start, if there were one.
    until(lambda: not any("charge" in one.name for one in threading.enumerate()))
    assert any_runtime.balance(budget).spent == expected


@pytest.mark.parametrize("cost", [0.25, 20.0])
@pytest.mark.parametrize("place", ["a thread", "an agent that nobody awaits"])
def test_a_report_after_the_end_of_its_run_tops_up_the_estimate(runtime, budget, place, cost):
    async def provider(request):
        async with Metered(ESTIMATE) as call:
            has_begun.set()
            await asyncio.to_thread(has_ended.wait, PATIENCE_S)
            call.spend = Spend(10, 1, cost)
        has_replied.set()
        return "late"

    def spawn():
        if place == "a thread":
            context = contextvars.copy_context()
            threading.Thread(target=context.run, args=[asyncio.run, provider(None)]).start()
        else:
            Agent(provider, limits=limits, runtime=runtime).start("a")
        has_begun.wait(PATIENCE_S)

    has_begun, has_ended, has_replied = (threading.Event() for _ in range(3))
    limits = Limits(shared=budget)
    assert Agent(Script(calls("spawn"), "done"), [spawn], limits=limits, runtime=runtime).run("go").ok
    has_ended.set()
    assert has_replied.wait(PATIENCE_S)
    until(lambda: not any("charge" in one.name for one in threading.enumerate()))
    assert runtime.balance(budget).spent == max(cost, ESTIMATE.cost)


def test_a_task_of_a_tool_that_timed_out_is_not_charged_for_ever(runtime, budget):
    async def spawn():
        tasks.append(asyncio.create_task(later()))
        await asyncio.Event().wait()

    async def later():
        await has_ended.wait()
        return await Provider("hi")(None)

    async def main():
        await agent.arun("go", limits=Limits(shared=budget))
        has_ended.set()
        await tasks[0]

    tasks, has_ended = [], asyncio.Event()
    agent = Agent(Script(calls("spawn"), "done"), [tool(timeout=0.1)(spawn)], runtime=runtime)
    asyncio.run(main())
    until(lambda: not any("charge" in one.name for one in threading.enumerate()))
    assert runtime.balance(budget).spent == 0


LATE_AT_EXIT = """
import sys, threading, time
from agentgpu import Agent, Budget, Limits, Reply, Runtime
has_ended = threading.Event()
def model(request):
    has_ended.wait()
    return Reply("late", cost=1.0)
runtime = Runtime(sys.argv[1])
Agent(model, limits=Limits(time=0.3, shared=Budget("b", cost=9, reserve=1)), runtime=runtime).run("go")
has_ended.set()
while not runtime._executor._late_charges._threads:
    time.sleep(0)
"""


def test_a_program_that_exits_finishes_its_late_charges(tmp_path):
    with Runtime(tmp_path) as runtime:
        subprocess.run([sys.executable, "-c", LATE_AT_EXIT, tmp_path], check=True, timeout=PATIENCE_S)
        assert runtime.balance(Budget("b", cost=9, reserve=1)).spent == 1


@pytest.mark.parametrize("reply", ["its own", "a provider's"])
def test_a_model_that_a_fallback_gave_up_counts_when_it_replies(runtime, reply):
    def slow(request):
        is_given_up.wait(PATIENCE_S)
        return Reply("late", (), 10, 1, 0.25) if reply == "its own" else asyncio.run(Provider("a")(request))

    def wait_for_it():
        is_given_up.set()
        until(lambda: current_account.get()._run[1].spent.cost)

    is_given_up = threading.Event()
    model = Fallback(slow, Script(calls("wait_for_it"), "done"))
    result = Agent(model, [wait_for_it], limits=Limits(model_timeout=1), runtime=runtime).run("go")
    assert result.ok and spend_of(result) == spent(1)


def die_in_second_call(folder, budget, is_chat):
    model = Provider(calls("echo"), HANG)
    agent = Agent(model, [echo], limits=Limits(shared=budget), runtime=Runtime(folder))
    go = agent.chat(key="k").say if is_chat else functools.partial(agent.run, key="k")
    threading.Thread(target=go, args=["go"]).start()
    model.hanging.wait(PATIENCE_S)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("fate", ["a forgotten run", "a forgotten chat", "a turn without its session"])
def test_the_call_that_a_crash_cut_off_is_charged_though_nobody_recovers_it(
    tmp_path, processes, budget, fate
):
    with Runtime(tmp_path) as runtime:
        process = processes.Process(target=die_in_second_call, args=[tmp_path, budget, "run" not in fate])
        process.start()
        process.join()
        until(lambda: not runtime._control.inspect("k").inspection.owned)
        if "forgotten" in fate:
            assert runtime.forget("k")
        else:
            runtime._control._client.ask(Client.close, "k")
            assert Agent(Script("done"), runtime=runtime).chat(key="k").say("again").ok
        assert runtime.balance(budget).spent == 8.25


def test_runs_that_each_start_the_next_keep_no_chain_of_accounts(runtime):
    async def start_next():
        lengths.append(len([*current_account.get()._and_callers()]))
        if len(lengths) < 50:
            tasks.append(asyncio.create_task(after(tasks[-1])))

    async def after(earlier):
        await earlier
        await agent.arun("go")

    async def main():
        tasks.append(asyncio.create_task(agent.arun("go")))
        for task in tasks:
            await task

    lengths, tasks = [], []
    agent = Agent(Script(calls("start_next"), "done"), [start_next], runtime=runtime)
    asyncio.run(main())
    assert lengths == [1] * 50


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
