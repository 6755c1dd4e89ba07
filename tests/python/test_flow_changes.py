"""Replays of a flow whose code has changed, or takes another time."""

import asyncio
import sys
import threading
from contextlib import suppress
from dataclasses import make_dataclass

import pytest
from agentgpu import (
    ChangedFlowError,
    RunError,
    UnknownOutcomeError,
    receive,
    step,
)
from flow_support import break_off, logged, make
from scripted import PATIENCE_S, echo, until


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
