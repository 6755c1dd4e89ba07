import asyncio
import os
import threading

import pytest
from agentgpu import (
    Agent,
    Approval,
    Balance,
    Budget,
    Client,
    ClosedError,
    Ending,
    FullError,
    InvalidError,
    Limits,
    MemoryStore,
    NoDaemonError,
    Reply,
    Result,
    RunError,
    Runtime,
    ToolCall,
    ToolResult,
    UserMessage,
    tool,
)
from scripted import (
    PATIENCE_S,
    Script,
    calls,
    counting,
    echo,
    kill_daemon,
    outcomes,
    results,
    sessions,
    stored_keys,
    until,
)


async def forever():
    await asyncio.Event().wait()


def texts(messages):
    return [message.text for message in messages if isinstance(message, UserMessage)]


def test_a_stream_has_each_step_and_then_the_result(runtime):
    agent = Agent(Script(calls("echo", n=7), "done"), [echo], instructions="Be brief.", runtime=runtime)

    async def collect():
        return [step async for step in agent.astream("go")]

    for steps in list(agent.stream("go")), asyncio.run(collect()), asyncio.run(collect()):
        assert [type(step) for step in steps] == [Reply, ToolResult, Reply, Result]
        assert steps[-1].messages == (UserMessage("go"), *steps[:-1])
    request = agent._plan.model.requests[0]
    assert (request.instructions, [one.name for one in request.tools]) == ("Be brief.", ["echo"])


@pytest.mark.parametrize("folder", [None, "state"])
def test_many_runs_at_once_keep_apart_and_leave_nothing_behind(tmp_path, folder):
    def model(request):
        if len(request.messages) == 1:
            return calls("echo", "echo", n=int(request.messages[0].text))
        return request.messages[-1].text

    async def main():
        return await asyncio.gather(*(agent.arun(str(n)) for n in range(1500)))

    with Runtime(folder and tmp_path / folder) as runtime:
        agent = Agent(model, [echo], runtime=runtime)
        assert [int(result.text) for result in asyncio.run(main())] == list(range(1500))
        assert sessions(runtime) == []
        assert stored_keys(runtime) == []
        executor = runtime._executor
        assert not executor.queues
        assert not any(link.listeners or link.owners for link, _ in executor._links.values())


def test_blocking_calls_work_inside_an_event_loop_unless_they_would_stop_it(runtime):
    agent = Agent(Script("hello"), runtime=runtime)

    async def main():
        assert agent.run("go").text == "hello"
        run = agent.start("go")
        with pytest.raises(RunError, match="await"):
            run.result()
        return await run

    assert asyncio.run(main()).ok


def test_a_message_that_comes_while_tools_run_is_seen_by_the_next_call(runtime):
    release = threading.Event()
    model = Script(calls("wait"), "done")
    run = Agent(model, [tool(lambda: release.wait(PATIENCE_S), name="wait")], runtime=runtime).start("go")
    next(iter(run))
    assert run.send("also this") and runtime.send(run.key, "and this")
    release.set()
    assert run.result(PATIENCE_S).ok and len(model.requests) == 2
    assert texts(model.requests[1].messages[-2:]) == ["also this", "and this"]
    assert not run.send("too late") and not runtime.send(run.key, "too late")


def test_a_message_that_comes_during_the_last_reply_gets_an_answer_too(durable):
    async def model(request):
        if len(request.messages) == 2:
            assert run.send("third")
        return f"to {request.messages[-1].text}" if len(request.messages) > 2 else "too soon"

    async def main():
        nonlocal run
        run = Agent(model, runtime=durable).start("first")
        assert run.send("second")  # Before the session is open.
        return await run

    run = None
    assert texts(asyncio.run(main()).messages)[:2] == ["first", "second"]

    async def interrupted(request):
        if len(request.messages) == 1:
            assert durable.send("k", "wait!")
        return f"to {request.messages[-1].text}"

    result = Agent(interrupted, runtime=durable).run("go", key="k")
    assert [message.text for message in result.messages] == ["go", "to go", "wait!", "to wait!"]


def test_a_cancel_keeps_a_message_that_the_model_has_not_seen(runtime):
    run = Agent(Script(calls("forever")), [forever], runtime=runtime).start("go")
    next(iter(run))
    run.send("unseen")
    assert runtime.cancel(run.key)
    assert texts(run.result(PATIENCE_S).messages) == ["go", "unseen"]
    assert not runtime.cancel(run.key)


def test_a_caller_that_leaves_cancels_a_run_unless_it_has_a_key(durable):
    agent = Agent(Script(calls("forever")), [forever], runtime=durable)

    async def main():
        for key in None, "left":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(agent.arun("go", key=key), 0.05)
        while [one.key for one in sessions(durable, "tool_loop")] != ["left"]:
            await asyncio.sleep(0.005)
        run = agent.start("go", key="left")
        run.cancel()
        return await run

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE_S)).ending is Ending.CANCELLED


def test_a_run_with_a_key_happens_once(runtime):
    model = Script(calls("echo", n=1), Reply("done", input_tokens=5, extra={"z": 1, "a": [2]}))
    agent = Agent(model, [echo], runtime=runtime)
    first, second = agent.start("go", key="once"), agent.start("go", key="once")
    assert first.result() == second.result() == agent.run("go", key="once")
    assert len(model.requests) == 2
    with pytest.raises(RunError, match="another prompt"):
        agent.run("something else", key="once")
    assert runtime.forget("once") and not runtime.forget("once")
    assert agent.run("something else", key="once").ok


def test_a_key_that_is_someone_elses_session_is_left_alone(runtime):
    with Client(runtime.socket) as client:
        client.open("theirs", "tool_loop")
        client.wait(PATIENCE_S)
        with pytest.raises(RunError, match="no run in this runtime's store"):
            Agent(Script("hello"), runtime=runtime).run("go", key="theirs")
        assert not runtime.forget("theirs")
        client.close("theirs")
        assert client.wait(PATIENCE_S)[0].status == "applied"


@pytest.mark.parametrize("verdict", [True, False, "yes", OSError("no terminal")])
def test_only_true_from_an_approver_runs_the_tool(runtime, verdict):
    def approver(approval):
        assert (approval.tool, approval.arguments) == ("echo", {"n": 1})
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    guarded = tool(echo, needs_approval=True)
    result = Agent(Script(calls("echo", n=1), "done"), [guarded], approver=approver, runtime=runtime).run(
        "go"
    )
    assert outcomes(result) == ["succeeded" if verdict is True else "denied"]


def test_an_approval_that_nobody_gives_runs_out_and_is_logged(runtime, caplog):
    guarded = tool(echo, needs_approval=True, approval_timeout=0.01)
    result = Agent(Script(calls("echo"), "done"), [guarded], runtime=runtime).run("go")
    assert outcomes(result) == ["unanswered"]
    assert "'echo' waits for approval" in caplog.text


def test_a_sub_agent_is_a_tool_whose_use_and_approvals_are_its_parents(durable):
    inner = Script(calls("echo", n=3), Reply("three", input_tokens=40, cost=0.5))
    helper = Agent(inner, [tool(echo, needs_approval=True)], name="helper")
    model = Script(calls("helper", task="count"), Reply("done", input_tokens=2))
    run = Agent(model, [helper], runtime=durable).start("go")
    approval = next(step for step in run if isinstance(step, Approval))
    assert durable.approvals(run.key) == [approval] and approval.approve() and not approval.deny()
    result = run.result(PATIENCE_S)
    assert inner.requests[0].messages == (UserMessage("count"),)
    assert results(result.messages)[0].text == "three"
    assert (result.usage.steps, result.usage.tokens, result.usage.cost) == (2, 42, 0.5)
    assert sessions(durable) == [] and stored_keys(durable) == []


def test_a_sub_agent_that_stops_early_fails_its_call_and_can_spend_the_parents_budget(runtime):
    helper = Agent(Script(counting("echo", input_tokens=50)), [echo], name="helper", limits=Limits(steps=2))
    agent = Agent(Script(calls("helper", task="a")), [helper], limits=Limits(tokens=100), runtime=runtime)
    result = agent.run("go")
    assert result.ending is Ending.OUT_OF_TOKENS and outcomes(result) == ["failed"]
    assert "Limits.steps" in result.messages[-1].text


def test_a_cancel_reaches_sub_agents(durable):
    helper = Agent(Script(calls("forever")), [forever], name="helper")
    run = Agent(Script(calls("helper", task="a")), [helper], runtime=durable).start("go")
    until(lambda: len(sessions(durable)) == 4)
    run.cancel()
    assert outcomes(run.result(PATIENCE_S)) == ["cancelled"]
    until(lambda: not sessions(durable) and not stored_keys(durable))


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (None, "must return a str"),
        (Reply(None), "must return a str"),
        (Reply(tool_calls=[{"name": "echo"}]), "ToolCall objects"),
        (Reply(tool_calls=[ToolCall("echo", {"n": object()})]), "not JSON"),
        (Reply(tool_calls=[ToolCall(None)]), "ToolCall objects"),
        (Reply(input_tokens=-1), "-1"),
        (Reply(input_tokens=None), "tokens"),
        (Reply(cost=float("nan")), "cost"),
        (Reply(cost=None), "cost"),
        (Reply(cost=10**400), "cost"),
        (Reply(tool_calls=None), "must be a list"),
        (Reply(tool_calls=iter([ToolCall("echo")])), "must be a list"),
        (Reply(tool_calls=[ToolCall("echo", None)]), "must be a dict"),
        (Reply(tool_calls=[ToolCall("echo", {}, 7)]), "its id a str"),
        (Reply(stop="length"), "'length'"),
        (lambda step: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_broken_model_fails_its_own_run_with_the_cause(runtime, reply, words):
    model = Script(reply)
    result = Agent(model, [echo], runtime=runtime).run("go")
    assert result.ending is Ending.FAILED and words in result.reason and len(model.requests) == 1


def test_tool_calls_with_one_id_get_their_own(runtime):
    model = Script(Reply(tool_calls=[ToolCall("echo", {"n": n}, "same") for n in range(3)]), "done")
    assert outcomes(Agent(model, [echo], runtime=runtime).run("go")) == ["succeeded"] * 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"prompt": None}, "must be a str"),
        ({"prompt": "a", "key": ""}, "key"),
        ({"prompt": "a", "key": "k" * 201}, "200"),
        ({"prompt": "a", "key": "agentgpu/mine"}, "the package's own"),
        ({"prompt": "a", "history": [{"role": "user"}]}, "message 0 is a dict"),
        ({"prompt": "a", "history": [calls("echo")]}, "no result for the call"),
        ({"prompt": "a", "history": [ToolResult(ToolCall("echo"), "")]}, "of no tool call"),
    ],
)
def test_a_run_that_cannot_start_is_refused_at_once(runtime, arguments, words):
    with pytest.raises(InvalidError, match=words):
        Agent(Script("hello"), runtime=runtime).start(**arguments)


def test_a_configured_daemon_that_does_not_answer_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENTGPU_SOCKET", str(tmp_path / "gone.sock"))
    with pytest.raises(NoDaemonError, match=r"gone\.sock"):
        Runtime()


@pytest.mark.parametrize("end", [Runtime.close, lambda runtime: kill_daemon(runtime.socket)])
def test_runs_do_not_hang_when_their_daemon_goes(end):
    with Runtime() as runtime:
        run = Agent(Script(calls("forever")), [forever], runtime=runtime).start("go")
        next(iter(run))
        end(runtime)
        with pytest.raises(ClosedError):
            run.result(PATIENCE_S)


@pytest.mark.skipif("AGENTGPU_TEST_SHARDS" in os.environ, reason="each shard has room for one")
def test_a_full_daemon_refuses_a_run_and_says_why(serve):
    with Runtime(socket=serve("--max-sessions", "1")) as runtime:
        release = threading.Event()
        agent = Agent(
            lambda request: release.wait() and Script(calls("echo"), "done")(request), [echo], runtime=runtime
        )
        first = agent.start("go")
        with pytest.raises(FullError, match="full"):
            agent.run("go")
        release.set()
        result = first.result(PATIENCE_S)
        assert (result.ending, outcomes(result)) == (Ending.FAILED, ["not_run"])
        assert "'echo': the session table is full" in result.reason


def test_on_several_shards_a_tool_sees_the_charge_of_the_reply_that_called_it(serve):
    budget = Budget("lagging", tokens=1000, reserve=100)

    def look():
        return runtime.balance(budget).spent

    model = Script(Reply(tool_calls=calls("look").tool_calls, input_tokens=100), Reply("ok", input_tokens=30))
    with Runtime(socket=serve(shards=2), store=MemoryStore()) as runtime:
        result = Agent(model, [look], limits=Limits(shared=budget), runtime=runtime).run("x")
        assert results(result.messages)[0].text == "100"
        assert runtime.balance(budget) == Balance(spent=130, reserved=0, free=870)
