"""What runs again when a step is tried again, or a flow is retried."""

import asyncio
import threading

import pytest
from agentgpu import (
    Agent,
    Ending,
    Limits,
    ModelError,
    Reply,
    Result,
    Retry,
    RunError,
    ToolError,
    TryAgainError,
    UnknownOutcomeError,
    flow,
    step,
    tool,
)
from flow_support import QUICK, ask, never, output, priced, run
from scripted import PATIENCE_S, Script, calls, until


@pytest.mark.parametrize(
    ("options", "error", "attempts"),
    [
        ({}, OSError(), 1),
        ({}, TryAgainError("busy"), 3),
        ({"safe_to_repeat": True, "attempts": 2}, OSError(), 2),
        ({"safe_to_repeat": True}, ToolError("no"), 1),
    ],
)
def test_only_a_harmless_failure_is_tried_again(runtime, options, error, attempts):
    keys = []

    def fail(idempotency_key):
        keys.append(idempotency_key)
        raise error

    async def direct():
        await step(fail, **options)

    async def as_tool():
        await step(tool(fail, **options))

    for function in direct, as_tool:
        keys.clear()
        started = flow(function, runtime=runtime, limits=QUICK).start()
        assert sum(isinstance(one, Retry) for one in started) == attempts - 1
        assert type(started.result().error) is type(error) and keys == keys[:1] * attempts


def test_a_model_step_is_retried_as_a_model_is(runtime):
    errors = [ModelError("slow down", status=429), ConnectionError(), ValueError("for good")]

    async def flaky():
        raise errors.pop(0)

    async def asking():
        await step(flaky, usage=priced)

    assert (run(runtime, asking).reason, errors) == ("the flow raised ValueError: for good", [])


def test_a_retry_goes_on_without_repeating_a_finished_or_unsafe_step(durable):
    deeds, broken = [], [True]

    def safe():
        deeds.append("safe")
        if broken:
            raise ToolError("down")

    @flow(runtime=durable, limits=Limits(steps=1))
    async def job():
        await step(deeds.append, "first")
        await step(safe, safe_to_repeat=True)
        return [await step(ask, "a", usage=priced), await step(ask, "b", usage=priced)]

    assert job.run(key="k").ending is Ending.FAILED
    broken.clear()
    assert job.retry("k").ending is Ending.OUT_OF_STEPS
    with pytest.raises(RunError, match="higher `limits`"):
        job.retry("k")
    result = job.retry("k", limits=Limits(steps=2))
    assert (output(result), result.usage.cost, deeds) == (["a", "b"], 1, ["first", "safe", "safe"])
    assert [one.ending for _, one in durable.watch("k") if isinstance(one, Result)][-1] is Ending.DONE

    def unsafe():
        deeds.append("unsafe")
        raise OSError

    risky = flow(lambda: step(unsafe), name="risky", runtime=durable)
    assert not risky.run(key="r").ok and not risky.retry("r").ok and deeds.count("unsafe") == 1


def test_a_repeated_step_keeps_its_key_and_repeats_nothing_unsafe_inside_it(durable):
    keys, deeds = [], []

    def outer(idempotency_key):
        keys.append(idempotency_key)
        step(deeds.append, "look", safe_to_repeat=True)
        step(deeds.append, "mail")
        step(deeds.append, "mail")
        if len(keys) < 4:
            raise OSError

    job = flow(
        lambda: step(outer, safe_to_repeat=True, attempts=2), name="job", runtime=durable, limits=QUICK
    )
    assert not job.run(key="k").ok and job.retry("k").ok
    assert (keys, deeds) == (keys[:1] * 4, ["look", "mail", "mail", "look", "look", "look"])


@pytest.mark.parametrize("is_safe", [True, False])
def test_a_retry_covers_the_steps_that_a_failure_has_cancelled(durable, is_safe):
    began, broken = threading.Event(), [True]

    def fragile():
        assert began.wait(PATIENCE_S)
        if broken:
            raise ToolError("down")

    async def sibling():
        began.set()
        await (never() if broken else ask())

    @flow(runtime=durable)
    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(step(fragile, safe_to_repeat=True))
            group.create_task(step(sibling, safe_to_repeat=is_safe))

    assert not grouped.run(key="k").ok
    broken.clear()
    result = grouped.retry("k")
    assert result.ok if is_safe else isinstance(result.error.exceptions[0], UnknownOutcomeError)


@pytest.mark.parametrize(
    ("first", "key", "paid", "is_done"),
    [(None, None, 0, True), ("pay", None, 1, False), ("pay", "inner", 1, True)],
)
def test_a_retry_gets_past_a_nested_run_that_failed(durable, first, key, paid, is_done):
    payments, outage = [], [True]

    def pay():
        payments.append(1)

    def answer(_):
        if outage:
            raise ModelError("down", retry=False)
        return Reply("done")

    clerk = Agent(Script(*([calls(first)] if first else []), answer), [pay], name="clerk", runtime=durable)

    @flow(runtime=durable)
    async def job():
        result = await clerk.arun("go", key=key)
        assert result.ok
        return result.text

    assert job.run(key="k").ending is Ending.FAILED
    outage.clear()
    if key:
        assert clerk.retry(key).ok
    assert (job.retry("k").ok, len(payments)) == (is_done, paid)


@pytest.mark.parametrize("is_writing", [False, True])
def test_a_retry_starts_a_nested_flow_that_was_stopped_only_if_it_was_harmless(durable, is_writing):
    deeds, gate = [], threading.Event()

    async def held(prompt):
        deeds.append("asked")
        return prompt if gate.is_set() else await never()

    @flow
    async def inner():
        if is_writing:
            await step(deeds.append, "wrote", safe_to_repeat=True)
        return await step(held, "a", usage=priced)

    @flow(runtime=durable)
    async def job():
        return (await inner.arun()).output

    started = job.start(key="k")
    until(lambda: "asked" in deeds)
    started.cancel()
    assert started.result().ending is Ending.CANCELLED
    gate.set()
    result = job.retry("k")
    assert (result.output, deeds) == ((None, ["wrote", "asked"]) if is_writing else ("a", ["asked"] * 2))
