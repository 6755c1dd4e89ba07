"""Budgets that several runs share: their order, totals, periods and ends, and what hooks and crashes do."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from agentgpu import Agent, Balance, Budget, Client, Ending, InvalidError, Limits, Rate, Reply, Runtime, tool
from metered import ESTIMATE, HANG, Provider
from scripted import PATIENCE_S, Script, calls, echo, inspect, query, sessions, until

PERF = Path(__file__).parents[2] / "perf"
DAY_MS = 86_400_000


def spend(runtime, shared, tokens=10):
    model = Script(Reply("done", input_tokens=tokens, cost=tokens / 8))
    return Agent(model, limits=Limits(shared=shared), runtime=runtime).start("go").result(PATIENCE_S)


class Held:
    """A model whose calls last until the gate opens."""

    def __init__(self):
        self.prompts, self.gate = [], threading.Event()

    def __call__(self, request):
        self.prompts.append([one.text for one in request.messages])
        self.gate.wait(PATIENCE_S)
        return "done"


def study(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "studies.shared_limits", *arguments]
    return json.loads(subprocess.run(command, cwd=PERF, env=environment, check=True, stdout=-1).stdout)


def test_runs_that_wait_for_a_budget_are_served_in_order():
    report = study("waiting", "--runs=2000", "--seconds=0.01")
    assert (report["endings"], report["in_order"]) == ({"done": 2001}, True)


def test_a_run_that_waits_has_no_timer_and_leaves_nothing_when_it_is_cancelled(durable):
    budget, model = Budget("one", tokens=1, reserve=1), Held()
    agent = Agent(model, limits=Limits(shared=budget), runtime=durable)
    runs = [agent.start(prompt) for prompt in "abc"]
    until(lambda: durable.balance(budget).waiting == 2)
    seen = inspect(durable, runs[1].key)
    assert (seen.state, seen.inspection.timeout_in_ms) == ("reserving", None)
    runs[1].cancel()
    assert runs[1].result(PATIENCE_S).ending is Ending.CANCELLED and durable.balance(budget).waiting == 1
    model.gate.set()
    assert runs[0].result(PATIENCE_S).ok and runs[2].result(PATIENCE_S).ok
    assert model.prompts == [["a"], ["c"]] and [one.key for one in sessions(durable)] == [budget._key]


def test_a_call_gets_all_of_its_limits_or_none_and_each_budget_is_charged(any_runtime, budget):
    money, tokens = replace(budget, cost=1.5), Budget(budget.name, tokens=1000, reserve=100)
    holder = Agent(model := Held(), limits=Limits(shared=money), runtime=any_runtime).start("a")
    until(lambda: model.prompts)
    limits = Limits(shared=[tokens, money, Rate(budget.name, concurrent=1)])
    agent = Agent(Script(Reply("done", input_tokens=8, cost=1.0)), limits=limits, runtime=any_runtime)
    waiting = agent.start("b")
    until(lambda: any_runtime.balance(money).waiting)
    assert any_runtime.balance(tokens).reserved == 0 and spend(any_runtime, limits.shared[::2]).ok
    model.gate.set()
    assert holder.result(PATIENCE_S).ok and waiting.result(PATIENCE_S).ok
    assert (any_runtime.balance(tokens).spent, any_runtime.balance(money).spent) == (18, 1)
    denied = agent.run("c")
    assert denied.ending is Ending.OUT_OF_BUDGET and repr(money.name) in denied.reason


def test_a_runs_own_budget_replaces_the_agents_and_leaves_its_rate(durable):
    default, tenant = (Budget(name, tokens=100, reserve=1) for name in ("default", "tenant"))
    rate = Rate("provider", concurrent=1)
    agent = Agent(
        Script(Reply("done", input_tokens=7)), limits=Limits(shared=[default, rate]), runtime=durable
    )
    assert agent.run("go", limits=Limits(shared=tenant)).ok and agent.run("go", limits=Limits(shared=None)).ok
    assert (durable.balance(default).spent, durable.balance(tenant).spent) == (0, 7)
    assert inspect(durable, rate._key).values["requests"] == 1


def test_a_lower_total_always_applies_and_only_a_resize_brings_the_old_one_back(serve, caplog):
    old, new = Budget("team", tokens=1000, reserve=10), Budget("team", tokens=20, reserve=10)
    with Runtime(socket=(socket := serve())) as first, Runtime(socket=socket) as second:
        assert spend(first, old).ok and spend(second, new).ok
        assert spend(first, old).ending is Ending.OUT_OF_BUDGET and "Runtime.resize()" in caplog.text
        assert (first.balance(old), first.balance(old).total) == (Balance(20, 0, 0), 20)
        first.resize(old)
        assert spend(second, new).ok and spend(first, old).ok and second.balance(new).free == 960
        asyncio.run(second.aresize(new, 45))
        assert spend(first, old).ending is Ending.OUT_OF_BUDGET and first.balance(old).free == 5


@pytest.mark.parametrize(("total", "ending"), [(20, Ending.DONE), (9, Ending.OUT_OF_BUDGET)])
def test_a_resize_lets_a_waiting_run_go_on_or_ends_it(durable, total, ending):
    budget = Budget("team", tokens=10, reserve=10)
    holder = Agent(model := Held(), limits=Limits(shared=budget), runtime=durable).start("a")
    waiting = Agent(Script("done"), limits=Limits(shared=budget), runtime=durable).start("b")
    until(lambda: durable.balance(budget).waiting)
    durable.resize(budget, total)
    assert waiting.result(PATIENCE_S).ending is ending
    model.gate.set()
    assert holder.result(PATIENCE_S).ok


@pytest.mark.parametrize("had_periods", [True, False])
def test_a_daily_budget_starts_again_at_midnight(durable, monkeypatch, had_periods):
    day = Budget("day", tokens=10, reserve=10, per="day")
    assert spend(durable, replace(day, per="hour") if had_periods else replace(day, per=None)).ok
    assert durable.balance(day).spent == 10
    monkeypatch.setattr(durable._executor.clock, "date_ms", lambda: 20_000 * DAY_MS - 200)
    spend(durable, day, tokens=0)
    until(lambda: durable.balance(day).spent == 0)
    assert [spend(durable, day).ending for _ in range(2)] == [Ending.DONE, Ending.OUT_OF_BUDGET]
    assert durable.balance(day) == Balance(10, 0, 0)
    assert inspect(durable, day._key).inspection.timeout_in_ms > DAY_MS - 1000 * PATIENCE_S


def test_a_budget_that_is_dropped_leaves_nothing_and_starts_anew(tmp_path):
    budget, rate = Budget("request", tokens=10, reserve=10), Rate("request", concurrent=1)
    with Runtime(tmp_path) as runtime, Runtime(tmp_path) as other:
        assert spend(runtime, [budget, rate]).ok
        assert other.drop(budget) and asyncio.run(other.adrop(rate)) and not other.drop(budget)
        assert sessions(runtime) == [] and other.balance(budget) == Balance(0, 0, 10)
        endings = [spend(runtime, [budget, rate]).ending for _ in range(2)]
        assert endings == [Ending.DONE, Ending.OUT_OF_BUDGET]


def test_a_budget_that_lapses_starts_anew_and_its_sum_expires(tmp_path):
    budget = Budget("request", tokens=10, reserve=10, lapse=0.3)
    with Runtime(tmp_path) as runtime:
        for _ in range(2):
            assert spend(runtime, budget).ok
            until(lambda: inspect(runtime, budget._key).state == "lapsed")
            assert runtime.balance(budget) == Balance(0, 0, 10)
        ((expires_ms,),) = query(tmp_path, f"SELECT expires_ms FROM keys WHERE key = '{budget._account}'")
    assert 0 < expires_ms - 1000 * time.time() < DAY_MS + 300


def test_a_run_whose_claim_an_operator_closes_queues_again(durable):
    budget, model = Budget("one", tokens=1, reserve=1), Held()
    agent = Agent(model, limits=Limits(shared=budget), runtime=durable)
    runs = [agent.start(prompt) for prompt in "ab"]
    until(lambda: durable.balance(budget).waiting and model.prompts)
    (claim,) = (one for one in sessions(durable, "claim") if one.state == "waiting")
    durable._control._client.ask(Client.close, claim.key)
    model.gate.set()
    assert all(one.result(PATIENCE_S).ok for one in runs)


def test_nothing_is_held_during_a_hook_or_a_tool_and_no_hook_runs_on_a_spent_budget(durable):
    def look():
        held.append((durable.balance(budget).reserved, len(sessions(durable, "claim"))))

    def hook(request):
        look()
        return request

    def model(request):
        look()
        assert request.attempt == 1
        return replace(calls("look"), input_tokens=10)

    budget, held = Budget("team", tokens=20, reserve=10), []
    limits = Limits(shared=[budget, Rate("provider", concurrent=1)], attempts=1)
    result = Agent(model, [look], before_model=hook, limits=limits, runtime=durable).run("go")
    assert result.ending is Ending.OUT_OF_BUDGET and held == [(0, 0), (10, 1), (0, 0)] * 2


def test_a_message_that_comes_after_the_hooks_gets_an_answer_of_its_own(durable):
    budget, model, hooked = Budget("one", tokens=1, reserve=1), Held(), []
    limits = Limits(shared=budget)
    Agent(model, limits=limits, runtime=durable).start("holder")
    until(lambda: model.prompts)
    agent = Agent(model, before_model=lambda one: hooked.append(1) or one, limits=limits, runtime=durable)
    run = agent.start("first", key="k")
    until(lambda: durable.balance(budget).waiting)
    assert durable.send("k", "second")
    model.gate.set()
    assert run.result(PATIENCE_S).ok and len(hooked) == 2
    assert model.prompts[1:] == [["first"], ["first", "done", "second"]]


@pytest.mark.parametrize("blocks_its_loop", [False, True])
def test_a_run_inside_a_model_call_does_not_wait_for_that_calls_turn(durable, blocks_its_loop):
    async def model(request):
        return (inner.run("a") if blocks_its_loop else await inner.arun("a")).text

    budget = Budget("team", tokens=10, reserve=10)
    limits = Limits(shared=[budget, Rate("provider", concurrent=1)], time=PATIENCE_S / 2)
    inner = Agent(Script(Reply("inner", input_tokens=3)), limits=limits, runtime=durable)
    result = asyncio.run(Agent(model, limits=limits, runtime=durable).arun("go"))
    assert (result.text, durable.balance(budget)) == ("inner", Balance(3, 0, 7))


def test_a_run_inside_a_tool_stops_at_its_callers_budget_in_any_daemon(runtime, durable):
    for place in durable, runtime:
        budget = Budget(place.socket, tokens=30, reserve=10)

        async def slow(n: int):
            await asyncio.sleep(0.01)

        model = Script(lambda step: replace(calls("slow", n=step), input_tokens=10))
        inner = Agent(model, [slow], limits=Limits(steps=None), runtime=place)
        ask = tool(name="ask")(lambda inner=inner: inner.run("a"))
        result = Agent(Script(calls("ask")), [ask], limits=Limits(shared=budget), runtime=durable).run("go")
        assert result.ending is Ending.OUT_OF_BUDGET
        assert result.usage.tokens == 30 if place is durable else 30 <= result.usage.tokens < 1_000_000


def die_in_a_call(folder, limits):
    agent = Agent(model := Provider(HANG), name="a", limits=limits, runtime=Runtime(folder))
    agent.start("go", key="sent")
    model.hanging.wait(PATIENCE_S)
    agent.start("go", key="waiting")
    until(lambda: agent.runtime.balance(limits.shared[0]).waiting)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_process_that_dies_frees_its_places_and_its_call_stays_charged_once(tmp_path, processes):
    money, tokens = Budget("team", cost=25, reserve=10), Budget("team", tokens=9000, reserve=2000)
    rate = Rate("provider", concurrent=1, tokens_per_minute=10**9)
    limits = Limits(shared=[money, tokens, rate])
    with Runtime(tmp_path) as runtime:
        process = processes.Process(target=die_in_a_call, args=[tmp_path, limits])
        process.start()
        process.join()
        until(lambda: runtime.balance(money) == Balance(10, 0, 15) and not runtime.balance(money).waiting)
        lost = inspect(runtime, rate._key).values["tokens"]
        runs = Agent(Provider("done"), [echo], name="a", limits=limits, runtime=runtime).recover()
        assert [run.result(PATIENCE_S).ok for run in runs] == [True, True]
        assert runtime.balance(money).spent == ESTIMATE.cost + 0.5
        assert runtime.balance(tokens).spent == ESTIMATE.input_tokens + 22
        assert lost > 0 and inspect(runtime, rate._key).values["tokens"] == lost + 22
        assert sessions(runtime, "claim") == []


def die_in_an_own_models_second_call(folder, limits):
    def model(request):
        if len(request.messages) > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(calls("echo", text="a"), input_tokens=3)

    Agent(model, [echo], name="a", limits=limits, runtime=Runtime(folder)).run("go", key="sent")


@pytest.mark.parametrize(("fate", "spent"), [("forgotten", 13), ("cancelled", 13), ("repeated", 8)])
def test_a_lost_call_to_an_own_model_stays_charged_until_it_is_repeated(tmp_path, processes, fate, spent):
    limits = Limits(shared=(budget := Budget("team", tokens=100, reserve=10)))
    with Runtime(tmp_path) as runtime:
        process = processes.Process(target=die_in_an_own_models_second_call, args=[tmp_path, limits])
        process.start()
        process.join()
        until(lambda: runtime.balance(budget) == Balance(13, 0, 87))
        assert fate == "repeated" or (runtime.forget if fate == "forgotten" else runtime.cancel)("sent")
        agent = Agent(Script(Reply("done", input_tokens=5)), [echo], name="a", limits=limits, runtime=runtime)
        for run in agent.recover():
            run.result(PATIENCE_S)
        assert runtime.balance(budget).spent == spent
        assert sessions(runtime, "claim") == []


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Budget("b", tokens=9, reserve=1, per="week"), '"hour", "day" or "month"'),
        (lambda: Budget("b", tokens=9, reserve=1, lapse=0), "at least 0.1 seconds"),
        (lambda: Budget(42, tokens=9, reserve=1), "must be a str, not 42"),
        (lambda: Rate(None, concurrent=1), "must be a str, not None"),
        (lambda: Rate("r"), "needs `per_minute`"),
        (lambda: Rate("r", per_minute=0), "per_minute must be a whole number from 1 to 1000000000000"),
        (lambda: Rate("r" * 200, concurrent=1), "200"),
        (lambda: Limits(shared=[Rate("r", concurrent=1), "team"]), "not 'team'"),
        (lambda: Limits(shared=[Rate(name, concurrent=1) for name in "abcdefg"]), "at most 6"),
        (lambda: Limits(shared=[Rate("r", concurrent=1), Rate("r", concurrent=2)]), "twice"),
    ],
)
def test_shared_limits_that_make_no_sense_are_refused(make, words):
    with pytest.raises(InvalidError, match=words):
        make()


def test_resize_and_drop_refuse_what_is_no_limit_or_no_size(runtime, budget):
    with pytest.raises(InvalidError, match="drop takes a Budget or a Rate"):
        runtime.drop(budget.name)
    with pytest.raises(InvalidError, match="total must be a number of at least 0"):
        runtime.resize(budget, -1)
