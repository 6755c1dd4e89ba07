"""Streamed text, from a user's own model."""

import asyncio
import threading

import pytest
from agentgpu import Agent, Ending, Limits, ModelError, Reply, Result, Retry, TextDelta, ToolResult
from scripted import PATIENCE_S, Script, calls, echo


def shapes(steps):
    return [step.text if isinstance(step, TextDelta) else type(step) for step in steps]


def writer(request):
    for word in "one ", "", "two":
        if request.emit:
            request.emit(word)
    return "one two"


async def async_writer(request):
    return writer(request)


@pytest.mark.parametrize("model", [writer, async_writer])
def test_deltas_come_before_their_reply_and_only_if_asked_for(durable, model):
    agent = Agent(model, runtime=durable)
    assert shapes(agent.stream("go", deltas=True)) == ["one ", "two", Reply, Result]
    assert shapes(agent.stream("go")) == [Reply, Result]


def test_a_delta_reaches_the_caller_while_the_model_still_writes(durable):
    def model(request):
        request.emit("one")
        assert is_seen.wait(PATIENCE_S)
        return "one"

    is_seen = threading.Event()
    steps = Agent(model, runtime=durable).stream("go", deltas=True)
    assert next(steps) == TextDelta("one")
    is_seen.set()
    assert shapes(steps) == [Reply, Result]


def test_a_model_that_does_not_stream_gives_one_delta(runtime):
    steps = Agent(Script(calls("echo"), "done"), [echo], runtime=runtime).stream("go", deltas=True)
    assert shapes(steps) == [Reply, ToolResult, "done", Reply, Result]


@pytest.mark.parametrize("how", ["breaks", "stalls"])
def test_a_retry_voids_half_a_reply_and_nothing_of_it_follows(runtime, how):
    async def model(request):
        emitters.append(request.emit)
        if request.attempt == 1:
            request.emit("half")
            if how == "breaks":
                raise ModelError("it broke")
            await asyncio.Event().wait()
        emitters[0]("too late")
        request.emit("whole")
        return "whole"

    emitters = []
    agent = Agent(model, limits=Limits(backoff=0.001, model_timeout=0.3), runtime=runtime)
    *steps, result = agent.stream("go", deltas=True)
    assert shapes(steps) == ["half", Retry, "whole", Reply]
    assert [message.text for message in result.messages] == ["go", "whole"]


def test_a_wrap_up_voids_the_call_that_it_interrupts(runtime):
    async def model(request):
        request.emit("late" if request.wrap_up else "half")
        return "late" if request.wrap_up else await asyncio.Event().wait()

    agent = Agent(model, limits=Limits(time=0.3, wrap_up=True), runtime=runtime)
    *steps, result = agent.stream("go", deltas=True)
    assert shapes(steps) == ["half", Retry, "late", Reply] and result.ending is Ending.OUT_OF_TIME


def test_a_hook_and_a_sub_agent_stream_nothing(runtime):
    def summarise(request):
        writer(request)
        return request

    model, inner = Script(calls("inner", task="a"), "done"), Agent(writer, name="inner")
    steps = Agent(model, [inner], before_model=summarise, runtime=runtime).stream("go", deltas=True)
    assert shapes(steps) == [Reply, ToolResult, "done", Reply, Result]


def test_a_chats_turn_streams(runtime):
    async def main():
        return [step async for step in chat.astream("again", deltas=True)]

    with Agent(writer, runtime=runtime).chat() as chat:
        assert shapes(chat.stream("go", deltas=True)) == ["one ", "two", Reply, Result]
        assert shapes(asyncio.run(main())) == ["one ", "two", Reply, Result]
        assert shapes(chat.stream("go")) == [Reply, Result]
