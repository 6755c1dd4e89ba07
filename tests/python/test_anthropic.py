"""What is particular to Messages."""

import asyncio
import json
from dataclasses import replace

import pytest
from agentgpu.errors import ModelError
from agentgpu.messages import Reply, Request, ToolCall, ToolResult, UserMessage
from provider_server import ADD, HELLO, PATIENCE_S, Server
from provider_wires import Messages

THINKING = {"type": "thinking", "thinking": "Let me add."}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "sums"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
reply, error = Messages.reply, Messages.error


@pytest.fixture
def server():
    with Server(Messages) as server:
        yield server


def ask(model, *later, instructions="Be brief.", tools=(ADD,), **fields):
    got = asyncio.run(model(Request(instructions, [HELLO, *later], tools, timeout=PATIENCE_S, **fields)))
    return replace(got, extra=json.loads(json.dumps(got.extra)))


def think_and_call(server, *later, **fields):
    """A signed reply, and the result of its call."""
    got = ask(server.model(reply("", [(f"id{len(later)}", "add", {})], before=[THINKING])), *later, **fields)
    return [got, ToolResult(got.tool_calls[0], "1")]


def sent_types(server):
    return [block["type"] for block in Messages.blocks(server.last)]


def test_a_request_on_the_wire(server):
    one, two = ToolCall("add", {"a": 1}, "one"), ToolCall("add", '{"a', "two")
    results = ToolResult(two, "not JSON", "failed"), ToolResult(one, "1")
    ask(server.model(reply("hi")), Reply("Adding.", [one, two]), *results, UserMessage("and"))
    asked = [
        {"type": "text", "text": "Adding."},
        {"type": "tool_use", "id": "one", "name": "add", "input": {"a": 1}},
        {"type": "tool_use", "id": "two", "name": "add", "input": {"invalid_json": '{"a'}},
    ]
    answered = [
        {"type": "tool_result", "tool_use_id": "two", "content": "not JSON", "is_error": True},
        {"type": "tool_result", "tool_use_id": "one", "content": "1", "is_error": False},
        {"type": "text", "text": "and"},
    ]
    assert server.last == {
        "model": "m",
        "max_tokens": 16_384,
        "system": "Be brief.",
        "tools": [{"name": "add", "description": "Adds.", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hello"}]},
            {"role": "assistant", "content": asked},
            {"role": "user", "content": answered},
        ],
    }


@pytest.mark.parametrize(
    ("answer", "text", "stop"),
    [
        (reply("up to", stop="stop_sequence"), "up to", "finished"),
        (reply("half", stop="max_tokens"), "half", "cut_off"),
        (reply("half", stop="model_context_window_exceeded"), "half", "cut_off"),
        (reply(stop="refusal", stop_details={"type": "refusal", "explanation": "Why."}), "Why.", "refused"),
        (reply("wait", stop="pause_turn"), "wait", "paused"),
    ],
)
def test_how_a_reply_stops(server, answer, text, stop):
    got = ask(server.model(answer))
    assert (got.text, got.stop) == (text, stop)


@pytest.mark.parametrize(
    ("answer", "retry"),
    [
        (error(429, kind="rate_limit_error", code="contract_spend_limit_reached"), False),
        (error(429, kind="rate_limit_error", code="ramp_limit_exceeded"), True),
        (error(402, kind="billing_error"), False),
        (error(529, kind="overloaded_error"), True),
        (reply("", [("one", "add", {})], stop="schema_enforcement_failed"), True),
    ],
)
def test_which_errors_are_retried(server, answer, retry):
    with pytest.raises(ModelError) as raised:
        ask(server.model(answer))
    assert raised.value.retry == retry


def test_a_large_max_tokens_is_not_refused_by_the_library(server):
    model = server.model(reply("hi"), max_tokens=128_000)
    assert asyncio.run(model(Request("", [HELLO], []))).text == "hi"


def test_thinking_goes_back_signed_and_in_its_place(server):
    before = [THINKING, {"type": "text", "text": "First "}, {"type": "redacted_thinking", "data": "sealed"}]
    first = ask(server.model(reply("add.", [("one", "add", {})], before=before)))
    assert first.text == "First add."
    history = [first, ToolResult(first.tool_calls[0], "1")]
    history += think_and_call(server, *history)
    history += [ask(server.model(reply("so far", before=[THINKING])), *history, wrap_up=True), HELLO]
    ask(server.model(reply("ok")), *history)
    assert sent_types(server)[1:6] == ["thinking", "text", "redacted_thinking", "text", "tool_use"]
    assert sent_types(server).count("thinking") == 3


@pytest.mark.parametrize("change", [{"instructions": "Be long."}, {"tools": [replace(ADD, name="sum")]}])
def test_thinking_from_other_instructions_or_tools_is_left_out(server, change):
    history = think_and_call(server)
    history += think_and_call(server, *history, **change)
    ask(server.model(reply("ok")), *history, **change)
    assert sent_types(server) == ["text", "tool_use", "tool_result", "thinking", "tool_use", "tool_result"]


def test_an_edited_reply_is_sent_as_edited_without_the_thinking_from_there_on(server):
    history = []
    for _ in range(3):
        history += think_and_call(server, *history)
    history[2].text = "edited"
    ask(server.model(reply("ok")), *history)
    assert sent_types(server).count("thinking") == 1
    assert server.last["messages"][3]["content"][0] == {"type": "text", "text": "edited"}


@pytest.mark.parametrize("stop", ["max_tokens", "pause_turn"])
def test_a_reply_of_nothing_but_thinking_is_left_out(server, stop):
    model = server.model(reply(before=[THINKING], stop=stop), reply("ok"))
    ask(model, ask(model), HELLO)
    assert sent_types(server) == ["text", "text"]


def test_a_paused_turn_goes_back_as_it_came(server):
    search = {"type": "web_search_20250305", "name": "web_search"}
    script = reply(before=[SEARCH], stop="pause_turn"), reply("found", before=[FOUND]), reply("ok")
    model = server.model(*script, tools=[search])
    paused = ask(model)
    found = ask(model, paused)
    assert server.last["tools"][1] == search
    assert server.last["messages"][-1] == {"role": "assistant", "content": [SEARCH]}
    ask(model, paused, found, HELLO)
    assert server.last["messages"][1]["content"] == [SEARCH, FOUND, {"type": "text", "text": "found"}]


def test_a_wrap_up_after_a_pause_drops_the_open_server_call(server):
    model = server.model(reply(before=[SEARCH], stop="pause_turn"), reply("so far"))
    assert ask(model, ask(model), wrap_up=True).text == "so far"


@pytest.mark.parametrize(("year", "next_turn"), [(2999, "box_1"), (2001, None)])
def test_a_container_goes_back_to_its_model_until_it_expires(server, year, next_turn):
    container = {"id": "box_1", "expires_at": f"{year}-01-01T00:00:00Z"}
    first = ask(server.model(reply("", [("one", "add", {})], container=container)))
    turn = [first, ToolResult(first.tool_calls[0], "1")]
    ask(server.model(reply("ok")), *turn)
    ask(server.model(reply("ok"), container={"skills": []}), *turn)
    ask(server.model(reply("ok"), name="another"), *turn)
    ask(server.model(reply("ok")), *turn, Reply("ok"), HELLO)
    sent = [received.body.get("container") for received in server.received[1:]]
    assert sent == ["box_1", {"id": "box_1", "skills": []}, None, next_turn]


def test_a_named_tool_is_not_forced_again(server):
    choice = {"type": "tool", "name": "add", "disable_parallel_tool_use": True}
    model = server.model(reply("", [("one", "add", {})]), reply("ok"), tool_choice=choice)
    first = ask(model)
    assert server.last["tool_choice"] == choice
    ask(model, first, ToolResult(first.tool_calls[0], "1"))
    assert server.last["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}
