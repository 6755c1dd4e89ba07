"""Whatever a model, a tool, a value or an operator does to a run, it harms only that run, and ends it."""

import asyncio
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from agentgpu import (
    Agent,
    Budget,
    Client,
    Ending,
    FullError,
    Limits,
    MemoryStore,
    ModelError,
    Reply,
    Result,
    RunError,
    Runtime,
    ToolCall,
    TryAgainError,
    Usage,
    tool,
)
from agentgpu._storage.transcript import Transcript
from scripted import PATIENCE_S, Script, calls, echo, outcomes, results, sessions, stored_keys, until


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit


class BareModelError(ModelError):
    def __init__(self):
        pass


class BareTryAgainError(TryAgainError):
    def __init__(self):
        pass


class Hostile(dict):
    def items(self):
        raise KeyboardInterrupt


@contextmanager
def bystander(runtime):
    """A run that is under way throughout, and then ends well."""
    release = threading.Event()
    run = Agent(lambda _: release.wait(PATIENCE_S) and "fine", runtime=runtime).start("go")
    yield
    release.set()
    assert run.result(PATIENCE_S).text == "fine"


def raising(error):
    async def odd():
        raise error

    return odd


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "reply",
    [
        Reply("hi", cost=None),
        Reply(tool_calls=[ToolCall("echo", Hostile())]),
        Reply(tool_calls=[ToolCall("echo", {"n": nested(5000)})]),
        Reply(extra={"n": object()}),
        UnprintableError(),
        BareModelError(),
        SystemExit(2),
        KeyboardInterrupt(),
        GeneratorExit(),
        asyncio.CancelledError(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_odd_reply_or_exception_fails_only_its_own_run_and_its_key_says_so_again(durable, reply):
    async def model(_):
        if isinstance(reply, BaseException):
            raise reply
        return reply

    agent = Agent(model, [echo], limits=Limits(backoff=0.001), runtime=durable)
    with bystander(durable):
        endings = [agent.start("go", key="k").result(PATIENCE_S).ending for _ in range(2)]
    assert endings == [Ending.FAILED] * 2


async def in_a_subtask(error):
    await asyncio.gather(raising(error)())


async def cancels_its_own_task():
    asyncio.current_task().cancel()
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "odd",
    [
        raising(UnprintableError()),
        raising(BareTryAgainError()),
        raising(KeyboardInterrupt()),
        lambda: in_a_subtask(SystemExit(2)),
        lambda: in_a_subtask(KeyboardInterrupt()),
        lambda: Result(Ending.DONE, None, "", Usage(cost=None), "k", ()),
        object,
        lambda: nested(5000),
        cancels_its_own_task,
    ],
)
@pytest.mark.parametrize("whose_loop", ["the runtime's", "the caller's"])
def test_an_odd_tool_fails_only_its_call(runtime, odd, whose_loop):
    async def call():
        value = odd()
        return await value if asyncio.iscoroutine(value) else value

    agent = Agent(Script(calls("call"), "done"), [call], limits=Limits(backoff=0.001), runtime=runtime)
    with bystander(runtime):
        result = agent.run("go") if whose_loop == "the runtime's" else asyncio.run(agent.arun("go"))
    assert (result.text, outcomes(result)) == ("done", ["failed"])


def test_a_tool_that_exits_in_a_callback_or_stops_the_loop_stops_no_run(runtime):
    async def vandal():
        asyncio.get_running_loop().call_soon(sys.exit)
        asyncio.get_running_loop().stop()

    with bystander(runtime):
        assert Agent(Script(calls("vandal"), "done"), [vandal], runtime=runtime).run("go").ok


def test_the_callers_own_tasks_exit_as_ever(runtime):
    async def main():
        await Agent(Script("hello"), runtime=runtime).arun("go")
        await in_a_subtask(SystemExit(7))

    with pytest.raises(SystemExit):
        asyncio.run(main())


def test_a_bug_in_one_run_leaves_it_to_any_process(durable, monkeypatch, tmp_path):
    ran = []
    agent = Agent(Script(calls("note"), "done"), [_named("note", lambda: ran.append(1))], runtime=durable)
    with bystander(durable), monkeypatch.context() as bug:
        bug.setattr(Transcript, "add_result", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            agent.run("go", key="k")
    with Runtime(tmp_path / "state") as other:
        again = Agent(Script(calls("note"), "done"), [_named("note", lambda: ran.append(1))], runtime=other)
        assert outcomes(again.run("go", key="k")) == ["succeeded"] and ran == [1]


def _named(name, function):
    function.__name__ = name
    return function


def test_a_payload_past_the_quota_fails_only_its_run_and_no_event_names_it(serve):
    with Runtime(socket=serve("--quota-store-mb", "1")) as runtime, bystander(runtime):
        limits = Limits(shared=Budget("team", tokens=100, reserve=100))
        with pytest.raises(FullError, match="--quota-store-mb"):
            Agent(Script("x" * 2_000_000), name="a", limits=limits, runtime=runtime).run("go", key="k")
        assert runtime._control.inspect("k").state == "thinking"
        assert Agent(Script("short"), name="a", limits=limits, runtime=runtime).run("go", key="k").ok


def test_a_large_result_comes_back_whole(durable):
    text = "".join(map(str, range(1_000_000)))
    agent = Agent(Script(calls("dump"), "done"), [_named("dump", lambda: text)], runtime=durable)
    assert [results(agent.run("go", key="k").messages)[0].text == text for _ in range(2)] == [True] * 2


@pytest.mark.parametrize("during", ["the model's call", "a tool", "a sub-agent"])
def test_a_run_whose_session_an_operator_closes_ends_at_once_with_the_cause(durable, during):
    started = threading.Event()

    async def hang(*_, **__):
        started.set()
        await asyncio.Event().wait()

    async def slow():
        await hang()

    tools = [slow, Agent(hang, name="helper")]
    model = {"a tool": Script(calls("slow")), "a sub-agent": Script(calls("helper", task="a"))}.get(
        during, hang
    )
    agent = Agent(model, tools, runtime=durable)
    run = agent.start("go", key="k")
    assert started.wait(PATIENCE_S)
    with Client(durable.socket) as operator:
        operator.close("k")
        result = run.result(PATIENCE_S)
    assert (result.ending, result.reason) == (Ending.CANCELLED, "another client closed the run's session")
    assert outcomes(result) == ([] if model is hang else ["cancelled"]) and agent.run("go", key="k") == result
    until(lambda: not sessions(durable))


def test_runs_whose_sessions_are_closed_while_their_ring_is_full_all_end(serve):
    async def wait():
        started.append(None)
        await asyncio.Event().wait()

    async def main():
        agent = Agent(Script(calls("wait"), "done"), [tool(wait, timeout=None)], runtime=runtime)
        runs = [agent.start("go", key=str(number)) for number in range(count)]
        while len(started) < count:
            await asyncio.sleep(0.01)
        with Client(runtime.socket) as operator:
            keys = [one.key for one in sessions(runtime)]
            # The first half lose their tool, and the others that and their own session.
            for key in [key for key in keys if not key.isdigit()] + [run.key for run in runs[count // 2 :]]:
                operator.close(key)
                assert operator.wait(PATIENCE_S)[0].status == "applied"
        async with asyncio.timeout(PATIENCE_S):
            return [(await run).ending for run in runs]

    started, count = [], 9000
    with Runtime(socket=serve(shards=1), store=MemoryStore()) as runtime:
        endings = asyncio.run(main())
    assert endings == [Ending.DONE] * (count // 2) + [Ending.CANCELLED] * (count // 2)


def test_a_tool_whose_session_an_operator_closes_is_cancelled(runtime):
    async def slow():
        started.set()
        await asyncio.Event().wait()

    started = threading.Event()
    run = Agent(Script(calls("slow"), "done"), [slow], runtime=runtime).start("go")
    assert started.wait(PATIENCE_S)
    with Client(runtime.socket) as operator:
        operator.close(sessions(runtime, "tool_call")[-1].key)
        assert outcomes(run.result(PATIENCE_S)) == ["cancelled"]


def test_a_sub_agent_that_the_table_has_no_room_for_fails_the_run(serve):
    with Runtime(socket=serve("--max-sessions", "2", shards=1)) as runtime:
        helper = Agent(Script("helped"), name="helper")
        result = Agent(Script(calls("helper", task="a"), "done"), [helper], runtime=runtime).run("go")
    assert result.ending is Ending.FAILED and "table is full" in result.reason


def test_a_sub_agent_that_timed_out_is_tried_anew(durable):
    async def model(_):
        tries.append(1)
        return "helped" if len(tries) > 1 else await asyncio.Event().wait()

    tries = []
    helper = Agent(model, name="helper").as_tool(timeout=0.2, attempts=5)
    agent = Agent(
        Script(calls("helper", task="a"), "done"), [helper], limits=Limits(backoff=0), runtime=durable
    )
    assert results(agent.run("go").messages)[0].text == "helped"
    assert sessions(durable) == stored_keys(durable) == []


def test_a_run_under_way_here_is_not_joined_with_another_budget(runtime):
    def agent(tenant):
        limits = Limits(shared=Budget(tenant, tokens=10, reserve=1))
        return Agent(lambda _: release.wait(PATIENCE_S) and tenant, name="a", limits=limits, runtime=runtime)

    release = threading.Event()
    run = agent("one").start("go", key="joined")
    with pytest.raises(RunError, match="another shared budget"):
        agent("other").start("go", key="joined")
    release.set()
    assert run.result(PATIENCE_S).text == "one"


FEW_THREADS = """
import resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from agentgpu import Agent, Runtime

agent = Agent(lambda request: time.sleep(0.02) or "ok", runtime=Runtime(sys.argv[1]))
assert all(run.result().ok for run in [agent.start("go") for _ in range(400)])
"""


def test_in_2_gb_of_address_space_a_runtime_starts_and_calls_wait_for_threads(tmp_path):
    subprocess.run([sys.executable, "-c", FEW_THREADS, tmp_path], check=True, timeout=PATIENCE_S)


def test_calls_queue_when_no_further_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with Runtime() as runtime:
        agent = Agent(lambda _: "ok", runtime=runtime)
        assert agent.run("go").ok
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert all(run.result(PATIENCE_S).ok for run in [agent.start("go") for _ in range(50)])
