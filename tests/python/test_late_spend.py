"""Spend that outlasts its function, its run or its process."""

import asyncio
import contextvars
import functools
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from agentgpu import (
    Agent,
    Budget,
    Client,
    Ending,
    Limits,
    Reply,
    Runtime,
    tool,
)
from agentgpu._spend import Metered, Spend, current_account
from agentgpu.models import Fallback
from metered import ESTIMATE, HANG, Provider, spend_of, spent
from scripted import PATIENCE_S, Script, calls, echo, until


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


@pytest.mark.parametrize("through", ["a provider", "an agent", "an agent with the budget"])
@pytest.mark.parametrize("worker", ["goes on", "is cancelled", "ends"])
def test_a_task_that_nobody_awaits_bills_a_running_tool_only_if_it_ends_with_it(
    runtime, budget, through, worker
):
    async def serve():
        while answer := await queue.get():
            answer.set_result(await asyncio.create_task(call()))

    async def call():
        limits = Limits(shared=budget if "budget" in through else None)
        agent = Agent(Provider("hi"), limits=limits, runtime=runtime)
        return await (Provider("hi")(None) if through == "a provider" else agent.arun("a"))

    async def classify():
        queue.put_nowait(answer := asyncio.get_running_loop().create_future())
        await answer

    async def start_and_linger():
        tasks.append(asyncio.create_task(serve()))
        await classify()
        has_started.set()
        await has_been_served.wait()
        if worker == "is cancelled":
            tasks[0].cancel()
        elif worker == "ends":
            queue.put_nowait(None)
            await tasks[0]

    async def main():
        first = Agent(Script(calls("start_and_linger"), "done"), [start_and_linger], runtime=runtime)
        run = first.start("go", limits=Limits(shared=budget))
        await has_started.wait()
        assert (
            await Agent(Script(calls("classify", "classify"), "done"), [classify], runtime=runtime).arun("go")
        ).ok
        has_been_served.set()
        return await run

    queue, tasks, has_started, has_been_served = asyncio.Queue(), [], asyncio.Event(), asyncio.Event()
    counted = 1 if worker == "goes on" else 3
    assert spend_of(asyncio.run(main())) == spent(counted)
    assert runtime.balance(budget).spent == 0.25 * (3 if "budget" in through else counted)


def test_the_calls_of_a_task_that_is_awaited_count_as_they_are_made(runtime):
    async def twice():
        for _ in range(2):
            await Provider("hi")(None)
        seen.append(current_account.get()._run[1].spent.cost)

    async def ask():
        await asyncio.gather(twice())

    async def main():
        bystander = Agent(Provider(HANG), runtime=runtime).start("go")
        await Agent(Script(calls("ask"), "done"), [ask], runtime=runtime).arun("go")
        bystander.cancel()

    seen = []
    asyncio.run(main())
    assert seen == [0.5]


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
