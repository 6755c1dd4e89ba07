"""`Runtime.get`: a run or a chat, as far as it has come."""

import asyncio
import threading
from dataclasses import replace

import pytest
from agentgpu import Agent, Approval, Budget, Client, Ending, InvalidError, Limits, Reply, Runtime, tool
from scripted import PATIENCE_S, Script, calls, echo, until


def test_a_run_is_shown_while_it_waits_and_after_it_has_ended(any_runtime, request):
    key, use = request.node.name, {"input_tokens": 10, "cost": 0.5}
    model = Script(replace(calls("echo", "refund"), **use), Reply("done", **use))
    limits = Limits(shared=Budget(key, tokens=100, reserve=1))
    refund = tool(needs_approval=True, name="refund")(echo)
    agent = Agent(model, [echo, refund], name="a", limits=limits, runtime=any_runtime)
    assert any_runtime.get(key) is None
    run = agent.start("go", key=key, labels={"user": "u7"})
    approval = next(step for step in run if isinstance(step, Approval))

    waiting = until(lambda: (found := any_runtime.get(key)).number == 3 and found)
    assert (waiting.agent, waiting.state, waiting.ending, waiting.ended) == ("a", "waiting", None, None)
    assert (waiting.labels, waiting.approvals) == ({"user": "u7"}, [approval])
    assert (waiting.usage.steps, waiting.usage.tool_calls, waiting.usage.cost) == (1, 2, 0.5)
    assert waiting.approvals[0].approve()

    result, rest = run.result(), [step for _, step in any_runtime.watch(key, after=waiting.number)]
    assert [*waiting.messages, *rest] == [*result.messages, result]
    ended = asyncio.run(any_runtime.aget(key))
    assert (ended.state, ended.ending, ended.text, ended.usage) == ("ended", "done", "done", result.usage)
    assert (ended.messages, ended.approvals) == (result.messages, [])


def test_a_chat_has_all_its_messages_and_the_rest_of_its_last_turn(durable):
    def model(request):
        if request.messages[-1].text == "2":
            assert gate.wait(PATIENCE_S)
            raise ValueError("broken")
        return Reply("one", input_tokens=3)

    gate, chat = threading.Event(), Agent(model, runtime=durable).chat(key="k")
    chat.say("1", labels={"turn": "1"})
    second = threading.Thread(target=chat.say, args=["2"], kwargs={"labels": {"turn": "2"}})
    second.start()
    running = until(lambda: (found := durable.get("k")).state == "running" and found)
    assert ([one.text for one in running.messages], running.ending) == (["1", "one", "2"], None)
    gate.set()
    second.join()
    found, row = durable.get("k"), next(durable.runs(key="k"))
    assert (found.ending, found.labels, found.usage.tokens) == (Ending.FAILED, {"turn": "2"}, 3)
    assert (found.reason, found.began, found.ended) == (row.reason, row.began, row.ended)


def test_a_run_without_a_key_has_only_its_row_once_it_has_ended(durable):
    result = Agent(Script("done"), runtime=durable).run("go")
    found = durable.get(result.key)
    assert (found.ending, found.usage, found.messages) == (Ending.DONE, result.usage, ())
    with pytest.raises(InvalidError):
        durable.get("")


def test_a_run_without_a_process_or_a_session_keeps_its_messages(tmp_path, durable):
    async def hang(request):
        return await asyncio.Event().wait() if len(request.messages) > 1 else calls("echo")

    with Runtime(tmp_path / "state") as other:
        Agent(hang, [echo], runtime=other).start("go", key="k")
        until(lambda: (found := durable.get("k")) and len(found.messages) == 3)
    until(lambda: durable.get("k").state == "orphaned")
    with Client(durable.socket) as client:
        client.close("k")
        client.wait()
    lost = durable.get("k")
    assert (lost.state, len(lost.messages), lost.usage.steps) == ("lost", 3, 1)
