"""Cancels, messages and timeouts at random moments, while tasks and threads hand runs to each other."""

import asyncio
import os
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentgpu import Agent, Ending, Limits, ModelError, Reply, Runtime, ToolCall, UserMessage, tool
from scripted import PATIENCE_S, check_history, results, sessions, stored_keys, until

RUNS = int(os.environ.get("AGENTGPU_RACES", "300"))


@pytest.fixture
def restless_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def dawdle():
    return random.choice([0, 0, 0, 0.001, 0.003])


def plain_model(request):
    check_history(request.messages)
    if random.random() < 0.05:
        raise ModelError("busy")
    names = [one.name for one in request.tools]
    count = 0 if len(request.messages) > 8 else random.choice([1, 1, 1, 3])
    return Reply(
        "text", [ToolCall(random.choice(names), {"task": str(random.random())}) for _ in range(count)]
    )


async def async_model(request):
    if seconds := dawdle():
        await asyncio.sleep(seconds)
    return plain_model(request)


@pytest.mark.parametrize("folder", [None, "state"])
def test_every_run_ends_whole_and_no_unsafe_tool_runs_twice(tmp_path, folder, restless_threads):
    ran = []

    def plain(task: str, idempotency_key):
        ran.append(idempotency_key)
        time.sleep(dawdle())
        return task

    async def awaited(task: str, idempotency_key):
        ran.append(idempotency_key)
        if seconds := dawdle():
            await asyncio.sleep(seconds)
        return task

    def agent(model, *more, **options):
        hasty, guarded = (
            tool(plain, name="hasty", timeout=0.001),
            tool(awaited, name="guarded", needs_approval=True),
        )
        limits = Limits(backoff=0.001, attempts=None, wrap_up=True, tool_calls=7)
        return Agent(model, [plain, awaited, hasty, guarded, *more], limits=limits, **options)

    def play(_):
        run = random.choice(agents).start("go")
        time.sleep(dawdle())
        sent = ["more"] if random.random() < 0.3 and run.send("more") else []
        if random.random() < 0.4:
            time.sleep(dawdle())
            run.cancel()
        result = run.result(PATIENCE_S)
        check_history(result.messages)
        assert [one.text for one in result.messages if isinstance(one, UserMessage)] == ["go", *sent]
        assert Counter(map(id, run)) == Counter(map(id, result.messages[1:])) + Counter(
            id(step) for step in run if not hasattr(step, "text")
        )
        for one in results(result.messages):
            assert (
                one.outcome != "succeeded"
                or one.call.name == "helper"
                or one.text == one.call.arguments["task"]
            )
        return result.ending

    with Runtime(folder and tmp_path / folder) as runtime:
        helper = agent(async_model, name="helper")
        options = {"runtime": runtime, "approver": lambda _: random.random() < 0.5}
        agents = [agent(model, helper, **options) for model in (plain_model, async_model)]
        with ThreadPoolExecutor(8) as pool:
            endings = set(pool.map(play, range(RUNS)))
        assert (
            {Ending.DONE, Ending.CANCELLED}
            <= endings
            <= {Ending.DONE, Ending.CANCELLED, Ending.OUT_OF_TOOL_CALLS}
        )
        assert len(set(ran)) == len(ran) > RUNS / 10
        until(lambda: not sessions(runtime) and not stored_keys(runtime))
