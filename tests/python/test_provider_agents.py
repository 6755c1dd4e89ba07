"""Agents on all three APIs: the daemon, the real client library and the local server together."""

import asyncio
import json
from dataclasses import dataclass, replace

import pytest
from agentgpu import Agent, Ending, InvalidError, Limits, Retry, TextDelta, ToolResult
from agentgpu.models import Fallback
from provider_server import HANG, HANG_UP, PATIENCE_S
from provider_wires import Messages


@pytest.fixture
def doubled():
    return []


@pytest.fixture
def agent(wire_server, runtime, doubled):
    def double(number: int) -> int:
        """Doubles a number."""
        doubled.append(number)
        return 2 * number

    def make(*script, tools=(double,), price=None, **limits):
        model = wire_server.model(*script, price=price)
        return Agent(model, tools, limits=Limits(backoff=0.001, time=PATIENCE_S, **limits), runtime=runtime)

    return make


def asks(wire, *numbers, **fields):
    return wire.reply("", [(f"id{number}", "double", {"number": number}) for number in numbers], **fields)


def test_a_tool_round_trip(wire, wire_server, agent):
    doubler = agent(asks(wire, 2, 5), wire.reply("4 and 10"), wire.reply("again"), price=(1000, 2000))
    result = doubler.run("Double 2 and 5.")
    assert (result.ending, result.text) == (Ending.DONE, "4 and 10")
    assert wire.results(wire_server.last) == ["4", "10"]
    assert (result.usage.input_tokens, result.usage.output_tokens) == (20, 6)
    assert result.usage.cost == pytest.approx(0.032)
    assert asyncio.run(doubler.arun("From another loop.")).text == "again"


def test_a_429_is_retried_no_sooner_than_it_says(wire, wire_server, agent):
    result = agent(wire.error(429, headers={"Retry-After": "0.3"}), wire.reply("hi")).run("Hello.")
    limited, accepted = wire_server.received
    assert result.text == "hi" and accepted.at_s - limited.at_s >= 0.3


def test_each_attempt_is_one_request(wire, wire_server, agent):
    result = agent(*[wire.error(429, "slow down")] * 9, attempts=3).run("Hello.")
    assert (result.ending, len(wire_server.received)) == (Ending.FAILED, 3)
    assert "attempt 3" in result.reason and "HTTP 429: slow down" in result.reason


def test_spent_credit_is_not_retried(wire, wire_server, agent):
    result = agent(wire.out_of_credit(), wire.reply("hi")).run("Hello.")
    assert (result.ending, len(wire_server.received)) == (Ending.FAILED, 1)
    assert "no credit left" in result.reason


def test_a_refusal_ends_the_run(wire, wire_server, agent):
    result = agent(wire.reply(stop=wire.refused), wire.reply("hi")).run("Hello.")
    assert (result.ending, len(wire_server.received)) == (Ending.REFUSED, 1)


def test_a_reply_that_is_cut_off_runs_no_tool_and_can_be_followed_up(wire, agent, doubled):
    doubler = agent(asks(wire, 2, stop=wire.cut_off), wire.reply("hi"))
    result = doubler.run("Double 21.")
    assert (result.ending, doubled) == (Ending.CUT_OFF, [])
    assert doubler.run("go on", history=result.messages).text == "hi"


def test_a_limit_ends_in_a_wrap_up(wire, wire_server, agent):
    result = agent(asks(wire, 2), wire.reply("4 so far"), steps=2, wrap_up=True).run("Double for ever.")
    assert (result.ending, result.text) == (Ending.OUT_OF_STEPS, "4 so far")
    assert [received.body.get("tool_choice") for received in wire_server.received] == [None, wire.no_tools]
    assert wire_server.last["tools"] == wire_server.received[0].body["tools"]


def test_after_a_cancel_with_one_of_three_tools_finished_the_history_is_accepted(wire, wire_server, agent):
    async def double(number: int) -> int:
        if number > 1:
            await asyncio.Event().wait()
        return 2 * number

    doubler = agent(asks(wire, 1, 2, 3), wire.reply("going on"), tools=[double])
    run = doubler.start("Double 1, 2 and 3.")
    next(step for step in run if isinstance(step, ToolResult))
    run.cancel()
    result = run.result(PATIENCE_S)
    assert result.ending is Ending.CANCELLED
    assert [message.outcome for message in result.messages[2:]] == ["succeeded", "cancelled", "cancelled"]
    assert doubler.run("go on", history=result.messages).text == "going on"
    assert len(wire.results(wire_server.last)) == 3


def test_a_cancel_drops_the_models_request(wire_server, agent):
    run = agent(HANG).start("Hello.")
    assert wire_server.asked.acquire(timeout=PATIENCE_S)
    run.cancel()
    assert run.result(PATIENCE_S).ending is Ending.CANCELLED
    assert wire_server.disconnected.acquire(timeout=PATIENCE_S / 2)


def test_a_limit_on_cost_needs_a_price(agent):
    with pytest.raises(InvalidError, match="price"):
        agent(cost=1.0)


@pytest.mark.parametrize("wire", [Messages])
def test_signed_thinking_survives_a_pause_and_the_store(wire, wire_server, agent):
    thinking = [{"type": "thinking", "thinking": "Hmm."}]
    paused = wire.reply("wait", stop="pause_turn", before=thinking)
    doubler = agent(paused, asks(wire, 2, before=thinking), wire.reply("4"), wire.reply("welcome"))
    assert doubler.run("Double 2.", key="thinker").text == "4"
    stored = doubler.run("Double 2.", key="thinker")
    assert doubler.run("Thanks.", history=stored.messages).text == "welcome"
    assert json.dumps(wire_server.last).count("Hmm.") == 2


@dataclass
class Sum:
    total: int


def test_a_forced_tool_is_not_forced_again_after_an_invalid_answer(wire, wire_server, runtime):
    def double(number: int) -> int:
        return 2 * number

    script = asks(wire, 2), wire.reply("four"), wire.reply('{"total": 4}')
    model = wire_server.model(*script, tool_choice=wire.any_tool)
    result = Agent(model, [double], output=Sum, limits=Limits(backoff=0.001), runtime=runtime).run(
        "Double 2."
    )
    choices = [received.body["tool_choice"] for received in wire_server.received]
    assert (result.output, choices) == (Sum(4), [wire.any_tool, wire.own_choice, wire.own_choice])


def test_a_broken_stream_is_taken_back_and_the_next_model_answers(wire, wire_server, runtime):
    broken = replace(wire.reply("A long first answer."), edit=lambda events: [*events[:4], HANG_UP])
    model = Fallback(
        wire_server.model(broken, name="first"), wire_server.model(wire.reply("Hi."), name="second")
    )
    run = Agent(model, limits=Limits(backoff=0.001), runtime=runtime).start("Hello.", deltas=True)
    steps = [step for step in run if isinstance(step, TextDelta | Retry)]
    assert steps[0] == TextDelta("A lon") and isinstance(steps[-2], Retry) and steps[-1] == TextDelta("Hi.")
    result = run.result()
    assert [message.text for message in result.messages] == ["Hello.", "Hi."]
    assert wire_server.last["model"] == "second" and result.usage.estimated and result.usage.output_tokens > 3


def test_a_lost_tool_call_is_asked_for_again_and_counted(wire, agent, doubled):
    result = agent(wire.reply("I will.", stop="tool_calls"), asks(wire, 2), wire.reply("4")).run("Double 2.")
    assert (result.text, doubled, result.usage.tokens, result.usage.estimated) == ("4", [2], 39, False)
