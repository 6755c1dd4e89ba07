"""Flows in one process: steps, their options, values, limits, timers and signals."""

import asyncio
import contextvars
import datetime
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from agentgpu import (
    Agent,
    Approval,
    Budget,
    DeniedError,
    Ending,
    InvalidError,
    Limits,
    Rate,
    Reply,
    Result,
    RunError,
    StepTimeoutError,
    Usage,
    flow,
    receive,
    signal,
    sleep,
    step,
    tool,
)
from agentgpu._flows import flow_steps, thread_queue
from flow_support import Order, ask, never, output, priced, run
from scripted import PATIENCE_S, Script, calls, echo, sessions, stored_keys, until


def double(n):
    return 2 * n


def test_an_async_flow_has_plain_and_async_steps(any_runtime):
    async def sums(n, extra=1):
        return [await step(double, n), await step(echo, n=extra)]

    result = run(any_runtime, sums, 4, labels={"tenant": "a"})
    assert (output(result), result.text, result.labels) == ([8, 1], "[8,1]", {"tenant": "a"})
    assert result.usage == Usage(tool_calls=2)
    shown = [(one.call.name, one.call.arguments, one.text) for one in result.messages[1:]]
    assert (result.messages[0].text, shown) == ("n=4", [("double", {"n": 4}, "8"), ("echo", {"n": 1}, "1")])
    assert not sessions(any_runtime, "flow") and not sessions(any_runtime, "tool_call")
    assert result.key not in stored_keys(any_runtime)


def test_a_plain_flow_has_plain_and_async_steps(any_runtime):
    def sums(n):
        sleep(0.001)
        return step(double, n) + step(echo, 1)

    assert output(run(any_runtime, sums, 4)) == 9
    assert output(asyncio.run(flow(sums, runtime=any_runtime).arun(1))) == 3


def test_a_key_names_one_run(any_runtime, request):
    done, key = [], request.node.name

    @flow(runtime=any_runtime)
    async def once(n):
        return await step(done.append, n) or n

    assert [output(once.run(1, key=key)), output(once.run(n=1, key=key)), done] == [1, 1, [1]]
    with pytest.raises(RunError, match="other arguments"):
        once.run(2, key=key)
    with pytest.raises(RunError, match="another prompt"):
        Agent(Script("hi"), name="once", runtime=any_runtime).run("n=1", key=key)
    assert any_runtime.forget(key) and output(once.run(2, key=key)) == 2


def test_steps_run_side_by_side(runtime):
    barrier = threading.Barrier(3, timeout=PATIENCE_S)

    def meet(n):
        barrier.wait()
        return n

    async def gathered():
        return await asyncio.gather(*(step(meet, n) for n in range(3)))

    def pooled():
        with ThreadPoolExecutor(3) as pool:
            return [
                one.result()
                for one in [pool.submit(contextvars.copy_context().run, step, meet, n) for n in range(3)]
            ]

    assert output(run(runtime, gathered)) == output(run(runtime, pooled)) == [0, 1, 2]


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(1), asyncio.CancelledError()], ids=repr)
def test_what_a_flow_or_its_step_raises_fails_only_its_run(runtime, error):
    async def fail():
        raise error

    async def stepping():
        await step(fail)

    for function in fail, stepping:
        result = run(runtime, function)
        assert result.ending is Ending.FAILED and type(error).__name__ in result.reason and result.error


def test_a_step_times_out(runtime):
    async def slow():
        with pytest.raises(StepTimeoutError, match="'never' has not finished in time"):
            await step(never, timeout=0.01)

    output(run(runtime, slow))


def test_an_option_that_is_also_a_parameter_is_refused(runtime):
    def greet(name="you"):
        return name

    async def unclear():
        for function in greet, lambda **named: named:
            with pytest.raises(InvalidError, match="'name' is an option of steps"):
                await step(function, name="sam")
        return [await step(partial(greet, name="sam")), await step(greet, "kim", name="hello")]

    result = run(runtime, unclear)
    assert (output(result), result.messages[-1].call.name) == (["sam", "kim"], "hello")


def test_misuse_is_named(runtime):
    for misuse in (
        partial(step, double, 1),
        partial(sleep, 1),
        partial(receive, "a"),
        partial(signal, "k", "a"),
    ):
        with pytest.raises(InvalidError, match="only inside a flow"):
            misuse()
    with pytest.raises(InvalidError, match="can't have a parameter 'key'"):
        flow(lambda key: None)
    with pytest.raises(InvalidError, match="wrap_up"):
        flow(double, limits=Limits(wrap_up=True))
    with pytest.raises(InvalidError, match="call its `run`"):
        flow(double)(1)
    with pytest.raises(TypeError, match="missing a required argument"):
        run(runtime, double)
    agent = Agent(Script("hi"), runtime=runtime)

    async def misusing():
        for misuse, words in [
            (partial(step, 7), "takes a function"),
            (partial(sleep, -1), "at least 0"),
            (partial(agent.run, "?"), "would block"),
            (partial(agent.start, "?"), "each time it is replayed"),
            (partial(runtime.signal, "k", "a"), "use agentgpu.signal"),
        ]:
            with pytest.raises(InvalidError, match=words):
                misuse()
        with pytest.raises(InvalidError, match="each time it is replayed"):
            await agent.chat().asay("?")

    output(run(runtime, misusing))


def refund(euros: int, day: datetime.date | None = None):
    return f"{euros} on {day!r}"


def test_a_step_waits_for_approval(any_runtime, request):
    async def refunds():
        small = await step(refund, 5, needs_approval=lambda euros: euros > 100)
        large = await step(refund, 500, needs_approval=lambda euros: euros > 100)
        with pytest.raises(DeniedError, match="was denied: too much"):
            await step(refund, 900, needs_approval=True)
        with pytest.raises(DeniedError, match="not approved in time"):
            await step(refund, 1, needs_approval=True, approval_timeout=0.01)
        return [small, large]

    started = flow(refunds, runtime=any_runtime).start(key=request.node.name)
    asked = (one for one in started if isinstance(one, Approval))
    first = next(asked)
    assert [first] == any_runtime.approvals(started.key) == list(any_runtime.get(started.key).approvals)
    assert (first.tool, first.arguments) == ("refund", {"euros": 500, "day": None})
    with pytest.raises(InvalidError, match="still waits"):
        first.approve(arguments={"euros": "many"})
    assert first.approve(arguments={"euros": 20, "day": "2026-01-02"}, by="sam")
    assert next(asked).deny("too much")
    assert output(started.result()) == ["5 on None", "20 on datetime.date(2026, 1, 2)"]
    assert started.result().messages[2].answered_by == "sam"
    assert [key for key in stored_keys(any_runtime) if key.startswith("agentgpu/tool")] == []


def test_an_approver_answers_for_nested_runs_too(runtime):
    agent = Agent(Script(calls("echo"), "done"), [tool(echo, needs_approval=True)], runtime=runtime)
    asked = []

    async def both():
        return [await step(double, 1, needs_approval=True), (await agent.arun("?")).text]

    assert output(run(runtime, both, approver=lambda one: not asked.append(one.tool))) == [2, "done"]
    assert asked == ["double", "echo"]


@pytest.mark.parametrize(
    ("limits", "ending", "asked"),
    [
        (Limits(steps=2), Ending.OUT_OF_STEPS, 2),
        (Limits(tool_calls=3), Ending.OUT_OF_TOOL_CALLS, 4),
        (Limits(tokens=25), Ending.OUT_OF_TOKENS, 3),
        (Limits(cost=1), Ending.OUT_OF_COST, 2),
        (Limits(shared=Budget("of flows", cost=2, reserve=1)), Ending.OUT_OF_BUDGET, 3),
    ],
)
def test_a_limit_ends_the_flow_and_no_step_starts_after_it(any_runtime, limits, ending, asked):
    late = []

    async def endless():
        try:
            while True:
                await step(ask, usage=priced)
                await step(double, 1)
        finally:
            await step(late.append, 1)

    result = run(any_runtime, endless, limits=limits)
    assert (result.ending, result.usage.steps, result.usage.cost, late) == (ending, asked, asked / 2, [])
    assert not sessions(any_runtime, "tool_call") and not sessions(any_runtime, "claim")


def test_plain_steps_have_no_limit_but_the_log_has(runtime, monkeypatch):
    monkeypatch.setattr(flow_steps, "CALLS_MAX", 200)

    def endless():
        while True:
            step(echo)

    result = run(runtime, endless)
    assert (result.ending, result.usage.tool_calls) == (Ending.FAILED, 200) and "200 calls" in result.reason


def test_time_and_cancel_stop_what_is_under_way(any_runtime):
    began = threading.Event()

    async def hang():
        began.set()
        await never()

    async def stuck():
        await asyncio.gather(step(hang), sleep(1000), receive("a"), step(double, 1, needs_approval=True))

    assert run(any_runtime, stuck, limits=Limits(time=0.05)).ending is Ending.OUT_OF_TIME
    began.clear()
    started = flow(stuck, runtime=any_runtime).start()
    assert began.wait(PATIENCE_S) and any_runtime.cancel(started.key)
    result = started.result()
    assert result.ending is Ending.CANCELLED and not sessions(any_runtime, "tool_call")
    assert [one.outcome for one in result.messages[1:]] == ["cancelled", "not_run", "not_run", "not_run"]


def test_parallel_model_steps_share_a_budget_and_a_rate(durable):
    budget, running, most = Budget("b", cost=100, reserve=1), [], []

    async def counted(n):
        running.append(n)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(n)

    async def many():
        await asyncio.gather(*(step(counted, n, usage=priced) for n in range(8)))

    result = run(durable, many, limits=Limits(shared=[budget, Rate("r", concurrent=2)]))
    assert (result.usage, max(most)) == (Usage(8, 0, 56, 24, 4.0), 2)
    assert (durable.balance(budget).spent, durable.balance(budget).reserved) == (4, 0)


def test_signals_wait_for_their_receive_and_come_once(any_runtime, request):
    key = request.node.name

    @flow(runtime=any_runtime)
    async def reviews():
        with pytest.raises(StepTimeoutError, match="no signal 'other'"):
            await receive("other", timeout=0.01)
        assert await receive("review", output=Order) == Order(no=1)
        return [await receive("review", timeout=1000), await receive("message")]

    started = reviews.start(key=key)
    assert started.send("hello")
    for value, its_id in (Order(no=1), "a"), (Order(no=2), "a"), ([3], None):
        assert any_runtime.signal(key, "review", value, id=its_id)
    assert output(started.result()) == [[3], "hello"]
    assert not any_runtime.signal(key, "review") and not any_runtime.signal("nobody", "review")


def test_a_receive_that_loses_a_race_leaves_the_signal_for_the_next(runtime):
    @flow(runtime=runtime)
    async def racing():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive("go"), 0.01)
        await signal("racing", "go", 5)
        return await receive("go")

    assert output(racing.run(key="racing")) == 5


def test_only_a_flow_takes_signals(runtime):
    async def model(_):
        await never()

    started = Agent(model, runtime=runtime).start("?", key="no flow")
    with pytest.raises(RunError, match="only a flow"):
        runtime.signal("no flow", "a")
    started.cancel()


def test_sleep_lasts_as_long_as_asked(runtime):
    async def napping():
        await sleep(0.1)

    began = time.monotonic()
    assert run(runtime, napping).usage == Usage() and time.monotonic() - began >= 0.1


def test_agents_and_flows_inside_a_flow_are_steps_that_it_pays_for(any_runtime, request):
    budget = Budget(request.node.name, cost=100, reserve=1)
    agent = Agent(Script(Reply('{"no": 3}', input_tokens=5, cost=1.0)), output=Order, name="clerk")

    @flow
    def inner(order: Order) -> Order:
        step(ask, usage=priced)
        return agent.run(f"{order.number}").output

    async def tool_like():
        return (await agent.arun("inside a step")).text

    async def outer():
        first = await agent.arun("?", labels={"a": "b"})
        assert (first.output, first.labels, len(first.messages)) == (Order(no=3), {"a": "b"}, 2)
        assert (await inner.arun(first.output)).output == Order(no=3)
        return await step(tool_like)

    result = run(any_runtime, outer, limits=Limits(shared=budget))
    assert (output(result), result.usage) == ('{"no": 3}', Usage(0, 4, 22, 3, 3.5))
    assert any_runtime.balance(budget).spent == 3.5
    assert not [key for key in stored_keys(any_runtime) if key.startswith("agentgpu/agent")]


def test_a_nested_flow_receives_its_callers_signals_and_ends_with_it(durable):
    @flow
    async def inner():
        return await receive("go")

    @flow(runtime=durable)
    async def outer():
        assert (await inner.arun()).output == 1
        await step(echo)
        await inner.arun()

    started = outer.start(key="k")
    assert durable.signal("k", "go", 1)
    until(lambda: durable.get("k").number == 3 and len(sessions(durable, "flow")) == 2)
    started.cancel()
    assert started.result().ending is Ending.CANCELLED and not sessions(durable)
    assert stored_keys(durable) == ["k"]


def test_runs_get_and_watch_cover_flows(durable):
    @flow(runtime=durable)
    async def report():
        await step(ask, "hi", usage=priced)
        for n in range(20):
            await step(double, n)
        return {"said": await receive("go")}

    started = report.start(key="k", labels={"a": "b"})
    watched = durable.watch("k")
    assert [number for (number, _), _ in zip(watched, range(21), strict=False)][-1] == 21
    until(lambda: durable.get("k").state == "waiting")
    assert (durable.get("k").number, durable.get("k").usage) == (22, Usage(1, 20, 7, 3, 0.5))
    durable.signal("k", "go", "yes")
    ((_, received), (number, end)) = watched
    assert (received.text, number, end.output) == ("yes", 24, {"said": "yes"}) and isinstance(end, Result)
    assert list(end.messages) == list(started.result().messages)
    (listed,) = durable.runs(agent="report", labels={"a": "b"})
    assert (listed.ending, listed.usage) == (Ending.DONE, end.usage)


def test_each_step_is_a_span_below_the_flows(runtime, spans, tracer_provider):
    mine = contextvars.ContextVar("mine")

    def traced():
        with tracer_provider.get_tracer("user").start_as_current_span("own"):
            return mine.get()

    async def job():
        mine.set("kept")
        await step(ask, usage=priced)
        await Agent(Script("hi"), name="clerk").arun("?")
        return await step(traced)

    assert output(run(runtime, job)) == "kept"
    names = {one.context.span_id: one.name for one in spans()}
    parents = {one.name: one.parent and names[one.parent.span_id] for one in spans()}
    assert (
        parents.items()
        >= {
            "invoke_agent job": None,
            "chat ask": "invoke_agent job",
            "execute_tool traced": "invoke_agent job",
            "own": "execute_tool traced",
            "invoke_agent clerk": "execute_tool clerk",
        }.items()
    )
    assert spans("chat ask")[0].attributes["gen_ai.usage.input_tokens"] == 7


def test_a_step_that_waits_for_a_thread_has_not_begun(runtime, monkeypatch):
    monkeypatch.setattr(thread_queue, "STEPS_MAX", 2)
    gate, begun = threading.Event(), []

    def hold(n):
        begun.append(n)
        assert gate.wait(PATIENCE_S)

    async def wide():
        await asyncio.gather(*(step(hold, n) for n in range(9)))

    started = flow(wide, runtime=runtime).start()
    until(lambda: len(begun) == 2)
    assert len(sessions(runtime, "tool_call")) == 2
    gate.set()
    assert started.result().ok and len(begun) == 9


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_has_the_context_of_its_call_and_of_no_other_step(any_runtime, is_async):
    tenant, seen = contextvars.ContextVar("tenant"), []

    def look(changes):
        seen.append(tenant.get(None))
        if changes:
            tenant.set("the step's")

    async def look_later(changes):
        look(changes)

    first, equal = [], []

    async def job():
        for value, changes in (None, True), (None, False), (first, False), (equal, False), (None, False):
            if value is not None:
                tenant.set(value)
            await step(look_later if is_async else look, changes)

    output(run(any_runtime, job))
    assert [*map(id, seen)] == [*map(id, [None, None, first, equal, equal])]
