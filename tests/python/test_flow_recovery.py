"""Flows across processes: crashes and deploys."""

import asyncio
import os
import signal
import tarfile
import threading
from pathlib import Path

import pytest
from agentgpu import (
    Agent,
    Budget,
    Ending,
    HandedOverError,
    Limits,
    Runtime,
    UnknownOutcomeError,
    Usage,
    flow,
    receive,
    step,
)
from agentgpu._flows.step_run import StepRun
from fixtures import trip
from flow_support import break_off, ended, listening, logged, make
from frameworks import Deeds, until_ownerless, victims
from scripted import PATIENCE_S, Script, calls, echo, sessions, until
from serving import draining, entered


def shop(folder, runtime=None):
    deeds = Deeds(folder)

    def order(number):
        for name, options in (
            ("look", {"safe_to_repeat": True}),
            ("pay", {"needs_approval": True}),
            ("mail", {}),
        ):
            try:
                step(deeds.add, f"{number} {name}", **options)
            except UnknownOutcomeError:
                return f"{name} unknown"
        return "sent"

    return flow(order, name="order", approver=lambda _: True, runtime=runtime)


def order_in(folder, key):
    shop(folder, Runtime(folder / "state")).run(key, key=key)


def test_a_plain_flow_is_killed_at_every_point(tmp_path, durable, processes):
    outputs = []
    with victims(processes, order_in) as run:
        while run(len(outputs) + 1, tmp_path, key := f"k{len(outputs)}"):
            until_ownerless(durable)
            outputs.append(shop(tmp_path, durable).run(key, key=key).output)
    assert outputs == ["sent"] * 4 + ["pay unknown"] * 2 + ["sent"] + ["mail unknown"] * 2 + ["sent"]
    unsafe = [one for one in Deeds(tmp_path) if not one.endswith("look")]
    assert len(unsafe) == len(set(unsafe)) and not sessions(durable)


def test_a_step_that_never_got_its_session_runs_once_in_any_order_of_decisions(durable, workers, monkeypatch):
    """Its own session may answer before the flow's does."""
    starts, held = [], []
    hear, hear_admitted, run = StepRun._hear, StepRun.hear_admitted, StepRun._run

    async def paying():
        return await step(echo, 7)

    def hear_before_admissions(self, decision):
        hear(self, decision)
        while held:
            hear_admitted(held.pop())

    with monkeypatch.context() as patch:
        patch.setattr(StepRun, "_open_session", lambda *_: None)
        break_off(workers, paying, 1)
    until_ownerless(durable)
    monkeypatch.setattr(
        StepRun, "hear_admitted", lambda self: (hear_admitted if self._state else held.append)(self)
    )
    monkeypatch.setattr(StepRun, "_hear", hear_before_admissions)
    monkeypatch.setattr(StepRun, "_run", lambda self: starts.append(self.number) or run(self))
    result = make(paying, durable).run(key="k")
    assert (result.output, result.usage, starts) == (7, Usage(tool_calls=1), [1])


def test_an_event_loop_that_ends_is_a_crash_and_gives_nothing_up(durable):
    late = []

    async def waiting():
        try:
            return await asyncio.gather(receive("go"), step(echo, 1, needs_approval=True))
        finally:
            await step(late.append, 1)

    async def leave():
        await make(waiting, durable).astart(key="k")
        await asyncio.to_thread(until, durable.approvals)

    asyncio.run(leave())
    assert not late and durable.signal("k", "go", 2) and durable.approvals()[0].approve()
    assert (make(waiting, durable).run(key="k").output, late) == ([2, 1], [1])


def test_a_deploy_lets_a_step_finish_and_starts_no_other(durable, workers, in_a_hurry):
    deeds, gate = [], threading.Event()

    def do(name):
        deeds.append(name)
        assert gate.wait(PATIENCE_S)

    def job(worker):
        def work(number):
            do(f"{worker} {number}")

        async def steps():
            await step(work, 1)
            await step(work, 2)

        return steps

    old = workers()
    serving = entered(old.serve([served := make(job("old"), old)]))
    started = served.start(key="k")
    until(lambda: deeds)
    with draining(serving):
        gate.set()
    with pytest.raises(HandedOverError):
        started.result()
    with durable.serve([make(job("new"), durable)]):
        assert ended(durable).ok and deeds == ["old 1", "new 2"]


def test_a_model_call_that_a_crash_cuts_short_is_charged_once(durable, workers):
    budget, asked = Budget("b", tokens=100, reserve=50), []

    async def ask():
        asked.append(1)
        if len(asked) == 1:
            await asyncio.Event().wait()

    async def asking_a_model():
        await step(ask, usage=lambda _: Usage(input_tokens=7))

    with workers() as runtime:
        make(asking_a_model, runtime, limits=Limits(shared=budget)).start(key="k")
        until(lambda: asked)
    assert make(asking_a_model, durable, limits=Limits(shared=budget)).run(key="k").usage.tokens == 7
    assert (durable.balance(budget).spent, durable.balance(budget).reserved) == (7, 0)


def test_an_agent_of_the_same_name_does_not_take_a_flows_run(durable, workers):
    break_off(workers, listening, 1)
    assert Agent(Script("hi"), name="job", runtime=durable).recover() == []


def test_a_deploy_lets_a_step_finish_its_own_steps(durable, in_a_hurry):
    began, gate = threading.Event(), threading.Event()
    agent = Agent(Script(calls("echo"), "done"), [echo])

    def outer():
        began.set()
        assert gate.wait(PATIENCE_S)
        return [step(echo, 1), agent.run("?").text]

    serving = entered(durable.serve([served := make(lambda: step(outer), durable)]))
    started = served.start(key="k")
    assert began.wait(PATIENCE_S)
    with draining(serving):
        gate.set()
    assert started.result().output == [1, "done"]


def test_an_agent_with_a_key_inside_a_flow_is_a_run_of_the_flows_runtime(durable):
    agent = Agent(Script("hi"), name="greeter")
    assert make(lambda: agent.run("?", key="own").text, durable).run(key="k").output == "hi"
    assert durable.get("own").text == "hi"


def deadly():
    step(echo, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def run_deadly(folder):
    assert "6 times in a row" in make(deadly, Runtime(folder / "state")).run(key="k").reason


def test_a_flow_that_keeps_killing_its_process_fails(tmp_path, durable, processes):
    with victims(processes, run_deadly) as run:
        for _ in range(20):
            if not run(0, tmp_path):
                break
            until_ownerless(durable)
    assert durable.get("k").ending is Ending.FAILED


def test_a_stored_flow_goes_on_in_every_later_release(tmp_path):
    def do(deed):
        pytest.fail(f"{deed} has run again")

    with tarfile.open(Path(trip.__file__).with_name("trip-3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with Runtime(tmp_path / "state") as runtime:
        (recovered,) = trip.make(runtime, do).recover()
        result = recovered.result(PATIENCE_S)
    assert (result.output, result.usage.tokens) == ([7, "first class", "Enjoy.", "Sam", "unknown", "Kim"], 5)


def test_a_flow_is_handed_over_with_the_keyed_run_that_it_waits_for(durable, workers, in_a_hurry):
    def both(runtime):
        inner = flow(listening, runtime=runtime)
        return [inner, make(lambda: inner.run(key="inner").output, runtime)]

    old = workers()
    with old.serve(served := both(old), drain=0.5):
        held = served[0].start(key="inner")
        served[1].start(key="k")
        until(lambda: logged(durable, "inner") and any(one.state == "running" for one in sessions(durable)))
    assert held.done and durable.signal("inner", "go", 3)
    with durable.serve(both(durable)):
        assert ended(durable).output == 3
