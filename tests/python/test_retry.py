"""`Agent.retry`: a run goes on from where it stopped."""

import asyncio
import itertools
import os
import signal
import threading
from contextlib import suppress
from dataclasses import replace

import pytest
from agentgpu import (
    Agent,
    Budget,
    Context,
    Ending,
    InvalidError,
    Limits,
    Reply,
    Result,
    RunError,
    Runtime,
    tool,
)
from scripted import PATIENCE_S, Script, calls, counting, echo, outcomes, sessions, until

POINTS = int(os.environ.get("AGENTGPU_RETRY_KILLS", "12"))


def down(step):
    raise ValueError("the provider is down")


def paying(deeds):
    @tool(safe_to_repeat=True)
    async def pay(n: int, customer: Context[str]):
        deeds.append(f"{n} for {customer}")

    return pay


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_failed_run_goes_on_and_repeats_nothing(any_runtime, request, is_chat):
    key, deeds = request.node.name, []
    budget, use = Budget(key, tokens=1000, reserve=1), {"input_tokens": 10, "cost": 0.5}
    options = {"context": "kim", "labels": {"a": "b"}, "limits": Limits(shared=budget)}
    model = Script(counting("pay", **use), down)
    agent = Agent(model, [paying(deeds)], context=str, runtime=any_runtime)
    first = agent.chat(key=key).say("go", **options) if is_chat else agent.run("go", key=key, **options)
    assert first.ending == Ending.FAILED

    model.replies = None, counting("pay", **use), down
    second = agent.retry(key)
    assert second.ending == Ending.FAILED and second.usage.steps == 2
    model.replies = None, None, Reply("done", **use)
    result = asyncio.run(agent.aretry(key))
    assert (result.text, result.labels, outcomes(result)) == ("done", {"a": "b"}, ["succeeded"] * 2)
    assert deeds == ["0 for kim", "1 for kim"]
    assert [len(one.messages) for one in model.requests] == [1, 3, 3, 5, 5]
    assert (result.usage.steps, result.usage.tool_calls, result.usage.cost) == (3, 2, 1.5)
    assert any_runtime.balance(budget).spent == result.usage.tokens == 30

    assert agent.retry(key) == result and len(model.requests) == 5
    if is_chat:
        agent.chat(key=key).close()
    else:
        assert agent.run("go", key=key, **options) == result
    ends = [(number, step) for number, step in any_runtime.watch(key) if isinstance(step, Result)]
    assert ends == [(4, replace(first, error=None)), (7, replace(second, error=None)), (9, result)]


@pytest.mark.parametrize(
    ("limit", "ending", "steps"),
    [
        ("steps", Ending.OUT_OF_STEPS, 4),
        ("tool_calls", Ending.OUT_OF_TOOL_CALLS, 6),
        ("tokens", Ending.OUT_OF_TOKENS, 4),
        ("cost", Ending.OUT_OF_COST, 4),
    ],
)
def test_a_limit_covers_a_run_with_its_retries(runtime, limit, ending, steps):
    key, model = f"retry at {limit}", Script(counting("echo", input_tokens=1, cost=1))
    agent = Agent(model, [echo], limits=Limits(**{limit: 2}), runtime=runtime)
    first = agent.run("go", key=key)
    with pytest.raises(RunError, match=rf"Limits\.{limit}.*higher `limits`"):
        agent.retry(key)
    assert agent.run("go", key=key) == first
    result = agent.retry(key, limits=Limits(**{limit: 4}))
    assert (first.ending, result.ending) == (ending, ending)
    assert result.usage.steps == len(model.requests) == steps


def test_a_run_goes_on_after_a_cancel_its_time_or_a_spent_budget(durable):
    async def hang():
        await asyncio.Event().wait()

    model = Script(calls("hang"), "done")
    agent = Agent(model, [hang], runtime=durable)
    run = agent.start("go", key="cancelled")
    until(lambda: sessions(durable, "tool_call"))
    run.cancel()
    assert run.result().ending == Ending.CANCELLED
    assert outcomes(agent.retry("cancelled")) == outcomes(run.result()) and agent.retry("cancelled").ok

    model.replies = ("done",)
    assert agent.run("go", key="late", limits=Limits(time=0)).ending == Ending.OUT_OF_TIME
    assert agent.retry("late", limits=Limits(time=PATIENCE_S)).ok

    small, large = (Limits(shared=Budget("b", tokens=total, reserve=5)) for total in (6, 100))
    model.replies = calls("nothing"), "done"
    model.replies[0].input_tokens = 5
    assert agent.run("go", key="poor", limits=small).ending == Ending.OUT_OF_BUDGET
    assert agent.retry("poor").ending == Ending.OUT_OF_BUDGET
    assert agent.retry("poor", limits=large).ok


def test_what_cannot_be_retried_is_refused_and_stays_as_it_is(durable):
    def agent(name, *replies, tenant="acme"):
        limits = Limits(shared=Budget(tenant, tokens=100, reserve=1))
        return Agent(Script(*replies), name=name, limits=limits, runtime=durable)

    ours = agent("a", down)
    keyless = ours.run("go").key
    ours.run("go", key="run")
    ours.chat(key="chat").say("go")
    with ours.chat(key="closed") as chat:
        chat.say("go")
    agent("a", Reply("no", stop="refused")).run("go", key="refused")
    before = {key: durable.store.read_all(key) for key in ("run", "chat", "closed", "refused", "none")}
    for key in "run", "chat":
        with pytest.raises(RunError, match="another agent"):
            agent("b", "done").retry(key)
        with pytest.raises(RunError, match="another shared budget"):
            agent("a", "done", tenant="other").retry(key)
    for key, cause in ("closed", "is over"), ("refused", "ends with the model's reply"), ("none", "no run"):
        with pytest.raises(RunError, match=cause):
            ours.retry(key)
    with pytest.raises(InvalidError, match="was given no key"):
        ours.retry(keyless)
    with pytest.raises(InvalidError, match="must be a Limits"):
        ours.retry("run", limits=5)
    assert before == {key: durable.store.read_all(key) for key in before}


def shop(runtime, folder, is_down=False):
    def note(deed):
        with open(folder / "deeds", "a") as deeds:
            deeds.write(f"{deed}\n")

    async def pay(what: str):
        note(what)

    async def model(request):
        step = sum(isinstance(one, Reply) for one in request.messages)
        if step and is_down:
            down(step)
        what = f"{request.messages[0].text}-{step}"
        return replace(calls("pay", what=what) if step < 2 else Reply("done"), input_tokens=1)

    return Agent(model, [pay], name="shop", runtime=runtime)


def fail(runtime, folder, key, is_chat):
    agent = shop(runtime, folder, is_down=True)
    assert (agent.chat(key=key).say(key) if is_chat else agent.run(key, key=key)).ending == Ending.FAILED


def retry_all(folder, keys, barrier):
    with Runtime(folder / "state") as runtime:
        for key in keys:
            barrier.wait(PATIENCE_S)
            with suppress(RunError):  # The other process took too long.
                assert shop(runtime, folder).retry(key).ok


def test_of_two_processes_that_retry_at_once_one_does_it(tmp_path, durable, processes):
    keys, barrier = [f"k{number}" for number in range(10)], processes.Barrier(2)
    for number, key in enumerate(keys):
        fail(durable, tmp_path, key, is_chat=number % 2)
    rivals = [processes.Process(target=retry_all, args=[tmp_path, keys, barrier]) for _ in range(2)]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
        assert rival.exitcode == 0
    assert sorted((tmp_path / "deeds").read_text().split()) == [f"{key}-{n}" for key in keys for n in (0, 1)]
    for key in keys:
        assert sum(b'"retry"' in data for data in durable.store.read_all(key).values()) == 1
        assert shop(durable, tmp_path).retry(key).usage.tokens == 3


def victim(folder, key, last_point, counted):
    def count(frame, event, _):
        if event == "call" and "/_runs/" in frame.f_code.co_filename:
            counted.value = next(points)
            if counted.value == last_point:
                os.kill(os.getpid(), signal.SIGKILL)

    points = itertools.count(1)
    threading.setprofile(count)
    shop(Runtime(folder / "state"), folder).retry(key)
    os._exit(0)


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_retry_that_is_killed_at_any_point_is_finished_by_the_next(tmp_path, durable, processes, is_chat):
    def kill_retry(key, last_point):
        fail(durable, tmp_path, key, is_chat)
        process = processes.Process(target=victim, args=[tmp_path, key, last_point, counted])
        process.start()
        process.join()

    counted, agent = processes.RawValue("i"), shop(durable, tmp_path)
    kill_retry("whole", 0)
    points = counted.value
    for point in range(POINTS):
        key = f"k{point}"
        kill_retry(key, 1 + point * points // POINTS)
        until(lambda: not any(one.owned for one in sessions(durable, "tool_loop")))
        row = next(durable.runs(key=key))
        assert is_chat or row.state in ("ended", "orphaned", "waiting")
        result, deeds = agent.retry(key), (tmp_path / "deeds").read_text().split()
        assert result.ok and (result.usage.steps, result.usage.tool_calls, result.usage.tokens) == (3, 2, 3)
        assert deeds.count(f"{key}-0") == 1
        assert next(durable.runs(key=key)).ending == Ending.DONE
        assert sum(row.usage.tokens for row in durable.runs(key=key)) == 3
        assert (outcomes(result)[1], deeds.count(f"{key}-1")) in [
            ("succeeded", 1),
            ("unknown", 0),
            ("unknown", 1),
        ]
    until(lambda: not sessions(durable))
