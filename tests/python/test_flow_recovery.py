"""Flows across processes: crashes, changed code, deploys, and waits that need no process."""

import asyncio
import gc
import os
import signal
import sys
import tarfile
import threading
import time
from contextlib import suppress
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import uvloop
from agentgpu import (
    Agent,
    Budget,
    ChangedFlowError,
    Ending,
    HandedOverError,
    Limits,
    RunError,
    Runtime,
    UnknownOutcomeError,
    Usage,
    flow,
    receive,
    sleep,
    step,
    tool,
)
from agentgpu._flows import flow_loop, replay, waits
from fixtures import trip
from frameworks import Deeds, until_ownerless, victims
from scripted import PATIENCE_S, Script, calls, echo, kill_daemon, sessions, stored_keys, until
from serving import draining, entered, is_unloaded, orphaned


@pytest.fixture
def impatient(monkeypatch, in_a_hurry):
    monkeypatch.setattr(replay, "PATIENCE_S", 0.2)
    monkeypatch.setattr(waits, "SHORT_MS", 0)


def make(function, runtime, **options):
    return flow(function, name="job", runtime=runtime, **options)


def logged(runtime, key="k"):
    return sum(name.startswith("step ") for name in runtime.store.read_all(key))


def break_off(workers, function, records, *args):
    """Leaves the run "k" without a process, once its log has so many records."""
    with workers() as runtime:
        make(function, runtime).start(*args, key="k")
        until(lambda: logged(runtime) >= records)
        runtime.close(0)


def ended(runtime, key="k"):
    until(lambda: runtime.store.read(key, "end"))
    return [*runtime.watch(key)][-1][1]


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


async def first_version():
    await step(echo, 1)
    await step(echo, 2)
    return await receive("go")


async def other_arguments():
    await step(echo, 1)
    await step(echo, 3)


async def other_order():
    await step(echo, 2)


async def shorter():
    await step(echo, 1)


async def broken():
    await step(echo, 1)
    raise KeyError("bug")


async def in_tasks():
    await asyncio.gather(step(echo, 1), step(echo, 3))


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (other_arguments, r"""asked for 'echo' with '{"n":2}', and now asks for 'echo' with '{"n":3}'"""),
        (other_order, r"""asked for 'echo' with '{"n":1}', and now asks for 'echo' with '{"n":2}'"""),
        (shorter, "and now ends before it"),
        (broken, r"and now raises KeyError\('bug'\) before it"),
        (in_tasks, """asked for 'echo' with '{"n":2}', and now asks for 'echo' with '{"n":3}'"""),
    ],
    ids=lambda one: getattr(one, "__name__", ""),
)
def test_changed_code_is_caught_and_loses_nothing(durable, workers, impatient, changed, words):
    break_off(workers, first_version, 5)
    before = durable.store.read_all("k")
    with pytest.raises(ChangedFlowError, match=words):
        make(changed, durable).run(key="k")
    assert durable.store.read_all("k") == before and durable.signal("k", "go", 7)
    assert make(first_version, durable).run(key="k").output == 7


def test_code_may_change_after_the_last_stored_step(durable, workers):
    async def longer():
        return await step(echo, await first_version())

    break_off(workers, first_version, 5)
    assert durable.signal("k", "go", 7) and make(longer, durable).recover()[0].result().output == 7


def test_a_flow_whose_parameters_have_changed_leaves_the_run(durable, workers):
    break_off(workers, lambda n: receive("go"), 1, 1)
    with pytest.raises(RunError, match="no parameter 'n'"):
        make(lambda m: m, durable).recover()[0].result()
    assert durable.signal("k", "go") and make(lambda n: receive("go"), durable).recover()[0].result().ok


def test_a_step_that_the_code_gave_up_is_given_up_again(durable, workers, impatient):
    ran = []

    async def hang():
        ran.append(1)
        await asyncio.Event().wait()

    async def timing_out(timeout=0.1):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(timeout):
                await step(hang)
        return await receive("go")

    break_off(workers, timing_out, 3)
    durable.signal("k", "go", 1)
    with pytest.raises(ChangedFlowError, match="no longer gives that up"):
        make(lambda: asyncio.run(timing_out(None)), durable).run(key="k")
    assert make(timing_out, durable).run(key="k").output == 1 and len(ran) <= 1


def test_slow_code_between_steps_is_not_taken_for_a_change(durable, workers, impatient):
    async def slow():
        await step(echo, 1)
        await asyncio.sleep(0.6)
        return await receive("go")

    break_off(workers, slow, 3)
    assert durable.signal("k", "go", 1) and make(slow, durable).run(key="k").output == 1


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


def test_a_stricter_option_counts_for_a_step_under_way(durable, workers):
    ran = []

    async def hang():
        ran.append(1)
        await asyncio.Event().wait()

    with workers() as runtime:
        make(lambda: step(hang, safe_to_repeat=True), runtime).start(key="k")
        until(lambda: ran)
    result = make(lambda: step(hang), durable).run(key="k")
    assert isinstance(result.error, UnknownOutcomeError) and ran == [1]


async def napping():
    return await sleep(1) or "woke"


async def listening():
    return await receive("go", timeout=1000)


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


def test_a_sleep_keeps_its_date_through_a_restart_of_the_daemon(durable):
    async def nap():
        before = await step(time.time)
        await sleep(0.5)
        return await step(time.time) - before

    started = make(nap, durable).start(key="k")
    until(lambda: any(one.state == "sleeping" for one in sessions(durable)))
    kill_daemon(durable.socket)
    assert started.result(PATIENCE_S).output >= 0.49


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


def test_changed_code_does_not_count_as_a_death(durable, workers):
    gate = threading.Event()
    with workers() as runtime:
        make(lambda: [step(echo, 1), gate.wait()], runtime).start(key="k")
        until(lambda: logged(runtime) == 2)
    gate.set()
    for _ in range(8):
        with pytest.raises(ChangedFlowError):
            make(lambda: None, durable).run(key="k")
    assert make(lambda: step(echo, 1), durable).run(key="k").output == 1


def test_a_stored_flow_goes_on_in_every_later_release(tmp_path):
    def do(deed):
        pytest.fail(f"{deed} has run again")

    with tarfile.open(Path(trip.__file__).with_name("trip-3.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    with Runtime(tmp_path / "state") as runtime:
        (recovered,) = trip.make(runtime, do).recover()
        result = recovered.result(PATIENCE_S)
    assert (result.output, result.usage.tokens) == ([7, "first class", "Enjoy.", "Sam", "unknown", "Kim"], 5)


def test_a_timer_that_a_slow_replay_sets_off_does_not_take_a_result_away(durable, workers, impatient):
    deeds = []

    async def charge():
        await asyncio.sleep(0.5)  # So that the other branch times out first.
        try:
            return await asyncio.wait_for(step(deeds.append, "charge"), limit_s)
        except TimeoutError:
            return await step(deeds.append, "charge again")

    async def idle():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive("never"), idle_s)
        await step(echo)

    async def both():
        await asyncio.gather(charge(), idle())
        return await receive("go")

    idle_s, limit_s = 0.01, PATIENCE_S
    break_off(workers, both, 7)
    idle_s, limit_s = 0.8, 0.01
    assert durable.signal("k", "go") and make(both, durable).run(key="k").ok and deeds == ["charge"]


def test_lambdas_are_told_apart_by_what_they_use(durable, workers):
    def checked():
        step(lambda: abs(-1))
        return charged()

    def charged(order=1):
        step(lambda: str(order))
        return receive("go")

    break_off(workers, charged, 3)
    with pytest.raises(ChangedFlowError, match=r"<lambda with order, str>.*<lambda with abs>"):
        make(checked, durable).run(key="k")
    with pytest.raises(ChangedFlowError):
        make(lambda: charged(2), durable).run(key="k")
    assert durable.signal("k", "go") and make(charged, durable).run(key="k").ok


def test_a_steps_function_and_its_arguments_class_may_change(durable, workers):
    def version(order, look):
        return lambda: [step(look, order), receive("go")][0]

    old, new = make_dataclass("Order", ["n"]), make_dataclass("Order", ["n", ("note", str, "")])

    def look(order):
        return order.n

    break_off(workers, version(old(1), look), 3)

    def look(renamed, added=0):
        pytest.fail("it has run again")

    assert durable.signal("k", "go") and make(version(new(1), look), durable).run(key="k").output == 1


def test_a_stored_value_that_no_longer_loads_is_not_the_codes_to_catch(durable, workers):
    def version(order):
        def look() -> order:
            return order(1)

        def guarded():
            with suppress(Exception):
                step(look)
            return receive("go")

        return guarded

    old, new = make_dataclass("Order", [("n", int)]), make_dataclass("Order", [("n", int), ("m", int)])
    break_off(workers, version(old), 3)
    durable.signal("k", "go")
    with pytest.raises(ChangedFlowError, match="result of 'look' no longer loads"):
        make(version(new), durable).run(key="k")
    assert make(version(old), durable).run(key="k").ok


def test_a_class_that_only_a_step_imports_is_found(durable, workers, tmp_path, monkeypatch):
    (tmp_path / "only_in_a_step.py").write_text("class RefusedError(Exception): pass")
    monkeypatch.syspath_prepend(tmp_path)

    def fail():
        raise __import__("only_in_a_step").RefusedError

    def catching():
        try:
            step(fail)
        except Exception as error:
            name = type(error).__name__
        return [name, receive("go")][0]

    break_off(workers, catching, 3)
    sys.modules.pop("only_in_a_step").RefusedError.__qualname__ = "gone"
    assert durable.signal("k", "go") and make(catching, durable).run(key="k").output == "RefusedError"


def test_the_tasks_that_wait_gives_have_the_same_order_in_a_replay(durable, workers, impatient):
    async def draining_tasks():
        pending = {asyncio.create_task(step(echo, n)) for n in range(20)}
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                await step(str, task.result())
        return await receive("go")

    break_off(workers, draining_tasks, 81)
    assert durable.signal("k", "go") and make(draining_tasks, durable).run(key="k").ok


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
