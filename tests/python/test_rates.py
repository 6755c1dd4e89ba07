"""Rates, and what a provider's 429 does with one and without."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentgpu import Agent, Ending, Limits, ModelError, Rate, Reply, Retry, Runtime, TryAgainError
from agentgpu._runs.limit_sessions import drop
from agentgpu._runs.throttling import ModelPace
from agentgpu.models import OpenAI
from scripted import PATIENCE_S, Script, calls, inspect, sessions, until
from test_shared_limits import Held, study


@pytest.fixture
def fresh():
    with Runtime() as runtime:
        yield runtime


def values_of(runtime, rate):
    seen = inspect(runtime, rate._key).inspection
    return seen.vars if seen else {"waiting": 0}


@pytest.mark.parametrize("flags", [["--provider=window"], ["--provider=bucket", "--without-rate"]])
def test_no_run_of_several_processes_fails_at_a_providers_limit(flags):
    report = study("rate", "--runs=60", "--processes=2", "--per-second=25", "--retry-after=0.1", *flags)
    assert report["endings"] == {"done": 60}


def test_no_more_calls_are_under_way_than_a_rate_allows_and_a_resize_holds(tmp_path):
    rate, model = Rate("provider", concurrent=2), Held()
    with Runtime(tmp_path) as one, Runtime(tmp_path) as other:
        agents = [Agent(model, limits=Limits(shared=rate), runtime=runtime) for runtime in (one, other)]
        runs = [agents[0].start("go") for _ in range(4)]
        until(lambda: values_of(one, rate)["waiting"] == 2 == len(model.prompts))
        one.resize(Rate("provider", concurrent=3))
        runs += [agents[1].start("go") for _ in range(2)]
        until(lambda: values_of(one, rate)["waiting"] == 3 == len(model.prompts))
        model.gate.set()
        assert all(run.result(PATIENCE_S).ok for run in runs)
        assert Agent(model, limits=Limits(shared=Rate("provider", per_minute=9)), runtime=other).run("go").ok
        assert (values_of(one, rate)["per_minute"], values_of(one, rate)["concurrent"]) == (9, 0)


def test_a_call_is_estimated_and_then_counted_and_one_above_the_rate_fails_at_once(fresh):
    def model(request):
        held.append(values_of(fresh, rate)["held"])
        return Reply("done", input_tokens=1500, output_tokens=500)

    rate, held = Rate("provider", tokens_per_minute=2000), []
    agent = Agent(model, limits=Limits(shared=rate), runtime=fresh)
    assert agent.run("word " * 800).ok and 1000 <= held[0] < 1100 and values_of(fresh, rate)["tokens"] == 2000
    waiting = agent.start("go")
    until(lambda: values_of(fresh, rate)["waiting"])
    large = agent.start("word " * 2000).result(PATIENCE_S)
    assert large.ending is Ending.FAILED and "more than the rate 'provider' allows" in large.reason
    fresh.resize(Rate("provider", tokens_per_minute=10**9))
    assert waiting.result(PATIENCE_S).ok and len(held) == 2


def test_a_process_that_stalls_loses_its_turn_and_waits_again(fresh):
    async def main():
        run = agent.start("stalled")
        while not (await asyncio.to_thread(values_of, fresh, rate))["waiting"]:
            await asyncio.sleep(0.005)
        model.gate.set()
        assert agent.run("last").ok  # It blocks this loop.
        return await run

    rate, model = Rate("provider", concurrent=1), Held()
    agent = Agent(model, limits=Limits(shared=rate), runtime=fresh)
    agent.start("first")
    until(lambda: model.prompts)
    assert asyncio.run(main()).ok
    assert model.prompts == [["first"], ["last"], ["stalled"]] and values_of(fresh, rate)["requests"] >= 4


def test_a_sub_agent_takes_its_callers_rate_unless_it_calls_another_server(fresh):
    rate = Rate("provider", concurrent=1)
    inner = Agent(Script("done"), name="inner")
    model = Script(calls("inner", task="a"), "done")
    assert Agent(model, [inner], limits=Limits(shared=rate), runtime=fresh).run("go").ok
    assert values_of(fresh, rate)["requests"] == 3
    here, there = (Agent(OpenAI("m", base_url=f"http://127.0.0.1:1/{path}"))._plan for path in "ab")
    caller = here.for_run({"limits": Limits(shared=rate)})
    assert (here.for_caller(caller).rates, there.for_caller(caller).rates) == ((rate,), ())


def test_a_429_pauses_every_process_that_shares_the_rate(tmp_path):
    def refused(request):
        raise ModelError("too many", status=429, retry_after=3600)

    limits, model = Limits(shared=Rate("provider", concurrent=100)), Script("done")
    with Runtime(tmp_path) as one, Runtime(tmp_path) as other:
        assert next(iter(Agent(refused, limits=limits, runtime=one).start("go"))) == Retry(None, "too many")
        Agent(model, limits=limits, runtime=other).start("go")
        until(lambda: values_of(one, limits.shared)["waiting"])
        assert inspect(one, limits.shared._key).inspection.timeout_in_ms > 3_000_000 and not model.requests


@pytest.mark.parametrize(
    ("error", "slows"),
    [
        (ModelError("no", status=429), True),
        (ModelError("Rate limit reached"), True),
        (ModelError("busy", retry_after=0.01), True),
        (ModelError("busy", retry_after=0.01, status=503), False),
        (ModelError("HTTP 429: no credit", retry=False), False),
        (ConnectionError("429"), False),
    ],
)
def test_without_a_rate_a_429_gives_its_model_a_pace_until_that_lapses(fresh, error, slows):
    def model(request):
        claims.append(len(sessions(fresh, "claim")))
        if len(claims) == 1:
            raise error
        return "done"

    claims = []
    agent = Agent(model, limits=Limits(backoff=0.001, attempts=1), runtime=fresh)
    assert agent.run("a").ending is Ending.FAILED and agent.run("b").ok
    assert Agent(lambda request: str(len(sessions(fresh, "claim"))), runtime=fresh).run("c").text == "0"
    assert fresh._control.carry_out(drop(ModelPace.of(model, agent._plan.name))) == slows
    assert agent.run("d").ok and claims == [0, slows, 0] and sessions(fresh) == []


@pytest.mark.parametrize("rate", [None, Rate("provider", concurrent=10)])
@pytest.mark.parametrize("refusals", [3, 99])
def test_a_429_uses_no_attempt_while_other_calls_get_through_but_not_for_ever(
    fresh, monkeypatch, rate, refusals
):
    def model(request):
        if request.messages[0].text == "other":
            return "done"
        attempts.append(request.attempt)
        if len(attempts) > refusals:
            return "done"
        with ThreadPoolExecutor() as pool:  # So that it is no part of this run.
            assert pool.submit(agent.run, "other").result().ok
        raise ModelError("too many", status=429)

    monkeypatch.setattr("agentgpu._runs.claims._EXCUSES_MAX", 3)
    attempts = []
    agent = Agent(model, limits=Limits(shared=rate, attempts=2, backoff=0.001), runtime=fresh)
    result = agent.run("go")
    # Without a rate, nobody has counted the calls before the first 429.
    expected = [1, 1, 1, 1, 2] if rate else [1, 2, 2, 2, 2]
    assert (result.ok, attempts) == ((True, expected[:4]) if refusals == 3 else (False, expected))


def test_jitter_adds_at_most_a_minute(fresh):
    def later():
        raise TryAgainError("tomorrow", retry_after=86_400)

    def model(request):
        if request.messages[0].text == "model":
            raise ModelError("tomorrow", retry_after=86_400, status=503)
        return calls(*["later"] * 10)

    agent = Agent(model, [later], runtime=fresh)
    for prompt in ["tool", *["model"] * 10]:
        agent.start(prompt)
    until(lambda: sum(one.state == "backing_off" for one in sessions(fresh)) == 20)
    waits = [inspect(fresh, one.key).inspection for one in sessions(fresh) if one.state == "backing_off"]
    assert all(86_400_000 - one.age_ms <= one.timeout_in_ms <= 86_460_000 for one in waits)
