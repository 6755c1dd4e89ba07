"""`Runtime.serve`, and closing. Each worker is a runtime of its own on one daemon."""

import asyncio
import contextvars
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from agentgpu import (
    Agent,
    Client,
    ClosedError,
    Ending,
    HandedOverError,
    InvalidError,
    Limits,
    ModelError,
    Rate,
    Reply,
    RunError,
    Runtime,
    SqliteStore,
    TryAgainError,
    tool,
)
from agentgpu._runs import opening, service, takeovers, turns
from agentgpu._runs.control import Control
from scripted import PATIENCE_S, Script, calls, ctl, inspect, outcomes, sessions, stored_keys, until


@pytest.fixture(autouse=True)
def _in_a_hurry(monkeypatch):
    monkeypatch.setattr(service, "_UNLOAD_AFTER_S", 0)
    monkeypatch.setattr(takeovers, "_LOOK_S", 0.02)


@pytest.fixture
def workers(durable):
    """Makes further runtimes on the folder of `durable`, whose daemon outlasts them."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Runtime(os.path.dirname(durable.socket)))


class Shop:
    """An agent that looks an order up and then refunds it, and a record of what each worker did."""

    def __init__(self, needs_approval=False):
        self.deeds = []
        self.gates = {name: threading.Event() for name in ("model", "look_up", "refund")}
        self.needs_approval = needs_approval
        self.open(*self.gates)

    def open(self, *names):
        for name in names:
            self.gates[name].set()

    @contextmanager
    def holding(self, name):
        self.gates[name].clear()
        try:
            yield
        finally:
            self.open(name)

    def agent(self, runtime, worker, name="shop"):
        def do(deed):
            self.deeds.append(f"{worker} {deed}")
            assert self.gates[deed].wait(PATIENCE_S)

        def model(request):
            do("model")
            step = sum(isinstance(message, Reply) for message in request.messages) % 3
            return (calls("look_up"), calls("refund"), "refunded")[step]

        def look_up():
            do("look_up")

        @tool(needs_approval=self.needs_approval)
        def refund():
            do("refund")

        return Agent(model, [look_up, refund], name=name, runtime=runtime)

    def of(self, worker):
        return [deed.split()[1] for deed in self.deeds if deed.startswith(worker)]


ALL_DEEDS = ["model", "look_up", "model", "refund", "model"]


def ended(runtime, key):
    until(lambda: runtime.store.read(key, "end"))
    return Agent(lambda _: "", name="shop", runtime=runtime).run("?", key=key)


def is_unloaded(runtime, key):
    seen = inspect(runtime, key).inspection
    return seen is not None and not seen.owned and key not in runtime._executor.queues


def orphaned(runtime):
    return runtime._control.orphaned_keys()


@contextmanager
def draining(serving):
    """Leaves the block of `serve` on another thread, and waits for that at the end."""
    with ThreadPoolExecutor() as pool:
        left = pool.submit(serving.__exit__)
        until(lambda: serving.is_draining)
        yield left
        left.result(PATIENCE_S)


def entered(serving):
    serving.__enter__()
    return serving


def leave_orphans(workers, keys, name="shop"):
    async def never(_):
        await asyncio.Event().wait()

    with workers() as runtime:
        runs = [Agent(never, name=name, runtime=runtime).start("?", key=key) for key in keys]
        until(lambda: all(run._feed.is_attached for run in runs))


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


def test_the_asyncio_form_carries_runs_out_on_its_loop_and_in_its_context(workers):
    tenant, seen = contextvars.ContextVar("tenant"), []
    leave_orphans(workers, ["k"])

    async def main():
        go_on = asyncio.Event()

        async def pay():
            seen.append((asyncio.get_running_loop(), tenant.get()))
            await go_on.wait()
            await asyncio.sleep(0.05)

        agent = Agent(Script(calls("pay"), "paid"), [pay], name="shop", runtime=workers())
        tenant.set("the service's")
        async with agent.runtime.serve([agent]):
            while not seen:
                await asyncio.sleep(0.01)
            go_on.set()
        assert seen == [(asyncio.get_running_loop(), "the service's")]
        assert outcomes(await agent.arun("?", key="k")) == ["succeeded"]

    handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    asyncio.run(asyncio.wait_for(main(), PATIENCE_S))
    assert handlers == (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT))


def test_two_workers_share_the_orphans_and_each_run_goes_to_one(workers):
    keys, counts, both = [f"k{n}" for n in range(200)], Counter(), threading.Barrier(2)
    leave_orphans(workers, keys)

    def agent(worker):
        async def model(_):
            counts[worker] += 1
            if counts[worker] == 1:  # Its event loop is stuck until the other has a run too.
                both.wait(PATIENCE_S)
            return "done"

        return Agent(model, name="shop", runtime=workers())

    one, other = agent("one"), agent("other")
    with one.runtime.serve([one]), other.runtime.serve([other]):
        assert all(ended(one.runtime, key).ok for key in keys)
    assert counts.total() == len(keys) and len(counts) == 2


def test_stranded_runs_are_read_once_and_nothing_is_listed_while_nothing_happens(
    workers, monkeypatch, caplog
):
    leave_orphans(workers, ["a", "b", "c"], name="renamed")
    runtime, used = workers(), Counter()
    for owner, name in (Control, "_orphan"), (Control, "orphaned"), (takeovers.Takeovers, "look"):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, real=real, name=name: used.update([name]) or real(*args)
        )

    def is_quiet():
        before = used.copy()
        until(lambda: used["look"] > before["look"] + 10)
        return used["orphaned"] == before["orphaned"]

    with runtime.serve([Shop().agent(runtime, "new")]):
        until(is_quiet)
        leave_orphans(workers, ["k"])
        assert ended(runtime, "k").ok
        until(is_quiet)
    assert used["_orphan"] == 4
    assert caplog.text.count("no agent that is served here") == 1
    assert orphaned(runtime) == {"a", "b", "c"}


def test_a_run_that_cannot_go_on_is_tried_again_after_a_pause(tmp_path, monkeypatch, caplog):
    class Flaky(SqliteStore):
        failures = 0

        def read_all(self, key):
            if Flaky.failures > 0:
                Flaky.failures -= 1
                raise OSError("the database is away")
            return super().read_all(key)

    monkeypatch.setattr(takeovers, "_RETRY_S", 0.05)
    with Runtime(tmp_path / "state", store=Flaky(tmp_path / "own")) as runtime:
        leave_orphans(lambda: Runtime(tmp_path / "state", store=runtime.store), ["k"])
        Flaky.failures = 2
        with caplog.at_level(logging.WARNING), runtime.serve([Shop().agent(runtime, "new")]):
            assert ended(runtime, "k").ok
    assert [record.args[1] for record in caplog.records] == [0.05, 0.1]


def test_a_damaged_run_is_logged_and_holds_up_no_other(workers, monkeypatch, caplog):
    monkeypatch.setattr(takeovers, "_RETRY_S", 0.05)
    leave_orphans(workers, ["damaged", "k"])
    runtime = workers()
    start = runtime.store.read("damaged", "start")
    runtime.store.write([("damaged", "start", b"{")])
    with runtime.serve([Shop().agent(runtime, "new")]):
        assert ended(runtime, "k").ok
        until(lambda: "the run 'damaged' can't go on" in caplog.text)
        runtime.store.write([("damaged", "start", start)])
        assert ended(runtime, "damaged").ok


def test_a_run_that_waits_for_a_person_is_unloaded_once_nobody_holds_it(any_runtime):
    runtime, shop = any_runtime, Shop(needs_approval=True)
    agent, key = shop.agent(runtime, "only"), "unloaded"
    with runtime.serve([agent]):
        held, dropped = agent.start("?", key="held"), agent.start("?", key=key)
        until(lambda: runtime.approvals("held") and runtime.approvals(key))
        scope = weakref.ref(dropped._source._scope)
        del dropped
        until(lambda: is_unloaded(runtime, key))
        until(lambda: gc.collect() is not None and scope() is None)
        assert not orphaned(runtime) & {"held", key} and not is_unloaded(runtime, "held")

        assert all(approval.approve() for one in ("held", key) for approval in runtime.approvals(one))
        assert held.result(PATIENCE_S).ok
        assert outcomes(ended(runtime, key)) == ["succeeded", "succeeded"]
    assert Counter(shop.of("only")) == Counter(2 * ALL_DEEDS)
    assert runtime.forget("held") and runtime.forget(key)


@pytest.mark.parametrize("wait", ["approval", "tool's retry", "model's retry"])
@pytest.mark.parametrize("is_sub_agent", [False, True])
def test_an_unloaded_run_is_taken_up_when_it_is_due_and_leaves_nothing_behind(durable, wait, is_sub_agent):
    attempts = Counter()

    def attempt(name, error):
        attempts[name] += 1
        if wait == f"{name}'s retry" and attempts[name] == 1:
            raise error("later", retry_after=0.3)

    def model(request):
        attempt("model", ModelError)
        return "paid" if len(request.messages) > 1 else calls("pay")

    @tool(needs_approval=wait == "approval")
    def pay():
        attempt("tool", TryAgainError)

    agent = Agent(model, [pay], name="clerk" if is_sub_agent else "shop", runtime=durable)
    if is_sub_agent:
        agent = Agent(Script(calls("clerk", task="!"), "paid"), [agent], name="shop", runtime=durable)
    with durable.serve([agent]):
        feed = agent.start("?", key="k")._feed
        until(lambda: feed.outcome)
        if wait == "approval":
            assert not orphaned(durable)
            durable.approvals("k")[0].approve()
        assert outcomes(ended(durable, "k")) == ["succeeded"]
    assert attempts == {"model": 2 + (wait == "model's retry"), "tool": 1 + (wait == "tool's retry")}
    # Only under a heavy load is a short timer due before the service has looked.
    assert isinstance(feed.outcome, HandedOverError) or wait != "approval"
    until(lambda: not sessions(durable, "tool_loop") + sessions(durable, "tool_call"))
    assert stored_keys(durable) == ["k"]


def test_a_run_that_waits_for_a_long_timer_is_unloaded_and_can_be_cancelled(durable):
    def model(_):
        raise ModelError("tomorrow", retry_after=86_400)

    agent = Agent(model, name="shop", runtime=durable)
    with durable.serve([agent]):
        agent.start("?", key="k")
        until(lambda: is_unloaded(durable, "k"))
        assert not orphaned(durable)
        assert durable.cancel("k")
        assert ended(durable, "k").ending is Ending.CANCELLED


def test_an_unloaded_run_ends_at_its_limit_on_time(durable):
    agent = Shop(needs_approval=True).agent(durable, "only")
    with durable.serve([agent]):
        agent.start("?", key="k", limits=Limits(time=0.5))
        assert ended(durable, "k").ending is Ending.OUT_OF_TIME


def test_a_run_with_an_approver_or_of_another_agent_of_that_name_stays_loaded(durable):
    asked, shop = threading.Event(), Shop(needs_approval=True)

    async def approver(_):
        asked.set()
        await asyncio.Event().wait()

    served, namesake = shop.agent(durable, "served"), shop.agent(durable, "namesake")
    asking = Agent(
        Script(calls("pay")),
        [tool(needs_approval=True, name="pay")(lambda: 0)],
        approver=approver,
        runtime=durable,
    )
    with durable.serve([served, asking]):
        namesake.start("?", key="namesake")
        asking.start("?", key="asking")
        until(lambda: asked.is_set() and durable.approvals("namesake"))
        served.start("?", key="served")
        until(lambda: is_unloaded(durable, "served"))
        assert not is_unloaded(durable, "namesake") and not is_unloaded(durable, "asking")


def wait_for_approval_and_die(folder):
    runtime = Runtime(folder)
    run = Shop(needs_approval=True).agent(runtime, "old").start("?", key="k")
    until(lambda: (seen := inspect(runtime, run.key).inspection) and seen.idle)
    os.kill(os.getpid(), signal.SIGKILL)


def test_an_orphan_shows_only_once_it_needs_a_process(serve, processes, tmp_path):
    folder = tmp_path / "state"
    socket = serve("--state-dir", folder)
    victim = processes.Process(target=wait_for_approval_and_die, args=[folder])
    victim.start()
    victim.join(PATIENCE_S)

    def finding():
        return next(one for one in ctl("--socket", socket, "doctor")["findings"] if one["check"] == "runs")

    shop = Shop(needs_approval=True)
    with Runtime(folder) as runtime:
        until(lambda: is_unloaded(runtime, "k"))
        assert not orphaned(runtime) and finding()["grade"] == "ok"
        assert runtime.get("k").state == "waiting"
        with runtime.serve([shop.agent(runtime, "new")]):
            leave_orphans(lambda: Runtime(folder), ["marker"])
            until(lambda: runtime.approvals("marker"))
            assert is_unloaded(runtime, "k")

        assert runtime.approvals("k")[0].approve()
        assert [(run.key, run.state) for run in runtime.runs()] == [("marker", "waiting"), ("k", "orphaned")]
        assert finding()["finding"] == "nobody carries out 1 run, such as k"
        with runtime.serve([shop.agent(runtime, "new")]):
            assert outcomes(ended(runtime, "k")) == ["succeeded", "succeeded"]
        assert not orphaned(runtime)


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
