"""`Runtime.serve` takes orphans over, and unloads runs that only wait."""

import asyncio
import contextvars
import gc
import logging
import os
import signal
import threading
import weakref
from collections import Counter

import pytest
from agentgpu import (
    Agent,
    Ending,
    HandedOverError,
    Limits,
    ModelError,
    Runtime,
    SqliteStore,
    TryAgainError,
    tool,
)
from agentgpu._runs import takeovers
from agentgpu._runs.control import Control
from scripted import PATIENCE_S, Script, calls, ctl, inspect, outcomes, sessions, stored_keys, until
from serving import ALL_DEEDS, Shop, ended, is_unloaded, leave_orphans, orphaned

pytestmark = pytest.mark.usefixtures("in_a_hurry")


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
