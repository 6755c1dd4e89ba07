"""Flows that wait, and need no process meanwhile."""

import asyncio
import gc
import threading
import time
from contextlib import suppress

import pytest
import uvloop
from agentgpu import (
    Agent,
    Ending,
    flow,
    receive,
    sleep,
    step,
    tool,
)
from agentgpu._flows import flow_loop
from flow_support import ended, listening, logged, make
from scripted import PATIENCE_S, Script, calls, echo, kill_daemon, sessions, stored_keys, until
from serving import is_unloaded, orphaned


async def napping():
    return await sleep(1) or "woke"


async def asking():
    return await step(echo, "woke", needs_approval=True)


def listening_plainly():
    return receive("go")


async def listening_inside():
    return (await flow(listening).arun()).output


async def asking_inside():
    agent = Agent(Script(calls("echo"), "woke"), [tool(echo, needs_approval=True)])
    return (await flow(lambda: agent.run("?").text, name="inner").arun()).output


@pytest.mark.parametrize(
    "wait", [napping, listening, asking, listening_plainly, listening_inside, asking_inside]
)
def test_a_flow_that_waits_is_unloaded_and_goes_on_when_due(durable, workers, impatient, wait):
    late = []

    async def guarded():
        try:
            return await wait()
        finally:
            await step(late.append, 1)

    function = wait if wait is listening_plainly else guarded
    with workers() as first, first.serve([served := make(function, first)]):
        served.start(key="k")
        until(lambda: logged(durable) and is_unloaded(first, "k"))
        assert not late
        if wait is not napping:
            assert not orphaned(durable) and durable.get("k").state == "waiting"
    until(lambda: not any(one.name == "agentgpu-flow" for one in threading.enumerate()))
    with durable.serve([make(function, durable)]):
        if "asking" in wait.__name__:
            assert durable.approvals("k") == durable.approvals() == list(durable.get("k").approvals)
            assert durable.approvals()[0].approve()
        elif wait is not napping:
            assert durable.signal("k", "other") and durable.signal("k", "go", "woke")
        assert ended(durable).output == "woke" and late == [1] * (function is guarded)
        until(lambda: not sessions(durable))
    assert stored_keys(durable) == ["k"]


def test_an_unloaded_flow_leaves_no_object_behind(durable, impatient):
    def loops():
        gc.collect()
        return sum(isinstance(one, flow_loop.FlowLoop) for one in gc.get_objects())

    before = loops()
    with durable.serve([served := make(listening, durable)]):
        for number in range(50):
            served.start(key=f"k{number}")
        until(lambda: not durable._executor.queues and loops() <= before)
        assert len(sessions(durable, "flow")) == 50


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
def test_only_a_flow_with_a_timer_of_asyncios_stays_loaded(durable, impatient, run_loop):
    began = []

    async def waiting(seconds):
        began.append(seconds)
        await asyncio.wait_for(step(echo, 1), 1000)  # This timer is cancelled, and the next goes off.
        await asyncio.sleep(0.001)
        with suppress(TimeoutError):
            await asyncio.wait_for(receive("go"), seconds)

    async def main():
        async with durable.serve([served := make(waiting, durable)]):
            await served.astart(0.6, key="timed")
            await served.astart(None, key="untimed")
            assert (await asyncio.to_thread(ended, durable, "timed")).ok
            await asyncio.to_thread(until, lambda: is_unloaded(durable, "untimed"))

    run_loop(main())
    assert began == [0.6, None]


def test_a_short_sleep_unloads_nothing(durable, in_a_hurry):
    starts = []

    async def counting():
        starts.append(1)
        await sleep(0.5)

    with durable.serve([served := make(counting, durable)]):
        served.start(key="k")
        assert ended(durable).ok and starts == [1]


@pytest.mark.parametrize("wait", [listening, asking, asking_inside])
def test_a_flow_without_a_process_is_cancelled_or_forgotten_whole(durable, workers, impatient, wait):
    with workers() as first, first.serve([served := make(wait, first)]):
        for key in "ab":
            served.start(key=key)
            until(lambda key=key: logged(durable, key) and is_unloaded(first, key))
    assert durable.cancel("a") and durable.forget("b") and not durable.approvals()
    with durable.serve([make(lambda: pytest.fail("it has run"), durable)]):
        assert ended(durable, "a").ending is Ending.CANCELLED
        until(lambda: not sessions(durable))
    assert stored_keys(durable) == ["a"]


def test_a_sleep_keeps_its_date_through_a_restart_of_the_daemon(durable):
    async def nap():
        before = await step(time.time)
        await sleep(0.5)
        return await step(time.time) - before

    started = make(nap, durable).start(key="k")
    until(lambda: any(one.state == "sleeping" for one in sessions(durable)))
    kill_daemon(durable.socket)
    assert started.result(PATIENCE_S).output >= 0.49


def test_a_signal_that_comes_after_the_timeout_is_not_received_even_if_no_process_has_noticed(
    durable, workers
):
    def waiting():
        with pytest.raises(TimeoutError):
            receive("go", timeout=1)
        return receive("go")

    with workers() as runtime:
        make(waiting, runtime).start(key="k")
        until(lambda: sessions(durable, "tool_call"))
    until(lambda: all(one.final for one in sessions(durable, "tool_call")))
    assert durable.signal("k", "go", 1) and make(waiting, durable).run(key="k").output == 1
