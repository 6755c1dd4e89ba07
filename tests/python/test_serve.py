"""`Runtime.serve` drains and hands runs over, and closing a runtime lets tools finish."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentgpu import (
    Agent,
    Client,
    ClosedError,
    HandedOverError,
    InvalidError,
    Limits,
    Rate,
    RunError,
    Runtime,
    tool,
)
from agentgpu._runs import opening, turns
from scripted import PATIENCE_S, Script, calls, inspect, outcomes, sessions, until
from serving import ALL_DEEDS, Shop, draining, ended, entered, leave_orphans

pytestmark = pytest.mark.usefixtures("in_a_hurry")


@pytest.mark.parametrize(("held", "done"), [("model", 1), ("look_up", 2), ("refund", 4)])
def test_a_running_call_finishes_and_the_new_worker_makes_the_next(workers, held, done):
    shop, old, new = Shop(), workers(), workers()
    agent = shop.agent(old, "old")
    with new.serve([shop.agent(new, "new")]), shop.holding(held):
        serving = entered(old.serve([agent], drain=PATIENCE_S))
        run = agent.start("?", key="k")
        until(lambda: held in shop.of("old"))
        with draining(serving):
            until(lambda: run._source._scope.is_draining)
            shop.open(held)
        with pytest.raises(HandedOverError, match="'k' is left to another process"):
            run.result(0)
        assert outcomes(ended(new, "k")) == ["succeeded", "succeeded"]
    assert (shop.of("old"), shop.of("new")) == (ALL_DEEDS[:done], ALL_DEEDS[done:])


def test_a_run_whose_last_call_is_running_ends_for_its_caller(durable):
    asked, go_on = threading.Event(), threading.Event()
    agent = Agent(lambda _: asked.set() or (go_on.wait(PATIENCE_S) and "fine"), runtime=durable)
    serving = entered(durable.serve([agent], drain=PATIENCE_S))
    run = agent.start("?")
    assert asked.wait(PATIENCE_S)
    with draining(serving):
        go_on.set()
    assert run.result(0).text == "fine"


def test_a_call_that_is_approved_during_the_drain_runs_once_in_the_new_worker(workers):
    deeds, go_on = [], threading.Event()

    def agent(runtime, worker):
        def slow():
            assert go_on.wait(PATIENCE_S)

        @tool(needs_approval=True)
        def refund():
            deeds.append(worker)

        return Agent(Script(calls("slow", "refund"), "done"), [slow, refund], name="shop", runtime=runtime)

    old, new = workers(), workers()
    first = agent(old, "old")
    serving = entered(old.serve([first], drain=PATIENCE_S))
    run = first.start("?", key="k")
    (approval,) = until(new.approvals)
    with new.serve([agent(new, "new")]):
        with draining(serving):
            until(lambda: run._source._scope.is_draining)
            assert approval.approve()
            go_on.set()
        assert outcomes(ended(new, "k")) == ["succeeded", "succeeded"]
    assert deeds == ["new"]


def test_a_hook_that_ends_during_the_drain_leads_to_no_model_call(durable):
    began, go_on, model = threading.Event(), threading.Event(), Script("done")

    def hook(request):
        began.set()
        return go_on.wait(PATIENCE_S) and request

    agent = Agent(model, before_model=hook, name="shop", runtime=durable)
    serving = entered(durable.serve([agent], drain=PATIENCE_S))
    run = agent.start("?", key="k")
    assert began.wait(PATIENCE_S)
    with draining(serving):
        until(lambda: run._source._scope.is_draining)
        go_on.set()
    assert not model.requests and agent.run("?", key="k").ok


def test_a_run_that_waits_for_a_shared_limit_stays_loaded_and_is_handed_over(workers):
    shop, old, new = Shop(), workers(), workers()
    agent, limits = shop.agent(old, "old"), Limits(shared=Rate("one at a time", concurrent=1))
    serving = entered(old.serve([agent], drain=PATIENCE_S))
    with shop.holding("model"):
        agent.start("?", key="first", limits=limits)
        until(lambda: shop.deeds)
        feed = agent.start("?", key="second", limits=limits)._feed
        until(lambda: len(sessions(new, "claim")) == 2)
        assert feed.outcome is None
        with draining(serving):
            assert "left to another process" in str(until(lambda: feed.outcome))
            shop.open("model")
    with new.serve([shop.agent(new, "new")]):
        assert ended(new, "first").ok and ended(new, "second").ok
    assert shop.of("old") == ["model"] and len(shop.deeds) == 2 * len(ALL_DEEDS)


def test_only_a_tool_that_outlasts_the_drain_is_unknown(workers):
    shop, old, new = Shop(), workers(), workers()
    agent = shop.agent(old, "old")
    with shop.holding("look_up"):
        with old.serve([agent], drain=0.05):
            agent.start("?", key="k")
            until(lambda: "look_up" in shop.of("old"))
        with new.serve([shop.agent(new, "new")]):
            assert outcomes(ended(new, "k")) == ["unknown", "succeeded"]


def test_a_run_that_is_started_during_the_drain_is_stored_and_handed_over(workers):
    shop, old, new = Shop(), workers(), workers()
    agent = shop.agent(old, "old")
    serving = entered(old.serve([agent], drain=PATIENCE_S))
    with shop.holding("model"):
        agent.start("?", key="first")
        until(lambda: shop.deeds)
        with draining(serving):
            with pytest.raises(HandedOverError):
                agent.run("?", key="late")
            assert Agent(lambda _: "unaffected", runtime=old).run("?").ok
            shop.open("model")
    assert shop.deeds == ["old model"]
    with new.serve([shop.agent(new, "new")]):
        assert ended(new, "late").text == "refunded"
    assert agent.run("?", key="afterwards").ok


def test_a_run_that_a_running_tool_waits_for_goes_on_in_the_drain(durable):
    began, go_on = threading.Event(), threading.Event()
    inner = Agent(lambda _: "inner", name="inner", runtime=durable)

    def consult():
        began.set()
        assert go_on.wait(PATIENCE_S)
        return inner.run("?").text

    outer = Agent(Script(calls("consult"), "done"), [consult], name="shop", runtime=durable)
    serving = entered(durable.serve([outer, inner], drain=PATIENCE_S))
    outer.start("?", key="k")
    assert began.wait(PATIENCE_S)
    with draining(serving):
        go_on.set()
    assert outer.run("?", key="k").messages[2].text == "inner"


@pytest.mark.parametrize("safe_to_repeat", [True, False])
def test_a_sub_agent_changes_hands_with_its_run_or_else_finishes(workers, safe_to_repeat):
    shop, old, new = Shop(), workers(), workers()

    def agent(runtime, worker):
        clerk = shop.agent(runtime, worker, "clerk").as_tool(safe_to_repeat=safe_to_repeat)
        return Agent(Script(calls("clerk", task="!"), "done"), [clerk], name="shop", runtime=runtime)

    first = agent(old, "old")
    with new.serve([agent(new, "new")]), shop.holding("look_up"):
        serving = entered(old.serve([first], drain=PATIENCE_S))
        run = first.start("?", key="k")
        until(lambda: "look_up" in shop.of("old"))
        with draining(serving):
            until(lambda: run._source._scope.is_draining)
            shop.open("look_up")
        assert ended(new, "k").messages[2].text == "refunded"
    done = 2 if safe_to_repeat else 5
    assert (shop.of("old"), shop.of("new")) == (ALL_DEEDS[:done], ALL_DEEDS[done:])


@pytest.mark.parametrize("speaker", ["new", "unserved"])
def test_a_turn_is_handed_over_and_the_next_waits_for_it(workers, speaker):
    shop, old, new = Shop(needs_approval=True), workers(), workers()
    first, second = shop.agent(old, "old"), shop.agent(new, "new")
    with ThreadPoolExecutor() as pool:
        with old.serve([first]):
            turn = pool.submit(first.chat(key="c").say, "one")
            (approval,) = until(new.approvals)
        with pytest.raises(HandedOverError):
            turn.result(PATIENCE_S)

        with new.serve([second]):
            agent = second if speaker == "new" else shop.agent(workers(), speaker)
            turn = pool.submit(agent.chat(key="c").say, "two")
            until(lambda: new.store.read("c", "waiting"))
            assert approval.approve()
            until(lambda: [one for one in new.approvals() if one != approval])[0].approve()
            assert outcomes(turn.result(PATIENCE_S)) == 4 * ["succeeded"]
    assert shop.of("old") == ALL_DEEDS[:3] and shop.of("new")[:2] == ALL_DEEDS[3:]


def test_a_turn_that_no_service_takes_over_gives_way_to_the_next(workers, monkeypatch):
    monkeypatch.setattr(turns, "_SERVICE_PATIENCE_S", 0.1)
    shop, old = Shop(), workers()
    agent = shop.agent(old, "old")
    with ThreadPoolExecutor() as pool, shop.holding("model"), old.serve([agent], drain=0):
        pool.submit(agent.chat(key="c").say, "one")
        until(lambda: shop.deeds)
    result = Agent(lambda _: "answered", name="shop", runtime=workers()).chat(key="c").say("two")
    assert [message.text for message in result.messages] == ["one", "two", "answered"]


def test_a_caller_joins_a_run_that_was_taken_over_only_with_its_prompt(workers):
    leave_orphans(workers, ["k"])
    shop, runtime = Shop(), workers()
    agent = shop.agent(runtime, "new")
    with shop.holding("model"), runtime.serve([agent]):
        until(lambda: shop.deeds)
        with pytest.raises(RunError, match="another prompt"):
            agent.start("something else", key="k")
        joined = agent.start("?", key="k")
        shop.open("model")
        assert joined.result(PATIENCE_S).ok
    assert shop.of("new") == ALL_DEEDS


def test_a_caller_waits_for_a_run_that_another_worker_has_until_its_own_worker_drains(workers, monkeypatch):
    monkeypatch.setattr(opening, "_OWNER_LOOKS", 0)
    shop = Shop()
    one, staying, leaving = (shop.agent(workers(), name) for name in ("one", "staying", "leaving"))
    with shop.holding("model"), staying.runtime.serve([staying]):
        one.start("?", key="k")
        until(lambda: shop.deeds)
        with leaving.runtime.serve([leaving], drain=PATIENCE_S):
            stays, leaves = staying.start("?", key="k"), leaving.start("?", key="k")
            until(lambda: stays._source.is_stored() and leaves._source.is_stored())
        with pytest.raises(HandedOverError):
            leaves.result(0)
        shop.open("model")
        assert stays.result(PATIENCE_S).text == "refunded"
    assert shop.of("one") == ALL_DEEDS and len(shop.deeds) == len(ALL_DEEDS)


def test_a_service_outlasts_the_daemon_of_a_worker_that_leaves(tmp_path):
    shop = Shop()
    with Runtime(tmp_path) as old, Runtime(tmp_path) as new, new.serve([shop.agent(new, "new")]):
        agent = shop.agent(old, "old")
        with shop.holding("model"):
            agent.start("?", key="k")
            until(lambda: shop.deeds)
            old.close()
        assert outcomes(ended(new, "k")) == ["succeeded", "succeeded"]


def test_a_forked_child_that_leaves_the_block_does_not_end_its_parents_service(workers):
    runtime = workers()
    serving = runtime.serve([Shop().agent(runtime, "new")])
    with serving:
        if (child := os.fork()) == 0:
            try:
                serving.__exit__()
                runtime.close()
            finally:
                os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        leave_orphans(workers, ["k"])
        assert ended(runtime, "k").ok


@pytest.mark.parametrize("form", ["close", "aclose"])
def test_closing_lets_a_running_tool_finish_and_starts_no_call(workers, form):
    runtime, began = workers(), threading.Event()

    async def pay():
        began.set()
        while not runtime._executor._is_closing:
            await asyncio.sleep(0.01)
        return (await Agent(lambda _: "paid", runtime=runtime).arun("?")).text

    model = Script(calls("pay"), "done")
    agent = Agent(model, [pay], name="shop", runtime=runtime)

    async def main():
        run = await agent.astart("?", key="k")
        await asyncio.to_thread(began.wait, PATIENCE_S)
        await (
            runtime.aclose(PATIENCE_S) if form == "aclose" else asyncio.to_thread(runtime.close, PATIENCE_S)
        )
        with pytest.raises(ClosedError, match="the runtime was closed"):
            await run

    asyncio.run(main())
    assert len(model.requests) == 1
    result = Agent(model, [pay], name="shop", runtime=workers()).run("?", key="k")
    assert result.messages[2].text == "paid"


ENDS_DURING_A_TOOL = """
import sys, threading, time
from agentgpu import Agent, Reply, Runtime, ToolCall

def pay():
    began.set()
    time.sleep(0.3)

began, runtime = threading.Event(), Runtime(sys.argv[1])
agent = Agent(lambda _: Reply(tool_calls=[ToolCall("pay", {})]), [pay], name="shop", runtime=runtime)
agent.start("?", key="k")
began.wait()
"""


@pytest.mark.parametrize("last_line", ["", "with runtime: pass"])
def test_by_default_a_program_that_ends_lets_its_running_tool_finish(durable, last_line):
    folder = os.path.dirname(durable.socket)
    subprocess.run(
        [sys.executable, "-c", ENDS_DURING_A_TOOL + last_line, folder], check=True, timeout=PATIENCE_S
    )
    result = Agent(lambda _: "done", name="shop", runtime=durable).run("?", key="k")
    assert outcomes(result) == ["succeeded"]


def test_astart_returns_once_the_run_is_stored_here_or_elsewhere(workers):
    shop, one, other = Shop(), workers(), workers()

    async def main():
        run = await shop.agent(one, "one").astart("?", key="k")
        assert inspect(other, "k").state == "thinking"
        await shop.agent(other, "other").astart("?", key="k")
        with pytest.raises(RunError, match="another prompt"):
            await shop.agent(workers(), "third").astart("!", key="k")
        shop.open("model")
        assert (await run).ok

    with shop.holding("model"):
        asyncio.run(main())
    assert shop.of("one") == ALL_DEEDS == [deed.split()[1] for deed in shop.deeds]


def test_bad_arguments_are_refused_with_their_cause(durable, runtime):
    agent = Agent(lambda _: "", name="shop", runtime=durable)
    for agents in agent, [], ["shop"]:
        with pytest.raises(InvalidError, match="a list of one or more agents"):
            durable.serve(agents)
    with pytest.raises(InvalidError, match="'shop' has another runtime"):
        runtime.serve([agent])
    for drain in -1, float("nan"), "30":
        with pytest.raises(InvalidError, match="drain must be a number"):
            durable.serve([agent], drain=drain)
    with (serving := durable.serve([agent])), pytest.raises(InvalidError, match="only once"):
        entered(serving)
    durable.close()
    with pytest.raises(ClosedError):
        entered(durable.serve([agent]))


def test_a_client_gives_a_session_up_and_marks_its_call(runtime):
    with Client(runtime.socket) as client:

        def ask(submit, *arguments, **named):
            submit("given up", *arguments, **named)
            return next(iter(client.wait()))

        call = ask(client.open, "tool_loop").call
        assert ask(client.idle, call=call).status == "applied" and ask(client.inspect).inspection.idle
        assert ask(client.disown, call=call).status == "applied" and not ask(client.inspect).inspection.owned
        assert ask(client.disown).status == "ignored"
        assert not ask(client.resume).redelivered
        ask(client.close)
