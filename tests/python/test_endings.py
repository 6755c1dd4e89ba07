"""What is left when a program, an event loop or a chat's turn ends early."""

import asyncio
import signal
import subprocess
import sys
from datetime import date

import pydantic
import pytest
from agentgpu import (
    Agent,
    Budget,
    ClosedError,
    Ending,
    FullError,
    InvalidError,
    ModelError,
    Reply,
    RunError,
    Runtime,
    tool,
)
from scripted import CTL, PATIENCE_S, Script, calls, echo, outcomes, results, sessions, stored_keys, until

INTERRUPTED = """
import asyncio, sys
from agentgpu import Agent, Budget, Limits, Runtime

async def model(request):
    print(flush=True)
    await asyncio.Event().wait()

limits = Limits(shared=Budget("team", tokens=10, reserve=10))
agent = Agent(model, limits=limits, runtime=Runtime(sys.argv[1]))
"""


async def silent(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("call", "left"),
    [("agent.run('go')", []), ("asyncio.run(agent.arun('go'))", []), ("agent.run('go', key='k')", ["k"])],
)
def test_ctrl_c_gives_a_reservation_back_and_leaves_only_a_run_with_a_key(tmp_path, call, left):
    command = [sys.executable, "-c", INTERRUPTED + call, tmp_path]
    with Runtime(tmp_path) as runtime:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
        until(lambda: runtime.balance(Budget("team", tokens=10, reserve=10)).reserved == 0)
        assert [one.key for one in sessions(runtime, "tool_loop")] == stored_keys(runtime) == left


def test_the_end_of_its_event_loop_frees_a_run_and_its_waiters(durable):
    async def start():
        run = Agent(silent, name="a", runtime=durable).start("go", key="k")
        await run._feed.until(lambda: run._feed.is_attached)
        return run

    run = asyncio.run(start())
    assert run.done
    until(lambda: not sessions(durable)[0].owned)
    with pytest.raises(ClosedError):
        run.result()


def test_waiting_on_the_thread_of_a_stopped_loop_is_refused(runtime):
    async def start():
        return Agent(Script(Reply("hello")), runtime=runtime).start("hi")

    async def finish():
        return await run

    with asyncio.Runner() as runner:
        run = runner.run(start())
        with pytest.raises(RunError, match="await"):
            run.result()
        assert runner.run(finish()).ok


def test_an_async_chat_leaves_nothing_behind(durable):
    async def talk():
        async with Agent(Script(Reply("hello")), runtime=durable).chat() as chat:
            assert await chat.aresume() is None
            await chat.asay("hi")
            assert (await chat.aresume()).text == "hello"

    asyncio.run(talk())
    assert sessions(durable) == stored_keys(durable) == []


def test_a_turn_that_fails_does_not_repeat_the_answer_before_it(runtime):
    def fail(_):
        raise ModelError("down", retry=False)

    with Agent(Script(Reply("yes"), fail), runtime=runtime).chat() as chat:
        assert chat.say("May I?").text == "yes"
        result = chat.say("And that too?")
    assert (result.ending, result.text) == (Ending.FAILED, "")


def test_a_chat_that_waits_for_an_approval_says_so(runtime, caplog):
    agent = Agent(Script(calls("echo")), [tool(echo, needs_approval=True)], runtime=runtime)
    run = agent.start("go")
    until(lambda: "waits for approval" in caplog.text)
    run.cancel()
    run.result(PATIENCE_S)


def test_whatever_an_async_tool_raises_is_its_failure(runtime):
    class Odd(BaseException):
        pass

    async def odd():
        raise Odd

    result = Agent(Script(calls("odd"), Reply("oh")), [odd], runtime=runtime).start("go").result(PATIENCE_S)
    assert outcomes(result) == ["failed"]


def test_a_tool_gets_a_copy_of_its_arguments_read_as_json(runtime):
    class Trip(pydantic.BaseModel, strict=True):
        day: date

    def plan(trip: Trip, notes: dict):
        notes["seen"].append(trip.day.year)
        return notes

    model = Script(calls("plan", trip={"day": "2030-01-02"}, notes={"seen": []}), Reply("done"))
    result = Agent(model, [plan], runtime=runtime).run("go")
    (planned,) = results(result.messages)
    assert (planned.text, planned.call.arguments["notes"]) == ('{"seen":[2030]}', {"seen": []})


def test_mistakes_are_named_before_anything_runs():
    def lazy():
        yield

    for mistake, cause in [
        (lambda: tool(lazy), "is a generator"),
        (lambda: Agent(silent, approver=True), "an approver is a function"),
        (lambda: Agent(silent).start("go", history=None), "a history is"),
        (lambda: Runtime(store="payloads.sqlite"), "a store has"),
    ]:
        with pytest.raises(InvalidError, match=cause):
            mistake()


def test_a_run_under_way_ends_through_a_drain_and_a_new_one_is_refused(serve):
    socket = serve()

    def drain():
        return subprocess.run([CTL, "drain", "--no-wait", "--socket", socket], check=True).returncode

    helper = Agent(Script(calls("echo", n=1), "counted"), [echo], name="helper")
    model = Script(calls("drain"), calls("helper", task="count"), "done")
    with Runtime(socket=socket) as runtime:
        agent = Agent(model, [drain, helper], runtime=runtime)
        result = agent.run("go")
        assert (result.text, results(result.messages)[1].text) == ("done", "counted")
        with pytest.raises(FullError, match="draining"):
            agent.run("again")
