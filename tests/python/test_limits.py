import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from agentgpu import (
    Agent,
    Balance,
    Budget,
    Client,
    Ending,
    InvalidError,
    Limits,
    ModelError,
    Reply,
    Retry,
    ToolCall,
    tool,
)
from scripted import PATIENCE_S, Script, calls, counting, echo, inspect, outcomes, until


def run(runtime, model, tools=(echo,), **limits):
    return Agent(model, tools, limits=Limits(**limits), runtime=runtime).start("go").result(PATIENCE_S)


def test_there_is_no_model_call_past_the_limit_and_the_ending_says_so(runtime):
    model = Script(counting("echo"))
    result = run(runtime, model, steps=5)
    assert len(model.requests) == result.usage.steps == 5
    assert result.ending is Ending.OUT_OF_STEPS and not result.ok
    assert outcomes(result) == ["succeeded"] * 5
    assert run(runtime, Script(*[counting("echo")] * 4, "done"), steps=5).ok


def test_the_wrap_up_is_the_last_of_the_steps(runtime):
    def model(request):
        requests.append(request.wrap_up)
        return "what I have" if request.wrap_up else calls("echo", n=len(requests))

    requests = []
    result = run(runtime, model, steps=5, wrap_up=True)
    assert requests == [False] * 4 + [True]
    assert (result.ending, result.text) == (Ending.OUT_OF_STEPS, "what I have")


def test_a_wrap_up_that_asks_for_tools_gets_none(runtime):
    model = Script(calls("echo"))
    result = run(runtime, model, wrap_up=True)
    assert result.ending is Ending.LOOPING
    assert outcomes(result) == ["succeeded"] * 3 + ["not_run"] * 2
    assert model.requests[-1].wrap_up


def test_a_reply_that_passes_the_tool_budget_starts_no_tool(runtime):
    ran = []

    def note(n: int):
        ran.append(n)

    result = run(runtime, Script(calls(*["note"] * 4, n=1), calls(*["note"] * 8, n=2)), [note], tool_calls=10)
    assert ran == [1] * 4
    assert result.ending is Ending.OUT_OF_TOOL_CALLS
    assert "Limits.tool_calls" in result.reason and "8 more after 4" in result.reason
    assert outcomes(result) == ["succeeded"] * 4 + ["not_run"] * 8
    assert result.usage.tool_calls == 4


@pytest.mark.parametrize(
    ("limit", "ending"), [({"tokens": 300}, Ending.OUT_OF_TOKENS), ({"cost": 0.3}, Ending.OUT_OF_COST)]
)
def test_tokens_and_cost_are_checked_before_each_call(runtime, limit, ending):
    result = run(runtime, Script(counting("echo", input_tokens=70, output_tokens=30, cost=0.1)), **limit)
    assert result.ending is ending
    assert outcomes(result) == ["succeeded", "succeeded", "not_run"]
    assert (result.usage.input_tokens, result.usage.tokens) == (210, 300)
    assert result.usage.cost == pytest.approx(0.3)


@pytest.mark.parametrize("wrap_up", [False, True])
def test_the_time_limit_ends_a_call_that_is_under_way(runtime, wrap_up):
    async def model(request):
        if not request.wrap_up:
            await asyncio.Event().wait()
        return "in short"

    result = run(runtime, model, time=0.05, wrap_up=wrap_up)
    assert (result.ending, result.text) == (Ending.OUT_OF_TIME, "in short" if wrap_up else "")


@pytest.mark.parametrize("limit", ["steps", "tokens", "cost", "time"])
def test_a_limit_of_zero_allows_no_call(runtime, limit):
    model = Script("hello")
    assert run(runtime, model, **{limit: 0}).ending == f"out_of_{limit}"
    assert not model.requests


@pytest.mark.parametrize(
    ("reply", "steps"),
    [
        (lambda step: calls("echo", n=1), 4),
        (lambda step: calls("echo", n=step % 2), 5),
        (lambda step: Reply(tool_calls=[ToolCall("echo", {"n": n}) for n in (step % 2, 1 - step % 2)]), 4),
        (lambda step: Reply(tool_calls=[ToolCall("no_such_tool", "{")]), 4),
    ],
    ids=["repeats", "alternates", "reorders", "is always wrong"],
)
def test_a_loop_is_stopped_at_the_threshold(runtime, reply, steps):
    result = run(runtime, Script(reply))
    assert (result.ending, result.usage.steps) == (Ending.LOOPING, steps)
    assert "loop" in result.reason
    assert outcomes(result)[-1] == "not_run"


def test_varied_arguments_and_polling_are_no_loop(runtime):
    assert run(runtime, Script(*[counting("echo")] * 18, "done")).ok
    polled = run(runtime, Script(*[calls("echo")] * 18, "done"), [tool(echo, polling=True)])
    assert polled.ok and outcomes(polled) == ["succeeded"] * 18


def test_128_calls_run_side_by_side_and_200_are_refused_before_any_runs(runtime):
    barrier = Barrier(128)
    arrivals = []

    def meet():
        arrivals.append(barrier.wait(PATIENCE_S))

    model = Script(calls(*["meet"] * 128), "done")
    assert outcomes(run(runtime, model, [meet])) == ["succeeded"] * 128
    assert len(model.requests) == 2

    refused = run(runtime, Script(calls(*["meet"] * 200)), [meet])
    assert refused.ending is Ending.TOO_MANY_TOOLS and "200" in refused.reason
    assert outcomes(refused) == ["not_run"] * 200 and len(arrivals) == 128
    assert run(runtime, Script(calls(*["meet"] * 1000)), [meet], parallel=256).ending is Ending.TOO_MANY_TOOLS


def test_retries_wait_for_retry_after_and_are_spread_but_a_spent_quota_is_not_retried(runtime):
    attempts = []

    async def model(request):
        attempts.append(request.messages[0].text)
        if attempts[-1] == "poor":
            raise ModelError("quota exhausted", retry=False)
        raise ModelError("slow down", retry_after=30, status=503)

    agent = Agent(model, runtime=runtime)
    runs = [agent.start(str(number)) for number in range(100)]
    poor = agent.run("poor")
    assert poor.ending is Ending.FAILED and "quota exhausted" in poor.reason
    assert isinstance(poor.error, ModelError) and attempts.count("poor") == 1

    assert all(next(iter(one)) == Retry(None, "slow down") for one in runs)
    timers = [inspect(runtime, one.key).inspection for one in runs]
    due_ms = [timer.age_ms + timer.timeout_in_ms for timer in timers]
    assert min(due_ms) >= 30_000 and max(due_ms) - min(due_ms) > 10_000
    for one in runs:
        one.cancel()
    assert {one.result(PATIENCE_S).ending for one in runs} == {Ending.CANCELLED}
    assert len(attempts) == 101


def test_a_model_is_retried_after_errors_and_timeouts_up_to_its_attempts(runtime):
    async def model(request):
        if request.attempt == 1:
            raise ConnectionResetError("gone")
        if request.attempt == 2:
            await asyncio.Event().wait()
        return "at last"

    limits = Limits(backoff=0.001, model_timeout=1)
    first, second, reply, result = Agent(model, limits=limits, runtime=runtime).stream("go")
    assert [first.cause, second.cause] == ["ConnectionResetError: gone", "no reply came in time"]
    assert reply.text == result.text == "at last"
    gave_up = run(runtime, lambda _: asyncio.Event().wait(), backoff=0.001, model_timeout=0.01, attempts=2)
    assert gave_up.ending is Ending.FAILED and "attempt 2: no reply came in time" in gave_up.reason


@pytest.mark.parametrize("stop", ["cut_off", "refused"])
def test_a_reply_that_is_cut_off_or_refused_runs_no_tool(runtime, stop):
    result = run(runtime, Script(Reply("par", [ToolCall("echo")], stop=stop)))
    assert (result.ending, result.text, outcomes(result)) == (stop, "par", ["not_run"])


def test_a_paused_model_is_called_again(runtime):
    assert run(runtime, Script(Reply("searching", stop="paused"), "found")).text == "found"


def test_three_of_ten_get_their_reservation_and_each_is_settled_to_its_use(runtime):
    budget = Budget("three of ten", tokens=1000, reserve=300)

    async def main():
        entered, gate = [], asyncio.Event()

        async def model(request):
            entered.append(request)
            await gate.wait()
            return Reply("done", input_tokens=100, output_tokens=25)

        agent = Agent(model, limits=Limits(shared=budget, backoff=0.01), runtime=runtime)
        runs = [agent.start("go") for _ in range(10)]
        while runtime.balance(budget).waiting < 7 or len(entered) < 3:
            await asyncio.sleep(0.003)
        assert len(entered) == 3
        assert runtime.balance(budget) == Balance(spent=0, reserved=900, free=100)
        gate.set()
        return [(await one).ending for one in runs]

    endings = asyncio.run(asyncio.wait_for(main(), PATIENCE_S))
    # After six calls of 125, the 250 that are left make no reservation.
    assert sorted(endings) == [Ending.DONE] * 6 + [Ending.OUT_OF_BUDGET] * 4
    assert runtime.balance(budget) == Balance(spent=750, reserved=0, free=250)


def test_a_reservation_comes_back_after_a_failure_or_a_cancel(runtime):
    budget = Budget("money", cost=1.0, reserve=0.6)
    hanging = []

    async def model(request):
        if request.attempt == 1:
            raise ModelError("busy")
        if request.messages[0].text == "hang":
            hanging.append(request)
            await asyncio.Event().wait()
        return Reply("done", cost=0.25)

    agent = Agent(model, limits=Limits(shared=budget, backoff=0.001), runtime=runtime)
    stuck = agent.start("hang")
    until(lambda: hanging)
    assert runtime.balance(budget).reserved == 0.6
    stuck.cancel()
    stuck.result(PATIENCE_S)
    with ThreadPoolExecutor() as pool:
        endings = sorted(result.ending for result in pool.map(agent.run, "abc"))
    assert endings == [Ending.DONE, Ending.DONE, Ending.OUT_OF_BUDGET]
    assert runtime.balance(budget) == Balance(spent=0.5, reserved=0, free=0.5)

    raised = Budget("money", cost=2.0, reserve=0.6)
    assert run(runtime, model, shared=raised, backoff=0.001).ok


def test_a_run_under_way_does_not_undo_a_lower_total(runtime):
    def spend(total, *script):
        limits = Limits(shared=Budget("lowered", tokens=total, reserve=10))
        return Agent(
            Script(*script), [tool(echo, needs_approval=True)], limits=limits, runtime=runtime
        ).start("go")

    older = spend(1000, calls("echo"), Reply("done", input_tokens=15))
    (approval,) = until(lambda: runtime.approvals(older.key))
    assert spend(30, Reply("done", input_tokens=10)).result(PATIENCE_S).ok
    assert approval.approve() and older.result(PATIENCE_S).ok
    assert spend(30, "done").result(PATIENCE_S).ending is Ending.OUT_OF_BUDGET


def test_a_budget_keeps_its_spending_when_its_session_is_closed_or_the_runtime_lets_go_of_it(
    runtime, monkeypatch
):
    monkeypatch.setattr("agentgpu._runs.shared_limits._KEPT_MAX", 2)
    budgets = [Budget(f"one of many {n}", tokens=25, reserve=10) for n in range(5)]
    with Client(runtime.socket) as operator:
        for ending in Ending.DONE, Ending.DONE, Ending.OUT_OF_BUDGET:
            for budget in budgets:
                assert run(runtime, Script(Reply("done", input_tokens=10)), shared=budget).ending is ending
            operator.close(budgets[-1]._key)
            operator.wait(PATIENCE_S)
            budgets.reverse()
    assert {runtime.balance(budget).spent for budget in budgets} == {20}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Limits(steps=-1), "steps must be"),
        (lambda: Limits(steps=2.5), "steps must be"),
        (lambda: Limits(tokens=2**63), "tokens must be"),
        (lambda: Limits(time=float("nan")), "time must be"),
        (lambda: Limits(cost="5"), "cost must be"),
        (lambda: Limits(parallel=257), "from 0 to 256"),
        (lambda: Limits(attempts=0), "at least 1"),
        (lambda: Limits(shared="team"), "must be a Budget"),
        (lambda: Budget("b", reserve=1), "either"),
        (lambda: Budget("b", tokens=10, reserve=11), "within the budget"),
        (lambda: Budget("b" * 200, tokens=10, reserve=1), "200"),
    ],
)
def test_limits_that_make_no_sense_are_refused(make, words):
    with pytest.raises(InvalidError, match=words):
        make()


def test_a_cost_limit_needs_a_model_with_a_price():
    model = Script("hello")
    model.priced = False
    with pytest.raises(InvalidError, match="price"):
        Agent(model, limits=Limits(cost=1))
