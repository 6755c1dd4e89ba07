"""What is particular to Responses, and when it is used."""

import json
from dataclasses import replace

import pytest
from agentgpu.errors import InvalidError
from agentgpu.messages import Reply, ToolCall, ToolResult, UserMessage
from agentgpu.models import OpenAI
from provider_server import HELLO, Server, ask, failure, hosted
from provider_wires import Responses

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
reply, message = Responses.reply, Responses.message


@pytest.fixture
def server():
    with Server(Responses) as server:
        yield server


def reason_and_call(server, reasoning=REASONING):
    first = ask(server.model(reply("Adding.", [("one", "add", {"a": 1})], before=[reasoning])))
    first.extra = json.loads(json.dumps(first.extra))
    return [HELLO, first, ToolResult(first.tool_calls[0], "1")]


def sent(body):
    return [(item["type"], item.get("id")) for item in body["input"][1:-1]]


@pytest.mark.parametrize(
    ("arguments", "api"),
    [
        ({}, "responses"),
        ({"temperature": 0, "reasoning": {"effort": "low"}, "tools": [{"type": "web_search"}]}, "responses"),
        ({"store": False, "tool_choice": {"type": "function", "name": "add"}}, "responses"),
        ({"api": "chat"}, "chat"),
        ({"base_url": "http://localhost/v1"}, "chat"),
        ({"base_url": "http://localhost/v1", "api": "responses"}, "responses"),
        ({"max_tokens": 9}, "chat"),
        ({"store": True}, "chat"),
        ({"extra_body": {"seed": 1}}, "chat"),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, "chat"),
        ({"tools": [{"type": "function", "function": {"name": "add"}}]}, "chat"),
        ({"name": "gpt-4o-search-preview"}, "chat"),
    ],
)
def test_which_api_is_used(monkeypatch, arguments, api):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    assert OpenAI(**{"name": "m", "api_key": "none"} | arguments).api == api


def test_a_client_or_an_address_in_the_environment_means_chat_completions(server, monkeypatch):
    assert OpenAI("m", client=server.client(is_async=True)).api == "chat"
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert OpenAI("m", api_key="none").api == "chat"


def test_mistakes_are_named_at_once(server):
    for cause, options in {
        "no store: the run keeps": {"store": True},
        "no previous_response_id": {"previous_response_id": "resp_1"},
        "no conversation": {"extra_body": {"conversation": "conv_1"}},
        "no background": {"background": True},
        "no instructions": {"instructions": "Be long."},
        "no option 'seed' for Responses": {"seed": 1},
        "api must be": {"api": "assistants"},
    }.items():
        with pytest.raises(InvalidError, match=cause):
            server.model(**options)


def test_a_request_on_the_wire(server):
    one = ToolCall("add", {"a": "é"}, "one")
    history = (
        Reply("Adding.", [one]),
        ToolResult(one, "slow", "timed_out"),
        UserMessage("and"),
        UserMessage("so"),
    )
    ask(server.model(reply("hi"), include=["message.output_text.logprobs"]), HELLO, *history)
    hello, *later = ({"type": "input_text", "text": text} for text in ("hello", "and", "so"))
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
    assert server.last == {
        "model": "m",
        "store": False,
        "include": ["message.output_text.logprobs", "reasoning.encrypted_content"],
        "instructions": "Be brief.",
        "tools": [{"type": "function", "strict": False} | tool],
        "input": [
            {"type": "message", "role": "user", "content": [hello]},
            {"type": "message", "role": "assistant", "content": "Adding."},
            {"type": "function_call", "call_id": "one", "name": "add", "arguments": '{"a": "é"}'},
            {"type": "function_call_output", "call_id": "one", "output": "[timed_out] slow"},
            {"type": "message", "role": "user", "content": later},
        ],
    }


def test_a_model_without_reasoning_is_not_asked_for_it(server):
    ask(server.model(reply("hi"), name="gpt-4.1"))
    assert "include" not in server.last


def test_reasoning_goes_back_only_to_the_model_that_wrote_it(server):
    history = reason_and_call(server)
    ask(server.model(reply("ok")), *history)
    assert server.last["input"][1] == REASONING
    assert sent(server.last) == [("reasoning", "rs_1"), ("message", "msg_1"), ("function_call", "fc_one")]
    ask(server.model(reply("ok"), name="another"), *history)
    namesake, bodies = hosted(Responses, reply("ok"))
    ask(namesake, *history)
    assert sent(server.last) == sent(bodies[0]) == [("message", None), ("function_call", None)]


def test_an_edited_reply_is_sent_as_edited(server):
    hello, first, result = reason_and_call(server)
    ask(server.model(reply("ok")), hello, replace(first, text="edited"), result)
    assert server.last["input"][1] == {"type": "message", "role": "assistant", "content": "edited"}


def test_reasoning_that_the_server_would_look_up_is_left_out(server):
    history = reason_and_call(server, REASONING | {"encrypted_content": None})
    ask(server.model(reply("ok")), *history)
    assert sent(server.last) == [("message", None), ("function_call", None)]


def test_reasoning_that_led_to_nothing_is_left_out(server):
    model = server.model(reply(before=[message("hi"), REASONING]), reply("ok"))
    ask(model, HELLO, ask(model), HELLO)
    assert sent(server.last) == [("message", "msg_1")]


def test_commentary_is_no_answer_and_keeps_its_phase(server):
    comment, answer = message("Let me see.", phase="commentary"), message("3", phase="final_answer")
    model = server.model(reply(before=[comment]), reply(before=[comment, answer]))
    paused = ask(model)
    assert (paused.stop, ask(model, HELLO, paused).text) == ("paused", "3")
    assert server.last["input"][-1] == comment


@pytest.mark.parametrize(
    ("answer", "text", "stop"),
    [
        (reply(before=[REASONING], stop="max_output_tokens"), "", "cut_off"),
        (reply("half", stop="content_filter"), "half", "refused"),
        (reply(before=[message("", content=[{"type": "refusal", "refusal": "No."}])]), "No.", "refused"),
        (reply(status="failed", error={"code": "bio_policy", "message": "Flagged."}), "Flagged.", "refused"),
    ],
)
@pytest.mark.parametrize("emit", [None, len])
def test_how_a_reply_stops(server, answer, text, stop, emit):
    got = ask(server.model(answer), emit=emit)
    assert (got.text, got.stop, got.extra) == (text, stop, None)


@pytest.mark.parametrize(
    ("answer", "retry"),
    [
        (reply(status="failed", error={"code": "server_error", "message": "Sorry."}), True),
        (reply(status="failed", error={"code": "invalid_prompt", "message": "No."}), False),
        (reply(status="failed", error={"code": "insufficient_quota", "message": "Pay."}), False),
        (reply("half", status="in_progress"), True),
        (reply("half", status="incomplete"), True),
        (reply(before=[REASONING]), True),
        (reply("May I?", before=[{"type": "mcp_approval_request", "id": "ask_1"}]), False),
    ],
)
@pytest.mark.parametrize("emit", [None, len])
def test_which_failures_are_retried(server, answer, retry, emit):
    assert failure(server.model(answer), emit=emit).retry == retry
